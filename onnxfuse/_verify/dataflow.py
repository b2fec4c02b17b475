"""Follows values through a model without functions, into and out of its Ifs and Loops."""

from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from onnxfuse._graph.edges import subgraphs
from onnxfuse._graph.schemas import is_op

# Whether a node's input at a position flows into its outputs.
Passes = Callable[[ir.Node, int], bool]

_MOVES_FIRST = {
    *("Cast", "CastLike", "Expand", "Flatten", "Gather", "Identity", "Reshape"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}


def moves(node: ir.Node, position: int) -> bool:
    """Whether `node` only moves the elements of that input."""
    return (node.op_type in _MOVES_FIRST and position == 0) or node.op_type == "Concat"


def computes(node: ir.Node, position: int) -> bool:
    """Whether `node` reads the elements of that input, and not only its shape."""
    return node.op_type not in ("Shape", "Size") and not subgraphs(node)


def scalar_of(value: ir.Value | None) -> float | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.size != 1 or tensor.dtype == ir.DataType.STRING:
        return None
    number: float = tensor.numpy().item()
    return number


class Dataflow:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.nodes = graph, list(graph.all_nodes())
        self._becomes: dict[ir.Value, list[ir.Value]] = {}  # on entering or leaving a body
        for node in (x for x in self.nodes if is_op(x, "If", "Loop")):
            for body in subgraphs(node):
                pairs = [
                    *zip(body.outputs[is_op(node, "Loop") :], node.outputs, strict=False),
                    *zip(node.inputs[2:], body.inputs[2:], strict=False),
                ]
                for source, target in pairs:
                    if source:
                        self._becomes.setdefault(source, []).append(target)

    def values(self, sources: Iterable[ir.Value], passes: Passes) -> list[ir.Value]:
        """`sources`, and all that they flow into."""
        found = list(sources)
        seen = set(found)
        for value in found:
            made = (x for node, position in value.uses() if passes(node, position) for x in node.outputs)
            for following in (*made, *self._becomes.get(value, ())):
                if following not in seen:
                    seen.add(following)
                    found.append(following)
        return found

    def uses(self, source: ir.Value, passes: Passes) -> Iterator[tuple[ir.Node, int]]:
        return (use for value in self.values([source], passes) for use in value.uses())
