"""How far a floating-point output may be from its golden value. docs/verify.md gives the reasons."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from onnxfuse._support.errors import InputError

# The error of a long sum follows the size of its terms and not of its result, so an element near
# zero in a tensor of large values is allowed this share of the tensor's scale.
_ROUNDING_SHARE = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
# What computing a float32 model at each precision adds.
PRECISION_SHARE = {"fp32": 0, "ieee": 0, "tf32": 3e-3, "fp16": 5e-3, "bf16": 4e-2}
# The default atol would pass anything in a small tensor, so it shrinks with the scale.
_MOST_ATOL_SHARE = 1e-3
NEGLIGIBLE = 1e-6  # ONNX Runtime's approximations of functions that level off are off by nearly that
# Masks fill with -1e4 or less, give or take the value that the fill was added to.
MASK_FILL = -9000.0
_MOST_MEDIANS = 1000.0
_SHORTEST_EXAMPLE = 8


class Setting(NamedTuple):
    output: str | None  # None for all
    key: str  # rtol, atol or min_cosine
    value: float
    is_flag: bool = False  # or else from a data.json


def settings_of(stated: Mapping[str, Any]) -> list[Setting]:
    """For all outputs, from the tolerance that a model was calibrated to."""
    return [Setting(None, key, stated[key], True) for key in ("rtol", "atol", "min_cosine") if key in stated]


@dataclass(frozen=True)
class Tolerance:
    """An element passes if `|ours - golden| <= absolute(tensor) + rtol * |golden|`."""

    rtol: float = 1e-3
    atol: float = 1e-4
    # The data set chose `rtol` and `atol` itself, so nothing is added for ordinary rounding.
    is_stated: bool = False
    precision: str = "fp32"
    is_exact: bool = False  # `atol` was given, so nothing is added for the precision either
    is_chosen: bool = False  # by the user, in whole or in part, so that nothing excuses missing it
    negligible: float = 0  # an error that is allowed however small the tensor's values are
    min_cosine: float | None = None  # for each example
    checks_elements: bool = True  # a cosine alone does not
    settings: tuple[Setting, ...] = ()  # still to be applied, in this order

    def with_settings(self, settings: Iterable[Setting]) -> "Tolerance":
        """`settings` override the earlier ones. Among them, one for a single output overrides one for all."""
        return replace(self, settings=(*self.settings, *sorted(settings, key=lambda x: x.output is not None)))

    def require_known(self, outputs: Collection[str], of_other_models: Collection[str]) -> None:
        for name in (x.output for x in self.settings if x.output not in (None, *outputs, *of_other_models)):
            known = ", ".join(map(repr, dict.fromkeys(outputs)))
            raise InputError(f"a tolerance is given for {name!r}, but the outputs are {known}")

    def of(self, output: str) -> "Tolerance":
        own = replace(self, settings=())
        for x in (x for x in self.settings if x.output in (None, output)):
            if x.key == "min_cosine":
                checks_elements = own.is_chosen and own.checks_elements
                own = replace(own, min_cosine=x.value, checks_elements=checks_elements, is_chosen=True)
                continue
            own = replace(own, rtol=x.value) if x.key == "rtol" else replace(own, atol=x.value, is_exact=True)
            own = replace(own, is_stated=own.is_stated or not x.is_flag, is_chosen=True, checks_elements=True)
        return own

    def absolute(self, golden: np.ndarray, type_name: str) -> float:
        """The absolute allowance for a tensor of type `type_name` whose finite values are `golden`."""
        if self.is_exact:
            return self.atol
        size = scale(golden)
        allowed = self.atol
        if not self.is_stated:
            allowed = min(allowed, _MOST_ATOL_SHARE * size if size else NEGLIGIBLE)
            allowed = max(allowed, _ROUNDING_SHARE.get(type_name, 0) * size, self.negligible)
        if type_name == "float32":
            allowed += PRECISION_SHARE[self.precision] * size
        return allowed


def examples_of(x: np.ndarray) -> np.ndarray:
    """A row for each item of the first axis, unless those are too short to have a direction."""
    return x.reshape(len(x) if x.ndim > 1 and x.size >= _SHORTEST_EXAMPLE * len(x) > 0 else 1, -1)


def cosine_share(got: np.ndarray, expected: np.ndarray, min_cosine: float) -> float:
    """The worst example's error, as a share of the longest that ensures `min_cosine`. All values are finite.

    A cosine itself would pass a result of the wrong size, and any single number of the right sign. Mask
    fills would hide every other element, so they are judged apart.
    """
    is_fill, share = expected.real <= MASK_FILL, 0.0
    for part in (is_fill, ~is_fill) if is_fill.any() else (True,):
        ours, golden = (examples_of(np.where(part, x, np.float64(0))) for x in (got, expected))
        unit = np.abs(golden).max(1, initial=0, keepdims=True)  # so that no square overflows
        unit[unit == 0] = 1
        with np.errstate(over="ignore"):
            errors = np.linalg.norm(ours / unit - golden / unit, axis=1)
        allowed = np.linalg.norm(golden / unit, axis=1) * np.sqrt(1 - min_cosine**2)
        share = max(share, float((errors / np.where(allowed, allowed, NEGLIGIBLE)).max()))
    return share


def scale(golden: np.ndarray) -> float:
    """The largest magnitude, except that mask fills and outliers may not excuse every other element."""
    magnitudes = np.abs(golden[(golden.real > MASK_FILL) & (golden != 0)])
    if not magnitudes.size:
        return 0.0
    return min(float(magnitudes.max()), max(1.0, _MOST_MEDIANS * float(np.median(magnitudes))))
