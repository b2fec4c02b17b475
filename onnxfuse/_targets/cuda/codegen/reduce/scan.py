"""The scan template. A thread group loops over each row, one vector per thread at a time.

Long rows that are too few to fill the GPU are cut into chunks (reduce, then scan): one launch finds each
chunk's total, and a second scans each chunk from the totals before it.
"""

import enum
from functools import partial
from typing import Any, NamedTuple

from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Schedule
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.tensor import identity_of
from onnxfuse._lowering.kernel_ir.kernels import ScanKernel, extent_of, unflatten_axes
from onnxfuse._plan_ir.host_expr import HostExpr, ceil_div, host, minimum
from onnxfuse._plan_ir.launches import (
    Variant,
)
from onnxfuse._symbolic.expression import Variable
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, declare_sizes
from onnxfuse._targets.cuda.codegen.printer import TYPES, literal
from onnxfuse._targets.cuda.codegen.reduce.state import COMBINERS
from onnxfuse._targets.cuda.codegen.template import Template

_THREADS, _WARP = 256, 32
_SHORT_ROW, _WARP_ROW, _MIN_CHUNK = 8, 512, 8192


class _Phase(enum.Enum):
    WHOLE = "whole rows"
    TOTALS = "the total of each chunk"
    CHUNKS = "chunks"


class _Key(NamedTuple):
    size_class: SizeClass
    group_size: int
    is_chunked: bool


class ScanTemplate(Template[ScanKernel, _Key]):
    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> _Key:
        group_size = self._group_size(size_class := self.size_class(sizes), sizes)
        return _Key(size_class, group_size, group_size == _THREADS and sizes.at_least(self._chunks, 2))

    def generate(self, key: _Key) -> Variant:
        size_class, group_size, is_chunked = key
        rows, chunks = host(extent_of(self.kernel.rows)), self._chunks if is_chunked else 1
        launches = (
            self.function(
                size_class, (group_size, phase), partial(self._write, size_class, group_size, phase)
            ).launch(
                f"scan of {phase.value}, {group_size} threads per row",
                ceil_div(rows, _THREADS // group_size),
                splits=chunks,
                threads=_THREADS,
            )
            for phase in ([_Phase.TOTALS, _Phase.CHUNKS] if is_chunked else [_Phase.WHOLE])
        )
        return Variant.of(
            launches, {"totals": rows * chunks * byte_size(self.kernel.reductions[0].value.dtype)}
        )

    @property
    def _chunks(self) -> HostExpr:
        rows, columns = (host(extent_of(axes)) for axes in (self.kernel.rows, self.kernel.columns))
        return minimum(columns // _MIN_CHUNK, 2 * self.arch.multiprocessors // rows)

    def _group_size(self, size_class: SizeClass, sizes: SizeGuards) -> int:
        kernel, columns = self.kernel, extent_of(self.kernel.columns)
        if sizes.at_most(columns, _SHORT_ROW):
            return 1
        many_rows = sizes.at_least(extent_of(kernel.rows), _WARP * self.arch.multiprocessors)
        if many_rows and self.has_unit_stride(size_class, kernel.stores[0], kernel.rows[-1]):
            return 1  # adjacent threads then take rows that are adjacent in memory
        return _WARP if many_rows or sizes.at_most(columns, _WARP_ROW) else _THREADS

    def _write(
        self, size_class: SizeClass, group_size: int, phase: _Phase, builder: KernelBuilder
    ) -> KernelFunction:
        kernel, (reduction,) = self.kernel, self.kernel.reductions
        rows, columns = extent_of(kernel.rows), extent_of(kernel.columns)
        width = self.dividing_width(size_class, columns, min(self.max_vector_width(kernel.outputs), 4))
        row, column = Variable("row", rows), Variable("column", columns)
        coordinates = unflatten_axes(row.expr, kernel.rows) | unflatten_axes(column.expr, kernel.columns)
        element = TYPES[reduction.value.dtype]
        identity = literal(identity_of(reduction.combine, reduction.value.dtype))
        combiner, step = f"{COMBINERS[reduction.combine]}()", group_size * width

        loading = ExprEmitter(builder, coordinates, column, width)
        loading.for_each_lane(f"values[{loading.lane}] = {loading.value(reduction.value)};")
        loop = [
            f"const Index column = first + threadIdx.x % {group_size} * {width};",
            "const bool is_active = row < rows && column < columns;",
            f"{element} values[] = {{{', '.join([identity] * width)}}};",
            *braced("if (is_active)", loading.lines()),
            f"scan_step<{group_size}>(values, carry, {identity}, {combiner});",
        ]
        if phase != _Phase.TOTALS:
            storing = self.epilogue(
                ExprEmitter(builder, coordinates, column, width), reduction.result, "values"
            )
            loop += braced("if (is_active)", storing)

        body = [
            *declare_sizes(builder, {"rows": rows, "columns": columns}),
            f"const Index row = Index(blockIdx.x) * {_THREADS // group_size} + threadIdx.x / {group_size};",
            f"const Index length = ceil_quotient(columns, gridDim.y * {step}) * {step};",
            "const Index start = blockIdx.y * length, end = at_most(start + length, columns);",
            f"{element} carry = {identity};",
        ]
        if phase == _Phase.CHUNKS:
            earlier = f"{builder.scratch('totals', element)}[row * gridDim.y + i]"
            body.append(f"for (u32 i = 0; i < blockIdx.y; ++i) carry = {combiner}(carry, {earlier});")
        body += [
            f"#pragma unroll {4 if group_size == 1 else 1}",
            *braced(f"for (Index first = start; first < end; first += {step})", loop),
        ]
        if phase == _Phase.TOTALS:
            total = f"{builder.scratch('totals', element)}[row * gridDim.y + blockIdx.y]"
            body.append(f"if (threadIdx.x == 0) {total} = carry;")
        builder.include("reduce/reduce", "reduce/scan")
        return builder.finish(kernel.kind, f"{_THREADS}, 1", body)
