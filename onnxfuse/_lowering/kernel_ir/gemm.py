"""The kernel of one GEMM, or of several horizontally fused GEMMs that share their A operand."""

from dataclasses import dataclass

from onnx_ir import DataType

from onnxfuse._ir.dtypes import BYTES, compute_type
from onnxfuse._ir.scalar import Read, Scalar
from onnxfuse._lowering.kernel_ir.kernels import (
    REDUCED,
    Axes,
    Kernel,
    ReduceOp,
    Work,
    extent_of,
    tiles_over,
    values_of,
)
from onnxfuse._symbolic.expression import Dim, Variable

# GEMMs that one epilogue combines are interleaved along N in runs of this width, so one tile holds them all.
INTERLEAVED_COLUMNS = 8
MOST_COMBINED = 4
_PART_ALIGNMENT = INTERLEAVED_COLUMNS * MOST_COMBINED


@dataclass(frozen=True)
class GemmPart:
    """A range of N with an epilogue of its own, which sees one accumulator for each of the `b_operands`."""

    n: Axes
    b_operands: tuple[Scalar, ...]
    results: tuple[Read, ...]
    # In a quantized GEMM: the zero point of each of the `b_operands`, and the scale of its accumulator.
    zeros: tuple[Scalar | None, ...] = ()
    scales: tuple[Scalar | None, ...] = ()

    @property
    def interleave(self) -> int:
        return 1 << (len(self.b_operands) - 1).bit_length()

    @property
    def padded_n(self) -> Dim:
        """Its extent along the fused N axis, interleaved and aligned."""
        return (
            (extent_of(self.n) * self.interleave + _PART_ALIGNMENT - 1) // _PART_ALIGNMENT * _PART_ALIGNMENT
        )


@dataclass(frozen=True)
class Groups:
    """Epilogue reductions over each block of `height` rows and `width` columns, in a GEMM with one part."""

    height: Dim
    width: Dim
    reductions: tuple[ReduceOp, ...]
    fits_a_tile: bool = False  # a tile holds whole groups, so their elements can use the results


@dataclass(frozen=True)
class GemmKernel(Kernel):
    """C[batch, m, n] = sum over k of A[batch, m, k] * B[batch, k, n], then an epilogue.

    Horizontally fused GEMMs are its `parts`, which are concatenated along N.
    """

    dtype: DataType  # of the operands as they are multiplied
    batch: Axes
    m: Axes
    k: Axes
    a: Scalar
    parts: tuple[GemmPart, ...]
    groups: Groups | None = None
    fused_b: Scalar | None = None  # all the B operands over `n`, once they are prepacked as one
    b_quantized_dtype: DataType | None = None  # set in a quantized GEMM, where `dtype` is then that of A
    a_zero: Scalar | None = None
    b_sums: Scalar | None = None  # the sums of a constant quantized B over K
    winograd_b: Scalar | None = None  # the first of a convolution's Winograd-transformed weights, if any

    @property
    def b_dtype(self) -> DataType:
        return self.b_quantized_dtype or self.dtype

    @property
    def acc_dtype(self) -> DataType:
        return DataType.INT32 if self.dtype in BYTES else compute_type(self.dtype)

    @property
    def has_b_zeros(self) -> bool:
        return any(zero for part in self.parts for zero in part.zeros)

    @property
    def is_single(self) -> bool:
        return len(self.parts) == len(self.parts[0].b_operands) == 1

    @property
    def starts(self) -> list[Dim]:
        """The offset of each part along the fused N axis."""
        return [sum(x.padded_n for x in self.parts[:number]) for number in range(len(self.parts))]

    @property
    def n(self) -> Axes:
        if self.is_single:
            return self.parts[0].n
        return (Variable("joined", sum(part.padded_n for part in self.parts)),)

    @property
    def b(self) -> Scalar | None:
        """The one expression over `n` that gives every B operand, if there is one."""
        return self.parts[0].b_operands[0] if self.is_single else self.fused_b

    @property
    def loops(self) -> list[Axes]:
        return [self.batch, self.m, self.n, self.k]

    @property
    def operand_work(self) -> list[Work]:
        b_operands = [(x.n, x.b_operands) for x in self.parts] if self.b is None else [(self.n, (self.b,))]
        return [
            Work(self.batch + self.m + self.k, (self.a,), tiles_over(self.n)),
            *(Work(self.batch + axes + self.k, scalars, tiles_over(self.m)) for axes, scalars in b_operands),
        ]

    @property
    def reductions(self) -> tuple[ReduceOp, ...]:
        return self.groups.reductions if self.groups else ()

    def epilogue_work(self, part: int) -> Work:
        values = (
            *values_of([*self.stores_of(part), *self.reductions]),
            *filter(None, self.parts[part].scales),
        )
        return Work(self.batch + self.m + self.parts[part].n, values)

    @property
    def work(self) -> list[Work]:
        zeros = (zero for part in self.parts for zero in part.zeros)
        extras = (self.a_zero, self.b_sums, self.winograd_b, *zeros)
        return [
            *self.operand_work,
            *map(self.epilogue_work, range(len(self.parts))),
            Work(self.batch + self.n, tuple(filter(None, extras))),
            Work(self.batch, values_of(self.stores_of(REDUCED))),
        ]

    @property
    def supplied(self) -> tuple[Scalar, ...]:
        return *(result for part in self.parts for result in part.results), *(
            x.result for x in self.reductions
        )

    @property
    def gemm_flops(self) -> Dim:
        total_n = sum(extent_of(part.n) * len(part.b_operands) for part in self.parts)
        return 2 * extent_of(self.batch, self.m, self.k) * total_n
