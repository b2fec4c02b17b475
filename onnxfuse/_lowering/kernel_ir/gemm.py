"""What the kernel of one product, or of several that share their left operand, computes."""

from dataclasses import dataclass

from onnx_ir import DataType

from onnxfuse._ir.dtypes import BYTES, compute_type
from onnxfuse._ir.scalar import Read, Scalar
from onnxfuse._lowering.kernel_ir.kernels import (
    REDUCED,
    Axes,
    Fold,
    Kernel,
    Work,
    extent_of,
    tiles_over,
    values_of,
)
from onnxfuse._symbolic.expression import Dim, Variable

# Products that one epilogue combines take turns in runs of this many columns, so one tile holds them all.
RUN = 8
MOST_COMBINED = 4
_PART_ALIGNMENT = RUN * MOST_COMBINED


@dataclass(frozen=True)
class Part:
    """Columns that have an epilogue of their own. It sees one result for each of the `rights`."""

    columns: Axes
    rights: tuple[Scalar, ...]
    results: tuple[Read, ...]
    # If the operands are codes: the zero point of each of the `rights`, and the factor on its sum.
    zeros: tuple[Scalar | None, ...] = ()
    scales: tuple[Scalar | None, ...] = ()

    @property
    def turns(self) -> int:
        return 1 << (len(self.rights) - 1).bit_length()

    @property
    def padded_columns(self) -> Dim:
        """The room it takes beside other parts."""
        return (
            (extent_of(self.columns) * self.turns + _PART_ALIGNMENT - 1) // _PART_ALIGNMENT * _PART_ALIGNMENT
        )


@dataclass(frozen=True)
class Groups:
    """Folds over each block of `height` rows and `width` columns of a kernel's one part."""

    height: Dim
    width: Dim
    folds: tuple[Fold, ...]
    is_held: bool = False  # a tile holds whole groups, so their elements can use the results


@dataclass(frozen=True)
class ProductKernel(Kernel):
    """Each result = sum over depth of left * right; left ignores the columns and right the rows.

    The parts lie side by side along the kernel's `columns`.
    """

    dtype: DataType  # of the operands as they are multiplied
    batch: Axes
    rows: Axes
    depth: Axes
    left: Scalar
    parts: tuple[Part, ...]
    groups: Groups | None = None
    joined: Scalar | None = None  # all the right operands over `columns`, once they are packed as one
    right_codes: DataType | None = None  # set if the operands are codes, and `dtype` is then the left one's
    left_zero: Scalar | None = None
    right_sums: Scalar | None = None  # of the right operand's codes over the depth, if they are constants
    transformed: Scalar | None = (
        None  # the first of a convolution's weights in Winograd's form, if it has them
    )

    @property
    def right_dtype(self) -> DataType:
        return self.right_codes or self.dtype

    @property
    def sum_dtype(self) -> DataType:
        return DataType.INT32 if self.dtype in BYTES else compute_type(self.dtype)

    @property
    def has_right_zeros(self) -> bool:
        return any(zero for part in self.parts for zero in part.zeros)

    @property
    def is_single(self) -> bool:
        return len(self.parts) == len(self.parts[0].rights) == 1

    @property
    def starts(self) -> list[Dim]:
        """The first of the kernel's columns that each part takes."""
        return [sum(x.padded_columns for x in self.parts[:number]) for number in range(len(self.parts))]

    @property
    def columns(self) -> Axes:
        if self.is_single:
            return self.parts[0].columns
        return (Variable("joined", sum(part.padded_columns for part in self.parts)),)

    @property
    def right(self) -> Scalar | None:
        """The one expression over `columns` that gives every right operand, if there is one."""
        return self.parts[0].rights[0] if self.is_single else self.joined

    @property
    def loops(self) -> list[Axes]:
        return [self.batch, self.rows, self.columns, self.depth]

    @property
    def operand_work(self) -> list[Work]:
        rights = (
            [(x.columns, x.rights) for x in self.parts]
            if self.right is None
            else [(self.columns, (self.right,))]
        )
        return [
            Work(self.batch + self.rows + self.depth, (self.left,), tiles_over(self.columns)),
            *(
                Work(self.batch + axes + self.depth, scalars, tiles_over(self.rows))
                for axes, scalars in rights
            ),
        ]

    @property
    def folds(self) -> tuple[Fold, ...]:
        return self.groups.folds if self.groups else ()

    def epilogue_work(self, part: int) -> Work:
        values = (*values_of([*self.stores_of(part), *self.folds]), *filter(None, self.parts[part].scales))
        return Work(self.batch + self.rows + self.parts[part].columns, values)

    @property
    def work(self) -> list[Work]:
        zeros = (zero for part in self.parts for zero in part.zeros)
        extras = (self.left_zero, self.right_sums, self.transformed, *zeros)
        return [
            *self.operand_work,
            *map(self.epilogue_work, range(len(self.parts))),
            Work(self.batch + self.columns, tuple(filter(None, extras))),
            Work(self.batch, values_of(self.stores_of(REDUCED))),
        ]

    @property
    def supplied(self) -> tuple[Scalar, ...]:
        return *(result for part in self.parts for result in part.results), *(x.result for x in self.folds)

    @property
    def product_flops(self) -> Dim:
        columns = sum(extent_of(part.columns) * len(part.rights) for part in self.parts)
        return 2 * extent_of(self.batch, self.rows, self.depth) * columns
