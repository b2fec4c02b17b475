"""Replace a decomposed LogSoftmax with one node, whose kernel is accurate for probabilities near 1."""

import onnx_ir as ir

from onnxfuse._graph.rewrite import remove_nodes, take_over
from onnxfuse._graph.schemas import is_op, optional_input
from onnxfuse._graph.tensors import constant_of


def join_log_softmax(model: ir.Model, graph: ir.Graph) -> int:
    """The next round of dead-code elimination removes the other nodes of the pattern."""
    joined = []
    for node in graph if model.opset_imports.get("", 0) >= 13 else ():
        if is_op(node, "Sub") and (found := _operand_and_axis(node)):
            whole = ir.Node("", "LogSoftmax", [found[0]], [ir.AttrInt64("axis", found[1])], name=node.name)
            node.append(whole)
            take_over(node.outputs[0], whole.outputs[0])
            joined.append(node)
    return remove_nodes(graph, joined)


def _operand_and_axis(last: ir.Node) -> tuple[ir.Value, int] | None:
    """Match shifted - Log(ReduceSum(Exp(shifted))), where shifted = x - ReduceMax(x)."""
    shifted, total = _producer(last, 0, "Sub"), _producer(_producer(last, 1, "Log"), 0, "ReduceSum")
    top = _producer(shifted, 1, "ReduceMax")
    if not (shifted and total and top) or _producer(_producer(total, 0, "Exp"), 0, "Sub") is not shifted:
        return None
    x, axis = shifted.inputs[0], _kept_axis(top)
    return (x, axis) if x and x is top.inputs[0] and axis is not None and axis == _kept_axis(total) else None


def _producer(reader: ir.Node | None, slot: int, op_type: str) -> ir.Node | None:
    node = value.producer() if reader and (value := optional_input(reader, slot)) else None
    return node if node and is_op(node, op_type) else None


def _kept_axis(reduction: ir.Node) -> int | None:
    axes = list(reduction.attributes.get_ints("axes", ()))
    if (listed := optional_input(reduction, 1)) and (tensor := constant_of(listed)) is not None:
        axes = tensor.numpy().ravel().tolist()
    keeps = reduction.attributes.get_int("keepdims") in (None, 1)
    return axes[0] if len(axes) == 1 and keeps else None
