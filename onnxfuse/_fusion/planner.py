"""Grow regions from their anchors. Groups merge if the result is acyclic, is one kernel, and pays."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse._fusion.dataflow import Dataflow
from onnxfuse._fusion.find_attention import attention_candidates
from onnxfuse._fusion.groups import Group, GroupGraph, in_order
from onnxfuse._lowering.cost import scalar_instructions, traffic
from onnxfuse._lowering.kernels import Kernel
from onnxfuse._lowering.lower import lower, reshaped_from
from onnxfuse._lowering.region import NotOneKernelError

# An A100, in round figures. Only their ratios matter.
_LAUNCH_SECONDS, _BYTES_PER_SECOND, _INSTRUCTIONS_PER_SECOND = 2e-6, 1.5e12, 1e13
_MOST_NODES, _MOST_SCALARS, _MOST_TENSORS = 64, 512, 24
_BENEFIT_ORDER = (("attention",), ("gemm", "conv", "pool"), ("reduce",), ("pointwise",))


@dataclass(frozen=True)
class Refusal:
    kind: str
    node: str
    reason: str


@dataclass
class Partition:
    groups: list[Group]  # in an order they can run in
    refusals: list[Refusal]


def plan_regions(flow: Dataflow) -> Partition:
    planner = _Planner(flow)
    planner.capture_attention()
    for kinds in _BENEFIT_ORDER:
        planner.grow(kinds)
    planner.merge_across_stored_tensors()
    planner.merge_siblings()
    return Partition(planner.graph.groups, planner.refusals())


def is_only_a_reshape(flow: Dataflow, members: Collection[ir.Node]) -> bool:
    """Whether the group's outputs are already in memory, under another shape."""
    return all(reshaped_from(flow.trace[value], flow.boundary(members)) for value in flow.outputs(members))


