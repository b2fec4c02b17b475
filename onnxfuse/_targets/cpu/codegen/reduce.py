"""The reduction template. Lanes run along a row, or across rows if adjacent rows are contiguous.

A task takes some rows through all their passes. A few long rows are split among the tasks instead, with one
launch for each pass. Sums are accumulated in chunks, which keeps long ones accurate.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from onnx_ir import DataType

from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Schedule
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._codegen.reduce_passes import Pass, plan_passes, reused_values
from onnxfuse._codegen.text import braced
from onnxfuse._ir.scalar import Apply, Read, Scalar, walk
from onnxfuse._ir.tensor import identity_of
from onnxfuse._lowering.kernel_ir.kernels import REDUCED, ReduceKernel, ReduceOp, Store, extent_of
from onnxfuse._plan_ir.host_expr import HostExpr, ceil_div, host, minimum, round_up
from onnxfuse._plan_ir.launches import Text, Variant
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.expression import Variable
from onnxfuse._targets.cpu.codegen import printer
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder
from onnxfuse._targets.cpu.codegen.emitter import ExprEmitter, Frame, Loop, nested
from onnxfuse._targets.cpu.codegen.printer import lane_type
from onnxfuse._targets.cpu.codegen.template import Template, grain_size, task_range
from onnxfuse._targets.cpu.codegen.vector_loop import VectorLoop, stride_along

_CHUNK = 128  # elements in each lane
_MAX_FLOAT_SUM = 8192  # the chunks of a longer sum are added in double, to bound the error
_FEW_ROWS, _MIN_SPLIT_LENGTH, _MAX_SPLITS = 16, 16384, 64
_MAX_CACHED = 65536  # values of a row, so that they stay in L2
_SLOT_BYTES = 8  # of a partial result, whatever its type
_CHEAP = {"add", "sub", "mul", "neg", "abs", "min", "max", "cast", "select", "less", "less_equal", "equal"}


class _Phase(NamedTuple):
    """The passes [first, end) that one launch runs. It combines the earlier passes' partial results."""

    first: int
    end: int
    is_last: bool
    caches: bool = False  # costly values are kept in scratch memory for the later passes


class _Strategy(enum.Enum):
    ROWS = enum.auto()  # each task takes whole rows
    CACHED_ROWS = enum.auto()  # and keeps costly values between the passes
    SPLIT = enum.auto()


