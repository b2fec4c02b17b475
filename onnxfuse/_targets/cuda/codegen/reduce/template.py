"""The reduction template. A thread group makes one pass over its row per level of dependent reductions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Schedule
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._codegen.reduce_passes import Accumulation, Pass, plan_passes, reused_values
from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Scalar
from onnxfuse._lowering.kernel_ir.kernels import REDUCED, Axes, ReduceKernel, extent_of, unflatten_axes
from onnxfuse._plan_ir.host_expr import HostExpr, Sizes, ceil_div, host
from onnxfuse._plan_ir.launches import (
    LAST_COUNTER,
    GlobalScratch,
    Variant,
)
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.expression import Variable
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass, flag
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, declare_sizes
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.reduce import config as reduce_config
from onnxfuse._targets.cuda.codegen.reduce.config import ReduceConfig, ReduceProblem
from onnxfuse._targets.cuda.codegen.reduce.rows import RowEmitter, row_latency_nanoseconds
from onnxfuse._targets.cuda.codegen.reduce.staging import StagedReads
from onnxfuse._targets.cuda.codegen.reduce.state import JointState, state_of
from onnxfuse._targets.cuda.codegen.template import Template

_MOMENTS = 3  # values in the largest state, Welford's


class _Key(NamedTuple):
    size_class: SizeClass
    config: ReduceConfig
    splits: HostExpr


class ReduceTemplate(Template[ReduceKernel, _Key]):
    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> _Key:
        size_class = self.size_class(sizes)
        return _Key(size_class, *reduce_config.choose(self._problem(size_class), self.arch, sizes))

    def generate(self, key: _Key) -> Variant:
        kernel, (size_class, config, splits) = self.kernel, key
        passes = self._persistent_passes if config.items else self._looped_passes
        rows = host(extent_of(kernel.rows))
        blocks, numbers = ceil_div(rows, config.rows), range(len(passes))
        scratch = {
            f"{name}{number}": rows * count * byte_size(reduction.value.dtype)
            for number, reduction in enumerate(kernel.reductions)
            for name, count in (("partials", _MOMENTS * splits), ("results", 1))
        }
        scratch["state_bytes"] = blocks * splits * JointState(passes[-1].totals).nbytes
        emitter = RowEmitter(
            config=config,
            reductions=kernel.reductions,
            passes=passes,
            persistent=self._persistent if config.items else {},
            length=extent_of(kernel.columns),
        )
        staged, launches = StagedReads(self, size_class, config, passes), []
        for chosen in [[number] for number in numbers] if config.split else [numbers]:
            write = _LaunchEmitter(kernel=kernel, rows=emitter, chosen=chosen, staged=staged).write
            launches.append(
                self.function(size_class, (config, *chosen), write).launch(
                    config.words(splits),
                    blocks,
                    splits=splits,
                    threads=config.threads,
                    shared_bytes=staged.nbytes,
                )
            )
        return Variant.of(launches, scratch)

    def compute_nanoseconds(self, sizes: Sizes) -> float:
        return super().compute_nanoseconds(sizes) + row_latency_nanoseconds(self._persistent_passes)

    def _problem(self, size_class: SizeClass) -> ReduceProblem:
        across_rows, width = self.cached(size_class, lambda: self._access(size_class))
        return ReduceProblem(
            rows=host(extent_of(self.kernel.rows)),
            columns=host(extent_of(self.kernel.columns)),
            across_rows=across_rows,
            width=width,
            # A double counts as four: twice for its width, and twice for the registers its math needs.
            persistent_registers=sum(
                ceil_div(byte_size(scalar.dtype), 4) ** 2 for scalar in self._persistent
            ),
        )

    def _access(self, size_class: SizeClass) -> tuple[bool, int]:
        """Whether rows are adjacent in memory and, if not, the vector width along a row."""
        kernel = self.kernel
        reads = self.reads_in(reduction.value for reduction in kernel.reductions)
        reads = [x for x in reads if x.variables.issuperset(kernel.columns)]

        def count_along(axes: Axes) -> int:
            return sum(self.has_unit_stride(size_class, x, axes[-1]) for x in reads)

        if kernel.rows and count_along(kernel.rows) > count_along(kernel.columns):
            return True, 1
        width = min(self.max_vector_width(x.tensor for x in reads), 8)
        return False, self.dividing_width(size_class, extent_of(kernel.columns), width)

    @cached_property
    def _persistent_passes(self) -> list[Pass]:
        return self._passes(one_pass_variance=False)

    @cached_property
    def _looped_passes(self) -> list[Pass]:
        return self._passes(one_pass_variance=True)

    def _passes(self, one_pass_variance: bool) -> list[Pass]:
        kernel = self.kernel
        passes = plan_passes(kernel.reductions, kernel.element_stores, one_pass_variance)
        # Totals need a pass with no row reduction, since all but one of a split row's blocks exit in those.
        if kernel.totals and passes[-1].accumulations:
            passes.append(Pass())
        passes[-1].totals = [Accumulation(x, number, x.value) for number, x in enumerate(kernel.totals)]
        return passes

    @cached_property
    def _persistent(self) -> dict[Scalar, int]:
        supplied, columns = set(self.kernel.supplied), self.kernel.columns
        return reused_values(self._persistent_passes, supplied, lambda x: not x.variables.isdisjoint(columns))


def _saved_result(builder: KernelBuilder, accumulation: Accumulation) -> str:
    """Where a split reduction stores a row's result for the next launch."""
    return builder.scratch(f"results{accumulation.number}", TYPES[accumulation.value.dtype]) + "[row]"


