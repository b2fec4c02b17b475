"""Emits a thread group's passes over one row.

The code expects the type `Group` and the flags `is_active` and `is_leader`. It leaves each result in
`reduced{number}`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxfuse._codegen.reduce_passes import Pass
from onnxfuse._codegen.text import braced
from onnxfuse._ir.scalar import Scalar
from onnxfuse._lowering.cost import REFERENCE
from onnxfuse._lowering.kernel_ir.kernels import ReduceOp, Store
from onnxfuse._symbolic.expression import Dim
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.reduce.config import ReduceConfig
from onnxfuse._targets.cuda.codegen.reduce.state import accumulate, state_of
from onnxfuse._targets.cuda.cost_model import MEMORY_NANOSECONDS


def row_latency_nanoseconds(passes: Sequence[Pass]) -> int:
    """A thread group waits for its first loads, and then for each pass's all-reduce."""
    return MEMORY_NANOSECONDS + REFERENCE.reduction_ns * sum(bool(x.accumulations) for x in passes)


@dataclass
class RowEmitter:
    config: ReduceConfig
    reductions: Sequence[ReduceOp]
    passes: Sequence[Pass]
    persistent: dict[Scalar, int]
    length: Dim
    variable: str = "column"  # the loop variable; the row's length has its name in the plural

    def register_declarations(self) -> list[str]:
        shape = f"[{self.config.items}][{self.config.width}]"
        return [
            f"{TYPES[scalar.dtype]} persistent{number}{shape};"
            for number, scalar in enumerate(self.persistent)
        ]

    def elements(self, emitter: ExprEmitter, number: int) -> None:
        """Emits the per-element work of one pass."""
        one = self.passes[number]
        self.bind_reductions(emitter)
        registers = {
            scalar: f"persistent{place}[item][{emitter.lane}]" for place, scalar in enumerate(self.persistent)
        }
        for scalar, computed_in in self.persistent.items():
            if computed_in < number:
                emitter.bind(scalar, registers[scalar])
        for accumulation in one.accumulations:
            accumulate(emitter, accumulation)
        for scalar, computed_in in self.persistent.items():
            if computed_in == number:
                emitter.for_each_lane(f"{registers[scalar]} = {emitter.value(scalar)};")
        for store in one.stores:
            emitter.store(store)

    def one_pass(self, number: int, elements: list[str], fixup: Sequence[str] = ()) -> list[str]:
        """One pass. `fixup` runs after the group's all-reduce, and may still change the states."""
        accumulations = self.passes[number].accumulations
        states = list(map(state_of, accumulations))
        return [
            *(f"{x.type} {x.name} = {x.identity};" for x in states),
            *braced("if (is_active)", self._loop(elements)),
            *(f"{x.name} = Group::all_reduce({x.name}, {x.combiner});" for x in states),
            *fixup,
            *(f"const auto reduced{x.number} = {state_of(x).result};" for x in accumulations),
        ]

    def row_stores(
        self, emitter: ExprEmitter, stores: Sequence[Store], before: Sequence[str] = ()
    ) -> list[str]:
        self.bind_reductions(emitter)
        for store in stores:
            emitter.store(store)
        return braced("if (is_leader)", [*before, *emitter.lines()]) if stores else []

    def bind_reductions(self, emitter: ExprEmitter) -> None:
        for number, reduction in enumerate(self.reductions):
            emitter.bind(reduction.result, f"reduced{number}", varying=False)

    def _loop(self, elements: list[str]) -> list[str]:
        threads_per_row, width, items = self.config.threads_per_row, self.config.width, self.config.items
        name = self.variable
        if items:
            place = f"const Index {name} = (item * {threads_per_row} + Group::thread_rank()) * {width};"
            ragged = (
                []
                if self.length == items * threads_per_row * width
                else [f"if ({name} >= {name}s) continue;"]
            )
            return [
                "#pragma unroll",
                *braced(f"for (int item = 0; item < {items}; ++item)", [place, *ragged, *elements]),
            ]
        first, step = "Group::thread_rank()", str(threads_per_row * width)
        if self.config.split:
            first, step = f"(Index(blockIdx.y) * {threads_per_row} + {first})", f"Index(gridDim.y) * {step}"
        return [
            f"#pragma unroll {8 if width == 1 else 4}",
            *braced(f"for (Index {name} = {first} * {width}; {name} < {name}s; {name} += {step})", elements),
        ]
