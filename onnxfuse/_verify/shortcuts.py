"""Where ONNX Runtime computes less exactly than a model's types, and our kernels do not."""

import numpy as np
import onnx_ir as ir

from onnxfuse._graph.copying import copy_model
from onnxfuse._graph.edges import root_graphs
from onnxfuse._graph.names import value_names
from onnxfuse._graph.schemas import is_op


def without_shortcuts(model: ir.Model) -> tuple[ir.Model, list[str]]:
    """An equivalent model in which ONNX Runtime can take no shortcut, and the shortcuts in words."""
    model, found = copy_model(model), dict[str, None]()
    for root in root_graphs(model):
        names = value_names(root)
        for node in list(root.all_nodes()):
            if node.op_type == "MatMulNBits" and node.attributes.get_int("accuracy_level", 0) > 1:
                del node.attributes["accuracy_level"]
                found["activations rounded as MatMulNBits' accuracy_level allows"] = None
            elif is_op(node, "Sigmoid") and node.graph:
                steps = _sigmoid_denominator(node.inputs[0])
                node.graph.insert_before(node, steps)
                for step in steps:
                    step.name = step.outputs[0].name = names.fresh("sigmoid")
                node.op_type = "Reciprocal"
                node.replace_input_with(0, steps[-1].outputs[0])
                found["an approximate Sigmoid"] = None
    return model, list(found)


def _sigmoid_denominator(x: ir.Value | None) -> list[ir.Node]:
    """Sigmoid's denominator from Exp. ONNX Runtime's Sigmoid is off by 1e-7 however small the result."""
    negative = ir.node("Neg", [x])
    power = ir.node("Exp", negative.outputs)
    # A power of 0 is 1 in the type of x, which a constant could not know.
    zero = ir.node("Constant", [], {"value": ir.tensor(np.float32(0))})
    one = ir.node("Pow", [*power.outputs, *zero.outputs])
    return [negative, power, zero, one, ir.node("Add", [*power.outputs, *one.outputs])]
