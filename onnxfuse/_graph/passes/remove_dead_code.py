"""Remove the nodes and initializers that no output depends on.

onnx-ir's pass keeps what only a dead If or Loop reads, and it also edits live nodes, whose unused optional
outputs it drops.
"""

import onnx_ir as ir

from onnxfuse._graph.edges import reads
from onnxfuse._graph.rewrite import release, remove_nodes


def remove_dead_nodes(model: ir.Model, graph: ir.Graph) -> int:
    needed = set(graph.outputs)
    dead = []
    for node in reversed(graph):
        if needed.isdisjoint(node.outputs):
            dead.append(node)
        else:
            needed.update(reads(node))
    return remove_nodes(graph, dead)


def remove_unused_initializers(model: ir.Model, graph: ir.Graph) -> int:
    """The default of an input stays even when unused: without it, the input would have to be fed."""
    before = list(graph.initializers.values())
    release(before)
    return len(before) - len(graph.initializers)
