"""The fused file: what marks it, and reading its fused ops back as groups of plain nodes."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import onnx_ir as ir

from onnxfuse._errors import InputError
from onnxfuse._graph.copying import Copier
from onnxfuse._graph.names import value_names
from onnxfuse._graph.schemas import FUSED_DOMAIN
from onnxfuse._precision import PRECISIONS

FORMAT_VERSION = 1
SOURCE_NODES_KEY = "onnxfuse.source_nodes"  # on each fused op: a JSON list, one name per node of its body
_VERSION_KEY, _PRECISION_KEY, _RECORD_KEY = "onnxfuse.format_version", "onnxfuse.precision", "onnxfuse.record"


@dataclass
class Record:
    """What the report needs and only the original model could tell. Running needs none of it."""

    shapes: dict[str, list[int]]  # those that the user stated
    kernels_before: int
    bytes_before: int
    simplifications: dict[str, int]
    refusals: list[list[str]]  # kind, node, reason


@dataclass(eq=False)
class FusedOp:
    id: str
    function: str
    nodes: list[ir.Node]


def is_fused(model: ir.Model) -> bool:
    version = model.metadata_props.get(_VERSION_KEY)
    for found in (version, model.opset_imports.get(FUSED_DOMAIN)):
        if found is not None and str(found) != str(FORMAT_VERSION):
            raise InputError(
                f"the model has fused format version {found!r}, but this onnxfuse reads version "
                f"{FORMAT_VERSION}: upgrade onnxfuse"
            )
    return version is not None


def mark(model: ir.Model, precision: str, record: Record) -> None:
    model.metadata_props[_VERSION_KEY] = str(FORMAT_VERSION)
    model.metadata_props[_PRECISION_KEY] = precision
    model.metadata_props[_RECORD_KEY] = json.dumps(asdict(record), separators=(",", ":"))


def default_precision(model: ir.Model) -> str:
    precision = model.metadata_props.get(_PRECISION_KEY)
    if precision not in PRECISIONS:
        raise InputError(
            f"the model's {_PRECISION_KEY} is {precision!r}, which this onnxfuse does not know: "
            f"upgrade onnxfuse, or ask for {' or '.join(PRECISIONS)}"
        )
    return precision


def read_record(model: ir.Model) -> Record:
    try:
        fields = json.loads(model.metadata_props[_RECORD_KEY])
        return Record(
            {str(name): list(map(int, shape)) for name, shape in fields["shapes"].items()},
            int(fields["kernels_before"]),
            int(fields["bytes_before"]),
            {str(step): int(count) for step, count in fields["simplifications"].items()},
            [[str(kind), str(node), str(reason)] for kind, node, reason in fields["refusals"]],
        )
    except (KeyError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(
            f"the model's {_RECORD_KEY} metadata is damaged: optimize the model again"
        ) from error


def expand_fused_ops(model: ir.Model) -> list[FusedOp]:
    """Replace each fused op of the main graph with its body."""
    graph, fused_ops = model.graph, []
    names = value_names(graph)
    for call in list(graph):
        function = model.functions.get(call.op_identifier()) if call.domain == FUSED_DOMAIN else None
        if (
            function is None
            or len(call.inputs) != len(function.inputs)
            or len(call.outputs) != len(function.outputs)
        ):
            continue
        # Only an edited file has such a function, and ONNX Runtime can run it as it stands.
        if len(set(function.outputs) - set(function.inputs)) < len(function.outputs):
            continue
        copier = Copier(
            dict(zip(function.inputs, call.inputs, strict=True)), call=call, defaults=function.attributes
        )
        nodes = [copier.node(node) for node in function]
        for node, name in zip(nodes, _source_names(call, len(nodes)), strict=True):
            node.name = name
            for value in node.outputs:
                value.name = value.name and names.fresh(f"{call.name}/{value.name}")
        graph.insert_before(call, nodes)
        hand_over(list(call.outputs), [copier.value(value) for value in function.outputs])
        graph.remove(call, safe=True)
        fused_ops.append(FusedOp(call.name or "", function.name, nodes))
    return fused_ops


def hand_over(old: list[ir.Value], new: list[ir.Value]) -> None:
    """Let each new value take the name, the declared type and the uses of the old one."""
    for before, after in zip(old, new, strict=True):
        after.name, after.type, after.shape = before.name, before.type, before.shape
        after.doc_string = before.doc_string
        after.metadata_props.update(before.metadata_props)
        before.replace_all_uses_with(after, replace_graph_outputs=True)


def _source_names(call: ir.Node, count: int) -> list[str]:
    try:
        names: Any = json.loads(call.metadata_props.get(SOURCE_NODES_KEY, ""))
    except (ValueError, RecursionError):
        names = None
    if isinstance(names, list) and len(names) == count:
        return list(map(str, names))
    return [f"{call.name}/{number}" for number in range(count)]
