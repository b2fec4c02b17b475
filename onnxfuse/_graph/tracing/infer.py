"""ONNX's shape inference for a node that has no entry in the op table.

A guess steers planning and the report only: a session works from the shapes it really meets.
"""

from collections.abc import Callable
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnxfuse._graph.edges import reads
from onnxfuse._graph.tracing.shape_values import MOST_ELEMENTS
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._ir.tensor import Placeholder, ShapeTensor
from onnxfuse._symbolic.expression import Dim

_CANNOT_INFER = (
    onnx.defs.SchemaError,
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ValueError,
)


@dataclass
class Guess:
    dtype: ir.DataType
    shape: list[int | str | None]


def declared(value: ir.Value) -> Guess | None:
    if not isinstance(value.type, ir.TensorType) or value.shape is None:
        return None
    dims = [(dim if dim >= 0 else None) if isinstance(dim, int) else dim.value or None for dim in value.shape]
    return Guess(value.type.dtype, dims)


def guess_outputs(
    model: ir.Model, trace: Trace, node: ir.Node, dim_of: Callable[[Dim], int | str]
) -> dict[ir.Value, Guess]:
    """The outputs that ONNX can infer. `dim_of` gives each input dimension as a number or a name."""
    types: dict[str, onnx.TypeProto] = {}
    data: dict[str, onnx.TensorProto] = {}
    for value in reads(node):
        tensor, name = trace.find(value), value.name or ""
        if tensor is None:
            return {}
        types[name] = onnx.helper.make_tensor_type_proto(tensor.dtype, list(map(dim_of, tensor.shape)))
        if isinstance(tensor, Placeholder) and tensor.data is not None and tensor.data.size <= MOST_ELEMENTS:
            data[name] = onnx.numpy_helper.from_array(tensor.data.numpy(), name)
        elif isinstance(tensor, ShapeTensor) and tensor.dtype.is_integer() and tensor.values:
            numbers = [number for number in map(dim_of, tensor.values) if isinstance(number, int)]
            if len(numbers) == len(tensor.values):
                data[name] = onnx.helper.make_tensor(
                    name, tensor.dtype, list(map(trace.shape_env.hint, tensor.shape)), numbers
                )
    opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in model.opset_imports.items()]
    try:
        schema = onnx.defs.get_schema(node.op_type, model.opset_imports.get(node.domain, 1), node.domain)
        found = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, data, None, opsets
        )
    except _CANNOT_INFER:
        return {}
    guesses = {}
    for value in node.outputs:
        if (
            value.name in found
            and (tensor_type := found[value.name].tensor_type).HasField("shape")
            and tensor_type.elem_type
        ):
            dims = [
                dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None
                for dim in tensor_type.shape.dim
            ]
            guesses[value] = Guess(ir.DataType(tensor_type.elem_type), dims)
    return guesses
