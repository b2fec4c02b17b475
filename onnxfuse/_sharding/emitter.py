"""New nodes and constants for one rank's graph, under names that the model does not use."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._graph.names import node_names, value_names
from onnxfuse._ops.registry import Ranks
from onnxfuse._sharding.splits import Split


class Emitter:
    def __init__(self, source: ir.Graph, ranks: Ranks) -> None:
        self.nodes: list[ir.Node] = []
        self.initializers: list[ir.Value] = []
        self._values, self._nodes, self._ranks = value_names(source), node_names(source), ranks

    def __call__(self, op_type: str, *operands: Any, domain: str = "", **attributes: Any) -> ir.Value:
        """An operand that is no value is an int64 constant."""
        values = [
            x if isinstance(x, ir.Value) else self._constant("sizes", np.array(x, np.int64)) for x in operands
        ]
        result, name = ir.Value(name=self._values.fresh(f"{op_type}_output")), self._nodes.fresh(op_type)
        self.nodes.append(ir.node(op_type, values, attributes, domain=domain, outputs=[result], name=name))
        return result

    def like(
        self, node: ir.Node, operands: Sequence[ir.Value | None], attributes: Mapping[str, Any]
    ) -> list[ir.Value]:
        results = [ir.Value(name=x.name and self._values.fresh(f"{x.name}.share")) for x in node.outputs]
        attributes = {**node.attributes, **attributes}
        self.nodes.append(
            ir.node(node.op_type, operands, attributes, domain=node.domain, outputs=results, name=node.name)
        )
        return results

    def collective(self, domain: str, op_type: str, operand: ir.Value, axis: int | None = None) -> ir.Value:
        attributes = {} if axis is None else {"axis": axis, "group_size": self._ranks.size}
        return self(op_type, operand, domain=domain, **attributes)

    def length(self, value: ir.Value, axis: int) -> ir.Value:
        return self("Slice", self("Shape", value), [axis], [axis + 1])

    def same_length(self, length: ir.Value, other: ir.Value) -> ir.Value:
        """ONNX has no assertion, but an index out of range is an error."""
        checked = self("Gather", length, self("Abs", self("Sub", length, other)))
        self.nodes[-1].name = self._nodes.fresh("sequence lengths must agree")
        return checked

    def weight_share(self, name: str, weight: ir.TensorProtocol, split: Split) -> ir.Value:
        array, period = weight.numpy(), sum(split.sections)
        places = np.add.outer(np.arange(0, array.shape[split.axis], period), self._own_places(split))
        return self._constant(f"{name}.share", array.take(places.ravel(), split.axis))

    def cut(self, whole: ir.Value, rank: int, split: Split) -> ir.Value:
        """The share of a tensor that every rank has."""
        (own, count), axis = self._ranks, split.axis
        if split.is_padded:
            length = self.length(whole, axis)
            run = self("Div", self("Add", length, [count - 1]), [count])
            missing = self("Sub", self("Mul", run, [count]), length)
            padded = self("Pad", whole, self("Mul", missing, np.arange(2 * rank) == rank + axis))
            return self("Slice", padded, self("Mul", run, [own]), self("Mul", run, [own + 1]), [axis])
        places = self._own_places(split)
        if split.is_one_run:
            return self("Slice", whole, places[:1], [places[-1] + 1], [axis])
        starts = self("Range", 0, self("Gather", self("Shape", whole), axis), sum(split.sections))
        indices = self("Add", self("Reshape", starts, [-1, 1]), places)
        return self("Gather", whole, self("Reshape", indices, [-1]), axis=axis)

    def _own_places(self, split: Split) -> list[int]:
        own, count = self._ranks
        return [
            start + own * length // count + place
            for start, length in zip(
                itertools.accumulate(split.sections, initial=0), split.sections, strict=False
            )
            for place in range(length // count)
        ]

    def _constant(self, name: str, array: np.ndarray) -> ir.Value:
        tensor = ir.tensor(array)
        self.initializers.append(
            ir.val(self._values.fresh(name), tensor.dtype, array.shape, const_value=tensor)
        )
        return self.initializers[-1]
