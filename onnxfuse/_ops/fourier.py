"""DFT and STFT, as GEMMs with constant tables. A long transform takes two, as in Cooley and Tukey's FFT."""

from __future__ import annotations

import functools
import math
import operator
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnxfuse._ir.dtypes import compute_type
from onnxfuse._ir.scalar import Scalar, cast, constant, equal, maximum, select
from onnxfuse._ir.tensor import Contraction, Map, Placeholder, Reader, Tensor
from onnxfuse._ops.compose import (
    elementwise,
    fusion_barrier,
    part,
    positions,
    reduce,
    reshape,
    strided,
    transpose,
)
from onnxfuse._ops.reductions import converted
from onnxfuse._ops.registry import Call, Kind, UnsupportedError, op
from onnxfuse._symbolic.expression import Dim
from onnxfuse._symbolic.indexing import Index

_LONGEST_DIRECT = 256  # a longer transform is split, if its length has factors
_LEAST_FACTOR, _LARGEST_TABLE = 4, 2**21


class _Table(NamedTuple):
    """Roots of unity, indexed by (group, input, its part, output, its part). A part is real or imaginary.

    Group g's output k is the frequency g + groups * k.
    """

    length: int
    shape: tuple[int, int, int, int, int]
    sign: int
    scale: float
    dtype: ir.DataType


@functools.lru_cache(maxsize=8)  # so that all traces of a model share one weight
def _roots(table: _Table) -> ir.TensorProtocol:
    groups, inputs, parts_in, outputs, parts_out = table.shape
    roots = np.exp(table.sign * 2j * np.pi * np.arange(table.length) / table.length)
    # Exact zeros keep the imaginary part of a real signal's first and middle bin at zero.
    cos, sin = (np.where(abs(x) < 1e-15, 0, x) * table.scale for x in (roots.real, roots.imag))
    rotations = np.array([[cos, sin], [-sin, cos]], table.dtype.numpy())[:parts_in, :parts_out]
    group, place, output = np.ogrid[:groups, :inputs, :outputs]
    chosen = rotations[:, :, place * (group + groups * output) % table.length]
    return ir.tensor(np.ascontiguousarray(chosen.transpose(2, 3, 0, 4, 1)))


def _multiplied(call: Call, x: Tensor, table: _Table) -> Tensor:
    """From (..., group, input, part) to (..., group, output, part)."""
    call.require(math.prod(table.shape) <= _LARGEST_TABLE, "its length is too large, or has no small factors")
    roots = Placeholder(table.dtype, table.shape, _roots(table))
    is_grouped = table.shape[0] > 1
    return Contraction(
        table.dtype,
        (*x.shape[:-2], *table.shape[3:]),
        table.shape[1:3],
        lambda at, index, k: at(x, index[:-2] + k),
        lambda at, index, k: at(roots, (index[-3] if is_grouped else 0, *k, *index[-2:])),
        "gemm",
        operands=(x, roots),
    )


def _transform(
    call: Call, x: Tensor, length: int, outputs: int, parts: int = 2, is_inverse: bool = False
) -> Tensor:
    """The first `outputs` of the transform of x, which is (..., sample, part), cut or padded to `length`."""
    dtype, wide = x.dtype, compute_type(x.dtype)
    x, parts_in = _fitted(converted(call, x, wide), length), call.shape_env.fixed(x.shape[-1])
    sign, scale = (1, 1 / length) if is_inverse else (-1, 1.0)
    inner = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    table = _Table(length, (1, length, parts_in, outputs, parts), sign, scale, wide)
    is_direct = length <= _LONGEST_DIRECT or inner < _LEAST_FACTOR
    y = _multiplied(call, x, table) if is_direct else _in_two_steps(call, x, inner, table)
    y = converted(call, y, dtype)
    return y if is_inverse else _without_empty_bins(call, y, x)


def _without_empty_bins(call: Call, spectrum: Tensor, x: Tensor) -> Tensor:
    """A real part that cancels exactly becomes a small fraction of one rounding, unless all of x is zero.

    ONNX Runtime leaves rounding noise in such a bin, and models rely on it: an exported phase is
    Atan(imaginary / real), where 0 / 0 would make a whole waveform NaN. Only the first bin of a length that
    is a power of two is a plain sum there.
    """
    peak = fusion_barrier(reduce(elementwise(call, abs, x), "max", (x.rank - 2, x.rank - 1)))
    fraction = float(np.finfo(x.dtype.numpy()).eps) / 256
    least = float(ml_dtypes.finfo(spectrum.dtype.numpy()).smallest_subnormal)
    first_bin = int(call.shape_env.fixed(x.shape[-2]).bit_count() == 1)

    def floored(value: Scalar, peak: Scalar, frequency: Scalar, part: Scalar) -> Scalar:
        is_empty = equal(value, 0) & equal(part, 0) & (frequency >= first_bin) & (peak > 0)
        return select(is_empty, cast(maximum(fraction * peak, least), spectrum.dtype), value)

    places = (positions(spectrum.shape[-2:], axis) for axis in (0, 1))
    return elementwise(call, floored, spectrum, peak, *places)


