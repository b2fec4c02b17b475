"""Find the rewrite that makes a model differ from its original in ONNX Runtime."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxfuse._graph.copying import copy_model
from onnxfuse._graph.edges import defined_values, nested_graphs, reads, subgraphs
from onnxfuse._graph.passes.simplify import normalize, simplify
from onnxfuse._runtime.debug.observation import Observation
from onnxfuse._support.errors import InputError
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
    unchecked: int = 0  # values that the original's nodes could not be run for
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
    found, main, entered = RewriteCheck(), observations[0], {x.graph for x in observations}
    for seen in observations:
        named = {value.name: x for value, x in (main.values | seen.values).items()} | dict(outputs)
        values = {theirs[x]: named[x] for x in theirs.keys() & named.keys()}
        pieces = Pieces(original, values, constants, precision)
        # The values in the bodies stand for those of an If or a Loop.
        nodes = (node for node in seen.graph if entered.isdisjoint(subgraphs(node)))
        made: dict[ir.Value, ir.Node | None] = {
            x: node for node in nodes for x in node.outputs if x in seen.values
        }
        made |= {x: None for x in seen.graph.outputs if seen is main and x not in seen.values}
        for number, (value, node) in enumerate(made.items(), 1):
            on_step(f"checking value {number:,} of {len(made):,} against the original")
            if (namesake := theirs.get(value.name or "")) is None or namesake.is_graph_input():
                # A later value covers it, unless it is the last of its body.
                found.unchecked += seen is not main and value in seen.graph.outputs
                continue
            try:
                wrong = next((x for x in pieces.check([namesake]) if x.mismatch), None)
            except InputError:
                found.unchecked += 1
                continue
            if wrong:
                makers = [x.name or "" for x in pieces.piece([namesake]).nodes]
                return RewriteCheck(wrong=Divergence(node, wrong, makers))
    return found


def _values_of(model: ir.Model, feeds: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Run `model`, and return the values of its main graph that have these `names`."""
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
    """The first value that differs, among those that have the same name in both models."""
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
