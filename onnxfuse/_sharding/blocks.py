"""Find the blocks that ranks can run apart: from column-parallel GEMMs to one row-parallel GEMM.

The search starts at each GEMM with a weight and shards its K axis. That sharding is propagated backwards
through every node whose consumers all want the same shard.
"""

import heapq
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse._graph.schemas import is_op
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._report.render.wording import counted
from onnxfuse._sharding.rules import strategy_for
from onnxfuse._sharding.spec import ShardSpec, Strategy, required_input
from onnxfuse._support.errors import InputError


@dataclass
class Block:
    last: ir.Node  # the row-parallel GEMM, whose result is a partial sum
    strategies: dict[ir.Node, Strategy]  # of `last` too

    @property
    def heads(self) -> int:
        return max(x.heads for x in self.strategies.values())

    @property
    def divisor(self) -> int:
        """The largest number of ranks that divides all of its sharded sizes."""
        specs = (
            x for strategy in self.strategies.values() for x in (*strategy.operands, *strategy.results) if x
        )
        counts = (
            node.attributes[name].value
            for node, strategy in self.strategies.items()
            for name in strategy.divided_attributes
            if name != "split"
        )
        return math.gcd(*(length for x in specs for length in x.sections), *counts, self.heads)


def reads_only_sizes(node: ir.Node, trace: Trace) -> bool:
    return is_op(node, "Shape") and node.graph is trace.context.graph


def find_blocks(trace: Trace) -> list[Block]:
    finder = _Finder(trace)
    return list(filter(None, map(finder.block_ending_at, trace.context.nodes)))


def require_divisible(blocks: list[Block], ranks: int) -> None:
    if not blocks:
        raise InputError(
            "it has no attention or feed-forward block to split: no MatMul or Gemm with weights reads "
            "another's columns, head by head or one by one"
        )
    block = min((x for x in blocks if x.divisor % ranks), key=lambda x: x.divisor, default=None)
    if block is None:
        return
    if not block.heads:
        reason = f"the feed-forward block that ends at {block.last.name!r} has a width of {block.divisor}"
    else:
        reason = f"the attention that ends at {block.last.name!r} has {counted(block.heads, 'head')}"
        reason += f", which share {block.divisor} KV heads" * (block.divisor != block.heads)
    common = math.gcd(*(x.divisor for x in blocks))
    counts = [str(x) for x in range(2, min(common, 64) + 1) if not common % x]
    raise InputError(
        f"it does not divide among {ranks} ranks: {reason}. Counts that do: {', '.join(counts) or 'none'}"
    )


class _Finder:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._nodes = trace, trace.context.nodes
        self._positions = {node: position for position, node in enumerate(self._nodes)}
        self._taken: set[ir.Node] = set()
        self._weights = set(trace.context.constants)  # also those behind a DequantizeLinear
        for node in self._nodes:
            if node not in trace.unsupported and self._weights.issuperset(filter(None, node.inputs)):
                self._weights.update(node.outputs)

    def block_ending_at(self, last: ir.Node) -> Block | None:
        if not self._has_weight(last) or last.attributes.get_float("beta", 1) != 1:
            return None
        a, b = (self._trace[required_input(last, slot)] for slot in (0, 1))
        k_axis = last.attributes.get_int("transB", 0)
        if not isinstance(k := b.shape[k_axis], int):
            return None
        along_k = ShardSpec(a.rank - 1, (k,))
        strategies = self._propagate_from(last, Strategy([along_k, along_k.on(k_axis)], [None]))
        # What no column-parallel GEMM feeds, such as a mask, is computed replicated and then sliced.
        kept: dict[ir.Node, Strategy] = {}
        for node in sorted(strategies, key=self._positions.__getitem__):
            producers = [x.producer() for x in node.inputs if x and x not in self._weights]
            is_first = node is not last and self._has_weight(node)
            if is_first or node.outputs[0] in self._weights or any(x in kept for x in producers):
                kept[node] = strategies[node]
        if last not in kept:
            return None
        self._taken.update(kept)
        return Block(last, kept)

    def _has_weight(self, node: ir.Node) -> bool:
        return (
            is_op(node, "MatMul", "Gemm")
            and node not in self._trace.unsupported
            and not node.attributes.get_int("transA", 0)
            and [x in self._weights for x in node.inputs[:2]] == [False, True]
            and self._trace[required_input(node, 1)].rank == 2
        )

    def _propagate_from(self, last: ir.Node, strategy: Strategy) -> dict[ir.Node, Strategy]:
        strategies, seen = {last: strategy}, set[int]()
        waiting = sorted(self._producers(last, strategy))
        while waiting:
            if (position := heapq.heappop(waiting)) in seen:
                continue
            seen.add(position)
            node = self._nodes[-position]
            if found := self._strategy(node, strategies):
                strategies[node] = found
                for other in self._producers(node, found):
                    heapq.heappush(waiting, other)
        return strategies

    def _producers(self, node: ir.Node, strategy: Strategy) -> Iterator[int]:
        """Those of its sharded operands, as negated positions: a node is popped after all its consumers."""
        for value, spec in zip(node.inputs, strategy.operands, strict=False):
            producer = value.producer() if value and spec else None
            if producer in self._positions and producer not in self._taken:
                yield -self._positions[producer]

    def _strategy(self, node: ir.Node, strategies: Mapping[ir.Node, Strategy]) -> Strategy | None:
        wanted = []
        for value in node.outputs:
            requests = {
                strategies[consumer].operand(slot) if consumer in strategies else None
                for consumer, slot in value.uses()
                if not reads_only_sizes(consumer, self._trace)
            }
            if len(requests) > 1 or None in requests:
                return None
            wanted.append(next(iter(requests), None))
        strategy = strategy_for(node, self._trace, wanted)
        results = zip(node.outputs, strategy.results if strategy else (), strict=False)
        gathered = [spec for value, spec in results if spec and value.is_graph_output()]
        return strategy if all(x.is_contiguous for x in gathered) else None