def _in_two_steps(call: Call, x: Tensor, inner: int, table: _Table) -> Tensor:
    """The product with `table`, whose length has the factor `inner`."""
    length, (_, _, parts_in, outputs, parts), sign, scale, wide = table
    front = x.shape[:-2]

    def swapped(y: Tensor) -> Tensor:
        return transpose(y, [*range(len(front)), y.rank - 2, y.rank - 3, y.rank - 1])

    outer = length // inner
    columns = -(-outputs // outer)
    x = swapped(reshape(x, (*front, outer, inner, parts_in)))
    x = _multiplied(call, x, _Table(outer, (1, outer, parts_in, outer, 2), sign, 1.0, wide))
    x = swapped(fusion_barrier(x))
    x = _multiplied(call, x, _Table(length, (outer, inner, 2, columns, parts), sign, scale, wide))
    x = reshape(swapped(fusion_barrier(x)), (*front, columns * outer, parts))
    return part(x, len(front), 0, outputs)


def _fitted(x: Tensor, length: int) -> Tensor:
    def element(at: Reader, index: Index) -> Scalar:
        return at.when([x.shape[-2] - 1 - index[-2]], partial(at, x, index), constant(0, x.dtype))

    return Map(x.dtype, (*x.shape[:-2], length, x.shape[-1]), element, operands=(x,))


def _only(call: Call, slot: int) -> Dim | None:
    sizes = call.sizes(slot)
    call.require(sizes is None or len(sizes) == 1, f"input {slot} is not one number")
    return None if sizes is None else sizes[0]


def _constant_length(length: Dim | None) -> int:
    if not isinstance(length, int) or length < 1:
        raise UnsupportedError("its length is not a positive constant")
    return length


def _is_complex(call: Call, x: Tensor) -> bool:
    call.require(x.rank >= 2 and call.shape_env.fixed(x.shape[-1]) in (1, 2), "its signal is malformed")
    return call.shape_env.equal(x.shape[-1], 2)


@op("DFT", Kind.ANCHOR, host_inputs=(1, 2))
def discrete_fourier_transform(call: Call) -> Tensor:
    x, is_inverse, is_onesided = call[0], call.attribute("inverse", 0), call.attribute("onesided", 0)
    is_complex, (axis, *rest) = (
        _is_complex(call, x),
        call.integers(2) or [call.attribute("axis", 1 if call.opset < 20 else -2)],
    )
    axis = call.axis(axis, x.rank)
    call.require(not rest and axis < x.rank - 1 and x.size != 0, "its axis is malformed, or its signal empty")
    call.require(not is_onesided or is_complex == bool(is_inverse), "its signal has no one-sided transform")
    order = [*(n for n in range(x.rank - 1) if n != axis), axis, x.rank - 1]
    x, stated = transpose(x, order), _only(call, 1)
    if is_inverse and is_onesided:
        length = _constant_length(2 * (x.shape[-2] - 1) if stated is None else stated)

        def with_mirror(value: Scalar, frequency: Scalar) -> Scalar:
            """A bin also stands for its conjugate, unless that is itself."""
            is_own = equal(frequency, 0) | equal(2 * frequency, length)
            return select(is_own, value, 2 * value)

        x = _fitted(x, length // 2 + 1)
        x = elementwise(call, with_mirror, x, positions((length // 2 + 1, 1), 0))
        result = _transform(call, x, length, length, parts=1, is_inverse=True)
    else:
        length = _constant_length(x.shape[-2] if stated is None else stated)
        result = _transform(call, x, length, length // 2 + 1 if is_onesided else length, 2, is_inverse)
    return transpose(result, [order.index(n) for n in range(x.rank)])


@op("STFT", Kind.ANCHOR, host_inputs=(1, 3))
def short_time_fourier_transform(call: Call) -> Tensor:
    # ONNX Runtime also takes a real signal without its last axis.
    x = reshape(call[0], (*call[0].shape, 1)) if call[0].rank == 2 else call[0]
    step, window, stated = _only(call, 1) or 0, call.optional(2), _only(call, 3)
    call.require(
        x.rank == 3 and (window is None or window.rank == 1), "its signal or its window is malformed"
    )
    length, is_onesided = (
        _constant_length(window.shape[0] if window else stated),
        call.attribute("onesided", 1),
    )
    call.require_equal([length], [length if stated is None else stated])
    call.require(not (_is_complex(call, x) and is_onesided), "its signal has no one-sided transform")
    fits = call.shape_env.at_least(step, 1) and call.shape_env.at_least(x.shape[1], length)
    call.require(fits, "its frames do not fit its signal")
    shape = (x.shape[0], (x.shape[1] - length) // step + 1, length, x.shape[2])
    frames = strided(x, shape, lambda index: (index[0], index[1] * step + index[2], index[3]))
    if window:
        frames = elementwise(call, operator.mul, frames, reshape(window, (length, 1)))
    return _transform(call, frames, length, length // 2 + 1 if is_onesided else length)
