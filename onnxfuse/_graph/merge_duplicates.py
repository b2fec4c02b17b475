"""Compute once what several nodes compute from the same inputs."""

from collections.abc import Hashable

import onnx_ir as ir

from onnxfuse._graph.rewrite import bypass, remove_nodes
from onnxfuse._graph.schemas import is_op, is_pure
from onnxfuse._graph.tensors import constant_of, size_of

# Enough for shapes, axes and scalars. Comparing weights would mean reading all of them.
_LARGEST_COMPARED_BYTES = 1024


def merge_duplicates(model: ir.Model) -> int:
    first: dict[Hashable, ir.Node] = {}
    merged = []
    for node in model.graph:
        # An Identity that is still here gives an output its name.
        if not is_pure(node, model.opset_imports) or is_op(node, "Identity"):
            continue
        original = first.setdefault(_node_key(node), node)
        if original is node or sum(value.is_graph_output() for value in node.outputs) > 1:
            continue
        for old, new in zip(node.outputs, original.outputs, strict=True):
            bypass(old, new)
        merged.append(node)
    return remove_nodes(model.graph, merged)


def _node_key(node: ir.Node) -> Hashable:
    return (
        node.op_identifier(),
        tuple(_operand_key(value) for value in node.inputs),
        frozenset((name, _attribute_key(attribute)) for name, attribute in node.attributes.items()),
        # The number of outputs decides how a Split cuts.
        tuple(bool(value.name) for value in node.outputs),
    )


def _operand_key(value: ir.Value | None) -> Hashable:
    tensor = constant_of(value)
    return value if tensor is None else _tensor_key(tensor)


def _tensor_key(tensor: ir.TensorProtocol) -> Hashable:
    if tensor.dtype == ir.DataType.STRING or size_of(tensor) > _LARGEST_COMPARED_BYTES:
        return id(tensor)
    return tensor.dtype, tensor.shape.numpy(), tensor.tobytes()


def _attribute_key(attribute: ir.Attr) -> Hashable:
    if attribute.type == ir.AttributeType.TENSOR:
        return _tensor_key(attribute.value)
    # As bytes, 0.0 and -0.0 differ.
    return ir.serde.serialize_attribute(attribute).SerializeToString(deterministic=True)
