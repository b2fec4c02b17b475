"""Finds activations that are quantized token by token, which DequantizeLinear alone cannot express."""

import onnx_ir as ir

from onnxfuse._graph.schemas import is_op
from onnxfuse._graph.tracing.trace import Trace


def row_dequantization(trace: Trace, product: ir.Node) -> list[ir.Node]:
    """The Mul and the Sub of a quantized `product`'s `(DequantizeLinear(codes) - zero) * step`, or none.

    They belong with the product, which can then multiply the codes themselves.
    """
    if not is_op(product, "MatMul", "Gemm") or not _is_dequantized(product.inputs[1]):
        return []
    found, x = [], product.inputs[0]
    for op_type in ("Mul", "Sub"):
        node = x.producer() if x else None
        if node and is_op(node, op_type) and node not in trace.unsupported and _is_per_row(trace, node):
            found.append(node)
            x = node.inputs[0]
    return found if _is_dequantized(x) else []


def _is_dequantized(x: ir.Value | None) -> bool:
    node = x.producer() if x else None
    return node is not None and is_op(node, "DequantizeLinear")


def _is_per_row(trace: Trace, node: ir.Node) -> bool:
    x, parameter, result = (trace.find(x) if x else None for x in (*node.inputs, *node.outputs))
    return bool(x and parameter and result and x.shape == result.shape and parameter.shape[-1:] in ((), (1,)))
