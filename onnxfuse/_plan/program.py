"""A fused model, cut into partitions that are planned when first reached.

A partition ends at a fallback, an If or a Loop, or where the host must read a size that kernels computed.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cache, partial
from types import MappingProxyType

import onnx_ir as ir

from onnxfuse._fusion.format.file_format import FusedOp
from onnxfuse._graph.control_flow import ControlFlow
from onnxfuse._graph.edges import reads, subgraphs
from onnxfuse._graph.tracing.example_bodies import ExampleTrace
from onnxfuse._graph.tracing.example_shapes import example_trace
from onnxfuse._graph.tracing.infer import declared
from onnxfuse._graph.tracing.shape_rules import unify_gathered_sizes
from onnxfuse._graph.tracing.trace import Context, Trace, is_size_list, op_for
from onnxfuse._ir.tensor import ShapeTensor, Tensor
from onnxfuse._ops.contrib.collectives import is_collective
from onnxfuse._ops.registry import UnsupportedError, find_op
from onnxfuse._plan.kernel_graph import Count, Padding, PassContext
from onnxfuse._plan.options import CompileOptions
from onnxfuse._plan.partition import Fallback, Partition, plan_partition
from onnxfuse._plan.passes.positions import Positions, find_positions
from onnxfuse._plan.signature import Signature, TensorSpecs
from onnxfuse._support.errors import InputError
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.shape_env import ShapeEnv


class Program:
    """One graph of `model`, which has its fused ops expanded.

    `make_example` gives that graph's trace at example shapes. It tells which sizes are likely to change and
    which to be equal, where a wrong guess costs only time. Without `reads_sizes`, a node whose shape depends
    on what kernels computed is a fallback.

    With a `mask`, runs also give the value `padding_start`, and both are as in `Padding`.
    """

    def __init__(
        self,
        model: ir.Model,
        fused_ops: Collection[FusedOp],
        context: Context,
        options: CompileOptions,
        make_example: Callable[[], ExampleTrace] | None = None,
        uncompilable: Mapping[ir.Node, str] = MappingProxyType({}),
        positions: Callable[[], Positions] | None = None,
        reads_sizes: bool = True,
        mask: ir.Value | None = None,
    ) -> None:
        self.model, self.context, self._options = model, context, options
        self._fused_ops, self._make_example = fused_ops, make_example
        self._fused_op_of = {node: fused_op for fused_op in fused_ops for node in fused_op.nodes}
        self._last_use = {value: place for place, node in enumerate(context.nodes) for value in reads(node)}
        self._last_use.update(dict.fromkeys(context.graph.outputs, len(context.nodes)))
        self._inputs = set(model.graph.inputs)
        self._uncompilable = uncompilable  # with the reasons; a session adds to it
        self.positions = positions or cache(partial(find_positions, context))
        self._bodies: dict[ir.Graph, Program] = {}
        self._reads_sizes, self._mask = reads_sizes, mask
        self.padding_start = ir.Value(name="start of the padding")
        # A count passes from one partition to the next as a value that is in no graph.
        self.counts = {
            node: ir.Value(name=f"count of {node.name}")
            for node in context.nodes
            if reads_sizes and (op := find_op(node)) and op.is_counted
        }

    @cached_property
    def example(self) -> ExampleTrace:
        return self._make_example() if self._make_example else example_trace(self.model, self.context, {})

    def inside(self, body: ir.Graph) -> "Program":
        """The program of a body of one of this graph's nodes."""
        if body not in self._bodies:
            self._bodies[body] = Program(
                self.model,
                self._fused_ops,
                self.context.inside(body),
                self._options,
                lambda: self.example.bodies[body],
                self._uncompilable,
                self.positions,
                self._reads_sizes,
            )
        return self._bodies[body]

    def is_input(self, value: ir.Value) -> bool:
        """Whether the caller feeds `value`, so that what is declared about it has been checked."""
        return value in self._inputs

    def is_needed(self, value: ir.Value, position: int) -> bool:
        """Whether anything from `position` on uses `value`."""
        return self._last_use.get(value, -1) >= position

    def control_flow_at(self, position: int) -> ControlFlow | None:
        return self.context.control_flow.get(self.context.nodes[position])

    def partition(self, start: int, specs: TensorSpecs, limit: int | None = None) -> Partition:
        """The nodes from `start` up to the next If, Loop, size to read or fallback, and that fallback.

        The partition is valid for the values in `specs`, and for all others that pass its guards. It
        ends at the position `limit` at the latest.
        """
        nodes, shape_env = self.context.nodes[:limit], ShapeEnv()
        signature = Signature(shape_env, self._reads_sizes)
        if start == 0 and self.context.graph is self.model.graph:
            # Terms are ordered by their symbols, so the example trace's order gives the report's kernels.
            for value in self.model.graph.inputs:
                if spec := specs(value):
                    signature.symbolic_sizes(value, spec.shape, self._expected_shape(value))

        def outside(value: ir.Value) -> Tensor | None:
            spec = specs(value)
            decides = value in self.context.shape_deciders
            if spec and spec.elements and decides and is_size_list(spec.dtype, spec.shape):
                return signature.add_list(value, spec, self._expected_elements(value))
            return signature.add(value, spec, self._expected_shape(value) if spec else ())

        def trace_to_fallback() -> tuple[Trace, int]:
            trace = Trace(self.context, shape_env, outside)
            count = self.counts.get(nodes[start])
            if count and (known := signature.add_count(count, specs(count))) is not None:
                trace.counts[nodes[start]] = known
            for value in [x for x in signature.tensors if x is not count]:
                trace.find(value)
            for position in range(start, len(nodes)):
                if self._fallback_reason(node := nodes[position]) or not trace.add(node):
                    return trace, position
                unify_gathered_sizes(trace, node)
            return trace, len(nodes)

        trace, stop = shape_env.settle(trace_to_fallback)
        traced, waiting = nodes[start:stop], next(iter(trace.awaited), None)
        context = PassContext(trace, self._options, self.positions, self._padding(signature, trace, specs))
        results = self._results(traced, stop)
        plan = partial(plan_partition, context, signature.tensors, traced, results, self._fused_op_of)
        if waiting and waiting in self.counts:
            trace.define(self.counts[waiting], trace.awaited[waiting])
            return plan(None, stop, Count(waiting, self.counts[waiting]))
        if waiting and self._can_read(trace, trace.awaited[waiting], results):
            return plan(None, stop)
        reasons: dict[ir.Node, str] = {}
        for node in map(nodes.__getitem__, range(stop, len(nodes))):
            reason = (
                self._fallback_reason(node) or trace.unsupported.get(node) or self._lack_of_a_kernel(node)
            )
            if not reason or node in self.context.control_flow:
                break
            if is_collective(node):
                raise InputError(f"node {node.name!r} ({node.op_type}) cannot be run: {reason}")
            if any(is_collective(x) for body in subgraphs(node) for x in body.all_nodes()):
                raise InputError(
                    f"node {node.name!r} ({node.op_type}) has a collective, which only If and Loop may"
                )
            reasons[node] = reason
        end = stop + len(reasons)
        return plan(Fallback(reasons, self._results(nodes[stop:end], end)) if reasons else None, end)

    def _padding(self, signature: Signature, trace: Trace, specs: TensorSpecs) -> Padding | None:
        if self._mask is None or (mask := signature.tensors.get(self._mask)) is None:
            return None
        start = signature.add_count(self.padding_start, specs(self.padding_start))
        return Padding(mask, start) if start and trace.shape_env.at_least(mask.shape[1], start) else None

    def _can_read(self, trace: Trace, sizes: Tensor, results: Collection[ir.Value]) -> bool:
        """Whether `sizes` is among a partition's `results`, as a list that the next one makes symbols of."""
        value, shape = trace.values.get(sizes), list(map(trace.shape_env.hint, sizes.shape))
        is_list = value in self.context.shape_deciders and is_size_list(sizes.dtype, shape)
        return self._reads_sizes and is_list and value in results

    def single_partition(self, example: Trace) -> Partition | None:
        """The main graph as one partition, planned on its example trace, or None if it has several.

        A session's trace at those shapes would be the same. After a fallback it would not, since a session
        starts there from new symbols.
        """
        nodes = self.context.nodes
        if (
            self.context.graph is not self.model.graph
            or example.unsupported
            or any(map(self._fallback_reason, nodes))
        ):
            return None
        fed = [x for x in self.model.graph.inputs if x.uses() and x not in self.context.constants]
        return plan_partition(
            PassContext(example, self._options, self.positions),
            {value: example[value] for value in fed},
            nodes,
            self._results(nodes, len(nodes)),
            self._fused_op_of,
            fallback=None,
            end=len(nodes),
        )

    def _results(self, nodes: Collection[ir.Node], end: int) -> list[ir.Value]:
        return [value for node in nodes for value in node.outputs if self.is_needed(value, end)]

    def _fallback_reason(self, node: ir.Node) -> str | None:
        fused_op = self._fused_op_of.get(node)
        return (fused_op.fallback if fused_op else None) or self._uncompilable.get(node)

    def _lack_of_a_kernel(self, node: ir.Node) -> str | None:
        try:
            op_for(node, self.context.opset)
        except UnsupportedError as problem:
            return str(problem)
        return None

    def _expected_shape(self, value: ir.Value) -> Sequence[Hashable]:
        if self.is_input(value):
            return guess.shape if (guess := declared(value)) else ()
        return tensor.shape if (tensor := self.example.trace.find(value)) else ()

    def _expected_elements(self, value: ir.Value) -> Sequence[Hashable]:
        tensor = None if self.is_input(value) else self.example.trace.find(value)
        return tensor.values if isinstance(tensor, ShapeTensor) else ()
