"""Tells a difference that rounding makes from a fault, by rounding otherwise in ONNX Runtime."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._errors import InputError
from onnxfuse._graph.copying import copy_model
from onnxfuse._graph.edges import root_graphs
from onnxfuse._graph.schemas import is_op
from onnxfuse._graph.tensors import labelled_like, replace_tensors
from onnxfuse._verify.comparison import Comparison, compare
from onnxfuse._verify.tolerance import Tolerance
from onnxfuse._verify.wrong_rewrite import outputs_of

# Half a last place. float32's is that of a long sum, whose order differs.
_ROUNDING = {"fp32": 2.0**-20, "tf32": 2.0**-11, "fp16": 2.0**-11, "bf16": 2.0**-8}
_OWN_PRECISION = {"float64": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_MOVED_TYPES = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
_SMALLEST_WEIGHT = 16  # anything shorter may be a setting, such as Resize's scales
# Kernels round their activations too, and the largest of many errors varies.
_MOST_ROUNDINGS = 8
# A pair of probes reaches most of what rounding did, so one that leaves this much ends the search.
_MOST_PAIRS, _MOST_LEFT, _MANY = 16, 0.75, 50
# An average of codes falls just between two of them this often, and no probe moves it.
_MOST_TIES = 0.2
# A tolerance follows the largest value, so a fault among the small ones shows only in the typical error.
_MOST_TYPICAL_ROUNDINGS, _LEAST_TYPICAL_FAULT = 4, 3e-5
NEGLIGIBLE = 1e-6  # ONNX Runtime's own approximations are off by nearly that

Values = Mapping[str, Any]


class Probes:
    """Runs of a model whose floating-point weights and inputs are each moved a little."""

    def __init__(self, model: ir.Model, feeds: Values, precision: str) -> None:
        self._model, self._feeds, self._precision = model, feeds, precision
        self._picks_indices = any(
            is_op(node, "ArgMax", "ArgMin", "TopK")
            for root in root_graphs(model)
            for node in root.all_nodes()
        )

    def settled(self, ours: Values, expected: Values) -> dict[str, Any]:
        """`ours`, with the expected value wherever a probe goes as far from it, in the same direction.

        So a decision may turn only where it was close, and a sum may be off only where its terms cancel.
        """
        settled = dict(ours)
        names = [name for name, y in expected.items() if _are_alike(ours.get(name), y)]

        def left() -> int:
            pairs = ((settled[x], expected[x]) for x in names)
            return sum(int(np.count_nonzero((x != y) & (y == y))) for x, y in pairs)

        for seed in range(_MOST_PAIRS):
            if not (before := left()):
                break
            for probe in self._pair(seed):
                for name in (x for x in names if _are_alike(probe.get(x), expected[x])):
                    is_reached = _is_between(settled[name], expected[name], probe[name])
                    if self._picks_indices and probe[name].dtype == np.int64:
                        is_reached = settled[name] == probe[name]
                    settled[name] = np.where(is_reached, expected[name], settled[name])
            if before >= _MANY and left() > _MOST_LEFT * before:
                break
        return settled

    def are_as_sensitive(self, ours: Values, expected: Values, tolerance: Tolerance) -> bool:
        """Whether a whole model's outputs move about as far, or else in just the same places."""

        def compared(values: Values) -> list[Comparison]:
            return [x for name, y in expected.items() for x in compare(name, values.get(name), y, tolerance)]

        moves = {x.name: x for x in compared(self._run(0, 1))}
        unexplained = {x.name for x in compared(ours) if x.mismatch and not _is_like(x, moves.get(x.name))}
        return not unexplained or not any(
            x.mismatch for x in compared(self.settled(ours, expected)) if x.name in unexplained
        )

    def _pair(self, seed: int) -> Iterator[Values]:
        for sign in (1, -1):
            try:
                yield self._run(seed, sign * _MOST_ROUNDINGS)
            except InputError:  # what was moved is a setting after all
                return

    def _run(self, seed: int, roundings: int) -> Values:
        random, copy = np.random.default_rng(seed), copy_model(self._model)

        def moved(x: Any) -> Any:
            name = x.dtype.name if isinstance(x, np.ndarray) else ""
            precision = self._precision if name == "float32" else _OWN_PRECISION.get(name)
            # Masks and counts are exact at every precision.
            if precision is None or (x == np.rint(x)).all():
                return x
            noise = roundings * _ROUNDING[precision] * (2 * random.random(x.shape, np.float32) - 1)
            return np.asarray(x * (1 + noise)).astype(x.dtype, copy=False)

        def moved_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if tensor.dtype not in _MOVED_TYPES or tensor.size < _SMALLEST_WEIGHT:
                return tensor
            return labelled_like(ir.Tensor(moved(tensor.numpy()), tensor.dtype), tensor)

        with np.errstate(all="ignore"):
            replace_tensors(copy, moved_tensor)
            feeds = {name: moved(x) for name, x in self._feeds.items()}
        return outputs_of(copy, feeds)


def is_typically_off(comparison: Comparison, precision: str) -> bool:
    """Of a float32 result of one op."""
    most = max(_MOST_TYPICAL_ROUNDINGS * _ROUNDING[precision], _LEAST_TYPICAL_FAULT)
    return comparison.typical_error > most and (comparison.largest_error or 0) > NEGLIGIBLE


def differs_only_in_ties(found: Any, wanted: Any) -> bool:
    """Of quantized codes that are computed from others."""
    if not _are_alike(found, wanted) or found.itemsize > 1 or "int" not in found.dtype.name:
        return False
    steps = np.abs(found.astype(int) - wanted.astype(int))
    unclamped = np.count_nonzero((wanted > wanted.min(initial=127)) & (wanted < wanted.max(initial=0)))
    return bool(steps.max(initial=0) <= 1 and steps.sum() <= max(_MOST_TIES * unclamped, 1))


def _is_like(ours: Comparison, move: Comparison | None) -> bool:
    if move is None or ours.non_finite or not ours.differing:
        return False
    if ours.largest_error is None or move.largest_error is None:
        return ours.differing <= _MOST_ROUNDINGS * move.differing
    pairs = (ours.largest_error, move.largest_error), (ours.typical_error, move.typical_error)
    return all(error <= _MOST_ROUNDINGS * moved < math.inf for error, moved in pairs)


def _are_alike(found: Any, wanted: Any) -> bool:
    return (
        isinstance(found, np.ndarray)
        and isinstance(wanted, np.ndarray)
        and (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        and found.dtype.kind not in "OSUc"
    )


def _is_between(x: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "V":  # the types of ml_dtypes
        x, first, second = (y.astype(np.float32) for y in (x, first, second))
    return np.asarray((np.minimum(first, second) <= x) & (x <= np.maximum(first, second)))
