"""Plan the regions of every graph that a session runs, as the user's choices allow."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnxfuse._codegen.cuda.generate import cuda_generator
from onnxfuse._codegen.cuda.target import DEFAULT_ARCH, target_for
from onnxfuse._fusion.dataflow import Dataflow
from onnxfuse._fusion.groups import Group
from onnxfuse._fusion.planner import Partition, Refusal, is_only_a_reshape, plan_regions, traffic_saved
from onnxfuse._fusion.selection import Selection
from onnxfuse._fusion.write_functions import Region, Regions, outline_regions
from onnxfuse._graph.assume_bodies import AssumedTrace
from onnxfuse._graph.trace import Trace
from onnxfuse._graph.user_patterns import Match
from onnxfuse._lowering.kernels import Kernel
from onnxfuse._plan.layout import Layout


def choose_regions(
    model: ir.Model, assumed: AssumedTrace, selection: Selection, matches: Sequence[Match]
) -> tuple[Regions, list[Refusal]]:
    """The regions come outlined."""
    flows = [Dataflow(x, x.context.nodes, x.context.graph.outputs) for x in _traces(assumed)]
    partitions = {flow: plan_regions(flow, matches) for flow in flows}
    regions = {flow: _regions(flow, partition.groups) for flow, partition in partitions.items()}
    refusals = [refusal for partition in partitions.values() for refusal in partition.refusals]
    outline_regions(model, regions)
    ids = {region.id for within in regions.values() for region in within}
    if selection.only or selection.skip:
        for flow, within in regions.items():
            regions[flow] = list(_without_skipped(flow, partitions[flow], within, selection, refusals))
        outline_regions(model, regions)
    for within in regions.values():
        for region in within:
            region.fallback = selection.reason_to_fall_back(region)
            ids.add(region.id)
    selection.require_known(ids)
    return regions, refusals


def _traces(assumed: AssumedTrace) -> Iterator[Trace]:
    yield assumed.trace
    for body in assumed.bodies.values():
        yield from _traces(body)


def _without_skipped(
    flow: Dataflow,
    partition: Partition,
    regions: Sequence[Region],
    selection: Selection,
    refusals: list[Refusal],
) -> Iterator[Region]:
    for region in regions:
        reason = selection.reason_to_skip(region)
        # What is handed over whole is not taken apart first.
        if reason is None or len(region.members) == 1 or selection.reason_to_fall_back(region):
            yield region
        else:
            members = sorted(region.members, key=flow.position.__getitem__)
            saved = traffic_saved(flow, *([node] for node in members))
            refusals.append(Refusal(region.kind, members[0].name or "", reason, saved))
            yield from _regions(flow, [partition.alone[node] for node in members])


def _regions(flow: Dataflow, groups: Sequence[Group]) -> list[Region]:
    kept = [x for x in groups if not (x.estimate and is_only_a_reshape(flow, x.members))]
    kinds = {x: _kind(x.like, flow.trace) for x in {group.estimate for group in kept} if x}
    return [Region(kinds[group.estimate], group.members) for group in kept if group.estimate]


def _kind(kernel: Kernel, trace: Trace) -> str:
    """Whether a reduction is split, only its schedule tells."""
    if kernel.kind != "reduce":
        return kernel.kind
    layout = Layout([kernel], (), trace.assume.samples, "fp32")
    generator = cuda_generator(layout.kernels[0], layout.storage, target_for(DEFAULT_ARCH), "fp32")
    return generator.calls(trace.assume.samples)[0].kind
