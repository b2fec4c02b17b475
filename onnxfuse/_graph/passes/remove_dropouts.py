"""Remove Dropout nodes that pass their input through."""

import onnx_ir as ir

from onnxfuse._graph.rewrite import bypass, is_used, remove_nodes
from onnxfuse._graph.schemas import is_op, optional_input
from onnxfuse._graph.tensors import constant_of


def remove_dropouts(model: ir.Model, graph: ir.Graph) -> int:
    removed = []
    for node in graph:
        if not is_op(node, "Dropout") or _may_train(node, model.opset_imports[""]):
            continue
        source, (result, *mask) = node.inputs[0], node.outputs
        if source is not None and not any(map(is_used, mask)):
            bypass(result, source)
            removed.append(node)
    return remove_nodes(graph, removed)


def _may_train(node: ir.Node, opset: int) -> bool:
    if opset < 7:
        return not node.attributes.get_int("is_test", 0)
    training_mode = optional_input(node, 2)
    if training_mode is None:
        return False
    flag = constant_of(training_mode)
    return flag is None or bool(flag.numpy().any())
