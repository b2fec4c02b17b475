"""The DequantizeLinear nodes that constant folding leaves alone."""

import onnx_ir as ir

from onnxfuse._graph.passes.lift_constants import constant_node_tensor
from onnxfuse._graph.schemas import is_op, optional_input
from onnxfuse._ir.dtypes import HALVES, QUANTIZED_TYPES
from onnxfuse._ops.registry import Kind, find_op

_SCALES = HALVES | {ir.DataType.FLOAT}
_VIEWS = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def stays_quantized(node: ir.Node) -> bool:
    """Whether `node` widens a weight that a kernel can read as it is, so that folding would waste memory."""
    if node.op_type != "DequantizeLinear" or find_op(node) is None:
        return False
    if _type_of(node.inputs[0]) not in QUANTIZED_TYPES or _type_of(node.inputs[1]) not in _SCALES:
        return False
    pending = list(node.outputs)
    while pending:
        for reader, slot in pending.pop().uses():
            op = find_op(reader)
            if (op and op.kind == Kind.ANCHOR and slot < 2) or (is_op(reader, "Gather") and slot == 0):
                return True
            if is_op(reader, "Cast", *_VIEWS) and slot == 0:
                pending += reader.outputs
    return False


def _type_of(value: ir.Value | None) -> ir.DataType | None:
    """Of a weight, which may also be rearranged or quantized on load."""
    while value is not None and value.const_value is None and (producer := value.producer()):
        if is_op(producer, *_VIEWS):
            value = producer.inputs[0]
        elif is_op(producer, "QuantizeLinear"):
            if (value := optional_input(producer, 2)) is None:
                return ir.DataType(producer.attributes.get_int("output_dtype", 0) or ir.DataType.UINT8)
        else:
            tensor = constant_node_tensor(producer)  # as in the body of a fused op
            return value.dtype if tensor is None else tensor.dtype
    return None if value is None else value.dtype if value.const_value is None else value.const_value.dtype
