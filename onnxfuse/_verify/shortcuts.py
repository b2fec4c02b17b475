"""Where a runtime may compute less exactly than a model's types, so that two need not agree."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._graph.copying import copy_model
from onnxfuse._graph.edges import root_graphs
from onnxfuse._graph.names import value_names
from onnxfuse._graph.schemas import is_op, optional_input
from onnxfuse._ops.quantized_matmul import activation_block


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
                _insert_before(node, _sigmoid_denominator(node.inputs[0]), partial(names.fresh, "sigmoid"))
                node.op_type = "Reciprocal"
                found["an approximate Sigmoid"] = None
    return model, list(found)


def with_int8_activations(model: ir.Model) -> ir.Model | None:
    """Without ONNX Runtime's shortcuts, but with nodes that round MatMulNBits' activations as ours may.

    ONNX Runtime's own rounding differs from processor to processor. None if there is nothing to round.
    """
    model, is_changed = copy_model(model), False
    for root in root_graphs(model):
        names = value_names(root)
        for node in list(root.all_nodes()):
            block = activation_block(node.attributes.get_int) if node.op_type == "MatMulNBits" else 0
            has_real_zeros = (zeros := optional_input(node, 3)) and zeros.dtype != ir.DataType.UINT8
            if block and not has_real_zeros and node.graph and (scales := node.inputs[2]) and scales.dtype:
                steps = _rounded_in_blocks(node.inputs[0], block, scales.dtype)
                _insert_before(node, steps, partial(names.fresh, "rounded"))
                is_changed = True
    return without_shortcuts(model)[0] if is_changed else None


def _insert_before(node: ir.Node, steps: list[ir.Node], fresh_name: Callable[[], str]) -> None:
    """The last step's result becomes the node's first input."""
    assert node.graph
    node.graph.insert_before(node, steps)
    for step in steps:
        step.name = step.outputs[0].name = fresh_name()
    node.replace_input_with(0, steps[-1].outputs[0])


def _rounded_in_blocks(x: ir.Value | None, block: int, dtype: ir.DataType) -> list[ir.Node]:
    tape = ir.tape.Tape()

    def constant(value: Any) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(value)})

    wide, limit = tape.op("Cast", [x], {"to": int(ir.DataType.FLOAT)}), constant(np.float32(127))
    blocks = tape.op("Reshape", [wide, constant(np.array([-1, 1, block]))])
    largest = tape.op("GlobalMaxPool", [tape.op("Abs", [blocks])])  # the same in every opset
    inverse = tape.op("Min", [tape.op("Div", [limit, largest]), constant(np.finfo(np.float32).max)])
    codes = tape.op("Round", [tape.op("Mul", [blocks, inverse])])
    rounded = tape.op("Mul", [codes, tape.op("Div", [largest, limit])])
    tape.op("Cast", [tape.op("Reshape", [rounded, tape.op("Shape", [x])])], {"to": int(dtype)})
    return list(tape.nodes)


def _sigmoid_denominator(x: ir.Value | None) -> list[ir.Node]:
    """Sigmoid's denominator from Exp. ONNX Runtime's Sigmoid is off by 1e-7 however small the result."""
    negative = ir.node("Neg", [x])
    power = ir.node("Exp", negative.outputs)
    # A power of 0 is 1 in the type of x, which a constant could not know.
    zero = ir.node("Constant", [], {"value": ir.tensor(np.float32(0))})
    one = ir.node("Pow", [*power.outputs, *zero.outputs])
    return [negative, power, zero, one, ir.node("Add", [*power.outputs, *one.outputs])]
