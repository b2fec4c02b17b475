"""Refuse a malformed model on load, so that later steps can rely on its structure.

`onnx.checker` does not fit: it copies the weights, and refuses unsorted nodes and the ops that ONNX
Runtime adds to the default domain.
"""

import graphlib
from collections.abc import Mapping
from typing import SupportsInt, cast

import onnx
import onnx_ir as ir

from onnxfuse._graph.edges import defined_values, nested_graphs, reads, root_graphs, subgraphs
from onnxfuse._graph.fatal_nodes import fatal_problem
from onnxfuse._graph.schemas import FUSED_DOMAIN, is_op, schema_of
from onnxfuse._support.errors import InputError

_COUNTS = {"blocksize", "dilations", "group", "kernel_shape", "num_groups", "strides"}
_TYPES = {"dtype", "output_datatype", "output_dtype", "precision", "stash_type", "to"}


def validate(model: ir.Model) -> None:
    if not model.opset_imports:
        raise InputError("it imports no opset; the file may be truncated")
    if not model.graph.outputs:
        raise InputError("its graph has no outputs")
    for value in model.graph.inputs:
        if value.type is None:
            raise InputError(f"input {value.name!r} has no type")
    for root in root_graphs(model):
        _check_text(root)
        _check_values(root, set())
        opsets = {**model.opset_imports, **root.opset_imports}
        for node in (node for graph in nested_graphs(root) for node in graph):
            if problem := _node_problem(node, model, opsets, in_function=root is not model.graph):
                raise InputError(f"node {node.name!r} ({node.op_type}) {problem}")
    _check_no_recursion(model)


def sort_nodes(graph: ir.Graph) -> None:
    """Put every node after those it reads from. A graph that is in order stays as it is."""
    if all(_is_sorted(inner) for inner in nested_graphs(graph)):
        return
    for inner in nested_graphs(graph):
        producers = {node: [value.producer() for value in reads(node)] for node in inner}
        try:
            graphlib.TopologicalSorter(producers).prepare()
        except graphlib.CycleError as error:
            raise InputError(f"the graph has a cycle through node {error.args[1][0].name!r}") from error
    graph.sort()


def _is_sorted(graph: ir.Graph) -> bool:
    later = {value for node in graph for value in node.outputs}
    for node in graph:
        if not later.isdisjoint(reads(node)):
            return False
        later.difference_update(node.outputs)
    return True


def _check_text(root: ir.Graph) -> None:
    """Protobuf hands over a string that is not UTF-8 as bytes, and refuses to write it back."""
    texts: list[object] = [*root.opset_imports]
    for graph in nested_graphs(root):
        for node in graph:
            texts += [node.name, node.domain, node.op_type, *node.attributes]
        for value in defined_values(graph):
            symbols = [size.value for size in value.shape or () if isinstance(size, ir.SymbolicDim)]
            texts += [value.name, *symbols]
    for text in texts:
        if isinstance(text, bytes):
            raise InputError(f"the name {text!r} is not UTF-8; the file may be corrupt")


def _check_values(graph: ir.Graph, visible: set[ir.Value]) -> None:
    local = set(defined_values(graph))
    visible |= local
    for value in graph.initializers.values():
        if value.const_value is None:
            raise InputError(f"initializer {value.name!r} has no data")
    for node in graph:
        for operand in node.inputs:
            if operand is not None and operand not in visible:
                raise InputError(f"node {node.name!r} reads {operand.name!r}, which nothing defines")
        for inner in subgraphs(node):
            _check_values(inner, visible)
    for value in graph.outputs:
        if value not in local:
            raise InputError(f"nothing in its graph defines the output {value.name!r}")
    visible -= local


def _node_problem(node: ir.Node, model: ir.Model, opsets: Mapping[str, int], in_function: bool) -> str | None:
    if not in_function and any(attribute.is_ref() for attribute in node.attributes.values()):
        return "refers to a function's attribute outside any function"
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.UNDEFINED and not attribute.is_ref():
            return f"has no type for the attribute {name!r}"
    if schema := schema_of(node, opsets):
        return (
            _operand_problem(node, schema) or _attribute_problem(node, schema) or fatal_problem(node, model)
        )
    if (function := model.functions.get(node.op_identifier())) is not None:
        if len(node.inputs) > len(function.inputs) or len(node.outputs) > len(function.outputs):
            return "has more inputs or outputs than the function it calls"
    elif node.domain == FUSED_DOMAIN:
        return "calls a function that the model lacks; the file may be truncated"
    # ONNX Runtime runs its own domain without an import, and some of its tools write none.
    elif node.domain not in opsets and node.domain != "com.microsoft":
        return (
            f"is in the domain {node.domain or 'ai.onnx'!r}, which is not imported; the file may be truncated"
        )
    return fatal_problem(node, model) if node.domain else None


def _operand_problem(node: ir.Node, schema: onnx.defs.OpSchema) -> str | None:
    for kind, values, formals, least, most in (
        ("input", node.inputs, schema.inputs, schema.min_input, schema.max_input),
        ("output", node.outputs, schema.outputs, schema.min_output, schema.max_output),
    ):
        if not least <= len(values) <= most:
            bound = least if len(values) < least else most
            qualifier = "" if least == most else "at least " if bound == least else "at most "
            return f"has {len(values)} {kind}{'' if len(values) == 1 else 's'}, but takes {qualifier}{bound}"
        for value, formal in zip(values, [*formals, *list(formals[-1:]) * len(values)], strict=False):
            required = formal.option != onnx.defs.OpSchema.FormalParameterOption.Optional
            if required and (value is None or not value.name):
                return f"lacks its required {kind} {formal.name!r}"
    return None


def _attribute_problem(node: ir.Node, schema: onnx.defs.OpSchema) -> str | None:
    formals = schema.attributes
    for name, formal in formals.items():
        if formal.required and name not in node.attributes:
            return f"lacks its required attribute {name!r}"
    for name, attribute in node.attributes.items():
        if name not in formals:
            # The standard lets private attributes through, and any on LayerNormalization.
            if not name.startswith("__") and not is_op(node, "LayerNormalization"):
                return f"has an attribute {name!r}, which the op does not take at this opset"
        elif not attribute.is_ref():
            expected = ir.AttributeType(int(cast(SupportsInt, formals[name].type)))
            if attribute.type != expected:
                return f"has {attribute.type.name} for the attribute {name!r}, which takes {expected.name}"
            if not node.domain and (problem := _value_problem(name, attribute)):
                return f"has {attribute.value} for the attribute {name!r}, which {problem}"
    if is_op(node, "Constant") and not node.attributes:
        return "has no value"
    return None


def _value_problem(name: str, attribute: ir.Attr) -> str | None:
    """ONNX Runtime divides by some of these unchecked, which ends the process."""
    if attribute.type not in (ir.AttributeType.INT, ir.AttributeType.INTS):
        return None
    numbers = attribute.value if attribute.type == ir.AttributeType.INTS else [attribute.value]
    if name in _COUNTS and min(numbers, default=1) < 1:
        return "must be positive"
    return "is no element type" if name in _TYPES and not set(numbers) <= set(ir.DataType) else None


def _check_no_recursion(model: ir.Model) -> None:
    callees = {
        identifier: [node.op_identifier() for graph in nested_graphs(function.graph) for node in graph]
        for identifier, function in model.functions.items()
    }
    try:
        graphlib.TopologicalSorter(callees).prepare()
    except graphlib.CycleError as error:
        raise InputError(f"function {error.args[1][0][1]!r} calls itself") from error
