"""The code that takes a team of threads through the passes over one row.

It expects the type `Team` and the flags `is_live` and `is_leader`, and leaves each result in `fold{number}`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxfuse._codegen.reduce_passes import Pass
from onnxfuse._codegen.text import braced
from onnxfuse._ir.scalar import Scalar
from onnxfuse._lowering.kernel_ir.kernels import ReduceOp, Store
from onnxfuse._symbolic.expression import Dim
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.reduce.config import Schedule
from onnxfuse._targets.cuda.codegen.reduce.state import include, state_of


@dataclass
class RowWriter:
    schedule: Schedule
    folds: Sequence[ReduceOp]
    passes: Sequence[Pass]
    held: dict[Scalar, int]
    length: Dim
    variable: str = "column"  # counts along the row, up to the constant named like it in the plural

    def held_declarations(self) -> list[str]:
        shape = f"[{self.schedule.items}][{self.schedule.width}]"
        return [f"{TYPES[scalar.dtype]} held{number}{shape};" for number, scalar in enumerate(self.held)]

    def elements(self, emitter: ExprEmitter, number: int) -> None:
        """Puts into `block` what a pass does with each element."""
        one = self.passes[number]
        self._bind_folds(emitter)
        registers = {scalar: f"held{place}[item][{emitter.lane}]" for place, scalar in enumerate(self.held)}
        for scalar, computed_in in self.held.items():
            if computed_in < number:
                emitter.bind(scalar, registers[scalar])
        for accumulation in one.accumulations:
            include(emitter, accumulation)
        for scalar, computed_in in self.held.items():
            if computed_in == number:
                emitter.for_each_lane(f"{registers[scalar]} = {emitter.value(scalar)};")
        for store in one.stores:
            emitter.store(store)

    def one_pass(self, number: int, elements: list[str], joining: Sequence[str] = ()) -> list[str]:
        """`joining` runs once the team agrees on its states, and may still change them."""
        accumulations = self.passes[number].accumulations
        states = list(map(state_of, accumulations))
        return [
            *(f"{x.type} {x.name} = {x.start};" for x in states),
            *braced("if (is_live)", self._loop(elements)),
            *(f"{x.name} = Team::combine({x.name}, {x.combiner});" for x in states),
            *joining,
            *(f"const auto fold{x.number} = {state_of(x).result};" for x in accumulations),
        ]

    def row_stores(
        self, emitter: ExprEmitter, stores: Sequence[Store], before: Sequence[str] = ()
    ) -> list[str]:
        self._bind_folds(emitter)
        for store in stores:
            emitter.store(store)
        return braced("if (is_leader)", [*before, *emitter.lines()]) if stores else []

    def _bind_folds(self, emitter: ExprEmitter) -> None:
        for number, fold in enumerate(self.folds):
            emitter.bind(fold.result, f"fold{number}", varying=False)

    def _loop(self, elements: list[str]) -> list[str]:
        team, width, items = self.schedule.team, self.schedule.width, self.schedule.items
        name = self.variable
        if items:
            place = f"const Index {name} = (item * {team} + Team::member()) * {width};"
            ragged = [] if self.length == items * team * width else [f"if ({name} >= {name}s) continue;"]
            return [
                "#pragma unroll",
                *braced(f"for (int item = 0; item < {items}; ++item)", [place, *ragged, *elements]),
            ]
        first, step = "Team::member()", str(team * width)
        if self.schedule.split:
            first, step = f"(Index(blockIdx.y) * {team} + {first})", f"Index(gridDim.y) * {step}"
        return [
            f"#pragma unroll {8 if width == 1 else 4}",
            *braced(f"for (Index {name} = {first} * {width}; {name} < {name}s; {name} += {step})", elements),
        ]
