"""Lower each fused op to kernel descriptions."""

import itertools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxfuse._fusion.dataflow import Dataflow
from onnxfuse._fusion.format.file_format import FusedOp
from onnxfuse._fusion.planner import plan_regions
from onnxfuse._ir.tensor import Tensor, Update
from onnxfuse._lowering.checks import with_checks
from onnxfuse._lowering.collectives.ring import Queued
from onnxfuse._lowering.kernel_ir.kernels import Kernel
from onnxfuse._lowering.lower import lower_apart, lower_in_steps, reshaped_from
from onnxfuse._lowering.region import NotOneKernelError
from onnxfuse._ops.contrib.collectives import is_collective
from onnxfuse._plan.kernel_graph import Count, KernelGraph, KernelStep, PassContext
from onnxfuse._plan.passes.collectives import CollectiveLowering
from onnxfuse._plan_ir.plan import Stream


def lower_nodes(
    nodes: Sequence[ir.Node],
    results: Sequence[ir.Value],
    fused_op_of: Mapping[ir.Node, FusedOp],
    context: PassContext,
    count: Count | None = None,
) -> KernelGraph:
    """From the results back, so that a value of which only the shape is used is never computed."""
    trace, rings = context.trace, dict[FusedOp, str]()
    tensors = {value: trace[value] for value in results}
    lowering, steps = _Lowering(context, set(tensors.values())), list[KernelStep]()
    if count:
        tensors[count.value] = total = trace[count.value]
        kernels = lower_in_steps([total], lambda x: x in trace.values and x is not total)
        lowering.needed.update(x for kernel in kernels for x in kernel.inputs)
        steps += [KernelStep(kernel, [count.node], None) for kernel in reversed(kernels)]
    units = [list(unit) for _, unit in itertools.groupby(nodes, lambda node: fused_op_of.get(node, node))]
    for unit in reversed(units):
        fused_op = fused_op_of.get(unit[0])
        if any(map(is_collective, unit)):
            collective = CollectiveLowering(trace, lowering.needed, lowering.lower, context.options.windows)
            queued, words = collective.steps(unit)
            rings |= {fused_op: words} if fused_op else {}
        else:
            queued = list(map(Queued, lowering.lower(unit)))
        ring = fused_op if any(stream != Stream.MAIN for _, stream in queued) else None
        steps += [KernelStep(kernel, unit, fused_op, stream, ring) for kernel, stream in reversed(queued)]
    return KernelGraph(steps[::-1], tensors, lowering.aliases, rings)


class _Lowering:
    def __init__(self, context: PassContext, needed: set[Tensor]) -> None:
        self._trace, self._cost_model = context.trace, context.options.target.cost_model
        self.needed = needed
        self.aliases: dict[Tensor, Tensor] = {}

    def lower(self, unit: Sequence[ir.Node]) -> list[Kernel]:
        """The kernels for the `needed` results of `unit`. What they read becomes needed in turn."""
        trace, needed, is_outside = self._trace, self.needed, self._trace.made_outside(unit)
        # A copied node shares the original's tensors, but is not the one that other units read them from.
        wanted = (value for node in unit for value in trace.data_outputs(node) if trace[value] in needed)
        outputs = [x for x in wanted if trace.values[trace[x]] is x or _is_read_outside(x, unit)]
        kernels = self._kernels(unit, outputs) if outputs else []
        self.aliases |= {
            x: x.operands[0] for kernel in kernels for x in kernel.outputs if isinstance(x, Update)
        }
        checks = [x for node in unit for x in trace.checks[node]]
        kernels = with_checks(kernels, checks, is_outside)
        needed.update(x for kernel in kernels for x in kernel.inputs if is_outside(x))
        needed.update(self.aliases[trace[value]] for value in outputs if trace[value] in self.aliases)
        return kernels

    def _kernels(self, unit: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> list[Kernel]:
        trace, is_outside = self._trace, self._trace.made_outside(unit)
        tensors = [trace[value] for value in outputs]
        originals = {x: original for x in tensors if (original := reshaped_from(x, is_outside))}
        if all(x in originals for x in tensors):
            self.aliases |= originals
            return []
        try:
            return lower_in_steps(tensors, is_outside)
        except NotOneKernelError:
            pass
        # These shapes are not like those that the file was planned for, so plan this body again.
        flow, kernels = Dataflow(trace, unit, outputs), list[Kernel]()
        for group in plan_regions(flow, cost_model=self._cost_model).groups:
            stored = [trace[value] for value in flow.outputs(group.members)]
            try:
                kernels += lower_in_steps(stored, flow.boundary(group.members))
            except NotOneKernelError:
                kernels += lower_apart(stored, flow.boundary(group.members))
        return kernels


def _is_read_outside(value: ir.Value, unit: Sequence[ir.Node]) -> bool:
    return value.is_graph_output() or any(use.node not in unit for use in value.uses())
