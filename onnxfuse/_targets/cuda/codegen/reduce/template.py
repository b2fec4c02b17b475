"""The reduction template. A team of threads takes each row through one pass per level of folds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from onnxfuse._codegen.launch import LAST_COUNTER, Choice, GlobalScratch, KernelCall, Sizes
from onnxfuse._codegen.reduce_passes import Accumulation, Pass, held_values, plan_passes
from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Scalar
from onnxfuse._lowering.kernel_ir.kernels import REDUCED, Axes, ReduceKernel, extent_of, spread
from onnxfuse._symbolic.expression import Variable, evaluate
from onnxfuse._targets.cuda.codegen.builder import Function, KernelBuilder, SizeClass, flag
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, declare_sizes
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.reduce import config as reduce_schedule
from onnxfuse._targets.cuda.codegen.reduce.config import Problem
from onnxfuse._targets.cuda.codegen.reduce.rows import RowWriter
from onnxfuse._targets.cuda.codegen.reduce.staging import StagedReads
from onnxfuse._targets.cuda.codegen.reduce.state import JointState, state_of
from onnxfuse._targets.cuda.codegen.template import Template, ceil_div

_MOMENTS = 3  # values in the largest running state


class ReduceTemplate(Template[ReduceKernel]):
    def calls(self, sizes: Sizes, choice: Choice | None = None) -> list[KernelCall]:
        kernel, size_class = self.kernel, self.size_class(sizes)
        problem = self._problem(size_class, sizes)
        schedule, splits = reduce_schedule.choose(problem, self.arch)
        passes, held = (self._held_passes, self._held) if schedule.items else (self._streamed_passes, {})
        workspaces = {
            f"{name}{number}": problem.rows * count * byte_size(fold.value.dtype)
            for number, fold in enumerate(kernel.reductions)
            for name, count in (("partials", _MOMENTS * splits), ("results", 1))
        }
        grid, numbers = (ceil_div(problem.rows, schedule.rows), splits, 1), range(len(passes))
        workspaces["state_bytes"] = grid[0] * splits * JointState(passes[-1].totals).nbytes
        rows, calls = RowWriter(schedule, kernel.reductions, passes, held, extent_of(kernel.columns)), []
        staged = self.cached((size_class, schedule), lambda: StagedReads(self, size_class, schedule, passes))
        for chosen in [[number] for number in numbers] if schedule.split else [numbers]:
            writer = _Writer(kernel, rows, chosen, staged)
            function = self.function(size_class, (schedule, *chosen), writer.write)
            words = schedule.words(splits)
            calls.append(function.call(sizes, words, grid, schedule.threads, staged.nbytes, workspaces))
        return calls

    def _problem(self, size_class: SizeClass, sizes: Sizes) -> Problem:
        rows, columns = extent_of(self.kernel.rows), extent_of(self.kernel.columns)
        across, width = self.cached(size_class, lambda: self._access(size_class))
        return Problem(
            rows=evaluate(rows, sizes),
            columns=evaluate(columns, sizes),
            rows_are_static=isinstance(rows, int),
            columns_are_static=isinstance(columns, int),
            across=across,
            width=width,
            # A double counts four times over: twice for its width, and again for what its math needs.
            held_registers=sum(ceil_div(byte_size(scalar.dtype), 4) ** 2 for scalar in self._held),
        )

    def _access(self, size_class: SizeClass) -> tuple[bool, int]:
        """Whether rows lie side by side in memory, and if not, the vector width along a row."""
        kernel = self.kernel
        reads = self.reads_in(fold.value for fold in kernel.reductions)
        reads = [x for x in reads if x.variables.issuperset(kernel.columns)]

        def count_along(axes: Axes) -> int:
            return sum(self.runs_along(size_class, x, axes[-1]) for x in reads)

        if kernel.rows and count_along(kernel.rows) > count_along(kernel.columns):
            return True, 1
        width = min(self.widest(x.tensor for x in reads), 8)
        return False, self.dividing_width(size_class, extent_of(kernel.columns), width)

    @cached_property
    def _held_passes(self) -> list[Pass]:
        return self._passes(one_pass_variance=False)

    @cached_property
    def _streamed_passes(self) -> list[Pass]:
        return self._passes(one_pass_variance=True)

    def _passes(self, one_pass_variance: bool) -> list[Pass]:
        kernel = self.kernel
        passes = plan_passes(kernel.reductions, kernel.element_stores, one_pass_variance)
        # In a pass that folds no row, since blocks that share a row leave such a pass early.
        if kernel.totals and passes[-1].accumulations:
            passes.append(Pass())
        passes[-1].totals = [Accumulation(x, number, x.value) for number, x in enumerate(kernel.totals)]
        return passes

    @cached_property
    def _held(self) -> dict[Scalar, int]:
        supplied, columns = set(self.kernel.supplied), self.kernel.columns
        return held_values(self._held_passes, supplied, lambda x: not x.variables.isdisjoint(columns))


def _saved_result(builder: KernelBuilder, accumulation: Accumulation) -> str:
    """Where a split reduction leaves a row's result for the next launch."""
    return builder.workspace(f"results{accumulation.number}", TYPES[accumulation.term.dtype]) + "[row]"


