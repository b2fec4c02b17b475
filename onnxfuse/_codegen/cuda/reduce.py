"""The reduction template. A team of threads takes each row through one pass per level of folds.

A row that fits is *held*: read once and kept in registers between passes. A longer one is
*streamed* from memory in each pass. If such rows are too few to fill the GPU they are *split*:
each pass is a launch in which blocks share a row and the last to finish combines their parts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from onnxfuse._codegen.cuda.block import Block, declare_sizes, spread
from onnxfuse._codegen.cuda.source import Function, SizeClass, Source, braced, flag
from onnxfuse._codegen.cuda.spelling import TYPES, literal
from onnxfuse._codegen.cuda.template import Template, ceil_div, power_of_two_above
from onnxfuse._codegen.launch import KernelCall, Shared, Sizes, Workspace
from onnxfuse._lowering.kernels import Fold, ReduceKernel, Store, extent_of
from onnxfuse._ops.dtypes import byte_size
from onnxfuse._ops.scalar import Constant, Scalar, walk
from onnxfuse._ops.tensor import identity_of
from onnxfuse._symbolic.expression import Variable, evaluate

_COMBINERS = {"add": "Sum", "mul": "Product", "max": "Largest", "min": "Smallest"}
_MOST_HELD_ELEMENTS, _MOST_HELD_REGISTERS = 32, 64  # per thread
_LARGEST_TEAM, _ACROSS_THREADS = 512, 256
_BLOCKS_PER_MULTIPROCESSOR = 4  # what it takes to keep the memory busy


@dataclass(frozen=True)
class Schedule:
    team: int
    rows: int  # per block
    across: bool  # neighbouring threads take neighbouring rows
    width: int
    items: int = 0  # vectors that each thread holds; 0 if rows are streamed
    split: bool = False


@dataclass
class _Pass:
    folds: list[Fold]
    stores: list[Store]
    one_pass_variance: bool

    def is_welford(self, fold: Fold) -> bool:
        return self.one_pass_variance and fold.variance_of is not None

    def term(self, fold: Fold) -> Scalar:
        return fold.variance_of if self.one_pass_variance and fold.variance_of else fold.value

    @property
    def roots(self) -> list[Scalar]:
        return [*map(self.term, self.folds), *(store.value for store in self.stores)]


class ReduceTemplate(Template[ReduceKernel]):
    def calls(self, sizes: Sizes) -> list[KernelCall]:
        size_class = self.size_class(sizes)
        rows, columns = (evaluate(extent_of(axes), sizes) for axes in (self.kernel.rows, self.kernel.columns))
        schedule, splits = self._schedule(size_class, rows, columns)
        grid, threads = (ceil_div(rows, schedule.rows), splits, 1), schedule.team * schedule.rows
        passes = self._passes(one_pass_variance=not schedule.items)
        workspaces = {
            f"{name}{number}": Workspace(rows * count * byte_size(fold.value.dtype))
            for number, fold in enumerate(self.kernel.folds)
            for name, count in (("partials", 3 * splits), ("results", 1))
        }
        mode = (
            "held in registers"
            if schedule.items
            else f"split over {splits} blocks"
            if schedule.split
            else "streamed"
        )
        words = f"{schedule.team} threads per row, {mode}"
        calls = []
        for chosen in [[number] for number in range(len(passes))] if schedule.split else [range(len(passes))]:
            writer = _Writer(self.kernel, schedule, passes, chosen, self._held if schedule.items else {})
            function = self.function(size_class, (schedule, *chosen), writer.write)
            calls.append(
                KernelCall(
                    function.code, words, grid, threads, 0, function.arguments(sizes, workspaces), writer.kind
                )
            )
        return calls

    def _schedule(self, size_class: SizeClass, rows: int, columns: int) -> tuple[Schedule, int]:
        across, width = self.cached(size_class, lambda: self._access(size_class))
        vectors = columns // width
        if not isinstance(extent_of(self.kernel.columns), int):
            vectors = max(power_of_two_above(vectors), 32)
        # A double counts four times over: twice for its width, and again for what its math needs.
        registers = sum(ceil_div(byte_size(scalar.dtype), 4) ** 2 for scalar in self._held)
        most_items = max(min(_MOST_HELD_ELEMENTS, _MOST_HELD_REGISTERS // max(registers, 1)) // width, 1)
        if across:
            block_rows = (
                min(power_of_two_above(rows), 32) if isinstance(extent_of(self.kernel.rows), int) else 32
            )
            team = max(min(power_of_two_above(vectors), _ACROSS_THREADS // block_rows), 32 // block_rows)
        else:
            # Few loads per thread keep the latency low; the largest team takes more if it must.
            team = max(
                power_of_two_above(ceil_div(vectors, min(most_items, 4))),
                min(power_of_two_above(vectors), 32),
            )
            team = min(team, _LARGEST_TEAM)
            block_rows = max(128 // team, 1)
        if (items := ceil_div(vectors, team)) <= most_items:
            return Schedule(team, block_rows, across, width, items), 1

        if not across:
            team, block_rows = _LARGEST_TEAM, 1
        wanted = _BLOCKS_PER_MULTIPROCESSOR * self.target.multiprocessors // ceil_div(rows, block_rows)
        splits = max(min(wanted, columns // (team * width * 4)), 1)
        return Schedule(team, block_rows, across, width, split=splits > 1), splits

    def _access(self, size_class: SizeClass) -> tuple[bool, int]:
        """Whether rows lie side by side in memory, and if not, the vector width along a row."""
        kernel = self.kernel
        reads = [
            x
            for x in self.reads_in(fold.value for fold in kernel.folds)
            if set(kernel.columns) <= x.variables
        ]

        def count_along(axes: Sequence[Variable]) -> int:
            probe = self.probe(size_class, {}, axes[-1], 2)
            return sum(probe.lanes.step(probe.offset(x.tensor, x.index)) == 1 for x in reads)

        if kernel.rows and count_along(kernel.rows) > count_along(kernel.columns):
            return True, 1
        return False, self.dividing_width(
            size_class, extent_of(kernel.columns), min(self.widest(x.tensor for x in reads), 8)
        )

    def _passes(self, one_pass_variance: bool) -> list[_Pass]:
        def make() -> list[_Pass]:
            passes: list[_Pass] = []
            after: dict[Scalar, int] = {}  # the first pass that may use each result

            def pass_for(root: Scalar) -> int:
                level = max((after.get(x, 0) for x in walk([root], after.__contains__)), default=0)
                passes.extend(_Pass([], [], one_pass_variance) for _ in range(level + 1 - len(passes)))
                return level

            for fold in self.kernel.folds:
                level = pass_for(_Pass([], [], one_pass_variance).term(fold))
                passes[level].folds.append(fold)
                after[fold.result] = level + 1
            for store in self.kernel.stores:
                if not self.kernel.is_per_row(store):
                    level = pass_for(store.value)
                    passes[level].stores.append(store)
            return passes

        return self.cached(("passes", one_pass_variance), make)

    @cached_property
    def _held(self) -> dict[Scalar, int]:
        """The values that a later pass needs again, and the pass that first computes each."""
        supplied, columns = set(self.kernel.supplied), set(self.kernel.columns)
        computed: dict[Scalar, int] = {}
        held: dict[Scalar, int] = {}
        for number, one in enumerate(self._passes(one_pass_variance=False)):
            for scalar in list(walk(one.roots, lambda x: x in supplied or x in computed)):
                if scalar in computed:
                    held[scalar] = computed[scalar]
                elif not isinstance(scalar, Constant) and not columns.isdisjoint(scalar.variables):
                    computed[scalar] = number
        return held


@dataclass
class _Writer:
    kernel: ReduceKernel
    schedule: Schedule
    passes: list[_Pass]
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
        for fold in (fold for one in self.passes[: self.chosen[0]] for fold in one.folds):
            body.append(f"const auto {self._name(fold)} = {self._results(source, fold)}[row];")
        last_folding = max(number for number, one in enumerate(self.passes) if one.folds)
        for number in self.chosen:
            body += ["", *self._pass(source, number)]
            if number == last_folding:
                body += self._row_stores(source)
        # Unless told how many blocks must fit, ptxas spills to fit more.
        bounds = f"{schedule.team * schedule.rows}, {1 if schedule.items else 2}"
        return source.finish(self.kind, ["reduce"], bounds, body)

    def _name(self, fold: Fold, prefix: str = "fold") -> str:
        return f"{prefix}{self.kernel.folds.index(fold)}"

    def _results(self, source: Source, fold: Fold) -> str:
        return source.workspace(self._name(fold, "results"), TYPES[fold.value.dtype])

    def _block(self, source: Source, width: int) -> Block:
        kernel = self.kernel
        row, column = Variable("row", extent_of(kernel.rows)), Variable("column", extent_of(kernel.columns))
        block = Block(
            source, spread(row.expr, kernel.rows) | spread(column.expr, kernel.columns), column, width
        )
        for fold in kernel.folds:
            block.bind(fold.result, self._name(fold), varying=False)
        return block

    def _pass(self, source: Source, number: int) -> list[str]:
        one = self.passes[number]
        states = [self._state(one, fold) for fold in one.folds]
        lines = [f"{type_name} {name} = {start};" for name, type_name, start, _ in states]
        loop = self._loop(self._elements(source, number))
        lines += braced("if (is_live)", loop)
        lines += [f"{name} = Team::combine({name}, {combiner}());" for name, _, _, combiner in states]
        if self.schedule.split and states:
            partials = [
                source.workspace(self._name(fold, "partials"), state[1]) + " + row * gridDim.y"
                for fold, state in zip(one.folds, states, strict=True)
            ]
            pairs = list(zip(partials, states, strict=True))
            lines += [f"if (is_leader) ({row})[blockIdx.y] = {name};" for row, (name, *_) in pairs]
            lines.append(
                f"if (!arrives_last({source.shared(Shared.COUNTERS)} + blockIdx.x, gridDim.y)) return;"
            )
            # An idle team's last row is in this block too, so its partials are complete.
            lines += [
                f"{name} = Team::gather({row}, {start}, {combiner}());"
                for row, (name, _, start, combiner) in pairs
            ]
        for fold, (name, *_) in zip(one.folds, states, strict=True):
            lines.append(
                f"const auto {self._name(fold)} = {name}{'.squares' if one.is_welford(fold) else ''};"
            )
            if self.schedule.split and number + 1 < len(self.passes):
                lines.append(f"if (is_leader) {self._results(source, fold)}[row] = {self._name(fold)};")
        return lines

    def _state(self, one: _Pass, fold: Fold) -> tuple[str, str, str, str]:
        """The name, type, starting value and combiner of a fold's running state."""
        name, element = self._name(fold, "part"), TYPES[fold.value.dtype]
        if one.is_welford(fold):
            return name, f"Moments<{element}>", f"Moments<{element}>{{}}", "Pooled"
        return name, element, literal(identity_of(fold.combine, fold.value.dtype)), _COMBINERS[fold.combine]

    def _elements(self, source: Source, number: int) -> list[str]:
        one, block = self.passes[number], self._block(source, self.schedule.width)
        registers = {scalar: f"held{place}[item][{block.lane}]" for place, scalar in enumerate(self.held)}
        for scalar, computed_in in self.held.items():
            if computed_in < number:
                block.bind(scalar, registers[scalar])
        for fold in one.folds:
            (name, _, _, combiner), term = self._state(one, fold), block.value(one.term(fold))
            block.for_each_lane(
                f"{name}.include({term});"
                if one.is_welford(fold)
                else f"{name} = {combiner}()({name}, {term});"
            )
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
