"""Rewrite a model so that each region is one call of a model-local function."""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfuse._fusion.dataflow import Dataflow
from onnxfuse._fusion.format.file_format import (
    FALLBACK_KEY,
    OPSET_VERSION,
    SOURCE_NODES_KEY,
    hand_over,
    inline_fused_ops,
)
from onnxfuse._graph.copying import Copier
from onnxfuse._graph.edges import reads
from onnxfuse._graph.names import node_names
from onnxfuse._graph.passes.remove_dead_code import remove_unused_initializers
from onnxfuse._graph.schemas import FUSED_DOMAIN, is_op, schema_of
from onnxfuse._graph.tensors import constant_of
from onnxfuse._ops.registry import op_of

_FIRST_IR_VERSION_WITH_FUNCTIONS = 8
_LONGEST_EMBEDDED_LIST = 16  # of integers, such as axes or a shape


@dataclass(eq=False)
class Region:
    kind: str
    members: Collection[ir.Node]
    id: str = ""
    fallback: str | None = None  # why ONNX Runtime is to run it, if it is
    body: list[ir.Node] = field(default_factory=list)
    inputs: list[ir.Value] = field(default_factory=list)
    parts: Sequence["Region"] = ()  # of a windowed op: what it is without its collective


# The regions of each graph, with an outer graph before those inside it.
Regions = Mapping[Dataflow, Sequence[Region]]


def outline_regions(model: ir.Model, regions: Regions) -> None:
    """Give each region its body, its inputs and its id. The model is not changed."""
    names = node_names(model.graph)
    for flow, within in regions.items():
        opset = flow.trace.context.opset
        for region in within:
            region.body = _body(flow, region.members)
            made = {value for node in region.body for value in node.outputs}
            used = dict.fromkeys(value for node in region.body for value in reads(node))
            region.inputs = [value for value in used if value not in made and not _is_embedded(value, opset)]
        for region, outputs in _find_live(flow.trace.context.graph, within)[1].items():
            # The id follows the result's name, so it outlives changes elsewhere in the model.
            family = region.kind.removeprefix("split_")  # splitting depends on the shapes planned for
            region.id = names.fresh(f"{family}_{_digest((outputs[-1].name or '').encode())[:6]}")


def write_functions(model: ir.Model, regions: Regions) -> None:
    """`regions` are outlined. Nodes outside them stay as they are."""
    # Inner graphs first: their regions name outer values, which the outer calls replace.
    functions = [
        x for flow, within in reversed([*regions.items()]) for x in _write_graph(model, flow, within)
    ]
    for flow in regions:
        remove_unused_initializers(model, flow.trace.context.graph)
    model.graph.sort()
    # Bodies that ONNX Runtime would not load stand in the graph, where labels keep them fused ops.
    if unfit := {function.identifier(): function for function, fits in functions if not fits}:
        model.functions.update(unfit)
        inline_fused_ops(model)
    model.functions.update({function.identifier(): function for function, fits in functions if fits})
    if functions:
        model.opset_imports[FUSED_DOMAIN] = OPSET_VERSION
        model.ir_version = max(model.ir_version, _FIRST_IR_VERSION_WITH_FUNCTIONS)


def _write_graph(
    model: ir.Model, flow: Dataflow, regions: Sequence[Region]
) -> list[tuple[ir.Function, bool]]:
    """The function of each call, and whether ONNX Runtime can load it."""
    graph = flow.trace.context.graph
    kept, outputs_of = _find_live(graph, regions)
    replacements, functions = [], []
    for region, outputs in outputs_of.items():
        for node in region.body:
            # ONNX Runtime runs its own domain without an import, but not in a function.
            model.opset_imports.setdefault(node.domain, 1)
        if not all(schema_of(node, model.opset_imports) for node in region.body):
            # The checker excuses untyped values after an unknown op, but not after a call that holds one.
            for value in outputs:
                value.type = value.type or ir.TensorType(flow.trace[value].dtype)
        function, sources = _function(region, outputs, model.opset_imports)
        functions.append((function, all(_fits_a_function(node, flow) for node in region.body)))
        call = ir.Node(FUSED_DOMAIN, function.name, region.inputs, num_outputs=len(outputs), name=region.id)
        call.metadata_props[SOURCE_NODES_KEY] = json.dumps(sources, separators=(",", ":"))
        if region.fallback:
            call.metadata_props[FALLBACK_KEY] = region.fallback
        replacements.append((max(region.members, key=flow.position.__getitem__), call, outputs))

    dropped = [node for node in graph if node not in kept]
    for last_member, call, outputs in replacements:
        graph.insert_after(last_member, call)
        hand_over(outputs, list(call.outputs))
    graph.remove(dropped, safe=True)
    return functions


