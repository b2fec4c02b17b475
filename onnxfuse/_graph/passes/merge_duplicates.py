"""Common subexpression elimination.

onnx-ir's pass merges Bernoulli nodes and custom ops, whose results may differ from call to call, and it
does not see that two small constants are equal.
"""

from collections.abc import Callable, Hashable

import onnx_ir as ir

from onnxfuse._graph.rewrite import bypass, remove_nodes
from onnxfuse._graph.schemas import is_op, is_pure
from onnxfuse._graph.tensors import constant_of, size_of

# Enough for shapes, axes and scalars. Comparing weights would mean reading all of them.
_LARGEST_COMPARED_BYTES = 1024


def merge_duplicates(model: ir.Model, graph: ir.Graph) -> int:
    first: dict[Hashable, ir.Node] = {}
    merged = []
    for node in graph:
        # An Identity that is still here gives an output its name.
        if not is_pure(node, model.opset_imports) or is_op(node, "Identity"):
            continue
        original = first.setdefault(node_key(node, constant_of), node)
        if original is node or sum(value.is_graph_output() for value in node.outputs) > 1:
            continue
        for old, new in zip(node.outputs, original.outputs, strict=True):
            bypass(old, new)
        merged.append(node)
    return remove_nodes(graph, merged)


def node_key(node: ir.Node, constant: Callable[[ir.Value], ir.TensorProtocol | None]) -> Hashable:
    """Equal for pure nodes that give the same results."""

    def operand_key(value: ir.Value | None) -> Hashable:
        tensor = None if value is None else constant(value)
        return value if tensor is None else _tensor_key(tensor)

    return (
        node.op_identifier(),
        tuple(map(operand_key, node.inputs)),
        frozenset((name, attribute_key(attribute)) for name, attribute in node.attributes.items()),
        # The number of outputs decides how a Split cuts.
        tuple(bool(value.name) for value in node.outputs),
    )


def _tensor_key(tensor: ir.TensorProtocol) -> Hashable:
    if tensor.dtype == ir.DataType.STRING or size_of(tensor) > _LARGEST_COMPARED_BYTES:
        return id(tensor)
    return tensor.dtype, tensor.shape.numpy(), tensor.tobytes()


def attribute_key(attribute: ir.Attr) -> Hashable:
    if attribute.type == ir.AttributeType.TENSOR:
        return _tensor_key(attribute.value)
    # As bytes, 0.0 and -0.0 differ.
    return ir.serde.serialize_attribute(attribute).SerializeToString(deterministic=True)
