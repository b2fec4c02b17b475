"""Refuse a model whose ops come from a custom-op library, which only ONNX Runtime can load."""

import onnx_ir as ir

from onnxfuse._graph.edges import nested_graphs, root_graphs
from onnxfuse._support.errors import InputError

_ONNX_RUNTIME_DOMAINS = {
    "", "ai.onnx.ml", "ai.onnx.preview", "com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc",
}  # fmt: skip


def refuse_custom_ops(model: ir.Model) -> None:
    for root in root_graphs(model):
        for node in (node for graph in nested_graphs(root) for node in graph):
            if node.domain not in _ONNX_RUNTIME_DOMAINS and node.op_identifier() not in model.functions:
                raise InputError(
                    f"the op {f'{node.domain}:{node.op_type}'!r} needs a custom-op library, "
                    "and onnxfuse cannot honour one in sess_options"
                )
