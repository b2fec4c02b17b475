"""Interval arithmetic on scalar expressions. Rounding is monotonic, so the ends are rounded as values are."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from onnx_ir import DataType

from onnxfuse._ir.dtypes import FLOATS, limits
from onnxfuse._ir.scalar import Apply, Constant, Scalar, walk

# The least and the largest value. None is for a float that could be anything, NaN included.
Bounds: TypeAlias = tuple[Any, Any] | None

ZERO, ONE = (0, 0), (1, 1)
# Each has its extremes where all its operands have theirs.
_MONOTONIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "min": min,
    "max": max,
    "less": operator.lt,
    "less_equal": operator.le,
}
_LOGICAL: dict[str, Callable[..., Any]] = {"and": min, "or": max, "xor": operator.ne, "not": operator.not_}


def bounds_of(root: Scalar, leaf: Callable[[Scalar], Bounds]) -> Bounds:
    """`leaf` bounds the reads, indices and predicates. Zero times an unknown number counts as zero."""
    found: dict[Scalar, Bounds] = {}
    for x in walk([root], lambda x: not isinstance(x, Apply)):
        if isinstance(x, Apply):
            bounds = _applied(x, [found[operand] for operand in x.operands])
        else:
            bounds = (x.value.item(),) * 2 if isinstance(x, Constant) else leaf(x)
        found[x] = _in_type(bounds, x.dtype)
    return found[root]


def _applied(x: Apply, operands: list[Bounds]) -> Bounds:
    if x.function == "select":
        condition, a, b = operands
        if condition in (ZERO, ONE):
            return a if condition == ONE else b
        return a and b and (min(a[0], b[0]), max(a[1], b[1]))
    if x.function == "mul" and ZERO in operands and None in operands:
        return ZERO
    known = [bounds for bounds in operands if bounds]
    if len(known) < len(operands):
        return None
    match x.function, known:
        case "cast", [(low, high)] if x.dtype == DataType.BOOL:
            return ONE if low > 0 or high < 0 else ZERO if low == high else None
        case "cast", [bounds] if x.dtype in FLOATS or x.operands[0].dtype not in FLOATS:
            return bounds
        case "round_float16" | "round_bfloat16", [bounds]:
            return _rounded(bounds, x.function.removeprefix("round_"))
        case "equal", [a, b]:
            return ZERO if a[1] < b[0] or b[1] < a[0] else ONE if a[0] == a[1] == b[0] == b[1] else None
        case "tanh", _:
            return -1, 1
        case "div", [_, (low, high)] if x.dtype in FLOATS and (low > 0 or high < 0):
            return _at_corners(operator.truediv, known)
    function = _MONOTONIC.get(x.function) or (_LOGICAL.get(x.function) if x.dtype == DataType.BOOL else None)
    return _at_corners(function, known) if function else None


def _at_corners(function: Callable[..., Any], operands: list[tuple[Any, Any]]) -> Bounds:
    values = [function(*corner) for corner in itertools.product(*operands)]
    has_infinity = any(math.isinf(end) for bounds in operands for end in bounds)
    has_zero = any(low <= 0 <= high for low, high in operands)
    if any(map(math.isnan, values)) or (function is operator.mul and has_infinity and has_zero):
        return None
    return min(values), max(values)


def _in_type(bounds: Bounds, dtype: DataType) -> Bounds:
    if dtype in FLOATS:
        return None if bounds is None or any(map(math.isnan, bounds)) else _rounded(bounds, dtype.numpy())
    lowest, highest = (0, 1) if dtype == DataType.BOOL else map(int, limits(dtype))
    return bounds if bounds and lowest <= bounds[0] and bounds[1] <= highest else (lowest, highest)


def _rounded(bounds: tuple[Any, Any], dtype: Any) -> Bounds:
    with np.errstate(over="ignore"):
        low, high = np.array(bounds, np.float64).astype(dtype)
    return float(low), float(high)
