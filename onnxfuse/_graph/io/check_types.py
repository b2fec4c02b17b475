"""Refuse a model whose element types disagree, as every runtime would.

ONNX's inference of a whole model does not fit: it copies the weights, and is silent after an unknown op.
"""

from collections.abc import Hashable, Sequence

import onnx
import onnx_ir as ir

from onnxfuse._graph.edges import subgraphs
from onnxfuse._graph.passes.merge_duplicates import attribute_key
from onnxfuse._graph.schemas import fits_types, schema_of
from onnxfuse._support.errors import InputError

_Types = Sequence[ir.DataType | None]  # None where a value is left out, is no tensor or is of unknown type


def check_types(model: ir.Model) -> None:
    """`model` has no local functions."""
    opset = model.opset_imports.get("", 0)
    if opset > onnx.defs.onnx_opset_version():
        return  # its ops may take more types than we know of
    known: dict[ir.Value | None, ir.DataType | None] = {}
    inferred: dict[Hashable, _Types] = {}

    def define(value: ir.Value, dtype: ir.DataType | None) -> None:
        declared = value.type.dtype or None if isinstance(value.type, ir.TensorType) else None
        if dtype and declared and dtype != declared:
            raise InputError(
                f"the model's types disagree: {value.name!r} is {_name(dtype)}, "
                f"but is declared {_name(declared)}"
            )
        known[value] = dtype or declared

    def results(node: ir.Node) -> _Types:
        schema, operands = schema_of(node, model.opset_imports), tuple(map(known.get, node.inputs))
        if node.domain or schema is None:
            return ()
        if not fits_types(node.op_type, opset, operands):
            raise InputError(
                f"the model's types disagree: node {node.name!r} ({node.op_type}) does not take inputs of "
                f"{', '.join(map(_name, filter(None, operands)))} at opset {opset}"
            )
        if subgraphs(node) or not all(dtype for x, dtype in zip(node.inputs, operands, strict=True) if x):
            return ()
        attributes = ((name, attribute_key(x)) for name, x in node.attributes.items())
        key = (node.op_type, operands, tuple(bool(x.name) for x in node.outputs), *attributes)
        if key not in inferred:
            inferred[key] = _infer(node, schema, operands, opset)
        return inferred[key]

    def visit(graph: ir.Graph) -> None:
        for value in (*graph.inputs, *graph.initializers.values()):
            define(value, None if value.const_value is None else value.const_value.dtype)
        for node in graph:
            for body in subgraphs(node):
                visit(body)
            found = dict(zip(node.outputs, results(node), strict=False))
            for value in node.outputs:
                define(value, found.get(value))

    visit(model.graph)


def _infer(node: ir.Node, schema: onnx.defs.OpSchema, operands: _Types, opset: int) -> _Types:
    types = {
        x.name or "": onnx.helper.make_tensor_type_proto(dtype, None)
        for x, dtype in zip(node.inputs, operands, strict=True)
        if x and dtype
    }
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, opset_imports=[onnx.helper.make_opsetid("", opset)]
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return ()  # some ops need shapes or constants to say anything
    numbers = (found[x.name].tensor_type.elem_type if x.name in found else 0 for x in node.outputs)
    return [ir.DataType(number) if number else None for number in numbers]


def _name(dtype: ir.DataType) -> str:
    return dtype.name.lower()
