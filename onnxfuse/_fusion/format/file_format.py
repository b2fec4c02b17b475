"""The fused file: what marks it, and reading its fused ops back as groups of plain nodes."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import onnx_ir as ir

from onnxfuse._graph.copying import Copier
from onnxfuse._graph.edges import subgraphs
from onnxfuse._graph.names import Names, make_names_unique, value_names
from onnxfuse._graph.schemas import FUSED_DOMAIN
from onnxfuse._support.errors import InputError
from onnxfuse._support.precision import DEFAULT_PRECISION, PRECISIONS, WINOGRAD

OPSET_VERSION = 1  # of the fused ops' domain
_VERSIONS = ("1", "1.1", "1.2")
_LATEST_VERSION = _VERSIONS[-1]
# These recorded tf32 when no precision was asked for, so there it does not show a choice.
_VERSIONS_WITH_IMPLIED_TF32 = ("1", "1.1")
SOURCE_NODES_KEY = "onnxfuse.source_nodes"  # on each fused op: a JSON list, one name per node of its body
FALLBACK_KEY = "onnxfuse.fallback"  # on a fused op that ONNX Runtime is to run: the reason
SKIPPED_KEY = "onnxfuse.skipped"  # on a fused op whose kernels are to hold no other's work, or on its nodes
PRECISION_KEY = "onnxfuse.precision"  # on the model, and on a fused op that has its own, or on its nodes
_INLINED_KEY = "onnxfuse.fused_op"  # on each node of an inlined body: [id, function, source name, fallback]
_VERSION_KEY, _RECORD_KEY = "onnxfuse.format_version", "onnxfuse.record"
_WINDOWS_KEY = "onnxfuse.windows"  # "always", if windowed ops are to have windows even where they do not pay


@dataclass
class Record:
    """What the report needs and only the original model could tell. Running needs none of it."""

    shapes: dict[str, list[int]]  # those that the user stated
    kernels_before: int
    bytes_before: int
    simplifications: dict[str, int]
    refusals: list[list[str]]  # kind, node, reason
    # An older file may lack these.
    refusal_bytes: list[int] = field(default_factory=list)
    peak_bytes_before: int = 0
    removed: dict[str, list[str]] = field(default_factory=dict)  # nodes, by the step that removed them


@dataclass(eq=False)
class FusedOp:
    id: str
    function: str
    nodes: list[ir.Node]
    fallback: str | None = None  # why ONNX Runtime runs it, if it does
    precision: str | None = None  # None for the session's
    is_skipped: bool = False  # the user has asked that it run by itself


def is_fused(model: ir.Model) -> bool:
    version, opset = model.metadata_props.get(_VERSION_KEY), model.opset_imports.get(FUSED_DOMAIN)
    for found, known in ((version, _VERSIONS), (opset, (OPSET_VERSION,))):
        if found is not None and found not in known:
            raise InputError(
                f"the model has fused format version {found!r}, but this onnxfuse reads up to version "
                f"{_LATEST_VERSION}: upgrade onnxfuse"
            )
    return version is not None


def mark(model: ir.Model, precision: str, record: Record) -> None:
    model.metadata_props[_VERSION_KEY] = _LATEST_VERSION
    model.metadata_props[PRECISION_KEY] = precision
    model.metadata_props[_RECORD_KEY] = json.dumps(asdict(record), separators=(",", ":"))


def always_windows(model: ir.Model) -> bool:
    return model.metadata_props.get(_WINDOWS_KEY) == "always"


def set_always_windows(model: ir.Model, is_wanted: bool) -> None:
    model.metadata_props.pop(_WINDOWS_KEY, None)
    model.metadata_props.update({_WINDOWS_KEY: "always"} if is_wanted else {})


def default_precision(model: ir.Model) -> str:
    precision = model.metadata_props.get(PRECISION_KEY)
    if precision not in PRECISIONS:
        raise InputError(
            f"the model's {PRECISION_KEY} is {precision!r}, which this onnxfuse does not know: "
            f"upgrade onnxfuse, or ask for one of {', '.join(PRECISIONS)}"
        )
    if precision == "tf32" and model.metadata_props.get(_VERSION_KEY) in _VERSIONS_WITH_IMPLIED_TF32:
        return DEFAULT_PRECISION
    return precision


def marked_precision(nodes: Sequence[ir.Node]) -> str | None:
    """The one that all of their marks name. One that this release does not know is the session's."""
    marks = {x.metadata_props[PRECISION_KEY] for x in nodes if PRECISION_KEY in x.metadata_props}
    return marks.pop() if len(marks) == 1 and marks <= {*PRECISIONS, WINOGRAD} else None


