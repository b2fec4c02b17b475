"""Bounds how much of a norm's result its bias can cancel.

A folded norm's operand is rounded without the bias. That error is relative to `y - bias` and not to `y`, so
it can be 1 + |bias| / |y| times the unfolded one.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxfuse._ir.real_sizes import EXACT
from onnxfuse._ir.scalar import Apply, Constant, Scalar, walk
from onnxfuse._lowering.gemm.affine_norm import AffineNorm
from onnxfuse._lowering.kernel_ir.kernels import ReduceKernel

_MOST_BIAS = 3  # its length over that of the shortest result
_BISECTIONS = 40
_FUNCTIONS: dict[str, Callable[..., Any]] = {**EXACT, "div": np.divide, "pow": np.power}
_COMBINES: dict[str, Callable[..., Any]] = {"add": np.sum, "max": np.max, "min": np.min}


def may_cancel(norm: ReduceKernel, x: Scalar, affine: AffineNorm, gain: np.ndarray, bias: np.ndarray) -> bool:
    """Whether some row with a variance well above epsilon has a result far shorter than `bias`."""
    if not bias.any():
        return False
    with np.errstate(all="ignore"):
        ramp = np.linspace(-1e3, 1e3, len(bias))
        radius, other = (_normalized_length(norm, x, affine, row) for row in (ramp, ramp**3 + 1e8))
        if not math.isclose(radius, other, rel_tol=1e-3):
            return True
        shortest = _shortest_result(gain.astype(np.float64), bias.astype(np.float64), radius)
        return not np.linalg.norm(bias) <= _MOST_BIAS * shortest


def _normalized_length(norm: ReduceKernel, x: Scalar, affine: AffineNorm, row: np.ndarray) -> float:
    """The length of `scale * (row + shift)`, or NaN if that cannot be computed here."""
    values: dict[Scalar, Any] = {x: row}

    def value_of(root: Scalar) -> Any:
        for y in (y for y in walk([root], values.__contains__) if y not in values):
            if isinstance(y, Apply) and y.function in _FUNCTIONS:
                values[y] = _FUNCTIONS[y.function](*map(values.__getitem__, y.operands))
            else:
                values[y] = np.float64(y.value) if isinstance(y, Constant) else np.nan
        return values[root]

    for op in norm.reductions:
        values[op.result] = _COMBINES.get(op.combine, lambda _: np.nan)(value_of(op.value))
    shift = value_of(affine.shift) if affine.shift else 0
    return float(np.linalg.norm(value_of(affine.scale) * (row + shift)))


def _shortest_result(gain: np.ndarray, bias: np.ndarray, radius: float) -> float:
    """The least |gain * z + bias| where |z| = radius, from the dual of that trust-region problem.

    Any multiplier above -min(gain^2) gives a lower bound, and bisection finds the one that is exact.
    """
    squares = gain * gain
    low, high = -squares.min(), np.linalg.norm(gain * bias) / radius + np.finfo(np.float32).tiny
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_too_long = np.linalg.norm(gain * bias / (squares + middle)) > radius
        low, high = (middle, high) if is_too_long else (low, middle)
    return math.sqrt(max((bias * bias * high / (squares + high)).sum() - high * radius**2, 0))
