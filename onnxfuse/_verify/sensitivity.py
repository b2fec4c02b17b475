"""The evidence that a model amplifies rounding, taken on the reference alone."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._support.errors import InputError
from onnxfuse._support.locks import cached_property
from onnxfuse._verify.comparison import Comparison, compare_all
from onnxfuse._verify.diagnosis.rounding import MOST_ROUNDINGS, Probes, Values, are_alike
from onnxfuse._verify.reference import outputs_of
from onnxfuse._verify.shortcuts import without_shortcuts
from onnxfuse._verify.tolerance import Tolerance

# Another machine's ONNX Runtime is about as far from this one's as a probe is.
_MOST_MOVES_OF_GOLDEN_DATA = 2
_MANY_VALUES = 32


class Sensitivity:
    """How far ONNX Runtime's outputs for a whole model move from `own` when it rounds differently."""

    def __init__(
        self, model: ir.Model, feeds: Values, own: Values, tolerance: Tolerance, precision: str
    ) -> None:
        self._model, self._feeds, self._own = model, feeds, own
        self._strict, self._precision = tolerance, precision

    @property
    def amplifies(self) -> bool:
        return any(x.mismatch for x in self._moves)

    def evidence_for(self, ours: Values, expected: Values, tolerance: Tolerance) -> str | None:
        """In words, if the reference misses the tolerance against itself by about as much as `ours`."""
        misses = [x for x in compare_all(ours, expected, tolerance) if x.mismatch]
        for cause, moves in self._causes():
            amplified = [x for x in moves if x.mismatch]
            if amplified and all(any(_is_like(x, move, MOST_ROUNDINGS) for move in moves) for x in misses):
                worst = max(amplified, key=lambda x: x.relative_error)
                return f"{cause}, ONNX Runtime's own {worst.name} {_move_text(worst)}"
        if self._is_settled(ours, expected, tolerance):
            return f"a few roundings at {self._precision} move the same values of ONNX Runtime's own as far"
        return None

    def gives(self, golden: Values) -> bool:
        return not any(x.mismatch for x in compare_all(golden, self._own, self._strict))

    def could_give(self, golden: Values) -> bool:
        """Whether ONNX Runtime might have made this data, on some machine."""
        if not (misses := [x for x in compare_all(golden, self._own, self._strict) if x.mismatch]):
            return True
        if self._exact and not any(x.mismatch for x in compare_all(golden, self._exact[0], self._strict)):
            return True
        for name in (x.name for x in misses if x.name in golden):
            own = self._own[name]
            if _drifts(golden[name], own) and not any(_drifts(x[name], own) for x in self._moved):
                return False
        if all(any(_is_like(x, move, _MOST_MOVES_OF_GOLDEN_DATA) for move in self._moves) for x in misses):
            return True
        return self._is_settled(golden, self._own, self._strict)

    def _causes(self) -> Iterator[tuple[str, list[Comparison]]]:
        yield f"with each weight and input moved by one rounding at {self._precision}", self._moves
        if self._exact:
            outputs, shortcuts = self._exact
            moves = compare_all(outputs, self._own, self._strict)
            yield f"without its shortcuts ({'; '.join(shortcuts)})", moves + self._moves

    @cached_property
    def _probes(self) -> Probes:
        return Probes(self._model, self._feeds, self._precision)

    @cached_property
    def _moved(self) -> list[Values]:
        return list(self._probes.pair(0, 1))

    @cached_property
    def _moves(self) -> list[Comparison]:
        return [x for probe in self._moved for x in compare_all(probe, self._own, self._strict)]

    @cached_property
    def _exact(self) -> tuple[Values, list[str]] | None:
        model, shortcuts = without_shortcuts(self._model)
        with contextlib.suppress(InputError):
            return (outputs_of(model, self._feeds), shortcuts) if shortcuts else None
        return None

    def _is_settled(self, ours: Values, expected: Values, tolerance: Tolerance) -> bool:
        """Whether only a few close decisions differ. Floats that are off throughout do not qualify."""
        misses = [x for x in compare_all(ours, expected, tolerance) if x.mismatch]
        if not all(x.differing and x.differing <= max(x.elements // 2, 1) for x in misses):
            return False
        return not any(
            x.mismatch for x in compare_all(self._probes.settled(ours, expected), expected, tolerance)
        )


def _is_like(ours: Comparison, move: Comparison, factor: int) -> bool:
    if move.name != ours.name or ours.non_finite:
        return False
    if not ours.differing or (move.mismatch and not move.differing):  # a size was rounded the other way
        return bool(move.mismatch) and ours.differing == move.differing
    if ours.largest_error is None or move.largest_error is None:
        return ours.differing <= factor * move.differing
    pairs = (ours.largest_error, move.largest_error), (ours.typical_error, move.typical_error)
    return all(error <= factor * moved < math.inf for error, moved in pairs)


def _drifts(found: Any, own: Any) -> bool:
    """Whether an offset and a gain explain nearly all of the difference, which rules out rounding."""
    if not are_alike(found, own) or (is_finite := np.isfinite(found) & np.isfinite(own)).sum() < _MANY_VALUES:
        return False
    x, y = own[is_finite].astype(np.float64), found[is_finite].astype(np.float64)
    terms = np.stack([np.ones_like(x), x], axis=1)
    rest = y - terms @ np.linalg.lstsq(terms, y, rcond=None)[0]
    return bool(np.linalg.norm(rest) < np.linalg.norm(y - x) / 2)


def _move_text(move: Comparison) -> str:
    if move.relative_error:
        return f"moves by {move.relative_error:.1e} of its scale"
    return (
        f"changes in {move.differing:,} of {move.elements:,} values"
        if move.differing
        else "changes its shape"
    )
