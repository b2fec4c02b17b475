"""Find the blocks that ranks can run apart: from products split by columns to one split by rows.

The search goes backwards from each product with a weight. It asks for a share of the product's depth, and
passes the request on through every node whose readers all ask for the same share.
"""

import heapq
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse._graph.schemas import is_op
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._report.render.wording import counted
from onnxfuse._sharding.splits import Split, Step, step_for
from onnxfuse._support.errors import InputError


@dataclass
class Block:
    last: ir.Node  # its result is a partial sum
    steps: dict[ir.Node, Step]  # of `last` too

    @property
    def heads(self) -> int:
        return max(x.heads for x in self.steps.values())

    @property
    def units(self) -> int:
        """How many equal parts it falls into."""
        splits = (x for step in self.steps.values() for x in (*step.operands, *step.results) if x)
        counts = (
            node.attributes[name].value
            for node, step in self.steps.items()
            for name in step.divided_attributes
            if name != "split"
        )
        return math.gcd(*(length for x in splits for length in x.sections), *counts, self.heads)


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
    block = min((x for x in blocks if x.units % ranks), key=lambda x: x.units, default=None)
    if block is None:
        return
    if not block.heads:
        reason = f"the feed-forward block that ends at {block.last.name!r} has a width of {block.units}"
    else:
        reason = f"the attention that ends at {block.last.name!r} has {counted(block.heads, 'head')}"
        reason += f", which share {block.units} key heads" * (block.units != block.heads)
    common = math.gcd(*(x.units for x in blocks))
    counts = [str(x) for x in range(2, min(common, 64) + 1) if not common % x]
    raise InputError(
        f"it does not divide among {ranks} ranks: {reason}. Counts that do: {', '.join(counts) or 'none'}"
    )


class _Finder:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._nodes = trace, trace.context.nodes
        self._places = {node: place for place, node in enumerate(self._nodes)}
        self._taken: set[ir.Node] = set()
        self._fixed = set(trace.context.constants)  # weights, also behind a DequantizeLinear
        for node in self._nodes:
            if node not in trace.unsupported and self._fixed.issuperset(filter(None, node.inputs)):
                self._fixed.update(node.outputs)

    def block_ending_at(self, last: ir.Node) -> Block | None:
        if not self._has_weight(last) or last.attributes.get_float("beta", 1) != 1:
            return None
        left, weight = (self._trace[x] for x in last.inputs[:2])
        side = last.attributes.get_int("transB", 0)
        depth = Split(left.rank - 1, (weight.shape[side],))
        steps = self._steps_behind(last, Step([depth, depth.on(side)], [None]))
        # What comes from no split product, such as a mask, is made whole and then cut.
        kept: dict[ir.Node, Step] = {}
        for node in sorted(steps, key=self._places.__getitem__):
            makers = [x.producer() for x in node.inputs if x and x not in self._fixed]
            is_first = node is not last and self._has_weight(node)
            if is_first or node.outputs[0] in self._fixed or any(x in kept for x in makers):
                kept[node] = steps[node]
        if last not in kept:
            return None
        self._taken.update(kept)
        return Block(last, kept)

    def _has_weight(self, node: ir.Node) -> bool:
        return (
            is_op(node, "MatMul", "Gemm")
            and node not in self._trace.unsupported
            and not node.attributes.get_int("transA", 0)
            and [x in self._fixed for x in node.inputs[:2]] == [False, True]
            and self._trace[node.inputs[1]].rank == 2
        )

    def _steps_behind(self, last: ir.Node, step: Step) -> dict[ir.Node, Step]:
        steps, seen = {last: step}, set[int]()
        waiting = sorted(self._asked(last, step))
        while waiting:
            if (place := heapq.heappop(waiting)) in seen:
                continue
            seen.add(place)
            node = self._nodes[-place]
            if found := self._step(node, steps):
                steps[node] = found
                for other in self._asked(node, found):
                    heapq.heappush(waiting, other)
        return steps

    def _asked(self, node: ir.Node, step: Step) -> Iterator[int]:
        """Negative places, so that a node comes up after all its readers."""
        for value, split in zip(node.inputs, step.operands, strict=False):
            if value and split and (maker := value.producer()) in self._places and maker not in self._taken:
                yield -self._places[maker]

    def _step(self, node: ir.Node, steps: Mapping[ir.Node, Step]) -> Step | None:
        wanted = []
        for value in node.outputs:
            requests = {
                steps[reader].operand(slot) if reader in steps else None
                for reader, slot in value.uses()
                if not reads_only_sizes(reader, self._trace)
            }
            if len(requests) > 1 or None in requests:
                return None
            wanted.append(next(iter(requests), None))
        step = step_for(node, self._trace, wanted)
        shown = zip(node.outputs, step.results if step else (), strict=False)
        return step if all(split.is_one_run for x, split in shown if split and x.is_graph_output()) else None
