"""The kernel of one GEMM, or of several horizontally fused GEMMs that share their A operand."""

from dataclasses import dataclass

from onnx_ir import DataType

from onnxfuse._ir.dtypes import BYTES, compute_type
from onnxfuse._ir.scalar import Read, Scalar, walk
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
NORMALIZED = -2  # `Store.part` for the result of a folded norm, which runs over M and K
NORM_CHUNK = 32  # the elements of a folded norm's row that share their partials; a tile holds whole chunks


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


@dataclass(frozen=True, kw_only=True)
class Pivots:
    """What was subtracted from each chunk of A before the gain, so that no large mean is rounded."""

    value: Read  # over the rows and the chunks; nearly always zero
    is_any: Scalar  # of a row
    chunk_sums: Read  # gain B, over the chunks and the fused N


@dataclass(frozen=True, kw_only=True)
class FoldedNorm:
    """A norm over the rows of A that is applied after the product: A holds only its input times its gain.

    The kernel finishes each row's statistics from the partials of its `chunks`, and gives the epilogues the
    row's `factors`, which are `scale`, `shift` and the weight of the bias. A row that is not `is_in_range` is
    multiplied again with `normalized` for A, and its factors are then 1, 0 and 0.
    """

    chunks: Axes
    reductions: tuple[ReduceOp, ...]
    factors: tuple[Read, ...]
    scale: Scalar
    shift: Scalar
    pivots: Pivots | None
    is_in_range: Scalar
    normalized: Scalar

    @property
    def statistics(self) -> list[Read]:
        """The results that `normalized` needs."""
        used = set(walk([self.normalized]))
        return [x.result for x in self.reductions if x.result in used]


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
    a_block: int = 0  # as in a Contraction
    b_sums: Scalar | None = None  # the sums of a constant quantized B over K
    winograd_b: Scalar | None = None  # the first of a convolution's Winograd-transformed weights, if any
    norm: FoldedNorm | None = None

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
    def reduces(self) -> bool:
        """Whether its epilogue has reductions, and so works on a whole tile at once."""
        return bool(self.groups or self.norm)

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
            *self._norm_work,
        ]

    @property
    def usual_reads(self) -> list[Read]:
        if self.norm is None:
            return self.reads
        usual = set(walk(x for work in self.work if work.repeats != 0 for x in work.scalars))
        return [x for x in self.reads if x in usual]

    @property
    def _norm_work(self) -> list[Work]:
        if (norm := self.norm) is None:
            return []
        rows, repeats = self.batch + self.m, tiles_over(self.n)
        return [
            Work(rows + norm.chunks, values_of(norm.reductions), repeats),
            Work(rows, (norm.scale, norm.shift, norm.is_in_range), repeats),
            Work(rows + norm.chunks + self.n, (norm.pivots.chunk_sums,) if norm.pivots else (), repeats=0),
            Work(rows + self.k, (norm.normalized,), len(self.stores_of(NORMALIZED))),
        ]

    @property
    def supplied(self) -> tuple[Scalar, ...]:
        reductions = self.reductions + (self.norm.reductions if self.norm else ())
        return (
            *(result for part in self.parts for result in part.results),
            *(x.result for x in reductions),
            *(self.norm.factors if self.norm else ()),
        )

    @property
    def gemm_flops(self) -> Dim:
        total_n = sum(extent_of(part.n) * len(part.b_operands) for part in self.parts)
        return 2 * extent_of(self.batch, self.m, self.k) * total_n
