"""The region planner, which grows regions greedily from their anchors.

Groups of nodes merge if the result is acyclic, lowers to one kernel, and is estimated to be faster.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse._fusion.dataflow import Dataflow
from onnxfuse._fusion.estimates import Estimate, Estimated, Estimator
from onnxfuse._fusion.find_attention import attention_candidates
from onnxfuse._fusion.groups import Group, GroupGraph, in_order
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.cost import REFERENCE, CostModel
from onnxfuse._lowering.lower import lower_in_steps
from onnxfuse._lowering.moves import moved_pieces
from onnxfuse._lowering.region import NotOneKernelError

_MOST_NODES, _SHORTEST_RUN = 64, 16
_NEAREST_SIBLINGS = 4  # how many each group tries, which keeps planning linear in the graph
_GEMM_KINDS = ("gemm", "conv")
_BENEFIT_ORDER = (("attention",), (*_GEMM_KINDS, "pool", "recurrence"), ("reduce",), ("pointwise",))


@dataclass(frozen=True)
class Refusal:
    kind: str
    node: str
    reason: str
    nbytes: int = 0  # of traffic that the fusion would have saved


@dataclass
class Grouping:
    """The planner's result."""

    groups: list[Group]  # in an order they can run in
    refusals: list[Refusal]
    alone: dict[ir.Node, Group]  # each node's group before any merge
    graph: GroupGraph


def plan_regions(
    flow: Dataflow, forced: Iterable[tuple[str, Collection[ir.Node]]] = (), cost_model: CostModel = REFERENCE
) -> Grouping:
    """`forced` names sets of nodes to merge first, whether or not that pays."""
    planner = _Planner(flow, cost_model)
    alone = dict(planner.graph.group_of)
    for name, nodes in forced:
        planner.force(name, nodes)
    planner.capture_attention()
    planner.take_in_repeated_heads()
    for kinds in _BENEFIT_ORDER:
        planner.grow(kinds)
    planner.merge_across_stored_tensors()
    planner.merge_siblings(_GEMM_KINDS)
    planner.merge_siblings(("pointwise", "reduce"))
    planner.take_in_prologues()
    planner.bundle_neighbours()
    return Grouping(planner.graph.groups, planner.refusals(), alone, planner.graph)


def traffic_saved(flow: Dataflow, *groups: Collection[ir.Node]) -> int:
    """The bytes of memory traffic that merging the groups into one kernel would save."""

    def traffic(members: Collection[ir.Node]) -> int:
        read = {value for node in members for value in flow.sources(node) if value.producer() not in members}
        return sum(map(flow.trace.nbytes, [*read, *flow.outputs(members)]))

    return sum(map(traffic, groups)) - traffic({node for members in groups for node in members})


