"""Replace every call of a model-local function with the function's body.

onnx-ir's inliner renames a function's omitted outputs, renames the caller's value when a function
returns its input, and refuses graph arguments and any difference in opsets.
"""

import itertools

import onnx_ir as ir

from onnxfuse._graph.copying import Copier
from onnxfuse._graph.edges import nested_graphs, subgraphs
from onnxfuse._graph.names import Names, make_names_unique, node_names, value_names
from onnxfuse._graph.rewrite import remove_nodes, take_over
from onnxfuse._graph.schemas import FUSED_DOMAIN, schema_of
from onnxfuse._support.errors import InputError


def inline_functions(model: ir.Model) -> None:
    domains = {FUSED_DOMAIN} | {function.domain for function in model.functions.values()}
    if model.functions:
        _inline_in(model.graph, model, node_names(model.graph), value_names(model.graph))
        model.functions.clear()
        make_names_unique(model.graph)
    used = {node.domain for graph in nested_graphs(model.graph) for node in graph}
    for domain in domains - used - {""}:
        model.opset_imports.pop(domain, None)


def _inline_in(graph: ir.Graph, model: ir.Model, nodes: Names, values: Names) -> None:
    calls = []
    # The loop also reaches the nodes put in after the current one, and so the calls among them.
    for node in graph:
        function = model.functions.get(node.op_identifier())
        if function is None or schema_of(node, model.opset_imports) is not None:
            for inner in subgraphs(node):
                _inline_in(inner, model, nodes, values)
            continue
        _import_opsets(function, model)
        graph.insert_after(node, _instantiate(function, node, nodes, values))
        calls.append(node)
    remove_nodes(graph, calls)


def _instantiate(function: ir.Function, call: ir.Node, nodes: Names, values: Names) -> list[ir.Node]:
    arguments = dict(itertools.zip_longest(function.inputs, call.inputs))
    copier = Copier(arguments, call=call, defaults=function.attributes)
    body = [copier.node(node) for node in function]

    unclaimed = {value for node in body for value in node.outputs}
    results = {}
    for formal, old in zip(function.outputs, call.outputs, strict=False):
        if not old.name:
            continue
        new = copier.operand(formal)
        if new is None:
            raise InputError(f"node {call.name!r} leaves out an input that its function returns")
        if new not in unclaimed:
            body.append(ir.Node("", "Identity", [new], name="Identity"))
            new = body[-1].outputs[0]
        unclaimed.discard(new)
        results[new] = old

    for node in body:
        node.name = nodes.fresh(f"{call.name}/{node.name}")
        for value in node.outputs:
            if value in results:
                take_over(results[value], value)
            elif value.name:
                value.name = values.fresh(f"{call.name}/{value.name}")
                # What the function records may hold for another call only.
                value.type = value.shape = None
    return body


def _import_opsets(function: ir.Function, model: ir.Model) -> None:
    """Give the model the function's opsets. Versions may differ where they define the ops alike."""
    for domain, version in function.opset_imports.items():
        model.opset_imports.setdefault(domain, version)
    own = {**model.opset_imports, **function.opset_imports}
    if own == model.opset_imports:
        return
    for node in (node for graph in nested_graphs(function.graph) for node in graph):
        meant, inlined = schema_of(node, own), schema_of(node, model.opset_imports)
        if (meant and meant.since_version) != (inlined and inlined.since_version):
            raise InputError(
                f"function {function.name!r} uses {node.op_type} of opset {own[node.domain]}, "
                f"which differs from that of the model's opset {model.opset_imports[node.domain]}"
            )
