"""A fused model, cut at its islands into stages that are each planned when their shapes are first seen."""

from collections.abc import Collection, Hashable
from functools import cached_property

import onnx_ir as ir

from onnxfuse._codegen.cuda.target import Target
from onnxfuse._fusion.file_format import FusedOp
from onnxfuse._graph.assume import assumed_trace
from onnxfuse._graph.edges import reads
from onnxfuse._graph.infer import declared
from onnxfuse._graph.trace import Context, Trace, op_for
from onnxfuse._ops.table import UnsupportedError
from onnxfuse._ops.tensor import Tensor
from onnxfuse._plan.signature import Fact, Facts, Signature
from onnxfuse._plan.stage import Island, Stage
from onnxfuse._symbolic.assumptions import Assumptions


class Program:
    """`model` has its fused ops expanded."""

    def __init__(
        self,
        model: ir.Model,
        fused_ops: Collection[FusedOp],
        context: Context,
        target: Target,
        precision: str,
    ) -> None:
        self.model, self.context, self._target, self._precision = model, context, target, precision
        self._fused_op_of = {node: fused_op for fused_op in fused_ops for node in fused_op.nodes}
        self._last_use = {value: place for place, node in enumerate(context.nodes) for value in reads(node)}
        self._last_use.update(dict.fromkeys(model.graph.outputs, len(context.nodes)))

    def is_needed(self, value: ir.Value, position: int) -> bool:
        """Whether anything from `position` on uses `value`."""
        return self._last_use.get(value, -1) >= position

    def stage(self, start: int, facts: Facts) -> Stage:
        """The nodes from `start` up to the next island, and that island, for values like those in `facts`."""
        nodes, assume = self.context.nodes, Assumptions()
        signature = Signature(assume)

        def outside(value: ir.Value) -> Tensor | None:
            fact = facts(value)
            labels = self._labels(value, fact) if fact else []
            return signature.add(value, fact, labels, value in self.context.shape_deciders)

        def trace_to_island() -> tuple[Trace, int]:
            trace = Trace(self.context, assume, outside)
            for value in list(signature.tensors):
                trace.find(value)
            return trace, next(
                (place for place in range(start, len(nodes)) if not trace.add(nodes[place])), len(nodes)
            )

        trace, stop = assume.settle(trace_to_island)
        reasons = dict(trace.unsupported)
        for place in range(stop + 1, len(nodes)):
            try:
                op_for(nodes[place], self.context.opset)
                break
            except UnsupportedError as problem:
                reasons[nodes[place]] = str(problem)
        end = stop + len(reasons)
        island = Island(reasons, self._results(nodes[stop:end], end)) if reasons else None
        traced = nodes[start:stop]
        return Stage(
            trace,
            signature,
            traced,
            self._results(traced, stop),
            self._fused_op_of,
            island,
            end,
            self._target,
            self._precision,
        )

    def _results(self, nodes: Collection[ir.Node], end: int) -> list[ir.Value]:
        return [value for node in nodes for value in node.outputs if self.is_needed(value, end)]

    def _labels(self, value: ir.Value, fact: Fact) -> list[Hashable]:
        """Which dimensions are likely to change, and which to be equal. A wrong guess costs only time."""
        expected: list[Hashable] = []
        if value.is_graph_input():
            expected += guess.shape if (guess := declared(value)) else []
        elif tensor := self._whole_model.find(value):
            expected += tensor.shape
        if len(expected) != len(fact.shape):
            expected = [None] * len(fact.shape)
        return [
            None if dim == size else (value, axis) if isinstance(dim, int | None) else dim
            for axis, (dim, size) in enumerate(zip(expected, fact.shape, strict=True))
        ]

    @cached_property
    def _whole_model(self) -> Trace:
        return assumed_trace(self.model, self.context, {}).trace
