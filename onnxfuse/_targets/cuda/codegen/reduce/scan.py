"""The scan template. A thread group loops over each row, one vector per thread at a time.

Long rows that are too few to fill the GPU are cut into chunks (reduce, then scan): one launch finds each
chunk's total, and a second scans each chunk from the totals before it.
"""

import enum
from functools import partial

from onnxfuse._codegen.launch import Choice, KernelCall, Sizes
from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.tensor import identity_of
from onnxfuse._lowering.kernel_ir.kernels import ScanKernel, extent_of, spread
from onnxfuse._symbolic.expression import Variable, evaluate
from onnxfuse._targets.cuda.codegen.builder import Function, KernelBuilder, SizeClass
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, declare_sizes
from onnxfuse._targets.cuda.codegen.printer import TYPES, literal
from onnxfuse._targets.cuda.codegen.reduce.state import COMBINERS
from onnxfuse._targets.cuda.codegen.template import Template, ceil_div

_THREADS, _WARP = 256, 32
_SHORT_ROW, _WARP_ROW, _MIN_CHUNK = 8, 512, 8192


class _Phase(enum.Enum):
    WHOLE = "whole rows"
    TOTALS = "the total of each chunk"
    CHUNKS = "chunks"


class ScanTemplate(Template[ScanKernel]):
    def calls(self, sizes: Sizes, choice: Choice | None = None) -> list[KernelCall]:
        kernel, size_class = self.kernel, self.size_class(sizes)
        rows, columns = (evaluate(extent_of(axes), sizes) for axes in (kernel.rows, kernel.columns))
        group_size = self._group_size(size_class, rows, columns)
        chunks = 1
        if group_size == _THREADS:
            chunks = max(min(columns // _MIN_CHUNK, 2 * self.arch.multiprocessors // rows), 1)
        workspaces = {"totals": rows * chunks * byte_size(kernel.reductions[0].value.dtype)}
        grid, calls = (ceil_div(rows, _THREADS // group_size), chunks, 1), []
        for phase in [_Phase.WHOLE] if chunks == 1 else [_Phase.TOTALS, _Phase.CHUNKS]:
            function = self.function(
                size_class, (group_size, phase), partial(self._write, size_class, group_size, phase)
            )
            calls.append(
                function.call(
                    sizes,
                    f"scan of {phase.value}, {group_size} threads per row",
                    grid,
                    _THREADS,
                    0,
                    workspaces,
                )
            )
        return calls

    def _group_size(self, size_class: SizeClass, rows: int, columns: int) -> int:
        kernel = self.kernel
        many_rows = rows >= _WARP * self.arch.multiprocessors
        if columns <= _SHORT_ROW:
            return 1
        if many_rows and self.has_unit_stride(size_class, kernel.stores[0], kernel.rows[-1]):
            return 1  # adjacent threads then take rows that are adjacent in memory
        return _WARP if many_rows or columns <= _WARP_ROW else _THREADS

    def _write(
        self, size_class: SizeClass, group_size: int, phase: _Phase, builder: KernelBuilder
    ) -> Function:
        kernel, (reduction,) = self.kernel, self.kernel.reductions
        rows, columns = extent_of(kernel.rows), extent_of(kernel.columns)
        width = self.dividing_width(size_class, columns, min(self.max_vector_width(kernel.outputs), 4))
        row, column = Variable("row", rows), Variable("column", columns)
        coordinates = spread(row.expr, kernel.rows) | spread(column.expr, kernel.columns)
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
            earlier = f"{builder.workspace('totals', element)}[row * gridDim.y + i]"
            body.append(f"for (u32 i = 0; i < blockIdx.y; ++i) carry = {combiner}(carry, {earlier});")
        body += [
            f"#pragma unroll {4 if group_size == 1 else 1}",
            *braced(f"for (Index first = start; first < end; first += {step})", loop),
        ]
        if phase == _Phase.TOTALS:
            total = f"{builder.workspace('totals', element)}[row * gridDim.y + blockIdx.y]"
            body.append(f"if (threadIdx.x == 0) {total} = carry;")
        builder.include("reduce/reduce", "reduce/scan")
        return builder.finish(kernel.kind, f"{_THREADS}, 1", body)
