"""Where a model that differs from its original in ONNX Runtime went astray."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxfuse._errors import InputError
from onnxfuse._graph.copying import copy_model
from onnxfuse._graph.edges import defined_values, nested_graphs, reads, subgraphs
from onnxfuse._graph.simplify import normalize, simplify
from onnxfuse._runtime.observation import Observation
from onnxfuse._verify.comparison import Comparison, compare
from onnxfuse._verify.pieces import Pieces
from onnxfuse._verify.reference import outputs_of
from onnxfuse._verify.tolerance import Tolerance


@dataclass
class Divergence:
    node: ir.Node | None  # that makes the first value which differs, unless that is a constant
    comparison: Comparison
    original_nodes: list[str]  # that make it there, from values which agree


@dataclass
class RewriteCheck:
    unchecked: int = 0  # ONNX Runtime cannot run the original's nodes for them
    wrong: Divergence | None = None


def check_rewrites(
    observations: Sequence[Observation],
    outputs: Mapping[str, Any],
    original: ir.Model,
    precision: str,
    on_step: Callable[[str], None],
) -> RewriteCheck:
    """Whether the original's own nodes make each value of a run from those before it, by their names."""
    theirs = {x.name: x for graph in nested_graphs(original.graph) for x in defined_values(graph) if x.name}
    constants = {x: x.const_value for x in theirs.values() if x.const_value is not None}
    found, main = RewriteCheck(), observations[0]
    for seen in observations:
        named = {value.name: x for value, x in (main.values | seen.values).items()} | dict(outputs)
        pieces = Pieces(
            original, {theirs[x]: named[x] for x in theirs.keys() & named.keys()}, constants, precision
        )
        # The values in the bodies stand for those of an If or a Loop.
        entered = {x.graph for x in observations}
        made = {
            value.name: node
            for node in seen.graph
            if entered.isdisjoint(subgraphs(node))
            for value in node.outputs
            if value in seen.values
        }
        ends = {x.name: None for x in seen.graph.outputs if seen is main and x not in seen.values}
        for number, (name, node) in enumerate((made | ends).items(), 1):
            on_step(f"checking value {number:,} of {len(made | ends):,} against the original")
            if name not in theirs or theirs[name].is_graph_input():
                continue
            try:
                wrong = next((x for x in pieces.check([theirs[name]]) if x.mismatch), None)
            except InputError:
                found.unchecked += 1
                continue
            if wrong:
                nodes = pieces.piece([theirs[name]]).nodes
                return RewriteCheck(wrong=Divergence(node, wrong, [x.name or "" for x in nodes]))
    return found


def _values_of(model: ir.Model, feeds: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Of any values of the main graph."""
    model = copy_model(model)
    values = {value.name: value for node in model.graph for value in node.outputs}
    model.graph.outputs.clear()
    model.graph.outputs.extend(values[name] for name in names)
    return outputs_of(model, feeds)


def first_wrong_simplification(
    original: ir.Model, is_right: Callable[[ir.Model], bool]
) -> tuple[str, ir.Model] | None:
    """Simplifies a copy step by step. Gives the first step after which it is not right, and that copy."""
    model, found = copy_model(original), list[tuple[str, ir.Model]]()

    def check(step: str, removed: list[str]) -> None:
        if not found and not is_right(model):
            found.append((step, copy_model(model)))

    normalize(model, check)
    simplify(model, check)
    return found[0] if found else None


def first_divergence(model: ir.Model, original: ir.Model, feeds: Mapping[str, Any]) -> Divergence | None:
    """Among the values that have the same name in both."""
    theirs = {value.name: value for node in original.graph for value in node.outputs if value.name}
    ours = {
        value.name: node
        for node in model.graph
        for value in node.outputs
        if value.name and value.name in theirs
    }
    try:
        found, expected = (_values_of(x, feeds, list(ours)) for x in (model, original))
    except InputError:
        return None
    for name, node in ours.items():
        for comparison in compare(name, found[name], expected[name], Tolerance(atol=0)):
            if comparison.mismatch:
                return Divergence(node, comparison, list(_makers(theirs[name], ours)))
    return None


def _makers(result: ir.Value, shared: Mapping[str, object]) -> Iterator[str]:
    seen, pending = set[ir.Node](), [result]
    while pending:
        if (node := pending.pop().producer()) and node not in seen:
            seen.add(node)
            yield node.name or ""
            pending += (value for value in reads(node) if value.name not in shared)
