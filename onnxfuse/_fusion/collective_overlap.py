"""Fuse each collective with its adjacent GEMMs, where a ring of chunks would hide its transfer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse._fusion.dataflow import Dataflow
from onnxfuse._fusion.estimates import Estimated
from onnxfuse._fusion.groups import Group, GroupGraph, Span, in_order
from onnxfuse._fusion.planner import Refusal
from onnxfuse._lowering.collectives.collective import Collective
from onnxfuse._lowering.collectives.gathering_ring import gathering_ring
from onnxfuse._lowering.collectives.scattering_ring import scattering_ring
from onnxfuse._lowering.kernel_ir.kernels import Kernel
from onnxfuse._lowering.lower import lower_in_steps
from onnxfuse._lowering.region import NotOneKernelError
from onnxfuse._ops.contrib.collectives import is_collective
from onnxfuse._support.kinds import WINDOWED


@dataclass
class Windowed:
    members: Collection[ir.Node]
    gemms: Sequence[Group]  # the GEMMs as they would be without the ring


def find_windowed(flow: Dataflow, graph: GroupGraph, windows: str) -> tuple[list[Windowed], list[Refusal]]:
    """Merges their groups in `graph`. A GEMM joins the first collective that can use it."""
    finder, found, refusals = _Finder(flow, graph, must_pay=windows != "always"), [], []
    for node in (x for x in flow.owned if is_collective(x) and x not in flow.trace.unsupported):
        sides = [finder.before] * (node.op_type != "AllGather") + [finder.after] * (
            "Reduce" not in node.op_type
        )
        reasons = []
        for side in sides if flow.trace.data_outputs(node) else ():
            try:
                if windowed := side(node):
                    found.append(windowed)
                    break
            except NotOneKernelError as problem:
                reasons.append(str(problem))
        else:
            refusals.append(Refusal(WINDOWED, node.name or "", next(iter(reasons), _no_gemm(node))))
    return found, refusals


def _no_gemm(node: ir.Node) -> str:
    where = {"AllGather": "reads its result", "AllToAll": "is next to it"}.get(
        node.op_type, "makes its operand"
    )
    return f"no GEMM {where}"


class _Finder:
    def __init__(self, flow: Dataflow, graph: GroupGraph, must_pay: bool) -> None:
        self._flow, self._graph, self._must_pay = flow, graph, must_pay
        self._taken: dict[Group, ir.Node] = {}

    def before(self, node: ir.Node) -> Windowed | None:
        gemms = self._gemms([x.producer() for x in node.inputs if x])
        if not gemms:
            return None
        scattering_ring(Collective(self._flow.trace, node), self._kernels(gemms), False, self._must_pay)
        return self._joined(node, gemms, ())

    def after(self, node: ir.Node) -> Windowed | None:
        flow, value = self._flow, node.outputs[0]
        collective = Collective(flow.trace, node, flow.in_front.get(node, ()))
        gemms, problems = list[Group](), []
        for group in self._gemms(flow.readers[value]):
            try:
                gathering_ring(collective, self._kernels([group]), False, must_pay=False)
                self._span(node, [*gemms, group], collective.front)
                gemms.append(group)
            except NotOneKernelError as problem:
                problems.append(problem)
        if not gemms:
            if problems:
                raise problems[0]
            return None
        members = {x for group in gemms for x in group.members}
        is_kept = value in flow.stored or not members.issuperset(flow.readers[value])
        gathering_ring(collective, self._kernels(gemms), is_kept, self._must_pay)
        return self._joined(node, gemms, collective.front)

    def _gemms(self, nodes: Sequence[ir.Node | None]) -> list[Group]:
        groups = in_order(self._graph.group_of[x] for x in nodes if x in self._graph.group_of)
        free = [x for x in groups if x.kind == "gemm" and x not in self._taken]
        if not free and (other := next((self._taken[x] for x in groups if x in self._taken), None)):
            raise NotOneKernelError(f"its GEMM is already in the ring of {other.name}")
        return free

    def _kernels(self, groups: Sequence[Group]) -> list[Kernel]:
        flow = self._flow
        return [
            kernel
            for x in groups
            for kernel in lower_in_steps(
                [flow.trace[y] for y in flow.outputs(x.members)], flow.boundary(x.members)
            )
        ]

    def _span(
        self, node: ir.Node, gemms: Sequence[Group], front: Sequence[ir.Node]
    ) -> tuple[set[Group], Span]:
        groups = {*gemms, *(self._graph.group_of[x] for x in (node, *front))}
        span = self._graph.span(groups)
        if span is None:
            raise NotOneKernelError("its nodes are too far apart")
        if span.between:
            other = min(in_order(span.between)[0].members, key=self._flow.position.__getitem__)
            raise NotOneKernelError(f"it would make a cycle through {other.name}")
        return groups, span

    def _joined(self, node: ir.Node, gemms: Sequence[Group], front: Sequence[ir.Node]) -> Windowed:
        estimate = gemms[0].estimate
        assert estimate is not None
        merged = self._graph.merge(*self._span(node, gemms, front), Estimated(estimate, frozenset()))
        self._taken[merged] = node
        return Windowed(merged.members, gemms)
