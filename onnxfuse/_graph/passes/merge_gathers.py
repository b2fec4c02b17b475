"""Merge AllGather nodes that gather the same tensor along the same axis."""

from collections.abc import Hashable

import onnx_ir as ir

from onnxfuse._graph.passes.merge_duplicates import attribute_key
from onnxfuse._graph.rewrite import bypass, remove_nodes
from onnxfuse._ops.contrib.collectives import is_collective


def merge_gathers(model: ir.Model, graph: ir.Graph) -> int:
    """Unlike other duplicates, equal constants do not count: another rank's may differ."""
    first: dict[Hashable, ir.Node] = {}
    merged = []
    for node in graph:
        if node.op_type != "AllGather" or not is_collective(node) or len(node.outputs) != 1:
            continue
        axis = node.attributes.get("axis")
        original = first.setdefault((*node.inputs, axis and attribute_key(axis)), node)
        if original is not node:
            bypass(node.outputs[0], original.outputs[0])
            merged.append(node)
    return remove_nodes(graph, merged)
