"""Tell rounding error from a fault, by perturbing the model's values in ONNX Runtime."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._graph.copying import copy_model
from onnxfuse._graph.edges import nested_graphs
from onnxfuse._graph.passes.simplify import normalize
from onnxfuse._graph.schemas import is_op
from onnxfuse._graph.tensors import labelled_like
from onnxfuse._graph.tracing.trace import context_of
from onnxfuse._plan.passes.positions import find_positions
from onnxfuse._support.errors import InputError
from onnxfuse._verify.comparison import Comparison
from onnxfuse._verify.reference import outputs_of
from onnxfuse._verify.tolerance import NEGLIGIBLE, Tolerance

# Half a ULP. float32's figure is that of a long sum, whose order differs.
_ROUNDING = {"fp32": 2.0**-20, "ieee": 2.0**-20, "tf32": 2.0**-11, "fp16": 2.0**-11, "bf16": 2.0**-8}
_OWN_PRECISION = {"float64": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_MOVED_TYPES = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
_SMALLEST_WEIGHT = 16  # anything shorter may be a setting, such as Resize's scales
# Kernels round their activations too, and the largest of many errors varies.
MOST_ROUNDINGS = 8
# A pair of probes reaches most of what rounding did, so one that leaves this much ends the search.
_MOST_PAIRS, _MOST_LEFT, _MANY = 16, 0.75, 50
# An average of quantized values is a tie this often, and no probe moves it.
_MOST_TIES = 0.2
# A tolerance follows the largest value, so a fault among the small ones shows only in the typical error.
_MOST_TYPICAL_ROUNDINGS, _LEAST_TYPICAL_FAULT = 4, 3e-5

Values = Mapping[str, Any]


class Probes:
    """Runs of a model whose floating-point weights and inputs are each moved a little."""

    def __init__(self, model: ir.Model, feeds: Values, precision: str) -> None:
        self._model, self._feeds, self._precision = copy_model(model), feeds, precision
        with contextlib.suppress(InputError):  # the weights in a function that stays are not moved
            normalize(self._model)
        nodes = list(self._model.graph.all_nodes())
        self._picks_indices = any(is_op(node, "ArgMax", "ArgMin", "TopK") for node in nodes)
        self._scales = {
            x.name
            for node in nodes
            if node.op_type.startswith(("QLinear", "QGemm", "Dequantize", "Quantize"))
            for x in node.inputs[1:]
            if x
        }
        # No precision may round these further than float32 does.
        weights = (x for graph in nested_graphs(self._model.graph) for x in graph.initializers.values())
        scalars = {x: x.const_value for x in weights if x.const_value is not None and x.const_value.size == 1}
        positions = find_positions(context_of(self._model, scalars))
        self._exact = self._scales | {x.name for x in positions.values}

    def settled(self, ours: Values, expected: Values) -> dict[str, Any]:
        """`ours`, with the expected value wherever a probe goes as far from it, in the same direction.

        So a decision may turn only where it was close, and a sum may be off only where its terms cancel.
        """
        settled = dict(ours)
        names = [name for name, y in expected.items() if are_alike(ours.get(name), y)]

        def left() -> int:
            pairs = ((settled[x], expected[x]) for x in names)
            return sum(int(np.count_nonzero((x != y) & (y == y))) for x, y in pairs)

        for seed in range(_MOST_PAIRS):
            if not (before := left()):
                break
            for probe in self.pair(seed, MOST_ROUNDINGS):
                for name in (x for x in names if are_alike(probe.get(x), expected[x])):
                    is_reached = _is_between(settled[name], expected[name], probe[name])
                    if self._picks_indices and probe[name].dtype == np.int64:
                        is_reached = settled[name] == probe[name]
                    settled[name] = np.where(is_reached, expected[name], settled[name])
            if before >= _MANY and left() > _MOST_LEFT * before:
                break
        return settled

    def is_noise(self, name: str, ours: Values, expected: Values) -> bool:
        """Whether both are next to nothing, and a probe moves about as far: a sum that should be zero."""
        found, wanted = ours[name], expected[name]
        if not are_alike(found, wanted) or wanted.dtype.kind != "f":
            return False
        size = np.abs([found, wanted]).max(initial=0)
        probes = (x[name] for x in self.pair(0, MOST_ROUNDINGS) if are_alike(x.get(name), wanted))
        return size <= NEGLIGIBLE and any(size <= MOST_ROUNDINGS * np.abs(x - wanted).max() for x in probes)

    def pair(self, seed: int, roundings: int) -> Iterator[Values]:
        """Two probes, of which the second moves everything in the opposite direction."""
        for sign in (1, -1):
            try:
                yield self._run(seed, sign * roundings)
            except InputError:  # what was moved is a setting after all
                return

    def _run(self, seed: int, roundings: int) -> Values:
        random, copy = np.random.default_rng(seed), copy_model(self._model)

        def moved(name: str | None, x: Any) -> Any:
            type_name = x.dtype.name if isinstance(x, np.ndarray) else ""
            own = "fp32" if name in self._exact else self._precision
            precision = own if type_name == "float32" else _OWN_PRECISION.get(type_name)
            # Masks and counts are exact at every precision.
            if precision is None or (name not in self._scales and (x == np.rint(x)).all()):
                return x
            noise = roundings * _ROUNDING[precision] * (2 * random.random(x.shape, np.float32) - 1)
            return np.asarray(x * (1 + noise)).astype(x.dtype, copy=False)

        with np.errstate(all="ignore"):
            for value in (x for graph in nested_graphs(copy.graph) for x in graph.initializers.values()):
                tensor, name = value.const_value, value.name
                if tensor is None or tensor.dtype not in _MOVED_TYPES:
                    continue
                if tensor.size >= _SMALLEST_WEIGHT or name in self._scales:
                    value.const_value = labelled_like(
                        ir.Tensor(moved(name, tensor.numpy()), tensor.dtype), tensor
                    )
            feeds = {name: moved(name, x) for name, x in self._feeds.items()}
        return outputs_of(copy, feeds)


def is_typically_off(comparison: Comparison, tolerance: Tolerance) -> bool:
    """Whether the RMS error of one op's float32 result is too large."""
    most = max(_MOST_TYPICAL_ROUNDINGS * _ROUNDING[tolerance.precision], _LEAST_TYPICAL_FAULT)
    return comparison.typical_error > most and (comparison.largest_error or 0) > tolerance.negligible


def differs_only_in_ties(found: Any, wanted: Any) -> bool:
    """Whether quantized values that are computed from others differ only as rounding ties would."""
    if not are_alike(found, wanted) or found.itemsize > 1 or "int" not in found.dtype.name:
        return False
    steps = np.abs(found.astype(int) - wanted.astype(int))
    unclamped = np.count_nonzero((wanted > wanted.min(initial=127)) & (wanted < wanted.max(initial=0)))
    return bool(steps.max(initial=0) <= 1 and steps.sum() <= max(_MOST_TIES * unclamped, 1))


def are_alike(found: Any, wanted: Any) -> bool:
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
