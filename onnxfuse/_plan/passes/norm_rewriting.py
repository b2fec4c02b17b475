"""The two GEMM kernels that do a norm's work between them.

With y = scale * (x + shift) * gain + bias, y B = scale * ((gain * x) B + shift * (gain B)) + bias B. The
producer stores gain * x, and partial statistics for each chunk of a row. The consumer multiplies the former,
finishes the latter, and applies the rest in its epilogue.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import ml_dtypes
from onnx_ir import DataType

from onnxfuse._ir.scalar import (
    Read,
    Scalar,
    cast,
    constant,
    equal,
    read,
    select,
    unrounded,
    walk,
    with_indices,
    with_reads,
)
from onnxfuse._ir.tensor import Combine, Placeholder, Tensor
from onnxfuse._lowering.gemm.affine_norm import AffineNorm, times
from onnxfuse._lowering.kernel_ir.gemm import NORM_CHUNK, NORMALIZED, FoldedNorm, GemmKernel, Groups, Pivots
from onnxfuse._lowering.kernel_ir.kernels import (
    REDUCED,
    Axes,
    ReduceKernel,
    ReduceOp,
    Store,
    extent_of,
    flat_index,
    unflatten_axes,
)
from onnxfuse._plan.passes.norm_constants import NormConstants, fused_column
from onnxfuse._symbolic.expression import Dim, Variable, substitute

_FLOAT32_RANGE = 2.0**40  # of an operand's magnitude, so that neither its square nor its products leave it
_ABOVE_SUBNORMALS = 4  # how far a half operand's RMS must lie above the least normal number
ZERO = constant(0, DataType.FLOAT)


def moved_to(value: Scalar, norm: ReduceKernel, gemm: GemmKernel, columns: Axes) -> Scalar:
    """`value` from the loops of `norm` to those of `gemm`."""
    return with_indices(value, _mover(norm, gemm, columns))


def _mover(norm: ReduceKernel, gemm: GemmKernel, columns: Axes) -> Callable[[Dim], Dim]:
    places = unflatten_axes(flat_index(gemm.batch + gemm.m), norm.rows)
    places |= unflatten_axes(flat_index(columns), norm.columns)
    return lambda index: substitute(index, places)


def _supplied(*index: Dim) -> Read:
    """A new value that a template computes, once for each `index`."""
    return read(Tensor(DataType.FLOAT, (1,) * len(index)), index)


@dataclass(kw_only=True)
class Fold:
    """A chunk has a partial for each of the norm's reductions, the operand's largest magnitude, and its pivot
    if the norm has a shift. A variance's partial is taken about the chunk's own mean."""

    producer: GemmKernel
    produced: Store  # what the norm reads of its results
    norm: ReduceKernel
    x: Scalar
    y: Store  # the norm's other stores need no statistics
    length: int
    affine: AffineNorm
    consumer: GemmKernel
    constants: NormConstants | None  # None without a shift and a bias

    def __post_init__(self) -> None:
        rows, count = extent_of(self.norm.rows), len(self.norm.reductions) + (2 if self.affine.shift else 1)
        self._operand = Placeholder(self.consumer.dtype, (rows, self.length))
        self._partials = Placeholder(DataType.FLOAT, (rows, count, self.length // NORM_CHUNK))
        self._row = flat_index(self.consumer.batch + self.consumer.m)
        self._chunk = Variable("chunk", self.length // NORM_CHUNK)

    def producer_kernel(self) -> GemmKernel:
        kernel, reductions = self.producer, list[ReduceOp]()
        row, column = flat_index(kernel.batch + kernel.m), flat_index(kernel.n)
        tensor, move = self.produced.tensor, _mover(self.norm, kernel, kernel.n)
        as_stored = cast(unrounded(self.produced.value, tensor.dtype), tensor.dtype)

        def in_epilogue(value: Scalar) -> Scalar:
            return with_reads(with_indices(value, move), lambda x: as_stored if x.tensor is tensor else x)

        def over_chunk(value: Scalar, combine: Combine = "add") -> Scalar:
            result = _supplied(row, column // NORM_CHUNK)
            reductions.append(ReduceOp(result=result, combine=combine, value=value))
            return result

        partials: list[Scalar] = []
        for op in self.norm.reductions:
            value = in_epilogue(op.variance_of or op.value)
            if op.variance_of:
                deviation = value - partials[self._mean_of(op)] * (1 / NORM_CHUNK)
                value = deviation * deviation
            partials.append(over_chunk(value, op.combine))
        x, gain = in_epilogue(self.x), in_epilogue(self.affine.gain)
        pivots = [_pivot(x, gain, over_chunk)] if self.affine.shift else []
        operand = times(gain, x - pivots[0] if pivots else x)
        partials += [over_chunk(abs(operand), "max"), *pivots]
        stores = (
            *(
                replace(store, index=tuple(map(move, store.index)), value=in_epilogue(store.value))
                for store in self.norm.stores
                if store is not self.y
            ),
            Store(tensor=self._operand, index=(row, column), value=operand),
            *(
                Store(tensor=self._partials, index=(row, i, column // NORM_CHUNK), value=value, part=REDUCED)
                for i, value in enumerate(partials)
            ),
        )
        groups = Groups(height=1, width=NORM_CHUNK, reductions=tuple(reductions), fits_a_tile=True)
        return replace(kernel, stores=kernel.stores + stores, groups=groups)

    def consumer_kernel(self, stores_result: bool) -> GemmKernel:
        kernel, y, norm = self.consumer, self.y, self._folded_norm()
        corrected = {
            result: self._corrected(result, norm, fused_column(kernel, number, gemm, flat_index(part.n)))
            for number, part in enumerate(kernel.parts)
            for gemm, result in enumerate(part.results)
        }

        def in_epilogue(value: Scalar) -> Scalar:
            return with_reads(value, lambda one: corrected.get(one, one))

        def reducing(op: ReduceOp) -> ReduceOp:
            variance_of = op.variance_of and in_epilogue(op.variance_of)
            return replace(op, value=in_epilogue(op.value), variance_of=variance_of)

        stores = [replace(store, value=in_epilogue(store.value)) for store in kernel.stores]
        if stores_result:
            index = tuple(map(_mover(self.norm, kernel, kernel.k), y.index))
            stores.append(Store(tensor=y.tensor, index=index, value=norm.normalized, part=NORMALIZED))
        groups = kernel.groups and replace(kernel.groups, reductions=tuple(map(reducing, kernel.reductions)))
        a = read(self._operand, (self._row, flat_index(kernel.k)))
        return replace(kernel, a=a, stores=tuple(stores), groups=groups, norm=norm)

    def _corrected(self, result: Read, norm: FoldedNorm, column: Dim) -> Scalar:
        scale, shift, has_bias = norm.factors
        if self.constants is None:
            return scale * result
        gain_b, bias_b = (read(self.constants.sums, (number, column)) for number in range(2))
        scaled = scale * (result + shift * gain_b if self.affine.shift else result)
        return scaled + has_bias * bias_b if self.affine.bias else scaled

    def _folded_norm(self) -> FoldedNorm:
        kernel, y, ops, reductions = self.consumer, self.y, self.norm.reductions, list[ReduceOp]()

        def partial(number: int) -> Read:
            return read(self._partials, (self._row, number, self._chunk.expr))

        def over_row(value: Scalar, combine: Combine = "add", variance_of: Scalar | None = None) -> Scalar:
            result = _supplied(self._row)
            reductions.append(ReduceOp(result=result, combine=combine, value=value, variance_of=variance_of))
            return result

        totals = [over_row(partial(i), op.combine) for i, op in enumerate(ops)]
        for i, mean in ((i, self._mean_of(op)) for i, op in enumerate(ops) if op.variance_of):
            # Chan's formula: the variance within the chunks plus that between them.
            chunk_mean = partial(mean) * (1 / NORM_CHUNK)
            deviation = chunk_mean - totals[mean] / self.length
            totals[i] += over_row(deviation * deviation, variance_of=chunk_mean) * NORM_CHUNK
        move = _mover(self.norm, kernel, kernel.k)
        results = {with_indices(op.result, move): total for op, total in zip(ops, totals, strict=True)}
        scale, shift, normalized = (
            with_reads(with_indices(value, move), lambda one: results.get(one, one))
            for value in (self.affine.scale, self.affine.shift or ZERO, unrounded(y.value, y.tensor.dtype))
        )
        is_in_range = self._is_in_range(over_row(partial(len(ops)), "max"))
        is_in_range &= abs(scale) + abs(shift) < math.inf
        pivots = None
        if self.constants:
            is_in_range &= read(self.constants.are_finite, ()) > 0
        if self.constants and self.affine.shift:
            pivots = Pivots(
                value=(pivot := partial(len(ops) + 1)),
                is_any=over_row(abs(pivot), "max") > 0,
                chunk_sums=read(self.constants.sums, (2 + self._chunk.expr, flat_index(kernel.n))),
            )
        return FoldedNorm(
            chunks=(self._chunk,),
            reductions=tuple(reductions),
            factors=tuple(_supplied(self._row) for _ in range(3)),
            scale=scale,
            shift=shift,
            pivots=pivots,
            is_in_range=is_in_range,
            normalized=normalized,
        )

    def _mean_of(self, variance: ReduceOp) -> int:
        """The position of the sum from which `variance` takes its mean."""
        used = set(walk([variance.value]))
        return next(i for i, op in enumerate(self.norm.reductions) if op.result in used)

    def _is_in_range(self, largest: Scalar) -> Scalar:
        """Whether a row of the operand with that magnitude keeps its relative precision. NaN does not."""
        limits = ml_dtypes.finfo(self._operand.dtype.numpy())
        least = float(limits.smallest_normal) * _ABOVE_SUBNORMALS * math.sqrt(self.length)
        is_large_enough = (largest >= max(least, 1 / _FLOAT32_RANGE)) | equal(largest, 0)
        return is_large_enough & (largest <= min(float(limits.max), _FLOAT32_RANGE))


def _pivot(x: Scalar, gain: Scalar, total: Callable[[Scalar], Scalar]) -> Scalar:
    """The p that minimizes |gain * (x - p)| over a chunk, or zero if that does not halve its square.

    Rounding errors are proportional to that length. Whatever the row's mean is, the operand is then at most
    sqrt(2) times as long as gain * (x - mean).
    """
    scaled = times(gain, x)
    moment = total(times(gain, scaled))
    mean = moment / total(gain * gain)
    return select(2 * mean * moment > total(scaled * scaled), mean, 0)
