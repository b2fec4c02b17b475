"""The variables of the matmul template's hooks, and a product's loops in terms of them."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

from onnxfuse._codegen.expressions import Coordinates
from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._lowering.kernel_ir.gemm import RUN, Part, ProductKernel
from onnxfuse._lowering.kernel_ir.kernels import Axes, extent_of, spread
from onnxfuse._symbolic.expression import Variable
from onnxfuse._targets.cuda.codegen.emitter import Block
from onnxfuse._targets.cuda.codegen.gemm.config import SLAB_BYTES
from onnxfuse._targets.cuda.codegen.printer import TYPES


class Frame:
    """`columns` are the kernel's own, or those of one of its parts."""

    def __init__(
        self, kernel: ProductKernel, columns: Axes, column_name: str = "column", terms: int = 0
    ) -> None:
        self.terms = terms or SLAB_BYTES // byte_size(kernel.dtype)  # in one slab
        self.batch = Variable("batch", extent_of(kernel.batch))
        self.row = Variable("row", extent_of(kernel.rows))
        self.column = Variable(column_name, extent_of(columns))
        self.slab = Variable("slab", (extent_of(kernel.depth) + self.terms - 1) // self.terms)
        self.term = Variable("term", self.terms)
        self.depth_position = self.slab.expr * self.terms + self.term.expr
        self.coordinates: Coordinates = (
            spread(self.batch.expr, kernel.batch)
            | spread(self.row.expr, kernel.rows)
            | spread(self.column.expr, columns)
            | spread(self.depth_position, kernel.depth)
        )


def bind_results(block: Block, part: Part, sums: Sequence[str]) -> None:
    """`sums` are the texts of the part's sums, which for codes still lack their scales."""
    for result, text, scale in zip_longest(part.results, sums, part.scales):
        real = f"{TYPES[result.dtype]}({text})" if part.scales else text
        block.bind(result, real if scale is None else f"multiply({real}, {block.value(scale)})")


def by_sibling(kernel: ProductKernel, span: int, lines_for: Callable[[Part, int], list[str]]) -> list[str]:
    """Branches on the kernel's `column` to the lines for a part and a turn, which must return.

    They find their place in the part in `own`, and may use `span` columns from there on. A part's padding
    repeats its last columns.
    """
    if kernel.is_single:
        return ["const Index own = column;", *lines_for(kernel.parts[0], 0)]
    lines = []
    for part, start in zip(kernel.parts, kernel.starts, strict=True):
        place = f"Unsigned(column - {start})" if start else "Unsigned(column)"
        own = place if part.turns == 1 else f"{place} / {RUN * part.turns} * {RUN} + {place} % {RUN}"
        body = [f"const Index own = at_most({own}, {extent_of(part.columns) - span});"]
        for turn in range(len(part.rights)):
            inner, is_last = lines_for(part, turn), turn + 1 == len(part.rights)
            body += inner if is_last else braced(f"if ({place} / {RUN} % {part.turns} == {turn})", inner)
        is_last = part is kernel.parts[-1]
        lines += body if is_last else braced(f"if (column < {start + part.padded_columns})", body)
    return lines