def _fits_a_function(node: ir.Node, flow: Dataflow) -> bool:
    tensors = (flow.trace.find(value) for value in node.outputs if value.name)
    return op_of(node).fits_a_function([x.dtype for x in tensors if x])


def _body(flow: Dataflow, members: Collection[ir.Node]) -> list[ir.Node]:
    """The members, the free nodes they read through, and the shape arithmetic on their own tensors."""
    body = set(members)

    def take(needs: Callable[[ir.Node], Sequence[ir.Value]], is_wanted: Callable[[ir.Value], bool]) -> None:
        pending = list(body)
        while pending:
            for value in needs(pending.pop()):
                producer = value.producer()
                if (
                    producer in flow.position
                    and producer not in body
                    and not flow.is_owned(producer)
                    and is_wanted(value)
                ):
                    body.add(producer)
                    pending.append(producer)

    take(flow.trace.data_inputs, lambda value: value.producer() in flow.free)
    constants = flow.trace.context.constants
    at_hand = {x for node in members for x in (*node.outputs, *flow.sources(node)) if x not in constants}
    take(reads, lambda value: not at_hand.isdisjoint(flow.origins([value])))
    return sorted(body, key=flow.position.__getitem__)


def _is_embedded(value: ir.Value, opset: int) -> bool:
    tensor = constant_of(value)
    if tensor is None:
        return False
    if tensor.dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16):
        return tensor.size == 1
    # Before opset 9 a Constant holds only floats.
    is_whole = tensor.dtype in (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
    return opset >= 9 and is_whole and tensor.size <= _LONGEST_EMBEDDED_LIST


def _find_live(
    graph: ir.Graph, regions: Sequence[Region]
) -> tuple[set[ir.Node], dict[Region, list[ir.Value]]]:
    """The nodes that stay in the graph, and each region's outputs."""
    region_of = {node: region for region in regions for node in region.members}
    kept: set[ir.Node] = set()
    live: dict[Region, set[ir.Value]] = {region: set() for region in regions}
    pending = list(graph.outputs)
    while pending:
        value = pending.pop()
        producer = value.producer()
        if producer in region_of:
            region = region_of[producer]
            pending += [] if live[region] else region.inputs
            live[region].add(value)
        elif producer is not None and producer.graph is graph and producer not in kept:
            kept.add(producer)
            pending += reads(producer)
    return kept, {
        region: [value for node in region.body for value in node.outputs if value in outputs]
        for region, outputs in live.items()
    }


def _function(
    region: Region, outputs: Sequence[ir.Value], opsets: Mapping[str, int]
) -> tuple[ir.Function, list[str]]:
    """The region's function, which holds no name from the model, and the source name of each of its nodes."""
    values = {value: ir.Value(name=f"x{number}") for number, value in enumerate(region.inputs)}
    inputs = list(values.values())
    for node in region.body:
        for value in (*reads(node), *node.outputs):
            values.setdefault(value, ir.Value(name=value.name and f"t{len(values)}"))
    constants = [
        ir.Node("", "Constant", [], [ir.AttrTensor("value", ir.Tensor(tensor.numpy()))], outputs=[inner])
        for value, inner in values.items()
        if inner not in inputs and (tensor := constant_of(value)) is not None
    ]
    nodes = constants + list(map(Copier(values).node, region.body))
    for number, node in enumerate(nodes):
        node.name, node.doc_string = f"n{number}", None
        node.metadata_props.clear()
        if is_op(node, "LayerNormalization", "SimplifiedLayerNormalization") and not schema_of(node, opsets):
            # ONNX Runtime's own definitions of these crash in a function that leaves a default unsaid.
            for name, default in (("axis", -1), ("stash_type", 1)):
                node.attributes.setdefault(name, ir.AttrInt64(name, default))
    imports = {domain: opsets[domain] for domain in sorted({node.domain for node in nodes})}
    body = ir.Graph(inputs, [values[value] for value in outputs], nodes=nodes, opset_imports=imports)
    function = ir.Function(FUSED_DOMAIN, "", graph=body, attributes=[])
    function.name = f"{region.kind}_{_digest(ir.serde.serialize_function(function).SerializeToString())[:16]}"
    return function, [""] * len(constants) + [node.name or "" for node in region.body]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
