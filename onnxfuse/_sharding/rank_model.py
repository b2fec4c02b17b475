"""Write one rank's graph: the blocks on shares, a collective after each, and the rest as it was."""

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
from onnxfuse._sharding.splits import Split, Step, step_for


def rank_model(
    model: ir.Model, trace: Trace, blocks: Sequence[Block], ranks: Ranks, splits_sequence: bool
) -> ir.Model:
    writer = _Writer(model, trace, blocks, ranks, splits_sequence)
    result = ir.Model(writer.graph(), ir_version=model.ir_version, metadata_props=dict(model.metadata_props))
    for field in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
        setattr(result, field, getattr(model, field))
    result.graph.sort()
    for domain in sorted({x.domain for x in result.graph}):
        result.opset_imports.setdefault(domain, 1)
    return result


class _Writer:
    def __init__(
        self, model: ir.Model, trace: Trace, blocks: Sequence[Block], ranks: Ranks, splits_sequence: bool
    ) -> None:
        self._source, self._trace, self._ranks = model.graph, trace, ranks
        self._splits_sequence = splits_sequence
        self._steps = {node: step for x in blocks for node, step in x.steps.items()}
        self._lasts = {x.last for x in blocks}
        self._copier, self._emit = Copier(), Emitter(model.graph, ranks)
        self._shares: dict[tuple[ir.Value, Split], ir.Value] = {}
        self._made_in_shares: dict[ir.Value, Split] = {}
        # Of a padded axis, before it was padded. Two that look alike in the trace may differ in a run.
        self._lengths: dict[ir.Value, ir.Value] = {}
        self._done: set[ir.Node] = set()

    def graph(self) -> ir.Graph:
        for node in (x for x in self._source if x not in self._done):
            step = self._steps.get(node) or self._step_along_the_sequence(node)
            if node in self._lasts:
                self._write_sum(node, step)
            elif step:
                if (split := step.results[0]) and split.is_padded:
                    self._lengths[node.outputs[0]] = self._common_length(node, step)
                for value, split, share in zip(
                    node.outputs, step.results, self._run(node, step), strict=False
                ):
                    self._define(value, split, share)
            elif reads_only_sizes(node, self._trace) and node.inputs[0] in self._made_in_shares:
                self._write_shape(node)
            else:
                self._emit.nodes.append(self._copier.node(node))
        source, whole = self._source, self._copier.value
        return ir.Graph(
            list(map(whole, source.inputs)),
            list(map(whole, source.outputs)),
            nodes=self._emit.nodes,
            initializers=[*map(whole, source.initializers.values()), *self._emit.initializers],
            opset_imports=dict(source.opset_imports),
            name=source.name,
            doc_string=source.doc_string,
        )

    def _step_along_the_sequence(self, node: ir.Node) -> Step | None:
        """Work on single tokens stays with the rank that has them."""
        held = {slot: x for slot, value in enumerate(node.inputs) if (x := self._made_in_shares.get(value))}
        result = self._trace.find(node.outputs[0]) if held else None
        if result is None or not (split := next(iter(held.values()))).is_padded:
            return None
        if result.shape[split.axis : split.axis + 1] != split.sections:
            return None
        step = step_for(node, self._trace, [split])
        return step if step and all(step.operand(n) == x for n, x in held.items()) else None

    def _common_length(self, node: ir.Node, step: Step) -> ir.Value:
        """A whole operand may be one token that all share. Any other difference must fail the run."""
        length, *others = (self._lengths[x] for x in node.inputs if x in self._lengths)
        for value, split in zip(node.inputs, step.operands, strict=False):
            if split and value not in self._lengths:
                others.append(self._emit.length(self._widened(value, split, length), split.axis))
        return functools.reduce(self._emit.same_length, others, length)

    def _run(self, node: ir.Node, step: Step, most_operands: int | None = None) -> Sequence[ir.Value]:
        operands = [x and self._operand(node, step, n) for n, x in enumerate(node.inputs[:most_operands])]
        if step.divided_entries:
            count = self._trace[node.inputs[1]].size
            divisors = [self._ranks.size if x in step.divided_entries else 1 for x in range(count)]
            operands[1] = self._emit("Div", operands[1], divisors)
        divided = {x: np.array(node.attributes[x].value) // self._ranks.size for x in step.divided_attributes}
        return self._emit.like(node, operands, {name: x.tolist() for name, x in divided.items()})

    def _write_sum(self, node: ir.Node, step: Step) -> None:
        """Only one rank may add the bias, so it comes after the sum."""
        (partial,), value = self._run(node, step, most_operands=2), node.outputs[0]
        bias = (*node.inputs, None)[2]
        if self._splits_sequence and (reshape := self._back_to_tokens(value, bias)):
            (partial,) = self._emit.like(reshape, [partial, self._copier.operand(reshape.inputs[1])], {})
            value = reshape.outputs[0]
            self._done.add(reshape)
        shape, split = self._trace[value].shape, None
        if self._splits_sequence and len(shape) > 1 and shape[-2] != 1 and self._is_one_row(bias):
            split = Split(axis := len(shape) - 2, (shape[axis],), is_padded=True)
            self._lengths[value] = self._emit.length(partial, axis)
            total = self._emit.collective(OWN_DOMAIN, "ReduceScatter", partial, axis)
        else:
            total = self._emit.collective("com.microsoft", "AllReduce", partial)
        self._define(value, split, self._emit("Add", total, self._copier.value(bias)) if bias else total)

    def _is_one_row(self, bias: ir.Value | None) -> bool:
        return bias is None or all(x == 1 for x in self._trace[bias].shape[:-1])

    def _back_to_tokens(self, value: ir.Value, bias: ir.Value | None) -> ir.Node | None:
        """The Reshape after a Gemm, which has the batch and the tokens on one axis."""
        (reader, slot), *others = value.uses() or [(None, 1)]
        if others or slot or value.is_graph_output() or not is_op(reader, "Reshape"):
            return None
        if reader.graph is not self._source or reader in self._trace.unsupported:
            return None
        before, after = self._trace[value].shape, self._trace[reader.outputs[0]].shape
        keeps_rows = len(after) > len(before) and after[-1] == before[-1]
        return reader if keeps_rows and self._is_one_row(bias) else None

    def _write_shape(self, node: ir.Node) -> None:
        """Shape arithmetic stays that of the unsplit model."""
        split, rank = self._made_in_shares[value := node.inputs[0]], self._trace[value].rank
        is_split = np.arange(rank) == split.axis
        sizes = self._emit("Shape", self._shares[value, split])
        if split.is_padded:
            length = self._emit("Mul", self._lengths[value], is_split)
            sizes = self._emit("Add", self._emit("Mul", sizes, ~is_split), length)
        else:
            sizes = self._emit("Mul", sizes, np.where(is_split, self._ranks.size, 1))
        bounds = [[node.attributes.get_int(*x)] for x in (("start", 0), ("end", rank))]
        self._define(node.outputs[0], None, self._emit("Slice", sizes, *bounds))

    def _define(self, value: ir.Value, split: Split | None, made: ir.Value) -> None:
        """The whole value is gathered too, which simplifying drops if nothing reads it."""
        if not value.name:
            return
        if split:
            self._shares[value, split], self._made_in_shares[value] = made, split
            if not split.is_one_run:
                return
            made = self._emit.collective("com.microsoft", "AllGather", made, split.axis)
            if split.is_padded:
                made = self._emit("Slice", made, [0], self._lengths[value], [split.axis])
        self._emit.nodes.append(ir.node("Identity", [made], outputs=[self._copier.value(value)]))

    def _operand(self, node: ir.Node, step: Step, slot: int) -> ir.Value:
        value, split = node.inputs[slot], step.operand(slot)
        if split is None:
            return self._copier.value(value)
        if (value, split) in self._shares:
            return self._shares[value, split]
        if (weight := self._trace.context.constants.get(value)) is not None and not split.is_padded:
            self._shares[value, split] = self._emit.weight_share(value.name or "", weight, split)
            return self._shares[value, split]
        whole, extent = self._copier.value(value), self._trace[value].shape[split.axis]
        if split.is_padded:
            whole = self._widened(value, split, self._lengths[node.outputs[0]])
        elif slot in step.broadcast and isinstance(extent, int):
            whole = self._widened(value, split, [extent])
        return self._emit.cut(whole, self._trace[value].rank, split)

    def _widened(self, value: ir.Value, split: Split, length: ir.Value | list[int]) -> ir.Value:
        is_split = np.arange(self._trace[value].rank) == split.axis
        sizes = self._emit("Add", self._emit("Mul", length, is_split), ~is_split)
        return self._emit("Expand", self._copier.value(value), sizes)
