"""Multiply 8-bit quantized values directly, where neither operand's scale varies along K.

    sum(sa (a - za) * sb (b - zb)) = sa sb sum((a - za) (b - zb))

The template corrects the accumulators for the zero points, and the scales go to the epilogue.
"""

from dataclasses import dataclass, replace

from onnx_ir import DataType

from onnxfuse._ir.dtypes import BYTES, FLOAT8S, HALVES, limits
from onnxfuse._ir.scalar import (
    Apply,
    Constant,
    Predicate,
    Read,
    Scalar,
    constant,
    read,
    select,
    with_reads,
)
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import Axes, extent_of
from onnxfuse._lowering.region import NotOneKernelError
from onnxfuse._symbolic.expression import is_within

# Each product is at most 255 * 255, so an int32 accumulator holds this many.
_LARGEST_EXACT_K = 2**15
_ROUNDINGS = {f"round_{dtype.name.lower()}": dtype for dtype in FLOAT8S}


@dataclass(frozen=True)
class _Quantized:
    dtype: DataType
    value: Scalar
    zero: Scalar | None = None
    scale: Scalar | None = None


def with_quantized_operands(kernel: GemmKernel) -> GemmKernel:
    """The quantized form of `kernel`, or `kernel` itself if its operands are not quantized that way."""
    if kernel.dtype not in (*HALVES, DataType.FLOAT, DataType.INT32):
        return kernel
    a = _as_quantized(kernel.a, kernel.k)
    if a is None:
        return kernel
    found = {x: _as_quantized(x, kernel.k) for part in kernel.parts for x in part.b_operands}
    b_operands = {
        x: quantized
        for x, quantized in found.items()
        if quantized and (quantized.dtype in BYTES) == (a.dtype in BYTES)
    }
    k_extent = extent_of(kernel.k)
    may_wrap = not isinstance(k_extent, int) or k_extent > _LARGEST_EXACT_K
    if not b_operands or (a.dtype in BYTES and may_wrap and kernel.dtype != DataType.INT32):
        return kernel
    b_types = {quantized.dtype for quantized in b_operands.values()}
    if len(b_operands) < len(found) or len(b_types) > 1:
        raise NotOneKernelError("the GEMMs are not quantized alike")
    parts = (
        replace(
            part,
            b_operands=tuple(b_operands[x].value for x in part.b_operands),
            zeros=tuple(b_operands[x].zero for x in part.b_operands),
            scales=tuple(_times(a.scale, b_operands[x].scale) for x in part.b_operands),
        )
        for part in kernel.parts
    )
    return replace(
        kernel,
        dtype=a.dtype,
        b_quantized_dtype=b_types.pop(),
        a=a.value,
        a_zero=a.zero,
        parts=tuple(parts),
    )


def _as_quantized(x: Scalar, k: Axes) -> _Quantized | None:
    match x:
        case Apply(function="select", operands=(Predicate() as inside, inner, Constant(value=0))):
            # A convolution pads with the real number 0, whose quantized value is the zero point.
            quantized = _as_quantized(inner, k)
            return quantized and replace(
                quantized, value=select(inside, quantized.value, quantized.zero or 0)
            )
        case Apply(function="mul", operands=(inner, Constant(value=1))):
            return _as_quantized(inner, k)
        case Apply(function="mul", operands=(a, b)):
            for operand, factor in ((a, b), (b, a)):
                if (scale := _invariant_in_k(factor, k)) and (quantized := _as_quantized(operand, k)):
                    return replace(quantized, scale=_times(quantized.scale, scale))
        case Apply(function="sub", operands=(operand, offset)):
            quantized, zero = _as_quantized(operand, k), _invariant_in_k(offset, k)
            if quantized and zero and quantized.dtype in BYTES and quantized.zero is quantized.scale is None:
                zero = _as_zero_point(zero, quantized.dtype)
                return replace(quantized, zero=zero) if zero else None
        case Apply(function="cast", operands=(inner,)) if x.dtype in (DataType.FLOAT, DataType.INT32):
            if inner.dtype in BYTES:
                return _Quantized(inner.dtype, inner)
            quantized = _as_quantized(inner, k)
            return quantized if quantized and quantized.scale is None and quantized.dtype in BYTES else None
        case Apply(function="round_float16" | "round_bfloat16", operands=(inner,)):
            return _as_quantized(inner, k)
        case Apply(function=function) if function in _ROUNDINGS:
            return _Quantized(_ROUNDINGS[function], x)
        case Read(tensor=tensor) if tensor.dtype in FLOAT8S:
            return _Quantized(tensor.dtype, x)
    return None


def _invariant_in_k(x: Scalar, k: Axes) -> Scalar | None:
    """`x`, if it does not vary along K. A padding's guard is dropped from reads that are safe without it."""

    def unguarded(one: Read) -> Scalar:
        is_safe = not one.lookups and all(map(is_within, one.index, one.tensor.shape))
        return read(one.tensor, one.index) if is_safe else one

    x = with_reads(x, unguarded)
    return x if x.variables.isdisjoint(k) else None


def _as_zero_point(zero: Scalar, dtype: DataType) -> Scalar | None:
    match zero:
        case Apply(DataType.FLOAT | DataType.INT32, "cast", (inner,)) | Apply(
            _, "mul", (inner, Constant(value=1))
        ):
            return _as_zero_point(inner, dtype)
        case Constant(value=value):
            low, high = limits(dtype)
            return constant(value, dtype) if low <= value <= high and value % 1 == 0 else None
    return zero if zero.dtype == dtype else None


def _times(a: Scalar | None, b: Scalar | None) -> Scalar | None:
    return a * b if a and b else a or b
