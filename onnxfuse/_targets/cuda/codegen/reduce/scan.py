"""The scan template. A team of threads walks along each row, a vector per thread at a time.

Long rows that are too few to fill the GPU are cut into stretches. A first launch then finds the total of each
stretch, and the second starts each from the totals before it.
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
_SHORT_ROW, _WARP_ROW, _SHORTEST_STRETCH = 8, 512, 8192


class _Phase(enum.Enum):
    WHOLE = "whole rows"
    TOTALS = "the total of each stretch"
    STRETCHES = "stretches"


class ScanTemplate(Template[ScanKernel]):
    def calls(self, sizes: Sizes, choice: Choice | None = None) -> list[KernelCall]:
        kernel, size_class = self.kernel, self.size_class(sizes)
        rows, columns = (evaluate(extent_of(axes), sizes) for axes in (kernel.rows, kernel.columns))
        team = self._team(size_class, rows, columns)
        stretches = 1
        if team == _THREADS:
            stretches = max(min(columns // _SHORTEST_STRETCH, 2 * self.arch.multiprocessors // rows), 1)
        own = {"totals": rows * stretches * byte_size(kernel.reductions[0].value.dtype)}
        grid, calls = (ceil_div(rows, _THREADS // team), stretches, 1), []
        for phase in [_Phase.WHOLE] if stretches == 1 else [_Phase.TOTALS, _Phase.STRETCHES]:
            function = self.function(size_class, (team, phase), partial(self._write, size_class, team, phase))
            calls.append(
                function.call(sizes, f"scan of {phase.value}, teams of {team}", grid, _THREADS, 0, own)
            )
        return calls

    def _team(self, size_class: SizeClass, rows: int, columns: int) -> int:
        kernel = self.kernel
        many_rows = rows >= _WARP * self.arch.multiprocessors
        if columns <= _SHORT_ROW:
            return 1
        if many_rows and self.runs_along(size_class, kernel.stores[0], kernel.rows[-1]):
            return 1  # neighbouring threads then take rows that lie side by side
        return _WARP if many_rows or columns <= _WARP_ROW else _THREADS

    def _write(self, size_class: SizeClass, team: int, phase: _Phase, builder: KernelBuilder) -> Function:
        kernel, (fold,) = self.kernel, self.kernel.reductions
        rows, columns = extent_of(kernel.rows), extent_of(kernel.columns)
        width = self.dividing_width(size_class, columns, min(self.widest(kernel.outputs), 4))
        row, column = Variable("row", rows), Variable("column", columns)
        coordinates = spread(row.expr, kernel.rows) | spread(column.expr, kernel.columns)
        element, identity = TYPES[fold.value.dtype], literal(identity_of(fold.combine, fold.value.dtype))
        combiner, step = f"{COMBINERS[fold.combine]}()", team * width

        loading = ExprEmitter(builder, coordinates, column, width)
        loading.for_each_lane(f"terms[{loading.lane}] = {loading.value(fold.value)};")
        loop = [
            f"const Index column = first + threadIdx.x % {team} * {width};",
            "const bool is_live = row < rows && column < columns;",
            f"{element} terms[] = {{{', '.join([identity] * width)}}};",
            *braced("if (is_live)", loading.lines()),
            f"scan_step<{team}>(terms, carry, {identity}, {combiner});",
        ]
        if phase != _Phase.TOTALS:
            storing = self.epilogue(ExprEmitter(builder, coordinates, column, width), fold.result, "terms")
            loop += braced("if (is_live)", storing)

        body = [
            *declare_sizes(builder, {"rows": rows, "columns": columns}),
            f"const Index row = Index(blockIdx.x) * {_THREADS // team} + threadIdx.x / {team};",
            f"const Index length = ceil_quotient(columns, gridDim.y * {step}) * {step};",
            "const Index start = blockIdx.y * length, end = at_most(start + length, columns);",
            f"{element} carry = {identity};",
        ]
        if phase == _Phase.STRETCHES:
            earlier = f"{builder.workspace('totals', element)}[row * gridDim.y + i]"
            body.append(f"for (u32 i = 0; i < blockIdx.y; ++i) carry = {combiner}(carry, {earlier});")
        body += [
            f"#pragma unroll {4 if team == 1 else 1}",
            *braced(f"for (Index first = start; first < end; first += {step})", loop),
        ]
        if phase == _Phase.TOTALS:
            total = f"{builder.workspace('totals', element)}[row * gridDim.y + blockIdx.y]"
            body.append(f"if (threadIdx.x == 0) {total} = carry;")
        return builder.finish(kernel.kind, ["reduce/reduce", "reduce/scan"], f"{_THREADS}, 1", body)
