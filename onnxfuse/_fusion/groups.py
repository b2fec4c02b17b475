"""Groups of nodes, kept in a topological order while they merge."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfuse._fusion.dataflow import Dataflow
from onnxfuse._fusion.estimates import Estimate, Estimated
from onnxfuse._graph.edges import reads
from onnxfuse._ir.tensor import Tensor

# A search gives up past this many groups, which keeps planning linear in the graph.
_FARTHEST = 512
_rank, _before, _after = map(operator.attrgetter, ("rank", "before", "after"))


@dataclass(eq=False)
class Group:
    members: frozenset[ir.Node]
    rank: int
    estimate: Estimate | None = None  # None for a fallback, or a node that is several kernels
    multiplied: frozenset[Tensor] = frozenset()
    seconds: float = 0
    before: set[Group] = field(default_factory=set)
    after: set[Group] = field(default_factory=set)

    @property
    def kind(self) -> str | None:
        return self.estimate.like.kind if self.estimate else None


@dataclass
class Span:
    """The ancestors and descendants of some groups that are ranked between their first and last."""

    ancestors: set[Group]
    descendants: set[Group]

    @property
    def between(self) -> set[Group]:
        return self.ancestors & self.descendants


def in_order(groups: Iterable[Group]) -> list[Group]:
    return sorted(set(groups), key=_rank)


class GroupGraph:
    def __init__(self, flow: Dataflow) -> None:
        self.group_of = {node: Group(frozenset([node]), rank) for rank, node in enumerate(flow.owned)}
        for node, group in self.group_of.items():
            for origin in flow.origins(reads(node)):
                if (producer := origin.producer()) in self.group_of:
                    group.before.add(self.group_of[producer])
                    self.group_of[producer].after.add(group)

    @property
    def groups(self) -> list[Group]:
        return in_order(self.group_of.values())

    def span(self, groups: Collection[Group]) -> Span | None:
        """The groups' span, or None if it is too large to search."""
        first, last = min(map(_rank, groups)), max(map(_rank, groups))

        def reach(neighbours: Callable[[Group], set[Group]]) -> set[Group]:
            found: set[Group] = set()
            pending = list(groups)
            while pending and len(found) <= _FARTHEST:
                for group in neighbours(pending.pop()):
                    if first < group.rank < last and group not in found and group not in groups:
                        found.add(group)
                        pending.append(group)
            return found

        span = Span(reach(_before), reach(_after))
        return span if max(len(span.ancestors), len(span.descendants)) <= _FARTHEST else None

    def merge(self, groups: set[Group], span: Span, found: Estimated) -> Group:
        """Replace `groups`, which include all that is between them, with one group."""
        ancestors, descendants = in_order(span.ancestors - groups), in_order(span.descendants - groups)
        # Ancestors only move earlier and descendants later, so no other edge turns around.
        ranks = sorted(group.rank for group in (*ancestors, *groups, *descendants))
        for group, rank in zip(ancestors, ranks, strict=False):
            group.rank = rank
        for group, rank in zip(reversed(descendants), reversed(ranks), strict=False):
            group.rank = rank

        members = frozenset(node for group in groups for node in group.members)
        merged = Group(members, ranks[len(ancestors)], *found, found.estimate.seconds)
        merged.before = {other for group in groups for other in group.before} - groups
        merged.after = {other for group in groups for other in group.after} - groups
        for other in merged.before:
            other.after -= groups
            other.after.add(merged)
        for other in merged.after:
            other.before -= groups
            other.before.add(merged)
        self.group_of.update(dict.fromkeys(members, merged))
        return merged
