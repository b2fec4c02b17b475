"""The reduction template. A team of threads takes each row through one pass per level of folds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from onnxfuse._codegen.cuda import reduce_schedule
from onnxfuse._codegen.cuda.block import Block, declare_sizes, spread
from onnxfuse._codegen.cuda.reduce_passes import Accumulation, Pass, held_values, plan_passes
from onnxfuse._codegen.cuda.reduce_schedule import Problem, Schedule
from onnxfuse._codegen.cuda.source import Function, SizeClass, Source, braced, flag
from onnxfuse._codegen.cuda.spelling import TYPES, literal
from onnxfuse._codegen.cuda.template import Template, ceil_div
from onnxfuse._codegen.launch import KernelCall, Shared, Sizes, Workspace
from onnxfuse._lowering.kernels import Axes, ReduceKernel, extent_of
from onnxfuse._ops.dtypes import byte_size
from onnxfuse._ops.scalar import Scalar
from onnxfuse._ops.tensor import identity_of
from onnxfuse._symbolic.expression import Variable, evaluate

_COMBINERS = {"add": "Sum", "mul": "Product", "max": "Largest", "min": "Smallest"}
_MOMENTS = 3  # values in the largest running state


class ReduceTemplate(Template[ReduceKernel]):
    def calls(self, sizes: Sizes) -> list[KernelCall]:
        kernel, size_class = self.kernel, self.size_class(sizes)
        problem = self._problem(size_class, sizes)
        schedule, splits = reduce_schedule.choose(problem, self.target)
        passes, held = (self._held_passes, self._held) if schedule.items else (self._streamed_passes, {})
        workspaces = {
            f"{name}{number}": Workspace(problem.rows * count * byte_size(fold.value.dtype))
            for number, fold in enumerate(kernel.folds)
            for name, count in (("partials", _MOMENTS * splits), ("results", 1))
        }
        grid, numbers = (ceil_div(problem.rows, schedule.rows), splits, 1), range(len(passes))
        calls = []
        for chosen in [[number] for number in numbers] if schedule.split else [numbers]:
            writer = _Writer(kernel, schedule, passes, chosen, held)
            function = self.function(size_class, (schedule, *chosen), writer.write)
            words, arguments = schedule.words(splits), function.arguments(sizes, workspaces)
            calls.append(KernelCall(function.code, words, grid, schedule.threads, 0, arguments, writer.kind))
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
        reads = self.reads_in(fold.value for fold in kernel.folds)
        reads = [x for x in reads if x.variables.issuperset(kernel.columns)]

        def count_along(axes: Axes) -> int:
            return sum(self.runs_along(size_class, x, axes[-1]) for x in reads)

        if kernel.rows and count_along(kernel.rows) > count_along(kernel.columns):
            return True, 1
        width = min(self.widest(x.tensor for x in reads), 8)
        return False, self.dividing_width(size_class, extent_of(kernel.columns), width)

    @cached_property
    def _held_passes(self) -> list[Pass]:
        return plan_passes(self.kernel, one_pass_variance=False)

    @cached_property
    def _streamed_passes(self) -> list[Pass]:
        return plan_passes(self.kernel, one_pass_variance=True)

    @cached_property
    def _held(self) -> dict[Scalar, int]:
        return held_values(self.kernel, self._held_passes)


class _State(NamedTuple):
    """A fold's running state, in CUDA."""

    name: str
    type: str
    start: str
    combiner: str


def _state_of(accumulation: Accumulation) -> _State:
    fold, name = accumulation.fold, f"part{accumulation.number}"
    element = TYPES[fold.value.dtype]
    if accumulation.is_welford:
        return _State(name, f"Moments<{element}>", f"Moments<{element}>{{}}", "Pooled()")
    start = literal(identity_of(fold.combine, fold.value.dtype))
    return _State(name, element, start, f"{_COMBINERS[fold.combine]}()")


def _saved_result(source: Source, accumulation: Accumulation) -> str:
    """Where a split reduction leaves a row's result for the next launch."""
    return source.workspace(f"results{accumulation.number}", TYPES[accumulation.term.dtype]) + "[row]"


