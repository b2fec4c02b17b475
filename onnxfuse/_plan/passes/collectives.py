"""The steps of a collective, alone or in a windowed op, for the sizes at hand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.collectives.collective import Collective, dequantization
from onnxfuse._lowering.collectives.gathering_ring import gathering_ring
from onnxfuse._lowering.collectives.ring import Queued, Ring
from onnxfuse._lowering.collectives.scattering_ring import scattering_ring
from onnxfuse._lowering.collectives.transfers import lower_blocking
from onnxfuse._lowering.kernel_ir.kernels import Kernel
from onnxfuse._lowering.region import NotOneKernelError
from onnxfuse._ops.contrib.collectives import is_collective
from onnxfuse._support.errors import InputError


@dataclass
class CollectiveLowering:
    """`lower` returns the kernels for the `needed` results of some nodes, and adds their inputs to it."""

    trace: Trace
    needed: set[Tensor]
    lower: Callable[[Sequence[ir.Node]], list[Kernel]]
    windows: str

    def steps(self, unit: Sequence[ir.Node]) -> Ring:
        """A ring of chunks, or the blocking collective if a ring does not fit or does not pay."""
        node, *others = filter(is_collective, unit)
        if others:
            raise InputError(
                f"the fused op of {node.name!r} has several collectives: optimize the model again"
            )
        trace, needed, ancestors = self.trace, self.needed, self._ancestors(node, unit)
        before = [x for x in unit if x in ancestors]
        collective = Collective(trace, node, dequantization(trace, node, ancestors.__contains__))
        results = [trace[x] for x in trace.data_outputs(node)]
        is_kept, is_operand_kept = not needed.isdisjoint(results), collective.operand in needed
        later = self.lower([x for x in unit if x not in ancestors and x is not node])
        results = [x for x in results if x in needed]
        must_pay, reason = self.windows != "always", "this device does not overlap transfers"
        may_overlap = self.windows != "never" and bool(results)

        if may_overlap and later:
            try:
                ring = gathering_ring(collective, later, is_kept, must_pay)
                needed.update(collective.carried)
                return Ring([*map(Queued, self.lower(before)), *ring.steps], ring.description)
            except NotOneKernelError as problem:
                reason = str(problem)
        operands = [trace[x] for x in node.inputs if x]
        needed.update(operands if results else ())
        earlier = self.lower(before)
        if may_overlap and earlier and not later:
            try:
                return scattering_ring(collective, earlier, is_operand_kept, must_pay)
            except NotOneKernelError as problem:
                reason = str(problem)
        own = lower_blocking(results, operands.__contains__, collective.signature)
        return Ring([Queued(x) for x in (*earlier, *own, *later)], f"blocking, since {reason}")

    def _ancestors(self, node: ir.Node, unit: Sequence[ir.Node]) -> set[ir.Node]:
        found, wanted = set(), set(self.trace.data_inputs(node))
        for other in reversed(unit):
            if not wanted.isdisjoint(other.outputs):
                found.add(other)
                wanted.update(self.trace.data_inputs(other))
        return found
