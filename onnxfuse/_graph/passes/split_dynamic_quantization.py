"""Split dynamic quantization into its range reduction and its QuantizeLinear.

The range needs the whole tensor, and so a launch of its own. The quantization can be a GEMM's prologue.
"""

import onnx_ir as ir

from onnxfuse._graph.names import node_names, value_names
from onnxfuse._graph.rewrite import is_used, remove_nodes, take_over
from onnxfuse._graph.schemas import is_op, optional_input


def split_dynamic_quantization(model: ir.Model, graph: ir.Graph) -> int:
    matmuls = [
        node
        for node in graph
        if (node.domain, node.op_type) == ("com.microsoft", "DynamicQuantizeMatMul")
        and model.opset_imports.get("", 0) >= 11
    ]
    if not matmuls and not any(map(_quantizes_dynamically, graph)):
        return 0
    values, nodes = value_names(model.graph), node_names(model.graph)

    def added(beside: ir.Node, op_type: str, *inputs: ir.Value | None, outputs: int = 1) -> ir.Node:
        name = nodes.fresh(f"{beside.name}/{op_type}")
        results = [ir.Value(name=values.fresh(f"{name}:{slot}")) for slot in range(outputs)]
        beside.append(node := ir.Node("", op_type, inputs, outputs=results, name=name))
        return node

    for node in matmuls:
        x, weight, scale, zero, bias = (optional_input(node, slot) for slot in range(5))
        quantize = added(node, "DynamicQuantizeLinear", x, outputs=3)
        quantized, x_scale, x_zero = quantize.outputs
        inputs = [quantized, weight, x_scale, scale, x_zero, zero, bias]
        matmul = ir.Node(node.domain, "MatMulIntegerToFloat", inputs, name=node.name)
        quantize.append(matmul)
        take_over(node.outputs[0], matmul.outputs[0])
    remove_nodes(graph, matmuls)

    whole = list(filter(_quantizes_dynamically, graph))
    for node in whole:
        quantized, scale, zero = node.outputs
        (new,) = added(node, "QuantizeLinear", node.inputs[0], scale, zero).outputs
        spare_name = new.name
        take_over(quantized, new)
        quantized.name = spare_name
    return len(whole)


def _quantizes_dynamically(node: ir.Node) -> bool:
    return is_op(node, "DynamicQuantizeLinear") and is_used(node.outputs[0])