@dataclass
class _Writer:
    kernel: ReduceKernel
    schedule: Schedule
    passes: list[Pass]
    chosen: Sequence[int]  # the passes of this launch
    held: dict[Scalar, int]

    @property
    def kind(self) -> str:
        return "split_reduce" if self.schedule.split else "reduce"

    def write(self, source: Source) -> Function:
        kernel, schedule = self.kernel, self.schedule
        body = [
            f"using Team = Teams<{schedule.team}, {schedule.rows}, {flag(schedule.across)}>;",
            *declare_sizes(source, {"rows": extent_of(kernel.rows), "columns": extent_of(kernel.columns)}),
            "// A team past the last row does no work, but still meets every barrier.",
            f"const bool is_live = Index(blockIdx.x) * {schedule.rows} + Team::row() < rows;",
            f"const Index row = is_live ? Index(blockIdx.x) * {schedule.rows} + Team::row() : rows - 1;",
            "const bool is_leader = is_live && Team::member() == 0;",
        ]
        for number, scalar in enumerate(self.held):
            body.append(f"{TYPES[scalar.dtype]} held{number}[{schedule.items}][{schedule.width}];")
        for earlier in self.passes[: self.chosen[0]]:
            body += [
                f"const auto fold{x.number} = {_saved_result(source, x)};" for x in earlier.accumulations
            ]
        last_folding = max(number for number, one in enumerate(self.passes) if one.accumulations)
        for number in self.chosen:
            body += ["", *self._pass(source, number)]
            if number == last_folding:
                body += self._row_stores(source)
        # Unless told how many blocks must fit, ptxas spills to fit more.
        bounds = f"{schedule.threads}, {1 if schedule.items else 2}"
        return source.finish(self.kind, ["reduce"], bounds, body)

    def _block(self, source: Source, width: int) -> Block:
        kernel = self.kernel
        row, column = Variable("row", extent_of(kernel.rows)), Variable("column", extent_of(kernel.columns))
        block = Block(
            source, spread(row.expr, kernel.rows) | spread(column.expr, kernel.columns), column, width
        )
        for number, fold in enumerate(kernel.folds):
            block.bind(fold.result, f"fold{number}", varying=False)
        return block

    def _pass(self, source: Source, number: int) -> list[str]:
        accumulations = self.passes[number].accumulations
        states = list(map(_state_of, accumulations))
        lines = [f"{x.type} {x.name} = {x.start};" for x in states]
        lines += braced("if (is_live)", self._loop(self._elements(source, number)))
        lines += [f"{x.name} = Team::combine({x.name}, {x.combiner});" for x in states]
        if self.schedule.split and accumulations:
            lines += self._join_splits(source, accumulations)
        for x, state in zip(accumulations, states, strict=True):
            lines.append(f"const auto fold{x.number} = {state.name}{'.squares' if x.is_welford else ''};")
            if self.schedule.split and number + 1 < len(self.passes):
                lines.append(f"if (is_leader) {_saved_result(source, x)} = fold{x.number};")
        return lines

    def _join_splits(self, source: Source, accumulations: Sequence[Accumulation]) -> list[str]:
        leaving, gathering = [], []
        for accumulation in accumulations:
            state = _state_of(accumulation)
            row = source.workspace(f"partials{accumulation.number}", state.type) + " + row * gridDim.y"
            leaving.append(f"if (is_leader) ({row})[blockIdx.y] = {state.name};")
            # An idle team's last row is in this block too, so its partials are complete.
            gathering.append(f"{state.name} = Team::gather({row}, {state.start}, {state.combiner});")
        counter = f"{source.shared(Shared.COUNTERS)} + blockIdx.x"
        return [*leaving, f"if (!arrives_last({counter}, gridDim.y)) return;", *gathering]

    def _elements(self, source: Source, number: int) -> list[str]:
        one, block = self.passes[number], self._block(source, self.schedule.width)
        registers = {scalar: f"held{place}[item][{block.lane}]" for place, scalar in enumerate(self.held)}
        for scalar, computed_in in self.held.items():
            if computed_in < number:
                block.bind(scalar, registers[scalar])
        for accumulation in one.accumulations:
            state, term = _state_of(accumulation), block.value(accumulation.term)
            if accumulation.is_welford:
                block.for_each_lane(f"{state.name}.include({term});")
            else:
                block.for_each_lane(f"{state.name} = {state.combiner}({state.name}, {term});")
        for scalar, computed_in in self.held.items():
            if computed_in == number:
                block.for_each_lane(f"{registers[scalar]} = {block.value(scalar)};")
        for store in one.stores:
            block.store(store)
        return block.lines()

    def _loop(self, elements: list[str]) -> list[str]:
        team, width, items = self.schedule.team, self.schedule.width, self.schedule.items
        if items:
            column = f"const Index column = (item * {team} + Team::member()) * {width};"
            ragged = (
                []
                if extent_of(self.kernel.columns) == items * team * width
                else ["if (column >= columns) continue;"]
            )
            return [
                "#pragma unroll",
                *braced(f"for (int item = 0; item < {items}; ++item)", [column, *ragged, *elements]),
            ]
        first, step = "Team::member()", str(team * width)
        if self.schedule.split:
            first, step = f"(Index(blockIdx.y) * {team} + {first})", f"Index(gridDim.y) * {step}"
        return [
            f"#pragma unroll {8 if width == 1 else 4}",
            *braced(f"for (Index column = {first} * {width}; column < columns; column += {step})", elements),
        ]

    def _row_stores(self, source: Source) -> list[str]:
        block = self._block(source, 1)
        for store in filter(self.kernel.is_per_row, self.kernel.stores):
            block.store(store)
        return braced("if (is_leader)", block.lines()) if block.lines() else []