@dataclass
class _LaunchEmitter:
    kernel: ReduceKernel
    rows: RowEmitter
    chosen: Sequence[int]  # the passes of this launch
    staged: StagedReads

    @property
    def kind(self) -> str:
        return "split_reduce" if self.rows.config.split else "reduce"

    def write(self, builder: KernelBuilder) -> KernelFunction:
        kernel, config, passes = self.kernel, self.rows.config, self.rows.passes
        builder.include("reduce/reduce")
        shape = f"{config.threads_per_row}, {config.rows}, {flag(config.across_rows)}"
        body = [
            f"using Group = ThreadGroup<{shape}>;",
            *declare_sizes(builder, {"rows": extent_of(kernel.rows), "columns": extent_of(kernel.columns)}),
            "// A group past the last row does no work, but still meets every barrier.",
            f"const bool is_active = Index(blockIdx.x) * {config.rows} + Group::row() < rows;",
            f"const Index row = is_active ? Index(blockIdx.x) * {config.rows} + Group::row() : rows - 1;",
            "const bool is_leader = is_active && Group::thread_rank() == 0;",
            *self.rows.register_declarations(),
            *self.staged.copies(self._emitter(builder, config.width)),
        ]
        for earlier in passes[: self.chosen[0]]:
            body += [
                f"const auto reduced{x.number} = {_saved_result(builder, x)};" for x in earlier.accumulations
            ]
        last_reducing = max(number for number, one in enumerate(passes) if one.accumulations)
        for number in self.chosen:
            body += ["", *self.staged.wait_before(number), *self._pass(builder, number)]
            if number == last_reducing:
                body += self.rows.row_stores(self._emitter(builder, 1), kernel.row_stores)
        # Unless told how many blocks must fit, ptxas spills to fit more.
        bounds = f"{config.threads}, {1 if config.items else 2}"
        return builder.finish(self.kind, bounds, body)

    def _emitter(self, builder: KernelBuilder, width: int) -> ExprEmitter:
        kernel = self.kernel
        row, column = Variable("row", extent_of(kernel.rows)), Variable("column", extent_of(kernel.columns))
        coordinates = unflatten_axes(row.expr, kernel.rows) | unflatten_axes(column.expr, kernel.columns)
        return ExprEmitter(builder, coordinates, column, width)

    def _pass(self, builder: KernelBuilder, number: int) -> list[str]:
        one, config = self.rows.passes[number], self.rows.config
        emitter, totals = self._emitter(builder, config.width), JointState(one.totals)
        self.staged.bind(emitter, number)
        self.rows.elements(emitter, number)
        totals.accumulate(emitter)
        needs_fixup = config.split and bool(one.accumulations)
        fixup = self._split_fixup(builder, one.accumulations) if needs_fixup else []
        lines = self.rows.one_pass(number, emitter.lines(), fixup)
        if needs_fixup and number + 1 < len(self.rows.passes):
            lines += [
                f"if (is_leader) {_saved_result(builder, x)} = reduced{x.number};" for x in one.accumulations
            ]
        if one.totals:
            lines = [
                *totals.declarations(builder),
                "State state = identity;",
                *lines,
                *self._totals(builder, totals),
            ]
        return lines

    def _split_fixup(self, builder: KernelBuilder, accumulations: Sequence[Accumulation]) -> list[str]:
        writing, reducing = [], []
        for accumulation in accumulations:
            state = state_of(accumulation)
            row = builder.scratch(f"partials{accumulation.number}", state.type) + " + row * gridDim.y"
            writing.append(f"if (is_leader) ({row})[blockIdx.y] = {state.name};")
            # An idle group reads the last row's partials, which are complete as that row is in this block.
            arguments = f"{row}, gridDim.y, {state.identity}, {state.combiner}"
            reducing.append(f"{state.name} = Group::reduce_partials({arguments});")
        counter = f"{builder.global_scratch(GlobalScratch.COUNTERS)} + blockIdx.x"
        return [*writing, f"if (!is_last_block({counter}, gridDim.y)) return;", *reducing]

    def _totals(self, builder: KernelBuilder, totals: JointState) -> list[str]:
        emitter = ExprEmitter(builder, {})
        counter = f"{builder.global_scratch(GlobalScratch.COUNTERS)} + {LAST_COUNTER}"
        totals.bind_results(emitter)
        for store in self.kernel.stores_of(REDUCED):
            emitter.store(store)
        return [
            f"using WholeBlock = ThreadGroup<{self.rows.config.threads}, 1, false>;",
            "state = WholeBlock::all_reduce(state, combine_op);",
            "if (threadIdx.x == 0) states[blockIdx.x * gridDim.y + blockIdx.y] = state;",
            f"if (!is_last_block({counter}, gridDim.x * gridDim.y)) return;",
            "state = WholeBlock::reduce_partials(states, gridDim.x * gridDim.y, identity, combine_op);",
            *braced("if (threadIdx.x == 0)", emitter.lines()),
        ]
