"""Floats that are worked out from sizes, as in `int(height * 0.7)`, and the sizes that come of them.

No polynomial rounds as a float does. So the host takes one that nearly does, and guards the difference,
which is the same for almost every size.
"""

import math
import sys
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnxfuse._ir.scalar import Apply, Constant, IndexValue, Scalar, cast, constant, position, walk
from onnxfuse._symbolic.expression import Atom, Dim, evaluate, is_nonnegative
from onnxfuse._symbolic.shape_env import ShapeEnv

# Only exactly rounded functions, so that the host and the device cannot disagree.
EXACT: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "fmod": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "floor": np.floor,
    "ceil": np.ceil,
    "sqrt": np.sqrt,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "cast": lambda x: x,
}
_LARGEST_DENOMINATOR, _LARGEST_INDEX = 1024, 2**31 - 1


def real(size: Dim) -> Scalar:
    return cast(position(size), DataType.FLOAT)


def applied(function: str, dtype: DataType, *numbers: Any) -> Any:
    with np.errstate(all="ignore"):
        return constant(EXACT[function](*numbers), dtype).value


def bits_of(number: np.generic) -> int:
    return int.from_bytes(number.tobytes(), sys.byteorder)


def from_bits(bits: int, dtype: DataType) -> Any:
    return np.frombuffer(bits.to_bytes(dtype.numpy().itemsize, sys.byteorder), dtype.numpy())[0]


def value_at(root: Scalar, sizes: Mapping[Atom, int]) -> Any:
    """A NumPy scalar. `root` is made of sizes, constants and exact functions."""
    values: dict[Scalar, Any] = {}
    for x in walk([root]):
        if isinstance(x, Apply):
            values[x] = applied(x.function, x.dtype, *map(values.__getitem__, x.operands))
        else:
            assert isinstance(x, Constant | IndexValue)
            values[x] = x.value if isinstance(x, Constant) else np.int64(evaluate(x.value, sizes))
    return values[root]


def decided(shape_env: ShapeEnv, x: Scalar) -> Any:
    """The value of `x`, for all the sizes that give it that value."""
    value = value_at(x, shape_env.hints)
    shape_env.fixed_bits[x] = bits_of(value)  # as bits, since NaN equals nothing
    return value


def truncated(shape_env: ShapeEnv, x: Scalar) -> Dim:
    """`x` rounded toward zero."""
    numerator, denominator = _fraction(x, shape_env)
    fits = all(shape_env.at_least(_LARGEST_INDEX, y) for y in (numerator, -numerator, denominator))
    near, whole = numerator // denominator if fits else 0, cast(x, DataType.INT64)
    decided(shape_env, whole - cast(position(near), DataType.INT64))
    return near + int(value_at(whole, shape_env.hints)) - shape_env.hint(near)


def _fraction(x: Scalar, shape_env: ShapeEnv) -> tuple[Dim, Dim]:
    """About `x`, with a positive denominator. A poor guess only serves fewer sizes."""
    if isinstance(x, IndexValue):
        return x.value, 1
    if isinstance(x, Constant) and math.isfinite(x.value):
        return Fraction(float(x.value)).limit_denominator(_LARGEST_DENOMINATOR).as_integer_ratio()
    if not isinstance(x, Apply):
        return 0, 1
    fractions = [_fraction(operand, shape_env) for operand in x.operands]
    (a, b), (c, d) = fractions[0], fractions[-1]
    match x.function:
        case "add" | "sub":
            return a * d + c * b * (1 if x.function == "add" else -1), b * d
        case "mul":
            return a * c, b * d
        case "div" if is_nonnegative(c - 1):
            return a * d, b * c
        case "neg":
            return -a, b
        case "floor" | "ceil":
            return (a + (b - 1) * (x.function == "ceil")) // b, 1
        case "min" | "max":
            return (c, d) if (shape_env.hint(a * d - c * b) < 0) == (x.function == "max") else (a, b)
    return (a, b) if x.function in ("cast", "abs") else (0, 1)
