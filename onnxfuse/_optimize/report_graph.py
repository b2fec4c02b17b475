"""For the report: the steps of an expanded model with their edges, and what became of its other nodes."""

import onnx_ir as ir

from onnxfuse._fusion.format.file_format import FusedOp
from onnxfuse._graph.edges import reads
from onnxfuse._graph.tracing.example_bodies import ExampleTrace
from onnxfuse._ops.contrib.collectives import is_collective
from onnxfuse._optimize.tally import Tally
from onnxfuse._optimize.unfused_work import is_free
from onnxfuse._report.schema import Vertex

_FATES = {
    "constant": "Depends only on constants, so it is evaluated once, on load.",
    "shape": "Shape arithmetic, which the host does with no launch.",
    "view": "A view of memory that is already there, with no launch.",
    "control": "Control flow, which the session drives. Its bodies are fused like any graph.",
    "collective": "A collective that blocks: nothing runs beside its transfer.",
    "kernel": "Runs on kernels of its own, outside any fused op.",
    "untaken": "Has kernels of its own, in a branch that the figures do not take.",
    "idle": "Needs no launch: it only reshapes, its elements are not used, or its producers store in place.",
}


def other_nodes(example: ExampleTrace, tally: Tally) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    listed = {*tally.fallbacks, *(node for fused_op in tally.rows for node in fused_op.nodes)}
    for inner in example.nested():
        for node in (x for x in inner.trace.context.graph if x not in listed):
            if (role := _role(inner, tally, node)) == "idle" and is_free(inner.trace, node):
                role = "view"
            found.setdefault(_FATES[role], []).append(node.name or "")
    return found


def vertices(example: ExampleTrace, tally: Tally) -> list[Vertex]:
    trace, graph, found = example.trace, example.trace.context.graph, list[Vertex]()
    owner = {node: fused_op for fused_op in tally.rows for node in fused_op.nodes}
    makers: dict[ir.Value, set[int]] = {}
    places: dict[FusedOp | ir.Node, int] = {}

    def added(name: str | None, kind: str, needs: set[int]) -> int:
        found.append(Vertex(name=name or "", kind=kind, reads=sorted(needs)))
        return len(found) - 1

    for value in (x for x in graph.inputs if x not in trace.context.constants):
        makers[value] = {added(value.name, "input", set())}
    for node in trace.context.nodes:
        role = _role(example, tally, node)
        used = reads(node) if role in ("fallback", "control") else trace.data_inputs(node)
        needs = {place for value in used for place in makers.get(value, ())}
        if fused_op := owner.get(node):
            if fused_op not in places:
                places[fused_op] = added(fused_op.id, fused_op.function.rpartition("_")[0], set())
            own = found[place := places[fused_op]]
            own["reads"], needs = sorted({*own["reads"], *needs} - {place}), {place}
        elif role in ("fallback", "control", "collective", "kernel"):
            needs = {added(node.name, role, needs)}
        makers.update(dict.fromkeys(node.outputs, set() if role == "shape" else needs))
    for value in graph.outputs:
        added(value.name, "output", makers.get(value, set()))
    return found


def _role(example: ExampleTrace, tally: Tally, node: ir.Node) -> str:
    trace = example.trace
    if node in tally.fallbacks:
        return "fallback"
    if node in example.paths:
        return "control"
    if all(value in trace.context.constants for value in node.outputs if value.name):
        return "constant"
    if is_collective(node):
        return "collective"
    if node in tally.launched:
        return "kernel" if tally.launched[node] else "untaken"
    if node not in trace.unsupported and not trace.data_outputs(node):
        return "shape"
    return "idle"
