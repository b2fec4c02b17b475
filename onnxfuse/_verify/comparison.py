"""Comparing one output with its golden value."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxfuse._report.render.wording import shape_text
from onnxfuse._verify.tolerance import Tolerance, cosine_share, scale

_TOP = (1, 5)


@dataclass(frozen=True)
class Comparison:
    name: str
    elements: int  # whose golden value is not NaN
    # What differs, or None if the output passes.
    mismatch: str | None = None
    differing: int = 0  # elements that do not pass
    # Both are None for values that must be exact, and for those that could not be subtracted.
    largest_error: float | None = None
    scale: float | None = None
    typical_error: float = 0  # the error's root mean square over the golden value's
    cosine: float | None = None
    # Along the last axis: the share of the k largest that are the golden ones, by k.
    top_k: dict[int, float] = field(default_factory=dict)
    non_finite: int = 0  # places where a NaN or an infinity is on one side only
    # Why a match with the golden value proves nothing, if that is so.
    blank: str | None = None

    @property
    def relative_error(self) -> float:
        return self.largest_error / self.scale if self.largest_error and self.scale else 0


def compare(name: str, ours: Any, golden: Any, tolerance: Tolerance) -> list[Comparison]:
    """One comparison for a tensor, and one for each tensor of a sequence."""
    tolerance = tolerance.of(name)
    if _form(ours) != _form(golden):
        return [Comparison(name, 0, f"got {_form(ours)}, expected {_form(golden)}")]
    if golden is None or (isinstance(golden, list) and not golden):
        return [Comparison(name, 0, blank="empty")]
    if isinstance(golden, list):
        return [
            comparison
            for index, pair in enumerate(zip(ours, golden, strict=True))
            for comparison in compare(f"{name}[{index}]", *pair, tolerance)
        ]
    if isinstance(golden, dict):
        ours, golden = list(map(ours.get, golden)), list(golden.values())
    ours, golden = np.asarray(ours), np.asarray(golden)
    if "float" in golden.dtype.name or golden.dtype.kind == "c":
        return [_compare_floats(name, ours, golden, tolerance)]
    differs = np.asarray(ours != golden)
    mismatch = _mismatch(differs, ours, golden, "differ")
    return [Comparison(name, golden.size, mismatch, int(differs.sum()), blank=blankness(golden))]


def compare_all(ours: Mapping[str, Any], golden: Mapping[str, Any], tolerance: Tolerance) -> list[Comparison]:
    return [x for name, value in golden.items() for x in compare(name, ours.get(name), value, tolerance)]


def blankness(golden: np.ndarray) -> str | None:
    numbers = golden[golden == golden]
    if not numbers.size:
        return "all NaN" if golden.size else "empty"
    return (
        "constant"
        if golden.size > 1 and numbers.size == golden.size and (numbers == numbers[0]).all()
        else None
    )


def _form(value: Any) -> str:
    """Everything about a value that must match before its elements are looked at."""
    if value is None:
        return "no value"
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    if isinstance(value, dict):
        return f"a map of {sorted(value)}"
    array = np.asarray(value)
    return f"{'string' if array.dtype.kind in 'OSU' else array.dtype.name} {shape_text(array.shape)}"


def _compare_floats(name: str, ours: np.ndarray, golden: np.ndarray, tolerance: Tolerance) -> Comparison:
    wide = np.complex128 if golden.dtype.kind == "c" else np.float64
    with np.errstate(invalid="ignore", over="ignore"):
        got, expected = ours.astype(wide), golden.astype(wide)
        is_finite = np.isfinite(expected)
        is_same = (got == expected) | (np.isnan(got) & np.isnan(expected))
        both_finite = is_finite & np.isfinite(got)
        error = np.where(is_same, 0.0, np.where(both_finite, np.abs(got - expected), np.inf))
        absolute = tolerance.absolute(expected[is_finite], golden.dtype.name)
        allowed = np.where(is_finite, absolute + tolerance.rtol * np.abs(expected), 0.0)
    ranks = wide is np.float64 and got.ndim > 0 and got.size > 0
    excess = np.where(error > allowed if tolerance.checks_elements else np.isinf(error), error, 0.0)
    complaint = f"are off by more than {absolute:.2g} + {tolerance.rtol:.2g} * |expected|"
    mismatch = _mismatch(
        excess, ours, golden, complaint if tolerance.checks_elements else "differ infinitely"
    )
    if tolerance.min_cosine is not None and not mismatch:
        share = cosine_share(
            np.where(both_finite, got, 0), np.where(both_finite, expected, 0), tolerance.min_cosine
        )
        if share > 1:
            mismatch = f"the error is {share:.3g} times what a cosine of {tolerance.min_cosine:g} allows"
    return Comparison(
        name,
        elements=int(np.count_nonzero(~np.isnan(expected))),
        mismatch=mismatch,
        differing=int(np.count_nonzero(excess)),
        largest_error=float(error.max(initial=0.0)),
        scale=scale(expected[is_finite]),
        typical_error=_typical_error(got[both_finite], expected[both_finite]),
        cosine=cosine(got[both_finite], expected[both_finite]),
        top_k={k: _top_agreement(got, expected, k) for k in _TOP if ranks and 2 * k <= got.shape[-1]},
        non_finite=int(np.count_nonzero(~is_same & ~both_finite)),
        blank=blankness(expected),
    )


def _typical_error(got: np.ndarray, expected: np.ndarray) -> float:
    if not (largest := np.abs(expected).max(initial=0)):
        return 0
    with np.errstate(over="ignore"):
        return float(np.linalg.norm(got / largest - expected / largest) / np.linalg.norm(expected / largest))


def cosine(got: np.ndarray, expected: np.ndarray) -> float | None:
    if not (got.any() and expected.any()):
        return None
    a, b = (x / np.abs(x).max() for x in (got, expected))  # so that no square overflows
    return float(np.vdot(a, b).real / np.linalg.norm(a) / np.linalg.norm(b))


def _top_agreement(got: np.ndarray, expected: np.ndarray, k: int) -> float:
    """A value that ties with the golden k-th counts as one of them."""
    got, expected = (np.where(np.isnan(x), -np.inf, x) for x in (got, expected))
    chosen = np.take_along_axis(expected, np.argpartition(got, -k)[..., -k:], -1)
    return float((chosen >= np.partition(expected, -k)[..., -k, None]).mean())


def _mismatch(wrongness: np.ndarray, ours: np.ndarray, golden: np.ndarray, complaint: str) -> str | None:
    """Count the nonzero elements of `wrongness`, and show the worst."""
    if not wrongness.any():
        return None
    worst = tuple(map(int, np.unravel_index(wrongness.argmax(), wrongness.shape)))
    return (
        f"{np.count_nonzero(wrongness):,} of {wrongness.size:,} values {complaint}; "
        f"at {list(worst)} got {ours[worst]!s}, expected {golden[worst]!s}"
    )
