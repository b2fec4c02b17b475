"""Plan the regions of every graph that a session runs, as the user's choices allow."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxfuse._fusion.collective_overlap import find_windowed
from onnxfuse._fusion.dataflow import Dataflow
from onnxfuse._fusion.groups import Group
from onnxfuse._fusion.outline import Region, Regions, outline_regions
from onnxfuse._fusion.planner import Grouping, Refusal, plan_regions, traffic_saved
from onnxfuse._fusion.region_kind import region_kind
from onnxfuse._fusion.selection import Selection
from onnxfuse._fusion.user_patterns import Match
from onnxfuse._graph.tracing.example_bodies import ExampleTrace
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._lowering.collectives.collective import dequantization
from onnxfuse._ops.contrib.collectives import is_collective
from onnxfuse._support.kinds import WINDOWED


def choose_regions(
    model: ir.Model, example: ExampleTrace, selection: Selection, matches: Sequence[Match], windows: str
) -> tuple[Regions, list[Refusal]]:
    """The outlined regions of each graph, and the fusions that were refused."""
    plans = [_plan(x.trace, matches, windows) for x in example.nested()]
    groupings = {flow: grouping for flow, grouping, _ in plans}
    regions = {flow: within for flow, _, within in plans}
    refusals = [refusal for grouping in groupings.values() for refusal in grouping.refusals]
    outline_regions(model, regions)
    ids = {region.id for within in regions.values() for region in within}
    if selection != Selection() and any(region.parts for within in regions.values() for region in within):
        for flow, within in regions.items():
            regions[flow] = list(_without_unwanted_rings(within, selection, refusals))
        outline_regions(model, regions)
        ids |= {region.id for within in regions.values() for region in within}
    if selection.only or selection.skip:
        for flow, within in regions.items():
            regions[flow] = list(_without_skipped(flow, groupings[flow], within, selection, refusals))
        outline_regions(model, regions)
    for within in regions.values():
        for region in within:
            region.fallback = selection.reason_to_fall_back(region)
            ids.add(region.id)
    selection.require_known(ids)
    return regions, refusals


def _plan(trace: Trace, matches: Sequence[Match], windows: str) -> tuple[Dataflow, Grouping, list[Region]]:
    nodes = trace.context.nodes
    collectives = [x for x in nodes if is_collective(x) and x not in trace.unsupported and windows != "never"]
    graph, is_traced = trace.context.graph, set(nodes).__contains__
    in_front = {x: y for x in collectives if (y := dequantization(trace, x, is_traced))}
    while True:
        flow = Dataflow(trace, nodes, graph.outputs, in_front)
        grouping = plan_regions(flow, matches)
        rings, refusals = find_windowed(flow, grouping.graph, windows) if collectives else ([], [])
        # A dequantization that no ring takes in is better off in its producer's kernel.
        taken = {x: y for x, y in in_front.items() if any(y[0] in ring.members for ring in rings)}
        if taken == in_front:
            break
        in_front = taken
    grouping.refusals += refusals
    inside = {group for ring in rings for group in ring.gemms}
    regions = _regions(flow, [x for x in grouping.groups if x not in inside])
    return (
        flow,
        grouping,
        regions + [Region(WINDOWED, x.members, parts=_regions(flow, x.gemms)) for x in rings],
    )


def _without_unwanted_rings(
    regions: Sequence[Region], selection: Selection, refusals: list[Refusal]
) -> Iterator[Region]:
    for region in regions:
        if region.parts and (reason := selection.reason_to_block(region)):
            refusals.append(Refusal(WINDOWED, next(filter(is_collective, region.body)).name or "", reason))
            yield from region.parts
        else:
            yield region


def _without_skipped(
    flow: Dataflow,
    grouping: Grouping,
    regions: Sequence[Region],
    selection: Selection,
    refusals: list[Refusal],
) -> Iterator[Region]:
    for region in regions:
        reason = selection.reason_to_skip(region)
        # A region that falls back to ONNX Runtime stays whole.
        if (
            reason is None
            or region.parts
            or len(region.members) == 1
            or selection.reason_to_fall_back(region)
        ):
            yield replace(region, is_skipped=reason is not None)
        else:
            members = sorted(region.members, key=flow.position.__getitem__)
            saved = traffic_saved(flow, *([node] for node in members))
            refusals.append(Refusal(region.kind, members[0].name or "", reason, saved))
            singles = _regions(flow, [grouping.alone[node] for node in members])
            yield from (replace(x, is_skipped=True) for x in singles)


def _regions(flow: Dataflow, groups: Sequence[Group]) -> list[Region]:
    estimates = {group.estimate for group in groups}
    kinds = {
        x: region_kind(x.like, flow.trace.shape_env.hint) for x in estimates if x and not x.only_reshapes
    }
    return [Region(kinds[group.estimate], group.members) for group in groups if group.estimate in kinds]
