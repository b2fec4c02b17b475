"""Turn Constant nodes into initializers, so that a constant has one form.

onnx-ir's pass leaves a Constant that is an output of the model as a node.
"""

import numpy as np
import onnx_ir as ir

from onnxfuse._graph.control_flow import driven_graphs
from onnxfuse._graph.rewrite import can_be_initializer, make_initializer, remove_nodes
from onnxfuse._graph.schemas import is_op
from onnxfuse._graph.tensors import shared


def lift_constants(model: ir.Model) -> None:
    for graph in driven_graphs(model):
        lifted = []
        for node in graph:
            tensor = constant_node_tensor(node)
            if tensor is not None and can_be_initializer(node.outputs[0], model):
                make_initializer(graph, node.outputs[0], tensor)
                lifted.append(node)
        remove_nodes(graph, lifted)


def constant_node_tensor(node: ir.Node) -> ir.TensorProtocol | None:
    """The value of a Constant node; None for any other node."""
    if not is_op(node, "Constant"):
        return None
    for name, attribute in node.attributes.items():
        match name:
            case "value":
                return shared(attribute.value)  # `as_tensor` checks a protocol, which is slow
            case "value_float" | "value_floats":
                return ir.Tensor(np.array(attribute.value, np.float32))
            case "value_int" | "value_ints":
                return ir.Tensor(np.array(attribute.value, np.int64))
            case "value_string":
                return ir.StringTensor([_encoded(attribute.value)], shape=ir.Shape([]))
            case "value_strings":
                strings = [_encoded(text) for text in attribute.value]
                return ir.StringTensor(strings, shape=ir.Shape([len(strings)]))
    return None


def _encoded(text: str | bytes) -> bytes:
    # onnx-ir leaves an attribute that is not UTF-8 as bytes.
    return text if isinstance(text, bytes) else text.encode()
