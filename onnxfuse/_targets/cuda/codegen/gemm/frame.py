"""The index variables of the GEMM's functors, and the kernel IR's axes in terms of them."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

from onnxfuse._codegen.expressions import Coordinates
from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._lowering.kernel_ir.gemm import INTERLEAVED_COLUMNS, GemmKernel, GemmPart
from onnxfuse._lowering.kernel_ir.kernels import Axes, extent_of, unflatten_axes
from onnxfuse._symbolic.expression import Variable
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter
from onnxfuse._targets.cuda.codegen.gemm.problem import K_TILE_BYTES
from onnxfuse._targets.cuda.codegen.printer import TYPES


class Frame:
    """`n` is the kernel's N axes, or those of one of its parts."""

    def __init__(self, kernel: GemmKernel, n: Axes, column_name: str = "column", tile_k: int = 0) -> None:
        self.tile_k = tile_k or K_TILE_BYTES // byte_size(kernel.dtype)  # in elements
        self.batch = Variable("batch", extent_of(kernel.batch))
        self.row = Variable("row", extent_of(kernel.m))
        self.column = Variable(column_name, extent_of(n))
        self.k_tile = Variable("k_tile", (extent_of(kernel.k) + self.tile_k - 1) // self.tile_k)
        self.k = Variable("k", self.tile_k)
        self.global_k = self.k_tile.expr * self.tile_k + self.k.expr
        self.coordinates: Coordinates = (
            unflatten_axes(self.batch.expr, kernel.batch)
            | unflatten_axes(self.row.expr, kernel.m)
            | unflatten_axes(self.column.expr, n)
            | unflatten_axes(self.global_k, kernel.k)
        )


def bind_results(emitter: ExprEmitter, part: GemmPart, acc: Sequence[str]) -> None:
    """Binds a part's results to the expressions `acc`, applying the scales of a quantized GEMM."""
    for result, text, scale in zip_longest(part.results, acc, part.scales):
        real = f"{TYPES[result.dtype]}({text})" if part.scales else text
        emitter.bind(result, real if scale is None else f"multiply({real}, {emitter.value(scale)})")


def dispatch_on_column(
    kernel: GemmKernel, span: int, lines_for: Callable[[GemmPart, int], list[str]]
) -> list[str]:
    """Dispatches on `column` to the lines, which must return, of one horizontally fused GEMM.

    They get the column within their part as `part_column`, and may use `span` columns from there on. A
    part's padding repeats its last columns.
    """
    if kernel.is_single:
        return ["const Index part_column = column;", *lines_for(kernel.parts[0], 0)]
    lines, run = [], INTERLEAVED_COLUMNS
    for part, start in zip(kernel.parts, kernel.starts, strict=True):
        offset = f"Unsigned(column - {start})" if start else "Unsigned(column)"
        part_column = offset
        if part.interleave > 1:
            part_column = f"{offset} / {run * part.interleave} * {run} + {offset} % {run}"
        body = [f"const Index part_column = at_most({part_column}, {extent_of(part.n) - span});"]
        for gemm in range(len(part.b_operands)):
            inner, is_last = lines_for(part, gemm), gemm + 1 == len(part.b_operands)
            body += (
                inner if is_last else braced(f"if ({offset} / {run} % {part.interleave} == {gemm})", inner)
            )
        is_last = part is kernel.parts[-1]
        lines += body if is_last else braced(f"if (column < {start + part.padded_n})", body)
    return lines
