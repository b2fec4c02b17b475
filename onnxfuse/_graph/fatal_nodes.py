"""Nodes on which ONNX Runtime does not report an error, but ends the process.

They were found by changing the attributes, operands and shapes of ONNX's own cases and of our tables.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnxfuse._graph.schemas import is_op, optional_input
from onnxfuse._graph.tensors import constant_of
from onnxfuse._support.errors import InputError

Shape = Sequence[int | None]  # None for a size that is not known yet

# ONNX Runtime's own ops have no schema in onnx. These read all of their slots, even if optional.
_SLOTS = {"QLinearLeakyRelu": 5, "QLinearSigmoid": 5}
# By op and by input.
_LEAST_RANKS = {
    "Attention": {4: 4, 5: 4},
    "DFT": {0: 2},
    "ReverseSequence": {0: 2},
    "STFT": {0: 2, 2: 1},
    "com.microsoft::EmbedLayerNormalization": {0: 2, 8: 2},
}
_NEVER_EMPTY = {
    "GRU": {0: slice(0, 1)},
    "STFT": {2: slice(None)},
    "com.microsoft::FusedConv": {1: slice(2, None)},
    "com.microsoft::MultiHeadAttention": {2: slice(-1, None)},
}


def fatal_problem(node: ir.Node, model: ir.Model) -> str | None:
    """What is wrong with a node that fits its schema, whatever the model is fed."""
    # A branch may hold what cannot run, as long as it is not taken.
    return _structure_problem(node) or (_declared_problem(node) if node.graph is model.graph else None)


def _structure_problem(node: ir.Node) -> str | None:
    if node.domain == "com.microsoft":
        if len(node.inputs) < (slots := _SLOTS.get(node.op_type, 0)):
            return f'has {len(node.inputs)} inputs, but ONNX Runtime needs {slots}, with "" for any left out'
        if node.op_type == "QLinearConcat" and None in node.inputs:
            return "leaves out an input, but needs them all"
    if (
        is_op(node, "BatchNormalization")
        and (training := node.attributes.get("training_mode"))
        and training.value
    ):
        return None if all(x.name for x in node.outputs) else "trains, but leaves out a statistic"
    if is_op(node, "TfIdfVectorizer") and not any(x.is_ref() for x in node.attributes.values()):
        pool = node.attributes.get("pool_strings") or node.attributes.get("pool_int64s")
        starts = node.attributes["ngram_counts"].value
        spans = zip(starts, [*starts[1:], len(pool.value) if pool else 0], strict=False)
        count = sum((end - start) // length for length, (start, end) in enumerate(spans, 1))
        if count > len(node.attributes["ngram_indexes"].value):
            return f"has {count} n-grams in its pool, and fewer ngram_indexes"
    return None


def _declared_problem(node: ir.Node) -> str | None:
    def shape_of(value: ir.Value) -> Shape | None:
        if value.shape is None or not (value.is_initializer() or value.is_graph_input()):
            return None
        return [x if isinstance(x, int) else None for x in value.shape]

    return _operand_problem(node, shape_of, lambda x: None if (y := constant_of(x)) is None else y.numpy())


def require_runnable(
    nodes: Iterable[ir.Node], values: Mapping[ir.Value, Any], constants: Mapping[ir.Value, ir.TensorProtocol]
) -> None:
    """Check the nodes that ONNX Runtime is about to run against the operands that exist by now."""

    def elements_of(value: ir.Value) -> Any:
        return constants[value].numpy() if value in constants else values.get(value)

    for node in nodes:
        if problem := _operand_problem(node, lambda x: getattr(elements_of(x), "shape", None), elements_of):
            raise InputError(f"node {node.name!r} ({node.op_type}) {problem}")


def _operand_problem(
    node: ir.Node, shape_of: Callable[[ir.Value], Shape | None], elements_of: Callable[[ir.Value], Any]
) -> str | None:
    def shape(slot: int) -> Shape | None:
        value = optional_input(node, slot)
        return None if value is None else shape_of(value)

    name = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
    for slot, least in _LEAST_RANKS.get(name, {}).items():
        if (found := shape(slot)) is not None and len(found) < least:
            return f"needs a rank of at least {least} for input {slot}, but it has {len(found)}"
    for slot, axes in _NEVER_EMPTY.get(name, {}).items():
        if 0 in (shape(slot) or ())[axes]:
            return f"cannot run, since input {slot} is empty"
    match name:
        case "com.microsoft::SkipLayerNormalization" | "com.microsoft::SkipSimplifiedLayerNormalization":
            if 0 in (shape(1) or ()) and all(shape(0) or [None]):
                return "cannot add an empty input 1 to an input 0 that is not"
        case "LSTM" if tuple((shape(0) or ())[:2]) == (0, 0):
            return "cannot run, since input 0 is empty"
        case "STFT" if (length := optional_input(node, 3)) and (frame := elements_of(length)) is not None:
            if (frame < 1).any():
                return "has a frame_length below 1"
        case "Upsample" if (scales := node.attributes.get("scales")) and (found := shape(0)) is not None:
            if len(scales.value) != len(found):
                return f"has {len(scales.value)} scales for an input of rank {len(found)}"
    return None
