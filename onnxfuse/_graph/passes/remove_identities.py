"""Remove Identity nodes, except those that give an input, a constant or an output a second name.

onnx-ir's pass raises if the file records shapes of different ranks on the two sides, as a stale one may.
"""

import onnx_ir as ir

from onnxfuse._graph.rewrite import bypass, can_bypass, remove_nodes
from onnxfuse._graph.schemas import is_op


def remove_identities(model: ir.Model, graph: ir.Graph) -> int:
    removed = []
    for node in graph:
        source = node.inputs[0] if is_op(node, "Identity") else None
        if source is not None and can_bypass(node.outputs[0], source):
            bypass(node.outputs[0], source)
            removed.append(node)
    return remove_nodes(graph, removed)
