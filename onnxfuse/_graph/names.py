"""Unique names. A file refers to values by name, so a repeated name can rewire a saved graph."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnxfuse._graph.edges import defined_values, nested_graphs


class Names:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str | None]) -> None:
        self._taken = set(taken)
        self._last_suffix: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._last_suffix[stem] = self._last_suffix.get(stem, 0) + 1
            name = f"{stem}_{self._last_suffix[stem]}"
        self._taken.add(name)
        return name


def value_names(graph: ir.Graph) -> Names:
    return Names(value.name for inner in nested_graphs(graph) for value in defined_values(inner))


def node_names(graph: ir.Graph) -> Names:
    return Names(node.name for inner in nested_graphs(graph) for node in inner)


def make_names_unique(graph: ir.Graph) -> None:
    """Name every node, and rename repeats. Inputs and outputs, then outer values, keep their names."""
    graphs = list(nested_graphs(graph))
    nodes = [node for inner in graphs for node in inner]
    _rename_repeats(nodes, [node.name or node.op_type for node in nodes])
    ordered = [*graph.inputs, *graph.outputs, *(value for inner in graphs for value in defined_values(inner))]
    # An empty name marks an optional output that is left out.
    values = [value for value in dict.fromkeys(ordered) if value.name != ""]
    _rename_repeats(values, [value.name or "value" for value in values])


def _rename_repeats(holders: Sequence[ir.Node | ir.Value], stems: Sequence[str]) -> None:
    names = Names(holder.name for holder in holders)
    seen = set()
    for holder, stem in zip(holders, stems, strict=True):
        if not holder.name or holder.name in seen:
            holder.name = names.fresh(stem)
        seen.add(holder.name)
