"""How far rounding alone moves a model's outputs, with no kernel of ours involved."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._graph.copying import copy_model
from onnxfuse._graph.tensors import labelled_like, replace_tensors
from onnxfuse._verify.comparison import Comparison

# Half a last place. float32's is that of a long sum, whose order differs.
ROUNDING = {"fp32": 2.0**-20, "tf32": 2.0**-11, "fp16": 2.0**-11, "bf16": 2.0**-8}
_SMALLEST_WEIGHT = 16  # anything shorter may be a setting, such as Resize's scales
# Kernels round their activations too, and the largest of many errors varies.
_MOST_TIMES_THE_MOVE = 8


def as_if_rounded(
    model: ir.Model, feeds: Mapping[str, Any], precision: str
) -> tuple[ir.Model, dict[str, Any]]:
    """Copies in which each float32 weight and input is off by up to one rounding."""
    random, copy = np.random.default_rng(0), copy_model(model)

    def moved(x: Any) -> Any:
        if not isinstance(x, np.ndarray) or x.dtype != np.float32 or x.size < _SMALLEST_WEIGHT:
            return x
        return x * (1 + ROUNDING[precision] * (2 * random.random(x.shape, np.float32) - 1))

    def moved_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        is_float = tensor.dtype == ir.DataType.FLOAT
        return labelled_like(ir.Tensor(moved(tensor.numpy())), tensor) if is_float else tensor

    replace_tensors(copy, moved_tensor)
    return copy, {name: moved(x) for name, x in feeds.items()}


def is_explained(ours: Comparison, moves: Iterable[Comparison]) -> bool:
    """`moves` compare what the rounded copy gave with the same expected values."""
    move = next((x for x in moves if x.name == ours.name), None)
    if move is None or ours.non_finite:
        return False
    if ours.largest_error is None or move.largest_error is None:
        return bool(move.mismatch) and ours.largest_error == move.largest_error
    pairs = (ours.largest_error, move.largest_error), (ours.typical_error, move.typical_error)
    return all(error <= _MOST_TIMES_THE_MOVE * moved < math.inf for error, moved in pairs)
