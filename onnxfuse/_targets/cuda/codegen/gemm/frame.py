"""The variables of the matmul template's hooks, and a product's loops in terms of them."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

from onnxfuse._codegen.expressions import Coordinates
from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._lowering.kernel_ir.gemm import INTERLEAVED_COLUMNS, GemmKernel, GemmPart
from onnxfuse._lowering.kernel_ir.kernels import Axes, extent_of, spread
from onnxfuse._symbolic.expression import Variable
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter
from onnxfuse._targets.cuda.codegen.gemm.config import SLAB_BYTES
from onnxfuse._targets.cuda.codegen.printer import TYPES


class Frame:
    """`columns` are the kernel's own, or those of one of its parts."""

    def __init__(
        self, kernel: GemmKernel, columns: Axes, column_name: str = "column", terms: int = 0
    ) -> None:
        self.terms = terms or SLAB_BYTES // byte_size(kernel.dtype)  # in one slab
        self.batch = Variable("batch", extent_of(kernel.batch))
        self.row = Variable("row", extent_of(kernel.m))
        self.column = Variable(column_name, extent_of(columns))
        self.slab = Variable("slab", (extent_of(kernel.k) + self.terms - 1) // self.terms)
        self.term = Variable("term", self.terms)
        self.depth_position = self.slab.expr * self.terms + self.term.expr
        self.coordinates: Coordinates = (
            spread(self.batch.expr, kernel.batch)
            | spread(self.row.expr, kernel.m)
            | spread(self.column.expr, columns)
            | spread(self.depth_position, kernel.k)
        )


def bind_results(emitter: ExprEmitter, part: GemmPart, sums: Sequence[str]) -> None:
    """`sums` are the texts of the part's sums, which for codes still lack their scales."""
    for result, text, scale in zip_longest(part.results, sums, part.scales):
        real = f"{TYPES[result.dtype]}({text})" if part.scales else text
        emitter.bind(result, real if scale is None else f"multiply({real}, {emitter.value(scale)})")


def by_sibling(kernel: GemmKernel, span: int, lines_for: Callable[[GemmPart, int], list[str]]) -> list[str]:
    """Branches on the kernel's `column` to the lines for a part and a turn, which must return.

    They find their place in the part in `own`, and may use `span` columns from there on. A part's padding
    repeats its last columns.
    """
    if kernel.is_single:
        return ["const Index own = column;", *lines_for(kernel.parts[0], 0)]
    lines = []
    for part, start in zip(kernel.parts, kernel.starts, strict=True):
        place = f"Unsigned(column - {start})" if start else "Unsigned(column)"
        own = (
            place
            if part.interleave == 1
            else f"{place} / {INTERLEAVED_COLUMNS * part.interleave} * {INTERLEAVED_COLUMNS} + {place} % {INTERLEAVED_COLUMNS}"
        )
        body = [f"const Index own = at_most({own}, {extent_of(part.n) - span});"]
        for turn in range(len(part.b_operands)):
            inner, is_last = lines_for(part, turn), turn + 1 == len(part.b_operands)
            body += (
                inner
                if is_last
                else braced(f"if ({place} / {INTERLEAVED_COLUMNS} % {part.interleave} == {turn})", inner)
            )
        is_last = part is kernel.parts[-1]
        lines += body if is_last else braced(f"if (column < {start + part.padded_n})", body)
    return lines
