"""Comparing one output with its golden value."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfuse._report.wording import shape_text
from onnxfuse._verify.tolerance import Tolerance, scale


@dataclass(frozen=True)
class Comparison:
    name: str
    # Elements whose golden value is not NaN: with none, agreement shows nothing.
    elements: int
    # What differs, or None if the output passes.
    mismatch: str | None = None
    # Both are None for values that must be exact, and for those that could not be subtracted.
    largest_error: float | None = None
    scale: float | None = None


def compare(name: str, ours: Any, golden: Any, tolerance: Tolerance) -> list[Comparison]:
    """One comparison for a tensor, and one for each tensor of a sequence."""
    if _form(ours) != _form(golden):
        return [Comparison(name, 0, f"got {_form(ours)}, expected {_form(golden)}")]
    if golden is None or (isinstance(golden, list) and not golden):
        return [Comparison(name, 0)]
    if isinstance(golden, list):
        return [
            comparison
            for index, pair in enumerate(zip(ours, golden, strict=True))
            for comparison in compare(f"{name}[{index}]", *pair, tolerance)
        ]
    ours, golden = np.asarray(ours), np.asarray(golden)
    if "float" in golden.dtype.name or golden.dtype.kind == "c":
        return [_compare_floats(name, ours, golden, tolerance)]
    return [Comparison(name, golden.size, _mismatch(np.asarray(ours != golden), ours, golden, "differ"))]


def _form(value: Any) -> str:
    """Everything about a value that must match before its elements are looked at."""
    if value is None:
        return "no value"
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    array = np.asarray(value)
    return f"{'string' if array.dtype.kind in 'OSU' else array.dtype.name} {shape_text(array.shape)}"


def _compare_floats(name: str, ours: np.ndarray, golden: np.ndarray, tolerance: Tolerance) -> Comparison:
    wide = np.complex128 if golden.dtype.kind == "c" else np.float64
    with np.errstate(invalid="ignore", over="ignore"):
        got, expected = ours.astype(wide), golden.astype(wide)
        is_finite = np.isfinite(expected)
        is_same = (got == expected) | (np.isnan(got) & np.isnan(expected))
        error = np.where(is_same, 0.0, np.where(is_finite & np.isfinite(got), np.abs(got - expected), np.inf))
        absolute = tolerance.absolute(expected[is_finite], golden.dtype.name)
        allowed = np.where(is_finite, absolute + tolerance.rtol * np.abs(expected), 0.0)
    excess = np.where(error > allowed, error, 0.0)
    complaint = f"are off by more than {absolute:.2g} + {tolerance.rtol:.2g} * |expected|"
    return Comparison(
        name,
        elements=int(np.count_nonzero(~np.isnan(expected))),
        mismatch=_mismatch(excess, ours, golden, complaint),
        largest_error=float(error.max(initial=0.0)),
        scale=scale(expected[is_finite]),
    )


def _mismatch(wrongness: np.ndarray, ours: np.ndarray, golden: np.ndarray, complaint: str) -> str | None:
    """Count the nonzero elements of `wrongness`, and show the worst."""
    if not wrongness.any():
        return None
    worst = tuple(map(int, np.unravel_index(wrongness.argmax(), wrongness.shape)))
    return (
        f"{np.count_nonzero(wrongness):,} of {wrongness.size:,} values {complaint}; "
        f"at {list(worst)} got {ours[worst]!s}, expected {golden[worst]!s}"
    )