class _Planner:
    def __init__(self, flow: Dataflow, cost_model: CostModel) -> None:
        self._flow, self._estimator = flow, Estimator(flow, cost_model)
        self.graph = GroupGraph(flow)
        self._refused: dict[frozenset[Group], str] = {}
        self._refused_attention: dict[ir.Node, str] = {}
        self._other_refusals: list[Refusal] = []
        for node, group in self.graph.group_of.items():
            if not flow.is_opaque(node):
                try:
                    group.estimate, group.multiplied = self._estimate(group.members)
                except NotOneKernelError as problem:
                    self._other_refusals.append(Refusal(node.op_type.lower(), node.name or "", str(problem)))
                    continue
                group.seconds = 0 if group.estimate.only_reshapes else group.estimate.seconds

    def force(self, name: str, nodes: Collection[ir.Node]) -> None:
        owned = sorted(filter(self._flow.is_owned, nodes), key=self._flow.position.__getitem__)
        if owned and (reason := self._try_merge(self._groups(owned), must_pay=False)):
            self._other_refusals.append(Refusal("pattern", owned[0].name or "", f"{name}: {reason}"))

    def capture_attention(self) -> None:
        """Merge each attention whole. Its parts do not lower by themselves, so it cannot be grown."""
        for softmax, others, has_tables in attention_candidates(self._flow):
            groups = self._groups([softmax, *others])
            if self.graph.group_of[softmax].kind != "attention":
                if reason := self._try_merge(groups, with_between=True, as_prologue=has_tables):
                    self._refused_attention.setdefault(softmax, reason)
                else:
                    self._refused_attention.pop(softmax, None)

    def take_in_repeated_heads(self) -> None:
        """Give attention the ops from a repeat of K or V on, before a pointwise kernel stores each copy."""
        for group in self._each_group():
            for value in self._inputs(group) if group.kind == "attention" else ():
                chain = self._from_repeat(value) if self._flow.trace.find(value) in group.multiplied else []
                if chain and not self._try_merge({group, *self._groups(chain)}, as_prologue=True):
                    break

    def _from_repeat(self, value: ir.Value) -> list[ir.Node]:
        """The unmerged pointwise nodes from one that enlarges its input up to `value`, if there is one."""
        flow, chain = self._flow, list[ir.Node]()
        while (
            (node := value.producer())
            and flow.is_owned(node)
            and len(flow.readers[value]) == 1
            and value not in flow.stored
        ):
            group = self.graph.group_of[node]
            if group.kind != "pointwise" or len(group.members) > 1 or not flow.sources(node):
                break
            chain.append(node)
            source = max(flow.sources(node), key=flow.trace.nbytes)
            if flow.trace.nbytes(source) < flow.trace.nbytes(value):
                return chain
            value = source
        return []

    def grow(self, kinds: Collection[str]) -> None:
        """Make the merges that keep a tensor out of memory.

        Every group takes its consumers before any takes its producers, which may be another's consumers.
        """
        if "pointwise" in kinds:
            self._take_runs()
        self._grow(kinds, lambda group: self._flow.outputs(group.members))
        self._grow(kinds, lambda group: [*self._flow.outputs(group.members), *self._inputs(group)])

    def _take_runs(self) -> None:
        """Try each long pointwise chain whole, since growing it would lower each node many times."""
        for node in self._flow.owned:
            run = list(itertools.islice(self._run_from(node), _MOST_NODES))
            while len(run) >= _SHORTEST_RUN and self._try_merge(self._groups(run)):
                del run[len(run) * 3 // 4 :]

    def _run_from(self, node: ir.Node) -> Iterator[ir.Node]:
        """A chain of unmerged pointwise nodes of one shape, each the only reader of the one before."""
        flow, shape = self._flow, None
        while (group := self.graph.group_of[node]).kind == "pointwise" and len(group.members) == 1:
            value, *others = flow.trace.data_outputs(node)
            if others or shape not in (None, shape := flow.trace[value].shape):
                return
            yield node
            if value in flow.stored or len(flow.readers[value]) != 1:
                return
            (node,) = flow.readers[value]

    def _grow(self, kinds: Collection[str], edges: Callable[[Group], list[ir.Value]]) -> None:
        for group in self._each_group():
            for value in edges(group) if group.kind in kinds else ():
                groups = self._groups([value.producer(), *self._flow.readers[value]])
                if value not in self._flow.stored and not self._try_merge(groups, with_between=True):
                    break

    def merge_across_stored_tensors(self) -> None:
        for group in self._each_group():
            for producer in self._producers(group):
                if not self._try_merge({producer, group}):
                    break

    def merge_siblings(self, kinds: Collection[str]) -> None:
        """Fuse horizontally: groups that read the same tensor can share the pass over it."""
        for value, readers in list(self._flow.readers.items()):
            tensor = self._flow.trace.find(value)
            if tensor is not None and tensor.size != 1 and value not in self._flow.trace.context.constants:
                if kinds == _GEMM_KINDS:
                    readers = [x for x in readers if tensor in self.graph.group_of[x].multiplied]
                self._merge_nearest([x for x in readers if self.graph.group_of[x].kind in kinds])

    def take_in_prologues(self) -> None:
        """Fuse pointwise producers into GEMM operands.

        This comes late, since a prologue recomputes for each tile what an epilogue or a norm computes once.
        """
        for group in self._each_group():
            for value in self._inputs(group) if group.multiplied else ():
                if self._flow.trace.find(value) in group.multiplied and self._take_in(value, group):
                    break

    def _take_in(self, value: ir.Value, group: Group) -> bool:
        (producer,) = self._groups([value.producer()])
        if producer.kind != "pointwise" or self._is_stored_in_place(producer):
            return False
        return not self._try_merge({producer, group}, as_prologue=True)

    def bundle_neighbours(self) -> None:
        """Pointwise groups with a producer or a consumer in common can at least share a launch."""
        for group in self.graph.groups:
            for neighbours in (group.after, group.before):
                light = [x for x in in_order(neighbours) if x.kind == "pointwise" and x.seconds]
                self._merge_nearest([self._first(x) for x in light if not self._is_stored_in_place(x)])

    def refusals(self) -> list[Refusal]:
        nbytes = self._flow.trace.nbytes
        found = self._other_refusals + [
            # The scores and the probabilities are each written and read.
            Refusal("attention", node.name or "", reason, 4 * nbytes(node.outputs[0]))
            for node, reason in self._refused_attention.items()
        ]
        groups = self.graph.groups
        for group in groups:
            for producer in self._producers(group):
                reason = self._refused.get(frozenset([producer, group]))
                if reason and producer.seconds and group.seconds and not self._is_stored_in_place(group):
                    value = next(x for x in self._inputs(group) if x.producer() in producer.members)
                    reader = next(node for node in self._flow.readers[value] if node in group.members)
                    saved = traffic_saved(self._flow, producer.members, group.members)
                    found.append(Refusal(f"{producer.kind} + {group.kind}", reader.name or "", reason, saved))
        gemms = {group for group in groups if group.kind in _GEMM_KINDS}
        for pair, reason in self._refused.items():
            if len(pair) == 2 and pair <= gemms:
                first, second = in_order(pair)
                if first not in second.before:
                    saved = traffic_saved(self._flow, first.members, second.members)
                    found.append(
                        Refusal(f"{first.kind} | {second.kind}", self._name(second) or "", reason, saved)
                    )
        return list(dict.fromkeys(found))

    def _each_group(self) -> Iterator[Group]:
        """Each group in order. When the caller merges one, the merged group is visited too."""
        seen: set[Group] = set()
        for node in self._flow.owned:
            while (group := self.graph.group_of[node]) not in seen:
                seen.add(group)
                yield group

    def _merge_nearest(self, nodes: Sequence[ir.Node]) -> None:
        for place, node in enumerate(nodes):
            for earlier in nodes[max(place - _NEAREST_SIBLINGS, 0) : place]:
                if len(pair := self._groups([earlier, node])) == 2:
                    self._try_merge(pair)

    def _is_stored_in_place(self, group: Group) -> bool:
        """Whether it only moves results that their producers can store where they belong."""
        if not (group.estimate and group.estimate.only_concatenates):
            return False
        flow = self._flow
        outputs = [flow.trace[value] for value in flow.outputs(group.members)]
        kernels = lower_in_steps(outputs, flow.boundary(group.members))
        return bool(moved_pieces(kernels[0], self._comes_from_a_kernel))

    def _comes_from_a_kernel(self, tensor: Tensor) -> bool:
        value = self._flow.value_of(tensor)
        node = value.producer() if value else None
        return self._flow.is_owned(node) and not self._flow.is_opaque(node)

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

    def _try_merge(
        self, groups: set[Group], with_between: bool = False, must_pay: bool = True, as_prologue: bool = False
    ) -> str | None:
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
            # In order, so that the same model always gives the same sums and the same regions.
            apart = in_order(groups)
            merged = self._merged(apart)
            if must_pay:
                if not as_prologue and merged.multiplied.difference(*(x.multiplied for x in apart)):
                    return "a prologue is taken in last"
                _require_gain(merged.estimate, apart)
            self.graph.merge(groups, span, merged)
        except NotOneKernelError as problem:
            self._refused[key] = str(problem)
            return str(problem)
        return None

    def _merged(self, groups: Sequence[Group]) -> Estimated:
        for group in groups:
            if not group.estimate:
                raise NotOneKernelError(f"{self._name(group)} cannot share a kernel")
        members = {node for group in groups for node in group.members}
        if len(members) > _MOST_NODES:
            raise NotOneKernelError(f"a region holds at most {_MOST_NODES} nodes")
        merged = self._estimate(members)
        if merged.estimate.would_spill:
            raise NotOneKernelError("the kernel would outgrow its registers and spill")
        return merged

    def _estimate(self, members: Collection[ir.Node]) -> Estimated:
        flow = self._flow
        try:
            return self._estimator.estimate(members)
        except NotOneKernelError as problem:
            # A tensor inside a node of several kernels has no value to name.
            if problem.unstorable is None or (value := flow.value_of(problem.unstorable)) is None:
                raise
            reader = next((node for node in flow.readers[value] if node not in members), None)
            use = f"also read by {reader.name}" if reader else "a graph output"
            producer = value.producer()
            raise NotOneKernelError(
                f"the result of {producer and producer.name} is {use}, and {problem}"
            ) from None

    def _first(self, group: Group) -> ir.Node:
        return min(group.members, key=self._flow.position.__getitem__)

    def _name(self, group: Group) -> str | None:
        return self._first(group).name


def _require_gain(merged: Estimate, apart: Sequence[Group]) -> None:
    seconds_apart = sum(group.seconds for group in apart)
    launches_apart = sum(group.estimate.launches for group in apart if group.estimate)
    if merged.seconds > seconds_apart:
        raise NotOneKernelError("recomputing the producer would cost more than storing it")
    if merged.launches >= launches_apart and merged.seconds > 0.99 * seconds_apart:
        raise NotOneKernelError("it would save neither a launch nor traffic")
