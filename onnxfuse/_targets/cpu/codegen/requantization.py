"""Recognises QuantizeLinear's arithmetic, which has a shorter exact form than its primitives give."""

from typing import NamedTuple

from onnx_ir import DataType

from onnxfuse._ir.dtypes import BYTES, limits
from onnxfuse._ir.scalar import Apply, Constant, Scalar

# Within these, no step of the division by FMA overflows, or underflows where it matters.
_LEAST_SCALE, _MOST_SCALE = 2.0**-60, 2.0**60


class Requantization(NamedTuple):
    """clamp(rint(x / scale) + zero)"""

    x: Scalar
    scale: float
    zero: int


def requantization_of(code: Scalar) -> Requantization | None:
    match code:
        case Apply(
            function="cast",
            operands=(
                Apply(
                    DataType.FLOAT,
                    "min",
                    (Apply(function="max", operands=(steps, Constant(value=low))), Constant(value=high)),
                ),
            ),
        ) if code.dtype in BYTES and (low, high) == limits(code.dtype):
            pass
        case _:
            return None
    zero = 0
    match steps:
        case Apply(function="add", operands=(inner, Constant(value=value))) if low <= value <= high and (
            value % 1 == 0
        ):
            steps, zero = inner, int(value)
    match steps:
        case Apply(
            function="rint", operands=(Apply(function="div", operands=(x, Constant(value=scale))),)
        ) if _LEAST_SCALE <= scale <= _MOST_SCALE:
            return Requantization(x, float(scale), zero)
        case Apply(function="rint", operands=(x,)):
            return Requantization(x, 1.0, zero)
    return None
