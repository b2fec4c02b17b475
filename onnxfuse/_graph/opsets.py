"""Raising a model's opset, with ONNX's converter."""

import onnx
import onnx_ir as ir

from onnxfuse._graph.copying import copy_model
from onnxfuse._graph.io.encode import to_proto
from onnxfuse._graph.names import make_names_unique
from onnxfuse._graph.tensors import constant_of, size_of

_LARGEST_SHOWN_BYTES = 1024  # the converter reads axes and shapes, but no weights


def with_opset(model: ir.Model, version: int) -> ir.Model | None:
    """A model without local functions at that opset or a later one, or None if it cannot be converted."""
    if model.opset_imports.get("", version) >= version:
        return model
    model = copy_model(model)
    graph = model.graph
    # A message cannot hold 2 GB, so the weights pass as inputs.
    weights = {
        name: tensor
        for name, value in graph.initializers.items()
        if (tensor := constant_of(value)) is not None and size_of(tensor) > _LARGEST_SHOWN_BYTES
    }
    for name, tensor in weights.items():
        value = graph.initializers.pop(name)
        value.const_value, value.dtype, value.shape = None, tensor.dtype, ir.Shape(tensor.shape.numpy())
        graph.inputs.append(value)
    try:
        converted = ir.from_proto(onnx.version_converter.convert_version(to_proto(model), version)).graph
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return None
    for value in [x for x in converted.inputs if x.name in weights]:
        converted.inputs.remove(value)
        value.const_value = weights[value.name or ""]
        converted.register_initializer(value)
    for value, before in zip(converted.outputs, graph.outputs, strict=True):
        value.shape = before.shape  # the converter infers its own, with names that it makes up
    make_names_unique(converted)
    model.graph = converted
    model.ir_version = max(
        model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    )
    return model
