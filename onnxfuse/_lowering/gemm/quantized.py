"""Multiply 8-bit codes as they are, where both operands are codes whose scales ignore the depth.

    sum(sa (a - za) * sb (b - zb)) = sa sb sum((a - za) (b - zb))

The template takes the zero points off the sums, and the scales go to the epilogue.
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

# Each term is at most 255 * 255, so a sum of this many fits 32 bits.
_DEEPEST_EXACT_SUM = 2**15
_ROUNDINGS = {f"round_{dtype.name.lower()}": dtype for dtype in FLOAT8S}


@dataclass(frozen=True)
class _Coded:
    dtype: DataType
    code: Scalar
    zero: Scalar | None = None
    scale: Scalar | None = None


def on_codes(kernel: GemmKernel) -> GemmKernel:
    """`kernel` itself, if its operands are not such codes."""
    if kernel.dtype not in (*HALVES, DataType.FLOAT, DataType.INT32):
        return kernel
    left = _coded(kernel.a, kernel.k)
    if left is None:
        return kernel
    found = {x: _coded(x, kernel.k) for part in kernel.parts for x in part.b_operands}
    rights = {
        x: coded for x, coded in found.items() if coded and (coded.dtype in BYTES) == (left.dtype in BYTES)
    }
    terms = extent_of(kernel.k)
    may_wrap = not isinstance(terms, int) or terms > _DEEPEST_EXACT_SUM
    if not rights or (left.dtype in BYTES and may_wrap and kernel.dtype != DataType.INT32):
        return kernel
    right_types = {coded.dtype for coded in rights.values()}
    if len(rights) < len(found) or len(right_types) > 1:
        raise NotOneKernelError("the products are not quantized alike")
    parts = (
        replace(
            part,
            b_operands=tuple(rights[x].code for x in part.b_operands),
            zeros=tuple(rights[x].zero for x in part.b_operands),
            scales=tuple(_times(left.scale, rights[x].scale) for x in part.b_operands),
        )
        for part in kernel.parts
    )
    return replace(
        kernel,
        dtype=left.dtype,
        b_quantized_dtype=right_types.pop(),
        a=left.code,
        a_zero=left.zero,
        parts=tuple(parts),
    )


def _coded(x: Scalar, depth: Axes) -> _Coded | None:
    match x:
        case Apply(function="select", operands=(Predicate() as inside, inner, Constant(value=0))):
            # A convolution pads with the real number 0, whose code is the zero point.
            coded = _coded(inner, depth)
            return coded and replace(coded, code=select(inside, coded.code, coded.zero or 0))
        case Apply(function="mul", operands=(a, b)):
            for steps, factor in ((a, b), (b, a)):
                if (scale := _per_sum(factor, depth)) and (coded := _coded(steps, depth)):
                    return replace(coded, scale=_times(coded.scale, scale))
        case Apply(function="sub", operands=(steps, offset)):
            coded, zero = _coded(steps, depth), _per_sum(offset, depth)
            if coded and zero and coded.dtype in BYTES and coded.zero is coded.scale is None:
                code = _as_code(zero, coded.dtype)
                return replace(coded, zero=code) if code else None
        case Apply(function="cast", operands=(inner,)) if x.dtype in (DataType.FLOAT, DataType.INT32):
            if inner.dtype in BYTES:
                return _Coded(inner.dtype, inner)
            coded = _coded(inner, depth)
            return coded if coded and coded.scale is None and coded.dtype in BYTES else None
        case Apply(function="round_float16" | "round_bfloat16", operands=(inner,)):
            return _coded(inner, depth)
        case Apply(function=function) if function in _ROUNDINGS:
            return _Coded(_ROUNDINGS[function], x)
        case Read(tensor=tensor) if tensor.dtype in FLOAT8S:
            return _Coded(tensor.dtype, x)
    return None


def _per_sum(x: Scalar, depth: Axes) -> Scalar | None:
    """`x`, if all the terms of a sum share it. What is read under a padding's guard need not be."""

    def unguarded(one: Read) -> Scalar:
        is_safe = not one.lookups and all(map(is_within, one.index, one.tensor.shape))
        return read(one.tensor, one.index) if is_safe else one

    x = with_reads(x, unguarded)
    return x if x.variables.isdisjoint(depth) else None


def _as_code(zero: Scalar, dtype: DataType) -> Scalar | None:
    while (
        isinstance(zero, Apply) and zero.function == "cast" and zero.dtype in (DataType.FLOAT, DataType.INT32)
    ):
        (zero,) = zero.operands
    if isinstance(zero, Constant):
        low, high = limits(dtype)
        return constant(zero.value, dtype) if low <= zero.value <= high and zero.value % 1 == 0 else None
    return zero if zero.dtype == dtype else None


def _times(a: Scalar | None, b: Scalar | None) -> Scalar | None:
    return a * b if a and b else a or b
