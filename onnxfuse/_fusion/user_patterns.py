"""Find the nodes that a user's graphsurgeon GraphPattern matches."""

from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir

from onnxfuse._graph.control_flow import driven_graphs
from onnxfuse._graph.tensors import constant_of
from onnxfuse._support.errors import InputError

Match = tuple[str, list[ir.Node]]  # the pattern's name, and the nodes


def find_matches(model: ir.Model, patterns: Mapping[str, Any]) -> list[Match]:
    if not patterns:
        return []
    import onnx_graphsurgeon as gs
    from onnx_graphsurgeon.logger import G_LOGGER

    for name, pattern in patterns.items():
        if not isinstance(pattern, gs.GraphPattern) or not pattern.nodes or not pattern.input_tensors:
            raise InputError(
                f"pattern {name!r} is not a graphsurgeon GraphPattern with a node and a variable"
            )
    matches: list[Match] = []
    for graph in driven_graphs(model):
        mirror = _mirror(graph, gs)
        originals = dict(zip(map(id, mirror.nodes), graph, strict=True))
        for name, pattern in patterns.items():
            with G_LOGGER.suppress():  # it would print each node that it tries
                mappings = pattern.match_all(mirror)
            matches += [(name, [originals[id(node)] for node in _nodes(x)]) for x in mappings]
    return matches


def _nodes(mapping: Any) -> Iterator[Any]:
    if mapping.onnx_node is not None:
        yield mapping.onnx_node
    for inner in mapping.values():
        yield from _nodes(inner)


def _mirror(graph: ir.Graph, gs: Any) -> Any:
    """A copy for matching. graphsurgeon's own import copies all weights, and fails on some valid models."""
    tensors: dict[ir.Value | None, Any] = {}

    def tensor(value: ir.Value | None) -> Any:
        if value is None:
            return gs.Variable.empty()
        if value not in tensors:
            if (constant := constant_of(value)) is not None:
                tensors[value] = gs.Constant(value.name, constant.numpy())
            else:
                shape = (
                    None
                    if value.shape is None
                    else [x if isinstance(x, int) else x.value for x in value.shape]
                )
                dtype = value.dtype.numpy() if isinstance(value.type, ir.TensorType) and value.dtype else None
                tensors[value] = gs.Variable(value.name, dtype, shape)
        return tensors[value]

    def attribute(x: ir.Attr) -> Any:
        if x.type == ir.AttributeType.TENSOR:
            return gs.Constant(x.name, x.value.numpy())
        return list(x.value) if isinstance(x.value, tuple) else x.value

    nodes = [
        gs.Node(
            node.op_type,
            node.name,
            {name: attribute(x) for name, x in node.attributes.items()},
            list(map(tensor, node.inputs)),
            list(map(tensor, node.outputs)),
            node.domain or None,
        )
        for node in graph
    ]
    return gs.Graph(nodes, list(map(tensor, graph.inputs)), list(map(tensor, graph.outputs)))
