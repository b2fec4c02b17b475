"""Where a model that differs from its original in ONNX Runtime went astray."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxfuse._errors import InputError
from onnxfuse._graph.copying import copy_model
from onnxfuse._graph.edges import reads
from onnxfuse._graph.onnx_runtime import open_session, run_session
from onnxfuse._graph.simplify import normalize, simplify
from onnxfuse._verify.comparison import Comparison, compare
from onnxfuse._verify.reference import taken_by
from onnxfuse._verify.tolerance import Tolerance


@dataclass
class Divergence:
    node: ir.Node  # that makes the first value which differs
    comparison: Comparison
    original_nodes: list[str]  # that make it there, from values which agree


def outputs_of(model: ir.Model, feeds: Mapping[str, Any], names: list[str] | None = None) -> dict[str, Any]:
    """In unoptimized ONNX Runtime. `names` may be those of any values of the main graph."""
    if names is not None:
        model = copy_model(model)
        values = {value.name: value for node in model.graph for value in node.outputs}
        model.graph.outputs.clear()
        model.graph.outputs.extend(values[name] for name in names)
    session = open_session(model, optimize=False)
    taken = taken_by(session, feeds)
    return dict(zip((x.name for x in session.get_outputs()), run_session(session, None, taken), strict=True))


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
        found, expected = (outputs_of(x, feeds, list(ours)) for x in (model, original))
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