def read_record(model: ir.Model) -> Record:
    try:
        fields = json.loads(model.metadata_props[_RECORD_KEY])
        return Record(
            {str(name): list(map(int, shape)) for name, shape in fields["shapes"].items()},
            int(fields["kernels_before"]),
            int(fields["bytes_before"]),
            {str(step): int(count) for step, count in fields["simplifications"].items()},
            [[str(kind), str(node), str(reason)] for kind, node, reason in fields["refusals"]],
            [max(int(count), 0) for count in fields.get("refusal_bytes", [])],
            max(int(fields.get("peak_bytes_before", 0)), 0),
            {str(step): list(map(str, names)) for step, names in fields.get("removed", {}).items()},
        )
    except (KeyError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(
            f"the model's {_RECORD_KEY} metadata is damaged: optimize the model again"
        ) from error


def expand_fused_ops(model: ir.Model) -> list[FusedOp]:
    """Replace each fused op with its body. An inlined file has the bodies already, and loses their labels."""
    names = value_names(model.graph)
    fused_ops: list[FusedOp] = []

    def visit(graph: ir.Graph) -> None:
        for node in list(graph):
            if (label := _take_label(node)) is not None:
                name, function, node.name, fallback = label
                if not fused_ops or fused_ops[-1].id != name or fused_ops[-1].nodes[0].graph is not graph:
                    fused_ops.append(FusedOp(name, function, [], fallback or None))
                fused_ops[-1].nodes.append(node)
                fused_ops[-1].is_skipped = bool(node.metadata_props.pop(SKIPPED_KEY, None))
                fused_ops[-1].precision = fused_ops[-1].precision or marked_precision([node])
            elif fused_op := _expand(node, graph, model, names):
                fused_ops.append(fused_op)
            for body in subgraphs(node):
                visit(body)

    visit(model.graph)
    return fused_ops


def inline_fused_ops(model: ir.Model) -> None:
    """Leave no function in the model. Labels on the nodes keep the fused ops for our own sessions."""
    for fused_op in expand_fused_ops(model):
        label_nodes(fused_op)
    model.functions.clear()
    model.opset_imports.pop(FUSED_DOMAIN, None)
    make_names_unique(model.graph)


def label_nodes(fused_op: FusedOp) -> None:
    for node in fused_op.nodes:
        label = [fused_op.id, fused_op.function, node.name, fused_op.fallback or ""]
        node.metadata_props[_INLINED_KEY] = json.dumps(label, separators=(",", ":"))
        if fused_op.is_skipped:
            node.metadata_props[SKIPPED_KEY] = "1"


def _expand(call: ir.Node, graph: ir.Graph, model: ir.Model, names: Names) -> FusedOp | None:
    function = model.functions.get(call.op_identifier()) if call.domain == FUSED_DOMAIN else None
    if (
        function is None
        or len(call.inputs) != len(function.inputs)
        or len(call.outputs) != len(function.outputs)
    ):
        return None
    # Only an edited file has such a function, and ONNX Runtime can run it as it stands.
    if len(set(function.outputs) - set(function.inputs)) < len(function.outputs):
        return None
    copier = Copier(
        dict(zip(function.inputs, call.inputs, strict=True)), call=call, defaults=function.attributes
    )
    nodes = [copier.node(node) for node in function]
    sources = _texts(call.metadata_props.get(SOURCE_NODES_KEY, ""), len(nodes))
    precision = marked_precision([call])
    for number, node in enumerate(nodes):
        if precision:  # so that it survives fusing afresh
            node.metadata_props[PRECISION_KEY] = precision
        node.name = sources[number] if sources else f"{call.name}/{number}"
        for value in node.outputs:
            value.name = value.name and names.fresh(f"{call.name}/{value.name}")
    graph.insert_before(call, nodes)
    hand_over(call.outputs, [copier.value(value) for value in function.outputs])
    graph.remove(call, safe=True)
    fallback, is_skipped = call.metadata_props.get(FALLBACK_KEY) or None, SKIPPED_KEY in call.metadata_props
    return FusedOp(call.name or "", function.name, nodes, fallback, precision, is_skipped)


def _take_label(node: ir.Node) -> list[str] | None:
    if _INLINED_KEY not in node.metadata_props:
        return None
    return _texts(node.metadata_props.pop(_INLINED_KEY), 4)


def hand_over(old: Sequence[ir.Value], new: Sequence[ir.Value]) -> None:
    """Let each new value take the name, the declared type and the uses of the old one."""
    for before, after in zip(old, new, strict=True):
        after.name, after.type, after.shape = before.name, before.type, before.shape
        after.doc_string = before.doc_string
        after.metadata_props.update(before.metadata_props)
        before.replace_all_uses_with(after, replace_graph_outputs=True)


def _texts(encoded: str, count: int) -> list[str] | None:
    """A JSON list of `count` strings, or None if it is damaged."""
    try:
        texts: Any = json.loads(encoded)
    except (ValueError, RecursionError):
        return None
    return list(map(str, texts)) if isinstance(texts, list) and len(texts) == count else None
