"""The reduction template. Lanes run along a row or, if neighbouring rows lie side by side, across the rows.

A task takes some rows through all their passes. Rows that are few and long are cut into stretches instead,
with a launch for each pass. Sums are taken a chunk at a time, which keeps long ones accurate.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

from onnx_ir import DataType

from onnxfuse._codegen.launch import Choice, KernelCall, Sizes
from onnxfuse._codegen.reduce_passes import Pass, held_values, plan_passes
from onnxfuse._codegen.text import braced
from onnxfuse._ir.scalar import Apply, Read, Scalar, walk
from onnxfuse._ir.tensor import identity_of
from onnxfuse._lowering.kernel_ir.kernels import REDUCED, ReduceKernel, ReduceOp, Store, extent_of
from onnxfuse._symbolic.expression import Variable, evaluate
from onnxfuse._targets.cpu.codegen import printer
from onnxfuse._targets.cpu.codegen.builder import Function, KernelBuilder
from onnxfuse._targets.cpu.codegen.emitter import ExprEmitter, Frame, Loop, nested
from onnxfuse._targets.cpu.codegen.printer import lane_type
from onnxfuse._targets.cpu.codegen.sweep import Sweep, step_along
from onnxfuse._targets.cpu.codegen.template import Template, ceil_div, share_of, task_range

_CHUNK = 128  # terms in each lane
_LONGEST_FLOAT_SUM = 8192  # the chunks of a longer one are added in double, or their errors would pile up
_FEW_ROWS, _SHORTEST_STRETCH, _MOST_STRETCHES = 16, 16384, 64
_LONGEST_HELD_ROW = 16384
_SLOT_BYTES = 8  # of a partial result, whatever its type
_CHEAP = {"add", "sub", "mul", "neg", "abs", "min", "max", "cast", "select", "less", "less_equal", "equal"}


class _Phase(NamedTuple):
    """The passes that one launch makes. What earlier ones found, it gathers from their stretches."""

    first: int
    end: int
    is_last: bool
    holds: bool = False  # costly values wait in scratch memory for the pass that needs them again


class ReduceTemplate(Template[ReduceKernel]):
    def calls(self, sizes: Sizes, choice: Choice | None = None) -> list[KernelCall]:
        kernel, lanes, passes = self.kernel, self.arch.lanes, len(self._passes)
        rows, columns = (evaluate(extent_of(axes), sizes) for axes in kernel.loops)
        together = lanes if self._is_across else 1
        stretches = min(columns * together // _SHORTEST_STRETCH, _MOST_STRETCHES)
        if stretches < 2 or rows >= _FEW_ROWS * together:
            share, stretch, stretches = share_of(rows, columns, together), columns, 1
            holds = bool(self._held) and columns <= _LONGEST_HELD_ROW
            launches = [(_Phase(0, passes, True, holds), ceil_div(rows, share))]
        else:
            share, stretch = rows, ceil_div(columns, stretches * lanes) * lanes
            stretches = ceil_div(columns, stretch)
            launches = [(_Phase(x, x + 1, False), stretches) for x in range(passes)]
            launches += [(_Phase(passes, passes, True), 1)] * bool(self._row_stores or kernel.totals)
        row_tasks = ceil_div(rows, share)
        workspaces = {
            "partials": len(self._folds) * stretches * rows * _SLOT_BYTES,
            "totals": len(kernel.totals) * row_tasks * _SLOT_BYTES,
        } | self.workspaces(sizes)
        settings = {"share": share, "stretch": stretch, "stretches": stretches, "row_tasks": row_tasks}
        words = f"lanes {'across' if self._is_across else 'along'} the rows"
        words += f", in {stretches} stretches" * (stretches > 1)
        functions = [(self.function(x, partial(self._write, x)), tasks, x.holds) for x, tasks in launches]
        functions += [(self.function(None, self._write_totals), 1, False)] * bool(kernel.totals)
        return [
            function.call(sizes, words, tasks, holds * len(self._held) * columns * 4, workspaces, **settings)
            for function, tasks, holds in functions
        ]

    @property
    def _row_stores(self) -> list[Store]:
        return self.kernel.row_stores

    @property
    def _element_stores(self) -> list[Store]:
        return self.kernel.element_stores

    @cached_property
    def _folds(self) -> tuple[ReduceOp, ...]:
        """A total is first found for each row."""
        return self.kernel.reductions + self.kernel.totals

    @cached_property
    def _passes(self) -> list[Pass]:
        return plan_passes(self._folds, self._element_stores, one_pass_variance=False)

    @cached_property
    def _is_across(self) -> bool:
        kernel, builder = self.kernel, self.builder()
        reads = [x for x in self.accesses(x.value for x in self._folds) if isinstance(x, Read)]
        if not kernel.rows or not kernel.columns or not reads:
            return bool(kernel.rows) and not kernel.columns
        largest = max(reads, key=lambda x: len(x.variables))
        length = extent_of(kernel.columns)
        is_short = isinstance(length, int) and length < 4
        return is_short or step_along(builder, self.frame, largest, kernel.rows) == 1

    @cached_property
    def _held(self) -> dict[Scalar, int]:
        if self._is_across or self.frame.kept:
            return {}
        supplied, columns = set(self.kernel.supplied), set(self.kernel.columns)

        def varies(x: Scalar) -> bool:
            return not columns.isdisjoint(x.variables)

        def is_costly(root: Scalar) -> bool:
            steps = walk([root], supplied.__contains__)
            return any(isinstance(x, Apply) and x.function not in _CHEAP and varies(x) for x in steps)

        held = held_values(self._passes, supplied, varies)
        return {x: number for x, number in held.items() if x.dtype == DataType.FLOAT and is_costly(x)}

    def _write(self, phase: _Phase, builder: KernelBuilder) -> Function:
        kernel, rows = self.kernel, builder.extent(extent_of(self.kernel.rows))
        columns = builder.extent(extent_of(kernel.columns))
        if phase.is_last:
            ranges = [
                task_range(builder, "top", "bottom", "share", rows),
                f"const Index first = 0, end = {columns};",
            ]
        else:
            ranges = [
                f"const Index top = 0, bottom = {rows};",
                task_range(builder, "first", "end", "stretch", columns),
            ]
        across = None
        if self._is_across:
            accesses = self.accesses((x.value for x in self._folds), kernel.stores_of(0))
            across = Sweep(builder, self.frame, kernel.rows, accesses, "row", "top", "bottom")
        row = Variable("row", extent_of(kernel.rows))
        frame = across.frame if across else self.frame.at(row.expr, kernel.rows)

        lines, known = [], list[int]()
        for number, one in enumerate(self._passes[: phase.end]):
            lines += [_start(f"fold{x.number}", x.fold) for x in one.accumulations]
            if number >= phase.first:
                lines += self._one_pass(builder, frame, across, number, known, phase.holds)
            for x in one.accumulations:
                if number < phase.first or not phase.is_last:
                    lines.append(self._exchange(builder, across, x.number, is_leaving=number >= phase.first))
                known.append(x.number)
        before, after = [], []
        if phase.is_last:
            emitter = self._knowing(ExprEmitter(builder, frame, across.vector if across else None), known)
            for store in self._row_stores:
                emitter.store(store)
            lines += emitter.lines()
            for number, total in enumerate(kernel.totals):
                name, own, lanes = (
                    f"total{number}",
                    f"fold{len(kernel.reductions) + number}",
                    lane_type(total.value.dtype),
                )
                lines.append(
                    _include(name, total, across.only_live(own, lanes, _identity(total)) if across else own)
                )
                before.append(_start(name, total))
                after += self._joined_lanes(name, total) if across else []
                after.append(f"{_totals(builder, number, total)}[task] = {name}[0];")
        loops = across.loops if across else [Loop(row, "for (Index row = top; row < bottom; ++row)")]
        kind = kernel.kind if phase.is_last and not phase.first else "split_reduce"
        return builder.finish(kind, [*ranges, *before, *nested(loops, lines), *after])

    def _one_pass(
        self,
        builder: KernelBuilder,
        frame: Frame,
        across: Sweep | None,
        number: int,
        known: Sequence[int],
        holds: bool,
    ) -> list[str]:
        one, axes, along = self._passes[number], self.kernel.columns, None
        if across:
            column = Variable("column", extent_of(axes))
            loop = Loop(column, "for (Index column = chunk; column < chunk_end; ++column)")
            emitter = ExprEmitter(builder, frame.at(column.expr, axes), across.vector, [loop])
        else:
            accesses = self.accesses(one.roots, one.stores)
            along = Sweep(builder, frame, axes, accesses, "column", "chunk", "chunk_end")
            emitter = along.emitter()
        self._knowing(emitter, known)
        if along and holds:
            self._hold(emitter, along, number)
        for x in one.accumulations:
            term = emitter.value(x.term)
            term = along.only_live(term, lane_type(x.term.dtype), _identity(x.fold)) if along else term
            emitter.add(_include(f"part{x.number}", x.fold, term))
        for store in one.stores:
            emitter.store(store)
        step = f"{_CHUNK}{' * LANES' * (not across)}"
        chunk = [
            f"const Index chunk_end = at_most(chunk + {step}, end);",
            *(_start(f"part{x.number}", x.fold) for x in one.accumulations),
            *emitter.lines(),
        ]
        length, before, after = extent_of(axes), [], []
        is_short = isinstance(length, int) and length <= _LONGEST_FLOAT_SUM
        for x in one.accumulations:
            fold, part, wide = (f"{name}{x.number}" for name in ("fold", "part", "wide"))
            if is_short or x.fold.combine != "add" or lane_type(x.fold.value.dtype) != "f32":
                chunk.append(_include(fold, x.fold, part))
            else:
                before.append(f"vf64 {wide} = CONVERTED(f64, {fold});")
                chunk.append(f"{wide} += CONVERTED(f64, {part});")
                after.append(f"{fold} = CONVERTED(f32, {wide});")
        lines = [*before, *braced(f"for (Index chunk = first; chunk < end; chunk += {step})", chunk), *after]
        for x in () if across else one.accumulations:
            lines += self._joined_lanes(f"fold{x.number}", x.fold)
        return lines

    def _hold(self, emitter: ExprEmitter, along: Sweep, number: int) -> None:
        for place, (value, computed_in) in enumerate(sorted(self._held.items(), key=lambda x: x[1])):
            slot = f"(f32*)call->scratch + {place} * end + {along.position}"
            if computed_in < number:
                emitter.compute(value, f"load_f32({slot}, {along.count})")
            elif computed_in == number:
                emitter.add(f"store_f32({slot}, {emitter.value(value)}, {along.count});")

    def _exchange(self, builder: KernelBuilder, across: Sweep | None, number: int, is_leaving: bool) -> str:
        """Leaves this stretch's result for later launches, or gathers those of all the stretches."""
        fold, name, stretches = self._folds[number], f"fold{number}", builder.setting("stretches")
        lanes, rows = lane_type(fold.value.dtype), builder.extent(extent_of(self.kernel.rows))
        row, count = (across.position, across.count) if across else ("row", "1")
        slots = f"{builder.workspace('partials', 'i64')} + {number} * {stretches} * {rows}"
        slot = f"({lanes}*)({slots}) + {'task' if is_leaving else 'other'} * {rows} + {row}"
        if is_leaving:
            return f"store_{lanes}({slot}, {name}, {count});"
        found = f"load_{lanes}({slot}, {count})" if across else f"splat_{lanes}(*({slot}))"
        return f"for (Index other = 0; other < {stretches}; ++other) {_include(name, fold, found)}"

    def _write_totals(self, builder: KernelBuilder) -> Function:
        emitter, lines = ExprEmitter(builder, self.frame), []
        for number, total in enumerate(self.kernel.totals):
            name, found = (
                f"total{number}",
                f"splat_{lane_type(total.value.dtype)}({_totals(builder, number, total)}[i])",
            )
            lines += [
                _start(name, total),
                f"for (Index i = 0; i < {builder.setting('row_tasks')}; ++i) {_include(name, total, found)}",
            ]
            emitter.bind(total.result, name, varying=False)
        for store in self.kernel.stores_of(REDUCED):
            emitter.store(store)
        return builder.finish("split_reduce", lines + emitter.lines())

    def _knowing(self, emitter: ExprEmitter, numbers: Sequence[int]) -> ExprEmitter:
        for number in numbers:
            emitter.bind(self._folds[number].result, f"fold{number}", self._is_across)
        return emitter

    def _joined_lanes(self, name: str, fold: ReduceOp) -> list[str]:
        """Leaves the result in every lane."""
        distances = (1 << bit for bit in range(self.arch.lanes.bit_length() - 1))
        return [_include(name, fold, f"SWAPPED({name}, {distance})") for distance in distances]


def _identity(fold: ReduceOp) -> str:
    return printer.literal(identity_of(fold.combine, fold.value.dtype))


def _start(name: str, fold: ReduceOp) -> str:
    return f"v{lane_type(fold.value.dtype)} {name} = {_identity(fold)};"


def _include(name: str, fold: ReduceOp, term: str) -> str:
    return f"{name} = {printer.on_vectors(fold.combine, fold.value.dtype, [name, term])};"


def _totals(builder: KernelBuilder, number: int, total: ReduceOp) -> str:
    """The array of what each task found."""
    start = f"{builder.workspace('totals', 'i64')} + {number} * {builder.setting('row_tasks')}"
    return f"(({lane_type(total.value.dtype)}*)({start}))"
