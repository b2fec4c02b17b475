"""A region's outline: the nodes of its body, its inputs and outputs, and its id."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfuse._fusion.dataflow import Dataflow
from onnxfuse._graph.edges import reads
from onnxfuse._graph.names import node_names
from onnxfuse._graph.tensors import constant_of

_LONGEST_EMBEDDED_LIST = 16  # of integers, such as axes or a shape


@dataclass(eq=False)
class Region:
    kind: str
    members: Collection[ir.Node]
    parts: Sequence[Region] = ()  # of a windowed op: the regions that are left without its collective
    fallback: str | None = None  # why ONNX Runtime is to run it, if it is
    is_skipped: bool = False  # it is, or is a node of, a fusion that the user has ruled out
    # Set by `outline_regions`.
    id: str = ""
    body: list[ir.Node] = field(default_factory=list)  # the members, and the nodes that it recomputes
    inputs: list[ir.Value] = field(default_factory=list)  # without the small constants that it embeds
    outputs: list[ir.Value] = field(default_factory=list)


# The regions of each graph, with an outer graph before those inside it.
Regions = Mapping[Dataflow, Sequence[Region]]


def outline_regions(model: ir.Model, regions: Regions) -> None:
    """Give each region its body, inputs, outputs and id. The model is not changed."""
    names = node_names(model.graph)
    for flow, within in regions.items():
        opset = flow.trace.context.opset
        for region in within:
            region.body = _body(flow, region.members)
            made = {value for node in region.body for value in node.outputs}
            used = dict.fromkeys(value for node in region.body for value in reads(node))
            region.inputs = [value for value in used if value not in made and not _is_embedded(value, opset)]
        live = live_values(flow.trace.context.graph, within)
        for region in within:
            region.outputs = [
                x for node in region.body if node in region.members for x in node.outputs if x in live
            ]
            # The id follows the result's name, so it outlives changes elsewhere in the model.
            family = region.kind.removeprefix("split_")  # splitting depends on the shapes planned for
            digest = hashlib.sha256((region.outputs[-1].name or "").encode()).hexdigest()
            region.id = names.fresh(f"{family}_{digest[:6]}")


def live_values(graph: ir.Graph, regions: Sequence[Region]) -> set[ir.Value]:
    """The values that `graph` still needs when each region is one node."""
    region_of = {node: region for region in regions for node in region.members}
    live: set[ir.Value] = set()
    pending = list(graph.outputs)
    while pending:
        if (value := pending.pop()) in live:
            continue
        live.add(value)
        if (producer := value.producer()) in region_of:
            pending += region_of[producer].inputs
        elif producer is not None and producer.graph is graph:
            pending += reads(producer)
    return live


def _body(flow: Dataflow, members: Collection[ir.Node]) -> list[ir.Node]:
    """The members, the free nodes that they read through, and shape arithmetic on their own tensors."""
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
