"""Constant folding in the file, for the results that are exact and do not make it much larger."""

import onnx_ir as ir

from onnxfuse._graph.edges import reads
from onnxfuse._graph.io.spill import spilled
from onnxfuse._graph.passes.exact_ops import evaluate_exactly
from onnxfuse._graph.passes.stays_quantized import stays_quantized
from onnxfuse._graph.rewrite import (
    can_be_initializer,
    disconnect,
    is_used,
    make_initializer,
    release,
    remove_nodes,
)
from onnxfuse._graph.tensors import constant_of, size_of

# A larger result must be paid for by the constants that it makes unnecessary. So masks, widened weights
# and transposes of tied weights stay as the nodes that make them, and are computed on load.
_FREE_BYTES = 16 * 1024


def fold_constants(model: ir.Model, graph: ir.Graph) -> int:
    folded = []
    for node in graph:
        sources = reads(node)
        if any(constant_of(value) is None for value in sources) or stays_quantized(node):
            continue
        if not all(can_be_initializer(value, model) for value in node.outputs):
            continue
        limit = max(_FREE_BYTES, sum(_bytes_freed(value, node) for value in sources))
        operands = [constant_of(value) for value in node.inputs]
        results = evaluate_exactly(node, operands, model.opset_imports, limit)
        if results is None:
            continue
        for value, tensor in zip(node.outputs, results, strict=True):
            if is_used(value):
                make_initializer(graph, value, spilled(model, tensor))
        disconnect(node)
        release(sources)
        folded.append(node)
    return remove_nodes(graph, folded)


def _bytes_freed(value: ir.Value, node: ir.Node) -> int:
    tensor = constant_of(value)
    if tensor is None or value.is_graph_output() or any(use.node is not node for use in value.uses()):
        return 0
    return size_of(tensor)
