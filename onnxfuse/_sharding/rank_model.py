"""Write one rank's graph: the blocks on shards, a collective after each, and the rest as it was."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfuse._graph.copying import Copier
from onnxfuse._graph.schemas import is_op
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._ops.contrib.collectives import OWN_DOMAIN
from onnxfuse._ops.registry import Ranks
from onnxfuse._sharding.blocks import Block, reads_only_sizes
from onnxfuse._sharding.emitter import Emitter
from onnxfuse._sharding.rules import TracedNode, strategy_for
from onnxfuse._sharding.spec import ShardSpec, Strategy, required_input


def rank_model(
    model: ir.Model, trace: Trace, blocks: Sequence[Block], ranks: Ranks, sequence_parallel: bool
) -> ir.Model:
    writer = _Writer(model, trace, blocks, ranks, sequence_parallel)
    result = ir.Model(writer.graph(), ir_version=model.ir_version, metadata_props=dict(model.metadata_props))
    for field in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
        setattr(result, field, getattr(model, field))
    result.graph.sort()
    for domain in sorted({x.domain for x in result.graph}):
        result.opset_imports.setdefault(domain, 1)
    return result


class _Writer:
    def __init__(
        self, model: ir.Model, trace: Trace, blocks: Sequence[Block], ranks: Ranks, sequence_parallel: bool
    ) -> None:
        self._source, self._trace, self._ranks = model.graph, trace, ranks
        self._sequence_parallel = sequence_parallel
        self._strategies = {node: strategy for x in blocks for node, strategy in x.strategies.items()}
        self._lasts = {x.last for x in blocks}
        self._copier = Copier()
        source, copy = model.graph, self._copier.value
        self._graph = ir.Graph(
            list(map(copy, source.inputs)),
            list(map(copy, source.outputs)),
            nodes=[],
            initializers=list(map(copy, source.initializers.values())),
            opset_imports=dict(source.opset_imports),
            name=source.name,
            doc_string=source.doc_string,
        )
        self._emit = Emitter(self._graph, source, ranks)
        self._shards: dict[tuple[ir.Value, ShardSpec], ir.Value] = {}
        self._specs: dict[ir.Value, ShardSpec] = {}  # of the values that are computed as shards
        # Of the sequence axis, before padding. Two that are equal in the trace may differ in a run.
        self._lengths: dict[ir.Value, ir.Value] = {}
        self._done: set[ir.Node] = set()

    def graph(self) -> ir.Graph:
        for node in (x for x in self._source if x not in self._done):
            strategy = self._strategies.get(node) or self._sequence_parallel_strategy(node)
            if node in self._lasts:
                self._write_row_parallel(node, self._strategies[node])
            elif strategy:
                if (spec := strategy.results[0]) and spec.is_padded:
                    self._lengths[node.outputs[0]] = self._common_length(node, strategy)
                for value, spec, shard in zip(
                    node.outputs, strategy.results, self._run(node, strategy), strict=False
                ):
                    self._define(value, spec, shard)
            elif reads_only_sizes(node, self._trace) and node.inputs[0] in self._specs:
                self._write_shape(node)
            else:
                self._graph.append(self._copier.node(node))
        return self._graph

    def _sequence_parallel_strategy(self, node: ir.Node) -> Strategy | None:
        """A node that treats each token alone runs on the rank that holds the token."""
        sharded = {
            slot: x for slot, value in enumerate(node.inputs) if value and (x := self._specs.get(value))
        }
        result = self._trace.find(node.outputs[0]) if sharded else None
        if result is None or not (spec := next(iter(sharded.values()))).is_padded:
            return None
        if result.shape[spec.axis : spec.axis + 1] != (spec.padded_length,):
            return None
        strategy = strategy_for(node, self._trace, [spec])
        return strategy if strategy and all(strategy.operand(n) == x for n, x in sharded.items()) else None

    def _common_length(self, node: ir.Node, strategy: Strategy) -> ir.Value:
        """A replicated operand may broadcast from one token. Any other difference must fail the run."""
        length, *others = (self._lengths[x] for x in node.inputs if x in self._lengths)
        for value, spec in zip(node.inputs, strategy.operands, strict=False):
            if value and spec and value not in self._lengths:
                others.append(self._emit.length(self._expanded(value, spec, length), spec.axis))
        return functools.reduce(self._emit.same_length, others, length)

    def _run(self, node: ir.Node, strategy: Strategy, most_operands: int | None = None) -> Sequence[ir.Value]:
        operands = [x and self._operand(node, strategy, n) for n, x in enumerate(node.inputs[:most_operands])]
        if strategy.divided_entries:
            count = len(TracedNode(node, self._trace).sizes(1))
            divisors = [self._ranks.size if x in strategy.divided_entries else 1 for x in range(count)]
            operands[1] = self._emit("Div", operands[1], divisors)
        divided = {
            x: np.array(node.attributes[x].value) // self._ranks.size for x in strategy.divided_attributes
        }
        return self._emit.like(node, operands, {name: x.tolist() for name, x in divided.items()})

    def _write_row_parallel(self, node: ir.Node, strategy: Strategy) -> None:
        """The bias must be added only once, so it comes after the collective."""
        (partial,), value = self._run(node, strategy, most_operands=2), node.outputs[0]
        bias = (*node.inputs, None)[2]
        if self._sequence_parallel and (reshape := self._unflattening_reshape(value, bias)):
            (partial,) = self._emit.like(reshape, [partial, self._copier.operand(reshape.inputs[1])], {})
            value = reshape.outputs[0]
            self._done.add(reshape)
        shape, spec = self._trace[value].shape, None
        if self._sequence_parallel and len(shape) > 1 and shape[-2] != 1 and self._is_one_row(bias):
            spec = ShardSpec(axis := len(shape) - 2, padded_length=shape[axis])
            self._lengths[value] = self._emit.length(partial, axis)
            total = self._emit.collective(OWN_DOMAIN, "ReduceScatter", partial, axis)
        else:
            total = self._emit.collective("com.microsoft", "AllReduce", partial)
        self._define(value, spec, self._emit("Add", total, self._copier.value(bias)) if bias else total)

    def _is_one_row(self, bias: ir.Value | None) -> bool:
        return bias is None or all(x == 1 for x in self._trace[bias].shape[:-1])

    def _unflattening_reshape(self, value: ir.Value, bias: ir.Value | None) -> ir.Node | None:
        """The Reshape after a Gemm that takes the batch and the sequence apart again."""
        if len(value.uses()) != 1:
            return None
        ((consumer, slot),) = value.uses()
        if slot or value.is_graph_output() or not is_op(consumer, "Reshape"):
            return None
        if consumer.graph is not self._source or consumer in self._trace.unsupported:
            return None
        before, after = self._trace[value].shape, self._trace[consumer.outputs[0]].shape
        keeps_rows = len(after) > len(before) and after[-1] == before[-1]
        return consumer if keeps_rows and self._is_one_row(bias) else None

    def _write_shape(self, node: ir.Node) -> None:
        """Shape arithmetic stays that of the unsharded model."""
        spec, rank = self._specs[value := required_input(node, 0)], self._trace[value].rank
        is_sharded = np.arange(rank) == spec.axis
        sizes = self._emit("Shape", self._shards[value, spec])
        if spec.is_padded:
            length = self._emit("Mul", self._lengths[value], is_sharded)
            sizes = self._emit("Add", self._emit("Mul", sizes, ~is_sharded), length)
        else:
            sizes = self._emit("Mul", sizes, np.where(is_sharded, self._ranks.size, 1))
        bounds = [[node.attributes.get_int(*x)] for x in (("start", 0), ("end", rank))]
        self._define(node.outputs[0], None, self._emit("Slice", sizes, *bounds))

    def _define(self, value: ir.Value, spec: ShardSpec | None, made: ir.Value) -> None:
        """A sharded value is also gathered. Dead-code removal drops that if nothing reads it."""
        if not value.name:
            return
        if spec:
            self._shards[value, spec], self._specs[value] = made, spec
            if not spec.is_contiguous:
                return
            made = self._emit.collective("com.microsoft", "AllGather", made, spec.axis)
            if spec.is_padded:
                made = self._emit("Slice", made, [0], self._lengths[value], [spec.axis])
        self._graph.append(ir.node("Identity", [made], outputs=[self._copier.value(value)]))

    def _operand(self, node: ir.Node, strategy: Strategy, slot: int) -> ir.Value:
        value, spec = required_input(node, slot), strategy.operand(slot)
        if spec is None:
            return self._copier.value(value)
        if (value, spec) in self._shards:
            return self._shards[value, spec]
        if (weight := self._trace.context.constants.get(value)) is not None and not spec.is_padded:
            self._shards[value, spec] = self._emit.weight_shard(value.name or "", weight, spec)
            return self._shards[value, spec]
        replicated, extent = self._copier.value(value), self._trace[value].shape[spec.axis]
        if spec.is_padded:
            replicated = self._expanded(value, spec, self._lengths[node.outputs[0]])
        elif slot in strategy.broadcast and isinstance(extent, int):
            replicated = self._expanded(value, spec, [extent])
        return self._emit.shard_of(replicated, self._trace[value].rank, spec)

    def _expanded(self, value: ir.Value, spec: ShardSpec, length: ir.Value | list[int]) -> ir.Value:
        is_sharded = np.arange(self._trace[value].rank) == spec.axis
        sizes = self._emit("Add", self._emit("Mul", length, is_sharded), ~is_sharded)
        return self._emit("Expand", self._copier.value(value), sizes)
