"""Builds one rank's graph, under names that the original model does not use."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._graph.names import node_names, value_names
from onnxfuse._ops.registry import Ranks
from onnxfuse._sharding.spec import ShardSpec


class Emitter:
    def __init__(self, graph: ir.Graph, source: ir.Graph, ranks: Ranks) -> None:
        self._tape, self._ranks = ir.tape.Tape(graph), ranks
        self._values, self._nodes = value_names(source), node_names(source)

    def __call__(
        self, op_type: str, *operands: Any, domain: str = "", name: str = "", **attributes: Any
    ) -> ir.Value:
        """Append a node. An operand that is not a value becomes an int64 constant."""
        inputs = [
            x if isinstance(x, ir.Value) else self._constant("sizes", np.array(x, np.int64)) for x in operands
        ]
        output, name = (
            ir.Value(name=self._values.fresh(f"{op_type}_output")),
            self._nodes.fresh(name or op_type),
        )
        return self._tape.op(op_type, inputs, attributes, domain=domain, name=name, output=output)

    def like(
        self, node: ir.Node, operands: Sequence[ir.Value | None], attributes: Mapping[str, Any]
    ) -> Sequence[ir.Value]:
        """Append a copy of `node` with other operands, and some other attributes."""
        outputs = [ir.Value(name=x.name and self._values.fresh(f"{x.name}.shard")) for x in node.outputs]
        attributes = {**node.attributes, **attributes}
        return self._tape.op_multi_out(
            node.op_type, operands, attributes, outputs=outputs, domain=node.domain, name=node.name
        )

    def collective(self, domain: str, op_type: str, operand: ir.Value, axis: int | None = None) -> ir.Value:
        attributes: dict[str, Any] = {} if axis is None else {"axis": axis, "group_size": self._ranks.size}
        return self(op_type, operand, domain=domain, **attributes)

    def length(self, value: ir.Value, axis: int) -> ir.Value:
        return self("Slice", self("Shape", value), [axis], [axis + 1])

    def same_length(self, length: ir.Value, other: ir.Value) -> ir.Value:
        """ONNX has no assertion, but an index out of range is an error."""
        difference = self("Abs", self("Sub", length, other))
        return self("Gather", length, difference, name="sequence lengths must agree")

    def weight_shard(self, name: str, weight: ir.TensorProtocol, spec: ShardSpec) -> ir.Value:
        array, period = weight.numpy(), sum(spec.sections)
        indices = np.add.outer(np.arange(0, array.shape[spec.axis], period), self._own_indices(spec))
        return self._constant(f"{name}.shard", array.take(indices.ravel(), spec.axis))

    def shard_of(self, replicated: ir.Value, rank: int, spec: ShardSpec) -> ir.Value:
        """This rank's shard of a replicated tensor."""
        (own, count), axis = self._ranks, spec.axis
        if spec.is_padded:
            length = self.length(replicated, axis)
            chunk = self("Div", self("Add", length, [count - 1]), [count])
            missing = self("Sub", self("Mul", chunk, [count]), length)
            padded = self("Pad", replicated, self("Mul", missing, np.arange(2 * rank) == rank + axis))
            return self("Slice", padded, self("Mul", chunk, [own]), self("Mul", chunk, [own + 1]), [axis])
        indices = self._own_indices(spec)
        if spec.is_contiguous:
            return self("Slice", replicated, indices[:1], [indices[-1] + 1], [axis])
        starts = self("Range", 0, self("Gather", self("Shape", replicated), axis), sum(spec.sections))
        repeated = self("Add", self("Reshape", starts, [-1, 1]), indices)
        return self("Gather", replicated, self("Reshape", repeated, [-1]), axis=axis)

    def _own_indices(self, spec: ShardSpec) -> list[int]:
        own, count = self._ranks
        return [
            start + own * length // count + offset
            for start, length in zip(
                itertools.accumulate(spec.sections, initial=0), spec.sections, strict=False
            )
            for offset in range(length // count)
        ]

    def _constant(self, name: str, array: np.ndarray) -> ir.Value:
        return self._tape.initializer(ir.tensor(array), self._values.fresh(name))