@dataclass
class _Writer:
    kernel: ReduceKernel
    rows: RowWriter
    chosen: Sequence[int]  # the passes of this launch
    staged: StagedReads

    @property
    def kind(self) -> str:
        return "split_reduce" if self.rows.schedule.split else "reduce"

    def write(self, builder: KernelBuilder) -> Function:
        kernel, schedule, passes = self.kernel, self.rows.schedule, self.rows.passes
        body = [
            f"using Team = Teams<{schedule.team}, {schedule.rows}, {flag(schedule.across)}>;",
            *declare_sizes(builder, {"rows": extent_of(kernel.rows), "columns": extent_of(kernel.columns)}),
            "// A team past the last row does no work, but still meets every barrier.",
            f"const bool is_live = Index(blockIdx.x) * {schedule.rows} + Team::row() < rows;",
            f"const Index row = is_live ? Index(blockIdx.x) * {schedule.rows} + Team::row() : rows - 1;",
            "const bool is_leader = is_live && Team::member() == 0;",
            *self.rows.held_declarations(),
            *self.staged.copies(self._block(builder, schedule.width)),
        ]
        for earlier in passes[: self.chosen[0]]:
            body += [
                f"const auto fold{x.number} = {_saved_result(builder, x)};" for x in earlier.accumulations
            ]
        last_folding = max(number for number, one in enumerate(passes) if one.accumulations)
        for number in self.chosen:
            body += ["", *self.staged.waiting(number), *self._pass(builder, number)]
            if number == last_folding:
                body += self.rows.row_stores(self._block(builder, 1), kernel.row_stores)
        # Unless told how many blocks must fit, ptxas spills to fit more.
        bounds = f"{schedule.threads}, {1 if schedule.items else 2}"
        return builder.finish(self.kind, ["reduce/reduce", *self.staged.headers], bounds, body)

    def _block(self, builder: KernelBuilder, width: int) -> ExprEmitter:
        kernel = self.kernel
        row, column = Variable("row", extent_of(kernel.rows)), Variable("column", extent_of(kernel.columns))
        coordinates = spread(row.expr, kernel.rows) | spread(column.expr, kernel.columns)
        return ExprEmitter(builder, coordinates, column, width)

    def _pass(self, builder: KernelBuilder, number: int) -> list[str]:
        one, schedule = self.rows.passes[number], self.rows.schedule
        emitter, totals = self._block(builder, schedule.width), JointState(one.totals)
        self.staged.bind(emitter, number)
        self.rows.elements(emitter, number)
        totals.include(emitter)
        is_joined = schedule.split and bool(one.accumulations)
        joining = self._join_splits(builder, one.accumulations) if is_joined else []
        lines = self.rows.one_pass(number, emitter.lines(), joining)
        if is_joined and number + 1 < len(self.rows.passes):
            lines += [
                f"if (is_leader) {_saved_result(builder, x)} = fold{x.number};" for x in one.accumulations
            ]
        if one.totals:
            lines = [
                *totals.declarations(builder),
                "State state = start;",
                *lines,
                *self._totals(builder, totals),
            ]
        return lines

    def _join_splits(self, builder: KernelBuilder, accumulations: Sequence[Accumulation]) -> list[str]:
        leaving, gathering = [], []
        for accumulation in accumulations:
            state = state_of(accumulation)
            row = builder.workspace(f"partials{accumulation.number}", state.type) + " + row * gridDim.y"
            leaving.append(f"if (is_leader) ({row})[blockIdx.y] = {state.name};")
            # An idle team's last row is in this block too, so its partials are complete.
            gathering.append(
                f"{state.name} = Team::gather({row}, gridDim.y, {state.start}, {state.combiner});"
            )
        counter = f"{builder.shared(GlobalScratch.COUNTERS)} + blockIdx.x"
        return [*leaving, f"if (!arrives_last({counter}, gridDim.y)) return;", *gathering]

    def _totals(self, builder: KernelBuilder, totals: JointState) -> list[str]:
        emitter, counter = (
            ExprEmitter(builder, {}),
            f"{builder.shared(GlobalScratch.COUNTERS)} + {LAST_COUNTER}",
        )
        totals.bind_results(emitter)
        for store in self.kernel.stores_of(REDUCED):
            emitter.store(store)
        return [
            f"using Everyone = Teams<{self.rows.schedule.threads}, 1, false>;",
            "state = Everyone::combine(state, combined);",
            "if (threadIdx.x == 0) states[blockIdx.x * gridDim.y + blockIdx.y] = state;",
            f"if (!arrives_last({counter}, gridDim.x * gridDim.y)) return;",
            "state = Everyone::gather(states, gridDim.x * gridDim.y, start, combined);",
            *braced("if (threadIdx.x == 0)", emitter.lines()),
        ]
