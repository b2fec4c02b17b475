"""A partition: the nodes that run without the host, planned for every size that their guards allow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from onnxfuse._codegen.generator import Schedule
from onnxfuse._codegen.weights import Weight
from onnxfuse._fusion.format.file_format import FusedOp
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.cost import traffic
from onnxfuse._plan.dedup import specializers_for
from onnxfuse._plan.emit import emit_plan
from onnxfuse._plan.kernel_graph import Count, KernelGraph, KernelStep, PassContext
from onnxfuse._plan.passes.causal_bounds import bound_causal_attention
from onnxfuse._plan.passes.concat_elimination import eliminate_concats
from onnxfuse._plan.passes.distances import store_by_distance
from onnxfuse._plan.passes.int8_activations import round_activations
from onnxfuse._plan.passes.layout import assign_layouts
from onnxfuse._plan.passes.lower import lower_nodes
from onnxfuse._plan.passes.mixed_precision import downcast_to_half
from onnxfuse._plan.passes.needed_rows import keep_needed_rows
from onnxfuse._plan.passes.norm_folding import fold_norms
from onnxfuse._plan.passes.padding import skip_padding
from onnxfuse._plan.passes.precision import assign_precisions
from onnxfuse._plan.specializer import Specializer
from onnxfuse._plan_ir.host_expr import Sizes
from onnxfuse._plan_ir.launches import Dispatch
from onnxfuse._plan_ir.plan import ExecutionPlan
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.expression import evaluate

_PASSES: tuple[Callable[[KernelGraph, PassContext], KernelGraph], ...] = (
    skip_padding,
    keep_needed_rows,
    store_by_distance,
    eliminate_concats,
    assign_precisions,
    downcast_to_half,
    round_activations,
    fold_norms,
    assign_layouts,
    bound_causal_attention,
)


@dataclass(eq=False)
class Fallback:
    """Nodes for ONNX Runtime."""

    reasons: dict[ir.Node, str]
    outputs: list[ir.Value]


@dataclass(frozen=True, eq=False)
class Partition:
    """An execution plan, with what it takes to add variants to it and to relate it to the model."""

    trace: Trace
    inputs: Mapping[ir.Value, Tensor | None]  # in the order of the plan's
    graph: KernelGraph  # its steps and results are in the order of the plan's too
    specializers: Sequence[Specializer]  # one for each of the plan's dispatches
    buffers: Mapping[Tensor, int]
    plan: ExecutionPlan  # with no variant yet
    fallback: Fallback | None  # what follows it
    end: int  # the position in the graph after both

    @cached_property
    def weights(self) -> dict[int, Weight]:
        return {self.buffers[x]: weight for x, weight in self.graph.weights.items() if x in self.buffers}

    def specialize(self, dispatch: int, sizes: Sizes) -> Dispatch:
        self.specializers[dispatch].variant_at(sizes)
        return self.specializers[dispatch].dispatch

    def plan_at(
        self, sizes: Sizes, forced: Mapping[Specializer, Schedule[Any]] | None = None
    ) -> ExecutionPlan:
        """The plan with all its variants so far, those for `sizes` included."""
        dispatches = (
            x.forced(sizes, forced[x]) if forced and x in forced else self.specialize(number, sizes)
            for number, x in enumerate(self.specializers)
        )
        return replace(self.plan, dispatches=tuple(dispatches))

    def complete_plan(self) -> ExecutionPlan:
        """A plan that needs no generator: each kernel has its variants so far, and then one for any size."""
        self.plan_at(self.trace.shape_env.hints)
        return replace(self.plan, dispatches=tuple(x.completed() for x in self.specializers))

    def traffic(self, step: KernelStep, sizes: Sizes) -> int:
        return traffic(step.kernel, lambda x: evaluate(x, sizes), lambda x: self.graph.layouts[x].dtype)


def plan_partition(
    context: PassContext,
    inputs: Mapping[ir.Value, Tensor | None],
    nodes: Sequence[ir.Node],
    results: Sequence[ir.Value],
    fused_op_of: Mapping[ir.Node, FusedOp],
    fallback: Fallback | None,
    end: int,
    count: Count | None = None,
) -> Partition:
    graph = lower_nodes(nodes, results, fused_op_of, context, count)
    for apply in _PASSES:
        graph = apply(graph, context)
    specializers = specializers_for(graph, context.options)
    plan, buffers = emit_plan(graph, inputs, specializers, context)
    distinct = list(dict.fromkeys(specializers))
    return Partition(context.trace, inputs, graph, distinct, buffers, plan, fallback, end)
