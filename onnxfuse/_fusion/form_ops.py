"""Turn regions into fused ops in place, so that the model's trace stays valid.

The result is the form that `expand_fused_ops` gives a fused file: each fused op is a run of consecutive
nodes, with its own copy of any node that several regions recompute.
"""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxfuse._fusion.dataflow import Dataflow
from onnxfuse._fusion.format.file_format import FusedOp, marked_precision
from onnxfuse._fusion.format.write_functions import FunctionCall, FunctionTable
from onnxfuse._fusion.outline import Region, Regions, live_values
from onnxfuse._graph.copying import Copier
from onnxfuse._graph.edges import reads
from onnxfuse._graph.rewrite import remove_nodes
from onnxfuse._graph.schemas import schema_of
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._ops.registry import Kind, op_of


class _Unit(NamedTuple):
    """A fused op, or one node that is in none."""

    nodes: Sequence[ir.Node]
    inputs: Sequence[ir.Value]


def form_fused_ops(model: ir.Model, regions: Regions) -> list[FunctionCall]:
    """`regions` are outlined. Returns the calls that `write_functions` can then put in their place."""
    functions = FunctionTable(model.opset_imports)
    return [x for flow in reversed([*regions]) for x in _form_in_graph(model, flow, regions[flow], functions)]


def _form_in_graph(
    model: ir.Model, flow: Dataflow, regions: Sequence[Region], functions: FunctionTable
) -> list[FunctionCall]:
    trace, graph = flow.trace, flow.trace.context.graph
    live, members = live_values(graph, regions), {node for region in regions for node in region.members}
    kept = [node for node in graph if node not in members and not live.isdisjoint(node.outputs)]
    copies = Counter([*kept, *(node for region in regions for node in region.body)])
    calls = []
    units = {node: _Unit([node], reads(node)) for node in kept}  # each at the place of its last node
    for region in regions:
        _declare_foreign_ops(model, trace, region)
        function = functions.function_for(region)
        nodes = _unshared(region.body, copies, trace)
        units[max(region.members, key=flow.position.__getitem__)] = _Unit(nodes, region.inputs)
        calls.append(
            FunctionCall(
                fused_op=FusedOp(
                    region.id, function.name, nodes, region.fallback, _precision(nodes), region.is_skipped
                ),
                function=function,
                inputs=region.inputs,
                outputs=region.outputs,
                is_loadable=all(_is_loadable(node, trace) for node in nodes),
            )
        )
    ordered = [node for unit in _sorted([units[x] for x in graph if x in units]) for node in unit.nodes]
    if ordered != list(graph):
        staying = set(ordered)
        remove_nodes(graph, [node for node in graph if node not in staying])
        graph.extend(ordered)
    return calls


def _precision(nodes: Sequence[ir.Node]) -> str | None:
    """A fused op has a precision of its own if each of its products is marked with it."""
    marks = {marked_precision([x]) for x in nodes if op_of(x).kind == Kind.ANCHOR}
    return marks.pop() if len(marks) == 1 else None


def _unshared(body: Sequence[ir.Node], copies: Mapping[ir.Node, int], trace: Trace) -> list[ir.Node]:
    """`body` with a copy in the place of each node that is needed elsewhere too."""
    nodes, own = [], dict[ir.Value | None, ir.Value]()
    for node in body:
        if copies[node] > 1:
            copy = Copier({x: own.get(x, x) for x in reads(node)}).node(node)
            trace.add_copy(copy, node)
            own.update(zip(node.outputs, copy.outputs, strict=True))
            nodes.append(copy)
            continue
        for slot, value in enumerate(node.inputs):
            if value in own:
                node.replace_input_with(slot, own[value])
        nodes.append(node)
    return nodes


def _sorted(units: Sequence[_Unit]) -> list[_Unit]:
    """A stable topological sort. Working from the end, it takes the latest unit with no reader left."""
    place_of = {x: place for place, unit in enumerate(units) for node in unit.nodes for x in node.outputs}
    sources = [{place_of[x] for x in unit.inputs if x in place_of} for unit in units]
    readers = Counter(place for places in sources for place in places)
    ready, backwards = sorted(-place for place in range(len(units)) if not readers[place]), []
    while ready:
        backwards.append(units[place := -heapq.heappop(ready)])
        for source in sources[place]:
            readers[source] -= 1
            if not readers[source]:
                heapq.heappush(ready, -source)
    assert len(backwards) == len(units), "the planner's regions form no cycle"
    return backwards[::-1]


def _declare_foreign_ops(model: ir.Model, trace: Trace, region: Region) -> None:
    for node in region.body:
        # ONNX Runtime runs its own domain without an import, but not in a function.
        model.opset_imports.setdefault(node.domain, 1)
    if not all(schema_of(node, model.opset_imports) for node in region.body):
        # The checker excuses untyped values after an unknown op, but not after a call that holds one.
        for value in region.outputs:
            value.type = value.type or ir.TensorType(trace[value].dtype)


def _is_loadable(node: ir.Node, trace: Trace) -> bool:
    tensors = (trace.find(value) for value in node.outputs if value.name)
    return op_of(node).fits_a_function([x.dtype for x in tensors if x])