class _Planner:
    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self.graph = GroupGraph(flow)
        self._refused: dict[frozenset[Group], str] = {}
        self._refused_attention: dict[ir.Node, str] = {}
        for node, group in self.graph.group_of.items():
            if not flow.is_opaque(node):
                try:
                    group.kernel = self._lower(group.members)
                except NotOneKernelError:
                    continue
                group.seconds = 0 if is_only_a_reshape(flow, group.members) else self._seconds(group.kernel)

    def capture_attention(self) -> None:
        """No part of attention is a kernel by itself, so it cannot be grown a node at a time."""
        for first, softmax, second in attention_candidates(self._flow):
            groups = self._groups([first, softmax, second])
            if not _is_attention(self.graph.group_of[softmax]):
                if reason := self._try_merge(groups, with_between=True):
                    self._refused_attention.setdefault(softmax, reason)
                else:
                    self._refused_attention.pop(softmax, None)

    def grow(self, kinds: Collection[str]) -> None:
        """Make the merges that keep a tensor out of memory: consumers first, then producers."""
        grown: set[Group] = set()
        for node in self._flow.owned:
            while (
                (group := self.graph.group_of[node]) not in grown
                and group.kernel
                and group.kernel.kind in kinds
            ):
                grown.add(group)
                for value in (*self._flow.outputs(group.members), *self._inputs(group)):
                    groups = self._groups([value.producer(), *self._flow.readers[value]])
                    if value not in self._flow.stored and not self._try_merge(groups, with_between=True):
                        break

    def merge_across_stored_tensors(self) -> None:
        tried: set[Group] = set()
        for node in self._flow.owned:
            while (group := self.graph.group_of[node]) not in tried:
                tried.add(group)
                for producer in self._producers(group):
                    if not self._try_merge({producer, group}):
                        break

    def merge_siblings(self) -> None:
        """Groups that read the same tensor can share the pass over it."""
        for value, readers in list(self._flow.readers.items()):
            tensor = self._flow.trace.find(value)
            if tensor is None or tensor.size == 1 or value in self._flow.trace.context.constants:
                continue
            light = [
                x
                for x in readers
                if (kernel := self.graph.group_of[x].kernel) and kernel.kind in ("pointwise", "reduce")
            ]
            for place, reader in enumerate(light):
                for earlier in light[max(place - 4, 0) : place]:
                    if len(pair := self._groups([earlier, reader])) == 2:
                        self._try_merge(pair)

    def refusals(self) -> list[Refusal]:
        found = [
            Refusal("attention", node.name or "", reason) for node, reason in self._refused_attention.items()
        ]
        for group in self.graph.groups:
            for producer in self._producers(group):
                reason = self._refused.get(frozenset([producer, group]))
                if reason and producer.kernel and group.kernel and producer.seconds and group.seconds:
                    value = next(x for x in self._inputs(group) if x.producer() in producer.members)
                    reader = next(node for node in self._flow.readers[value] if node in group.members)
                    kinds = f"{producer.kernel.kind} + {group.kernel.kind}"
                    found.append(Refusal(kinds, reader.name or "", reason))
        return list(dict.fromkeys(found))

    def _groups(self, nodes: Iterable[ir.Node | None]) -> set[Group]:
        return {self.graph.group_of[node] for node in nodes if node is not None}

    def _inputs(self, group: Group) -> Iterator[ir.Value]:
        """The values that `group` reads from other groups."""
        nodes = sorted(group.members, key=self._flow.position.__getitem__)
        for value in dict.fromkeys(itertools.chain.from_iterable(map(self._flow.sources, nodes))):
            if self._flow.is_owned(value.producer()) and value.producer() not in group.members:
                yield value

    def _producers(self, group: Group) -> list[Group]:
        return in_order(self._groups(value.producer() for value in self._inputs(group)))[::-1]

    def _try_merge(self, groups: set[Group], with_between: bool = False) -> str | None:
        """Merge, or return the reason not to."""
        key = frozenset(groups)
        try:
            if key in self._refused:
                return self._refused[key]
            span = self.graph.span(groups) if len(groups) <= _MOST_NODES else None
            if span is None:
                raise NotOneKernelError("its nodes are too many or too far apart")
            if span.between and not with_between:
                raise NotOneKernelError(
                    f"it would make a cycle through {self._name(in_order(span.between)[0])}"
                )
            groups = groups | span.between
            key = frozenset(groups)
            if key in self._refused:
                return self._refused[key]
            self.graph.merge(groups, span, *self._merged_kernel(groups))
        except NotOneKernelError as problem:
            self._refused[key] = str(problem)
            return str(problem)
        return None

    def _merged_kernel(self, groups: set[Group]) -> tuple[Kernel, float]:
        for group in in_order(groups):
            if group.kernel is None:
                raise NotOneKernelError(f"{self._name(group)} cannot share a kernel")
        members = {node for group in groups for node in group.members}
        if len(members) > _MOST_NODES:
            raise NotOneKernelError(f"a region holds at most {_MOST_NODES} nodes")
        kernel = self._lower(members)
        if len(kernel.scalars) > _MOST_SCALARS or len(kernel.inputs) + len(kernel.outputs) > _MOST_TENSORS:
            raise NotOneKernelError("the kernel would outgrow its registers")
        seconds = self._seconds(kernel)
        # Summed in order, so that the same model always gives the same regions.
        if seconds > sum(group.seconds for group in in_order(groups)):
            raise NotOneKernelError("recomputing the producer would cost more than storing it")
        return kernel, seconds

    def _lower(self, members: Collection[ir.Node]) -> Kernel:
        flow = self._flow
        try:
            return lower([flow.trace[value] for value in flow.outputs(members)], flow.boundary(members))
        except NotOneKernelError as problem:
            if problem.unstorable is None:
                raise
            value = flow.trace.values[problem.unstorable]
            reader = next((node for node in flow.readers[value] if node not in members), None)
            use = f"also read by {reader.name}" if reader else "a graph output"
            producer = value.producer()
            raise NotOneKernelError(
                f"the result of {producer and producer.name} is {use}, and {problem}"
            ) from None

    def _seconds(self, kernel: Kernel) -> float:
        sample = self._flow.trace.assume.sample
        moving = traffic(kernel, sample) / _BYTES_PER_SECOND
        return _LAUNCH_SECONDS + moving + scalar_instructions(kernel, sample) / _INSTRUCTIONS_PER_SECOND

    def _name(self, group: Group) -> str | None:
        return min(group.members, key=self._flow.position.__getitem__).name


def _is_attention(group: Group) -> bool:
    return group.kernel is not None and group.kernel.kind == "attention"
