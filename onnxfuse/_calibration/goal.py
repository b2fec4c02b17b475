"""The user's tolerance, and how much of it some outputs use."""

import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np

from onnxfuse._report import schema
from onnxfuse._support.errors import InputError
from onnxfuse._verify.comparison import compare, cosine
from onnxfuse._verify.tolerance import Tolerance, cosine_share, examples_of, settings_of


class Goal:
    def __init__(self, min_cosine: float | None, rtol: float | None, atol: float | None) -> None:
        given = {"min_cosine": min_cosine, "rtol": rtol, "atol": atol}
        stated = {key: x for key, x in given.items() if x is not None}
        if not stated:
            raise InputError(
                "the precision auto needs a tolerance: a least cosine such as 0.999, or rtol and atol"
            )
        for key, x in stated.items():
            if not isinstance(x, numbers.Real) or not 0 <= float(x) < 2**127:
                raise InputError(f"{key} must be a finite number, zero or more, and not {x!r}")
        if min_cosine is not None and not 0 < min_cosine < 1:
            raise InputError(
                f"the least cosine must lie between 0 and 1, as 0.999 does, and not at {min_cosine}"
            )
        if rtol is not None or atol is not None:  # or `verify`'s default for the other would be spent too
            stated |= {"rtol": rtol or 0, "atol": atol or 0}
        self.stated = cast(schema.Tolerance, {key: float(x) for key, x in stated.items()})
        self._tolerance = Tolerance().with_settings(settings_of(self.stated))

    def error(
        self, outputs: Mapping[str, Any], expected: Mapping[str, Any], floats_only: bool = False
    ) -> float:
        """The worst output's error as a share of the tolerance. What must be exact gives 0 or infinity."""
        shares = [0.0]
        for name, ours, golden in _pairs(outputs, expected):
            if _are_floats(ours, golden):
                shares.append(self._share(ours, golden, self._tolerance.of(name)))
            elif not floats_only or is_float(golden):
                differs = any(x.mismatch for x in compare(name, ours, golden, self._tolerance))
                shares.append(math.inf if differs else 0)
        return max(shares)

    def _share(self, ours: np.ndarray, golden: np.ndarray, tolerance: Tolerance) -> float:
        type_name, is_finite = golden.dtype.name, np.isfinite(golden)
        if not is_finite.all():
            if not np.array_equal(ours[~is_finite], golden[~is_finite], equal_nan=True):
                return math.inf
            ours, golden = (np.where(is_finite, x, 0) for x in (ours, golden))
        if not np.isfinite(ours).all():
            return math.inf
        ours, golden, share = ours.astype(np.float64), golden.astype(np.float64), 0.0
        if tolerance.checks_elements:
            allowed = tolerance.absolute(golden, type_name) + tolerance.rtol * np.abs(golden)
            with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
                share = float(np.where(ours == golden, 0, np.abs(ours - golden) / allowed).max(initial=0))
        if tolerance.min_cosine is not None:
            share = max(share, cosine_share(ours, golden, tolerance.min_cosine))
        return share


def least_cosine(outputs: Mapping[str, Any], expected: Mapping[str, Any]) -> float:
    found = [1.0]
    for _, ours, golden in _pairs(outputs, expected):
        if _are_floats(ours, golden):
            both = np.isfinite(ours) & np.isfinite(golden)
            a, b = (examples_of(np.where(both, x, 0).astype(np.float64)) for x in (ours, golden))
            found += (max(x, 0) for x in map(cosine, a, b) if x is not None)
    return min(found)


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and "float" in value.dtype.name


def _are_floats(ours: Any, golden: Any) -> bool:
    return is_float(ours) and is_float(golden) and ours.shape == golden.shape


def _pairs(outputs: Mapping[str, Any], expected: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    for name, golden in expected.items():
        ours = outputs[name]
        if isinstance(golden, list) and isinstance(ours, list) and len(ours) == len(golden):
            yield from ((name, *pair) for pair in zip(ours, golden, strict=True))
        else:
            yield name, ours, golden
