"""What a node depends on, counting the values that its subgraphs capture."""

from collections.abc import Iterator

import onnx_ir as ir


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, then the outer values that its subgraphs read, each once."""
    found = {value: None for value in node.inputs if value is not None}
    for graph in subgraphs(node) if node.attributes.data else ():
        local = set(defined_values(graph))
        used = [value for inner in graph for value in reads(inner)] + list(graph.outputs)
        found.update(dict.fromkeys(value for value in used if value not in local))
    return list(found)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    graphs: list[ir.Graph] = []
    for attribute in node.attributes.data.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            graphs.append(attribute.value)
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            graphs.extend(attribute.value)
    return graphs


def nested_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """`graph` and every graph inside it, each before those that it holds."""
    yield graph
    for node in graph:
        for inner in subgraphs(node) if node.attributes.data else ():
            yield from nested_graphs(inner)


def root_graphs(model: ir.Model) -> list[ir.Graph]:
    """The main graph and the function bodies. Each has names and opsets of its own."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def defined_values(graph: ir.Graph) -> list[ir.Value]:
    results = (value for node in graph for value in node.outputs)
    return list(dict.fromkeys([*graph.inputs, *graph.initializers.values(), *results]))