class ReduceTemplate(Template[ReduceKernel, _Strategy]):
    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> _Strategy:
        rows, columns = map(extent_of, self.kernel.loops)
        if sizes.at_least(self._most_splits, 2) and sizes.at_most(
            rows, _FEW_ROWS * self._rows_per_vector - 1
        ):
            return _Strategy.SPLIT
        return (
            _Strategy.CACHED_ROWS
            if self._cached and sizes.at_most(columns, _MAX_CACHED // len(self._cached))
            else _Strategy.ROWS
        )

    def generate(self, key: _Strategy) -> Variant:
        kernel, passes = self.kernel, len(self._passes)
        rows, columns = (host(extent_of(axes)) for axes in kernel.loops)
        description: Text = (f"lanes {'across' if self._is_across else 'along'} the rows",)
        splits: HostExpr = 1
        if key == _Strategy.SPLIT:
            grain, split_length = rows, round_up(ceil_div(columns, self._most_splits), self.arch.lanes)
            splits = ceil_div(columns, split_length)
            description += (", in ", splits, " splits")
            phases = [(_Phase(first=x, end=x + 1, is_last=False), splits) for x in range(passes)]
            if self._row_stores or kernel.totals:
                phases.append((_Phase(first=passes, end=passes, is_last=True), 1))
        else:
            grain, split_length = grain_size(rows, columns, self._rows_per_vector), columns
            whole = _Phase(first=0, end=passes, is_last=True, caches=key == _Strategy.CACHED_ROWS)
            phases = [(whole, ceil_div(rows, grain))]
        row_tasks = 1 if key == _Strategy.SPLIT else ceil_div(rows, grain)
        settings = {"grain": grain, "split_length": split_length, "splits": splits, "row_tasks": row_tasks}
        launches = [
            self._write(phase, self.builder()).launch(
                description,
                tasks,
                shared_bytes=columns * (4 * phase.caches * len(self._cached)),
                settings=settings,
            )
            for phase, tasks in phases
        ]
        if kernel.totals:
            launches.append(self._write_totals(self.builder()).launch(description, 1, settings=settings))
        return self.variant(
            *launches,
            partials=splits * rows * (len(self._reductions) * _SLOT_BYTES),
            totals=row_tasks * (len(kernel.totals) * _SLOT_BYTES),
        )

    @property
    def _rows_per_vector(self) -> int:
        return self.arch.lanes if self._is_across else 1

    @property
    def _most_splits(self) -> HostExpr:
        columns = host(extent_of(self.kernel.columns))
        return minimum(columns * self._rows_per_vector // _MIN_SPLIT_LENGTH, _MAX_SPLITS)

    @property
    def _row_stores(self) -> list[Store]:
        return self.kernel.row_stores

    @property
    def _element_stores(self) -> list[Store]:
        return self.kernel.element_stores

    @cached_property
    def _reductions(self) -> tuple[ReduceOp, ...]:
        """A reduction over all rows is first computed for each row."""
        return self.kernel.reductions + self.kernel.totals

    @cached_property
    def _passes(self) -> list[Pass]:
        return plan_passes(self._reductions, self._element_stores, one_pass_variance=False)

    @cached_property
    def _is_across(self) -> bool:
        kernel, builder = self.kernel, self.builder()
        reads = [x for x in self.accesses(x.value for x in self._reductions) if isinstance(x, Read)]
        if not kernel.rows or not kernel.columns or not reads:
            return bool(kernel.rows) and not kernel.columns
        largest = max(reads, key=lambda x: len(x.variables))
        length = extent_of(kernel.columns)
        is_short = isinstance(length, int) and length < 4
        return is_short or stride_along(builder, self.frame, largest, kernel.rows) == 1

    @cached_property
    def _cached(self) -> dict[Scalar, int]:
        if self._is_across or self.frame.materialized:
            return {}
        supplied, columns = set(self.kernel.supplied), set(self.kernel.columns)

        def varies(x: Scalar) -> bool:
            return not columns.isdisjoint(x.variables)

        def is_costly(root: Scalar) -> bool:
            steps = walk([root], supplied.__contains__)
            return any(isinstance(x, Apply) and x.function not in _CHEAP and varies(x) for x in steps)

        reused = reused_values(self._passes, supplied, varies)
        return {x: number for x, number in reused.items() if x.dtype == DataType.FLOAT and is_costly(x)}

    def _write(self, phase: _Phase, builder: KernelBuilder) -> KernelFunction:
        kernel, rows = self.kernel, builder.extent(extent_of(self.kernel.rows))
        columns = builder.extent(extent_of(kernel.columns))
        if phase.is_last:
            ranges = [
                task_range(builder, "first_row", "end_row", "grain", rows),
                f"const Index first = 0, end = {columns};",
            ]
        else:
            ranges = [
                f"const Index first_row = 0, end_row = {rows};",
                task_range(builder, "first", "end", "split_length", columns),
            ]
        across = None
        if self._is_across:
            accesses = self.accesses((x.value for x in self._reductions), kernel.stores_of(0))
            across = VectorLoop(builder, self.frame, kernel.rows, accesses, "row", "first_row", "end_row")
        row = Variable("row", extent_of(kernel.rows))
        frame = across.frame if across else self.frame.at(row.expr, kernel.rows)

        lines, finished = [], list[int]()
        for number, pass_ in enumerate(self._passes[: phase.end]):
            lines += [_declare(f"acc{x.number}", x.reduction) for x in pass_.accumulations]
            if number >= phase.first:
                lines += self._one_pass(builder, frame, across, number, finished, phase.caches)
            for x in pass_.accumulations:
                if number < phase.first or not phase.is_last:
                    lines.append(
                        self._exchange_partials(builder, across, x.number, is_writer=number >= phase.first)
                    )
                finished.append(x.number)
        before, after = [], []
        if phase.is_last:
            emitter = self._bind_results(
                ExprEmitter(builder, frame, across.vector if across else None), finished
            )
            for store in self._row_stores:
                emitter.store(store)
            lines += emitter.lines()
            for number, total in enumerate(kernel.totals):
                name, row_acc, lanes = (
                    f"total{number}",
                    f"acc{len(kernel.reductions) + number}",
                    lane_type(total.value.dtype),
                )
                lines.append(
                    _accumulate(
                        name, total, across.mask_tail(row_acc, lanes, _identity(total)) if across else row_acc
                    )
                )
                before.append(_declare(name, total))
                after += self._reduce_lanes(name, total) if across else []
                after.append(f"{_totals(builder, number, total)}[task] = {name}[0];")
        loops = across.loops if across else [Loop(row, "for (Index row = first_row; row < end_row; ++row)")]
        kind = kernel.kind if phase.is_last and not phase.first else "split_reduce"
        return builder.finish(kind, [*ranges, *before, *nested(loops, lines), *after])

    def _one_pass(
        self,
        builder: KernelBuilder,
        frame: Frame,
        across: VectorLoop | None,
        number: int,
        finished: Sequence[int],
        caches: bool,
    ) -> list[str]:
        pass_, axes, along = self._passes[number], self.kernel.columns, None
        if across:
            column = Variable("column", extent_of(axes))
            loop = Loop(column, "for (Index column = chunk; column < chunk_end; ++column)")
            emitter = ExprEmitter(builder, frame.at(column.expr, axes), across.vector, [loop])
        else:
            accesses = self.accesses(pass_.roots, pass_.stores)
            along = VectorLoop(builder, frame, axes, accesses, "column", "chunk", "chunk_end")
            emitter = along.emitter()
        self._bind_results(emitter, finished)
        if along and caches:
            self._cache_values(emitter, along, number)
        for x in pass_.accumulations:
            value = emitter.value(x.value)
            value = (
                along.mask_tail(value, lane_type(x.value.dtype), _identity(x.reduction)) if along else value
            )
            emitter.add(_accumulate(f"chunk_acc{x.number}", x.reduction, value))
        for store in pass_.stores:
            emitter.store(store)
        step = f"{_CHUNK}{' * LANES' * (not across)}"
        chunk = [
            f"const Index chunk_end = index_min(chunk + {step}, end);",
            *(_declare(f"chunk_acc{x.number}", x.reduction) for x in pass_.accumulations),
            *emitter.lines(),
        ]
        length, before, after = extent_of(axes), [], []
        is_short = isinstance(length, int) and length <= _MAX_FLOAT_SUM
        for x in pass_.accumulations:
            acc, part, wide = (f"{name}{x.number}" for name in ("acc", "chunk_acc", "wide_acc"))
            if is_short or x.reduction.combine != "add" or lane_type(x.reduction.value.dtype) != "f32":
                chunk.append(_accumulate(acc, x.reduction, part))
            else:
                before.append(f"vf64 {wide} = CONVERT(f64, {acc});")
                chunk.append(f"{wide} += CONVERT(f64, {part});")
                after.append(f"{acc} = CONVERT(f32, {wide});")
        lines = [*before, *braced(f"for (Index chunk = first; chunk < end; chunk += {step})", chunk), *after]
        for x in () if across else pass_.accumulations:
            lines += self._reduce_lanes(f"acc{x.number}", x.reduction)
        return lines

    def _cache_values(self, emitter: ExprEmitter, along: VectorLoop, number: int) -> None:
        for position, (value, computed_in) in enumerate(sorted(self._cached.items(), key=lambda x: x[1])):
            slot = f"(f32*)call->scratch + {position} * end + {along.position}"
            if computed_in < number:
                emitter.compute(value, f"load_f32({slot}, {along.count})")
            elif computed_in == number:
                emitter.add(f"store_f32({slot}, {emitter.value(value)}, {along.count});")

    def _exchange_partials(
        self, builder: KernelBuilder, across: VectorLoop | None, number: int, is_writer: bool
    ) -> str:
        """Writes this split's partial result, or combines those of all the splits."""
        reduction, name, splits = self._reductions[number], f"acc{number}", builder.setting("splits")
        lanes, rows = lane_type(reduction.value.dtype), builder.extent(extent_of(self.kernel.rows))
        row, count = (across.position, across.count) if across else ("row", "1")
        slots = f"{builder.scratch('partials', 'i64')} + {number} * {splits} * {rows}"
        slot = f"({lanes}*)({slots}) + {'task' if is_writer else 'split'} * {rows} + {row}"
        if is_writer:
            return f"store_{lanes}({slot}, {name}, {count});"
        loaded = f"load_{lanes}({slot}, {count})" if across else f"splat_{lanes}(*({slot}))"
        return f"for (Index split = 0; split < {splits}; ++split) {_accumulate(name, reduction, loaded)}"

    def _write_totals(self, builder: KernelBuilder) -> KernelFunction:
        emitter, lines = ExprEmitter(builder, self.frame), []
        for number, total in enumerate(self.kernel.totals):
            name, tasks = f"total{number}", builder.setting("row_tasks")
            loaded = f"splat_{lane_type(total.value.dtype)}({_totals(builder, number, total)}[i])"
            lines += [
                _declare(name, total),
                f"for (Index i = 0; i < {tasks}; ++i) {_accumulate(name, total, loaded)}",
            ]
            emitter.bind(total.result, name, varying=False)
        for store in self.kernel.stores_of(REDUCED):
            emitter.store(store)
        return builder.finish("split_reduce", lines + emitter.lines())

    def _bind_results(self, emitter: ExprEmitter, numbers: Sequence[int]) -> ExprEmitter:
        for number in numbers:
            emitter.bind(self._reductions[number].result, f"acc{number}", self._is_across)
        return emitter

    def _reduce_lanes(self, name: str, reduction: ReduceOp) -> list[str]:
        """A butterfly reduction, which leaves the result in every lane."""
        distances = (1 << bit for bit in range(self.arch.lanes.bit_length() - 1))
        return [_accumulate(name, reduction, f"SHUFFLE_XOR({name}, {distance})") for distance in distances]


def _identity(reduction: ReduceOp) -> str:
    return printer.literal(identity_of(reduction.combine, reduction.value.dtype))


def _declare(name: str, reduction: ReduceOp) -> str:
    return f"v{lane_type(reduction.value.dtype)} {name} = {_identity(reduction)};"


def _accumulate(name: str, reduction: ReduceOp, value: str) -> str:
    return f"{name} = {printer.vector_op(reduction.combine, reduction.value.dtype, [name, value])};"


def _totals(builder: KernelBuilder, number: int, total: ReduceOp) -> str:
    """The array of the tasks' partial results."""
    start = f"{builder.scratch('totals', 'i64')} + {number} * {builder.setting('row_tasks')}"
    return f"(({lane_type(total.value.dtype)}*)({start}))"
