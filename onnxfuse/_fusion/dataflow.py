"""Sort traced nodes by the part they play in planning, and find who reads whom.

An *owned* node belongs to exactly one region. A *free* node (a view, a dequantize, or cheap work on an
input) belongs to none and is recomputed by each region that needs it. Shape arithmetic is the host's.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import MappingProxyType

import onnx_ir as ir

from onnxfuse._fusion.find_row_dequantization import row_dequantization
from onnxfuse._graph.edges import reads
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._ir.dtypes import FLOATS
from onnxfuse._ir.tensor import Map, Tensor, View
from onnxfuse._ops.contrib.collectives import is_collective
from onnxfuse._ops.registry import Kind, op_of

# Longer chains are stored once, which also bounds the depth of any region.
_LONGEST_CHEAP_CHAIN, _LONGEST_FREE_CHAIN = 8, 24


class Dataflow:
    """`in_front` maps a collective to the dequantization before it that its ring is to absorb."""

    def __init__(
        self,
        trace: Trace,
        nodes: Sequence[ir.Node],
        results: Collection[ir.Value],
        in_front: Mapping[ir.Node, Sequence[ir.Node]] = MappingProxyType({}),
    ) -> None:
        self.trace, self.nodes, self.in_front = trace, nodes, in_front
        self._apart = set(filter(is_collective, nodes)).union(*in_front.values())
        self.position = {node: place for place, node in enumerate(nodes)}
        self._values = {trace[value]: value for node in nodes for value in trace.data_outputs(node)}
        self.stored = set(results)  # values that must reach memory, however the rest is fused
        self.free: set[ir.Node] = set()
        self.owned: list[ir.Node] = []
        self._row_dequantizations = {x for node in nodes for x in row_dequantization(trace, node)}
        self._sort_nodes()
        self._owned = set(self.owned)
        self.readers: dict[ir.Value, list[ir.Node]] = defaultdict(list)
        self._sources: dict[ir.Value, tuple[ir.Value, ...]] = {}
        self._node_sources: dict[ir.Node, tuple[ir.Value, ...]] = {}
        self._origins: dict[ir.Value, tuple[ir.Value, ...]] = {}
        self._connect()

    def is_owned(self, node: ir.Node | None) -> bool:
        return node in self._owned

    def is_opaque(self, node: ir.Node | None) -> bool:
        """Whether the node shares its kernel with no other, so that its inputs must be in memory."""
        return node in self.trace.unsupported or node in self._apart

    def value_of(self, tensor: Tensor) -> ir.Value | None:
        """The value that `tensor` describes. If copies of a node share it, this is the one in `nodes`."""
        return self._values.get(tensor) or self.trace.values.get(tensor)

    def sources(self, node: ir.Node) -> tuple[ir.Value, ...]:
        """The values in memory that `node` reads, directly or through free nodes."""
        if node not in self._node_sources:
            self._node_sources[node] = _joined(
                self._sources.get(x, (x,)) for x in self.trace.data_inputs(node)
            )
        return self._node_sources[node]

    def origins(self, values: Iterable[ir.Value]) -> tuple[ir.Value, ...]:
        """Like `sources`, but also through shape arithmetic, which orders nodes in the file as well."""
        return _joined(self._origins.get(value, (value,)) for value in values)

    def outputs(self, members: Collection[ir.Node]) -> list[ir.Value]:
        """The values that a region of `members` must store."""
        inside, stored, readers = frozenset(members), self.stored, self.readers
        return [
            value
            for node in sorted(members, key=self.position.__getitem__)
            for value in self.trace.data_outputs(node)
            if value in stored or not inside.issuperset(readers[value])
        ]

    def boundary(self, members: Collection[ir.Node]) -> Callable[[Tensor], bool]:
        """A test for the tensors that a region of `members` reads from memory."""

        def is_outside(tensor: Tensor) -> bool:
            value = self.value_of(tensor)
            return value is not None and value.producer() not in members and value.producer() not in self.free

        return is_outside

    def _is_view(self, node: ir.Node) -> bool:
        tensors = [self.trace[value] for value in self.trace.data_outputs(node)]
        return op_of(node).kind == Kind.VIEW and all(
            isinstance(tensor, Map) and tensor.view != View.NONE for tensor in tensors
        )

    def _is_cheap(self, node: ir.Node) -> bool:
        op, trace = op_of(node), self.trace
        large_inputs = sum(trace[value].size != 1 for value in trace.data_inputs(node))
        return op.kind == Kind.POINTWISE and (
            trace[node.outputs[0]].size == 1 or (op.cheap and large_inputs <= 1)
        )

    def _is_dequantize(self, node: ir.Node) -> bool:
        """Whether the node cheaply widens narrow elements to floats. Recomputing that saves traffic."""
        op, result = op_of(node), self.trace[node.outputs[0]]
        inputs = [self.trace[value] for value in self.trace.data_inputs(node)]
        return node in self._row_dequantizations or (
            op.kind == Kind.POINTWISE
            and op.cheap
            and result.dtype in FLOATS
            and bool(inputs)
            and inputs[0].shape == result.shape
            and inputs[0].dtype.bitwidth <= 8
            and inputs[0].dtype != ir.DataType.BOOL
        )

    def _free_candidates(self, working: Sequence[ir.Node]) -> set[ir.Node]:
        chain: dict[ir.Node | None, int] = {}
        computed: set[ir.Node | None] = set()  # nodes that depend on more than inputs and free work
        for node in working:
            if self.is_opaque(node):
                continue
            producers = [value.producer() for value in self.trace.data_inputs(node)]
            length = 1 + max((chain.get(producer, 0) for producer in producers), default=0)
            on_inputs = computed.isdisjoint(producers)
            if self._is_view(node) or self._is_dequantize(node):
                if length <= _LONGEST_FREE_CHAIN:
                    chain[node] = length
            elif on_inputs and length <= _LONGEST_CHEAP_CHAIN and self._is_cheap(node):
                chain[node] = length
            if not on_inputs or node not in chain:
                computed.add(node)
        return {node for node in chain if node is not None}

    def _sort_nodes(self) -> None:
        trace = self.trace
        working = [node for node in self.nodes if self.is_opaque(node) or trace.data_outputs(node)]
        candidates = self._free_candidates(working)
        needed, anchor_operands = set(self.stored), set[ir.Value]()
        for node in reversed(working):
            if self.is_opaque(node):
                self.owned.append(node)
                self.stored.update(trace.data_inputs(node))
            elif needed.isdisjoint(trace.data_outputs(node)):
                continue  # only its shape is used
            else:
                feeds_anchor = not anchor_operands.isdisjoint(node.outputs)
                is_free = (
                    node in candidates
                    and self.stored.isdisjoint(node.outputs)
                    and (not feeds_anchor or self._is_view(node) or self._is_dequantize(node))
                )
                if is_free:
                    self.free.add(node)
                else:
                    self.owned.append(node)
                if op_of(node).kind == Kind.ANCHOR or (is_free and feeds_anchor):
                    anchor_operands.update(value for value in node.inputs[:2] if value)
            needed.update(trace.data_inputs(node))
        self.owned.reverse()

    def _connect(self) -> None:
        for node in self.nodes:
            if self.is_owned(node):
                for source in self.sources(node):
                    self.readers[source].append(node)
                continue
            self._origins.update(dict.fromkeys(node.outputs, self.origins(reads(node))))
            if node in self.free:
                self._sources.update(dict.fromkeys(node.outputs, self.sources(node)))


def _joined(groups: Iterable[Iterable[ir.Value]]) -> tuple[ir.Value, ...]:
    return tuple(dict.fromkeys(itertools.chain.from_iterable(groups)))
