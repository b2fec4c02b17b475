"""One stretch of a model between islands: its kernels, valid for every size that its guards allow."""

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfuse._codegen.launch import Choice, Sizes
from onnxfuse._fusion.dataflow import Dataflow
from onnxfuse._fusion.format.file_format import FusedOp
from onnxfuse._fusion.planner import plan_regions
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._ir.tensor import Placeholder, ShapeTensor, Tensor
from onnxfuse._lowering.attention.causal import with_causal_bound
from onnxfuse._lowering.checks import with_checks
from onnxfuse._lowering.collectives.ring import Queued, Stream
from onnxfuse._lowering.cost import traffic
from onnxfuse._lowering.kernel_ir.kernels import AttentionKernel, Kernel
from onnxfuse._lowering.kernel_ir.transfer import TransferKernel
from onnxfuse._lowering.lower import lower_apart, lower_in_steps, reshaped_from
from onnxfuse._lowering.region import NotOneKernelError
from onnxfuse._ops.contrib.collectives import is_collective
from onnxfuse._plan.arranging import Arranger, Step
from onnxfuse._plan.dedup import Twins, likeness
from onnxfuse._plan.launch_plan import LaunchPlan
from onnxfuse._plan.passes.collectives import CollectiveLowering
from onnxfuse._plan.passes.concat_elimination import store_in_place
from onnxfuse._plan.passes.layout import Layout
from onnxfuse._plan.passes.positions import Positions
from onnxfuse._plan.passes.precision import KernelPrecision, kernel_precision
from onnxfuse._plan.signature import Signature
from onnxfuse._plan.tuning import Tuning
from onnxfuse._symbolic.expression import evaluate
from onnxfuse._targets.generate import Hardware, generator_for, packer_for


@dataclass(frozen=True)
class CompileOptions:
    """What kernels are made for."""

    target: Hardware
    precision: str
    tuning: Tuning = field(default_factory=Tuning)
    windows: str = "auto"  # whether a windowed op has them where they pay, "always" or "never"


@dataclass(eq=False)
class Fallback:
    """Nodes for ONNX Runtime."""

    reasons: dict[ir.Node, str]
    outputs: list[ir.Value]


class Partition:
    def __init__(
        self,
        trace: Trace,
        signature: Signature,
        nodes: Sequence[ir.Node],
        results: Sequence[ir.Value],
        fused_op_of: Mapping[ir.Node, FusedOp],
        island: Fallback | None,
        end: int,
        setting: CompileOptions,
        positions: Positions,
    ) -> None:
        self.signature, self.island, self.end = signature, island, end
        self.trace = trace
        self.results = {value: trace[value] for value in results}
        self._aliases: dict[Tensor, Tensor] = {}
        self.rings: dict[FusedOp, str] = {}  # how each windowed op runs, and why
        lowered = self._lower_backwards(nodes, fused_op_of, setting.windows)
        exchanged = (x for (kernel, _), _ in lowered for x in _exchanged(kernel))
        dense = [
            x
            for x in (*self.results.values(), *self._aliases, *self._aliases.values(), *exchanged)
            if not isinstance(x, ShapeTensor)
        ]
        kernels = store_in_place([kernel for (kernel, _), _ in lowered], dense)
        self._fused_op_of = fused_op_of
        launched = {fused_op_of.get(lowered[number][1][0]) for number in kernels}
        self.stored_in_place = [
            x for _, unit in lowered if (x := fused_op_of.get(unit[0])) and x not in launched
        ]
        precisions = [
            kernel_precision(kernel, lowered[number][1], positions, setting.precision, trace.shape_env)
            for number, kernel in kernels.items()
        ]
        self.layout = layout = Layout(
            list(kernels.values()),
            dense,
            trace.shape_env.hints,
            setting.precision,
            functools.partial(packer_for, setting.target),
            [x.name for x in precisions],
            [tensor for tensor, value in trace.values.items() if value in positions.values],
        )
        twins: dict[Hashable, Twins] = {}
        self._overlapped = {fused_op_of[unit[0]] for (_, stream), unit in lowered if stream != Stream.MAIN}
        self.steps = [
            self._step(kernel, lowered[number][0].stream, lowered[number][1], twins, setting, precision)
            for kernel, number, precision in zip(layout.kernels, kernels, precisions, strict=True)
        ]
        self._arranger = Arranger(self.steps, signature.tensors, self.results, layout, self._owner)

    def _step(
        self,
        kernel: Kernel,
        stream: Stream,
        unit: list[ir.Node],
        twins: dict[Hashable, Twins],
        setting: CompileOptions,
        precision: KernelPrecision,
    ) -> Step:
        fused_op = self._fused_op_of.get(unit[0])
        layout, function = self.layout, fused_op.function if fused_op else None
        kernel = with_causal_bound(kernel) if isinstance(kernel, AttentionKernel) else kernel
        description, tensors = likeness(kernel, layout.layouts)
        if (found := twins.get(key := (description, function, precision.name))) is None:
            generator = generator_for(kernel, layout.layouts, setting.target, precision.name)
            found = twins[key] = Twins(kernel, tensors, generator, function, setting.tuning)
        narrowed = {x: self._name(x) for x in layout.narrowed_inputs(kernel)}
        own, ring = (
            dict(zip(found.tensors, tensors, strict=True)),
            fused_op if fused_op in self._overlapped else None,
        )
        return Step(kernel, found, own, fused_op, unit, narrowed, stream, ring, precision)

    def _lower_backwards(
        self, nodes: Sequence[ir.Node], fused_op_of: Mapping[ir.Node, FusedOp], windows: str
    ) -> list[tuple[Queued, list[ir.Node]]]:
        """From the results back, so that a value of which only the shape is used is never computed."""
        trace, needed = self.trace, set(self.results.values())
        units = [list(unit) for _, unit in itertools.groupby(nodes, lambda node: fused_op_of.get(node, node))]

        def lower_needed(unit: Sequence[ir.Node]) -> list[Kernel]:
            outputs = [value for node in unit for value in trace.data_outputs(node) if trace[value] in needed]
            kernels = self._lower(unit, outputs) if outputs else []
            checks = [x for node in unit for x in trace.checks[node]]
            kernels = with_checks(kernels, checks, trace.made_outside(unit))
            needed.update(x for kernel in kernels for x in kernel.inputs)
            needed.update(self._aliases[trace[value]] for value in outputs if trace[value] in self._aliases)
            return kernels

        lowered: list[tuple[Queued, list[ir.Node]]] = []
        for unit in reversed(units):
            if any(map(is_collective, unit)):
                steps, words = CollectiveLowering(trace, needed, lower_needed, windows).steps(unit)
                if fused_op := fused_op_of.get(unit[0]):
                    self.rings[fused_op] = words
            else:
                steps = list(map(Queued, lower_needed(unit)))
            lowered += [(x, unit) for x in reversed(steps)]
        return lowered[::-1]

    def _lower(self, unit: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> list[Kernel]:
        trace, is_outside = self.trace, self.trace.made_outside(unit)
        tensors = [trace[value] for value in outputs]
        originals = [reshaped_from(tensor, is_outside) for tensor in tensors]
        if all(originals):
            self._aliases.update(
                (tensor, original) for tensor, original in zip(tensors, originals, strict=True) if original
            )
            return []
        try:
            return lower_in_steps(tensors, is_outside)
        except NotOneKernelError:
            pass
        # These shapes are not like those the file was planned for, so plan this body again.
        flow = Dataflow(trace, unit, outputs)
        kernels: list[Kernel] = []
        for group in plan_regions(flow).groups:
            stored = [trace[value] for value in flow.outputs(group.members)]
            try:
                kernels += lower_in_steps(stored, flow.boundary(group.members))
            except NotOneKernelError:
                kernels += lower_apart(stored, flow.boundary(group.members))
        return kernels

    def traffic(self, step: Step, sizes: Sizes) -> int:
        return traffic(step.kernel, lambda x: evaluate(x, sizes), lambda x: self.layout.layouts[x].dtype)

    def plan(self, sizes: Sizes, forced: Mapping[Twins, Choice] | None = None) -> LaunchPlan:
        return self._arranger.plan(sizes, forced or {})

    def forget_arrangements(self) -> None:
        self._arranger.arrangements.clear()

    def _name(self, tensor: Tensor) -> str:
        value = self.trace.values.get(tensor)
        return (value and value.name) or "a tensor inside a node"

    def _owner(self, tensor: Tensor) -> Tensor:
        while tensor in self._aliases:
            tensor = self._aliases[tensor]
        return tensor


def _exchanged(kernel: Kernel) -> list[Tensor]:
    """What other ranks see, and a ring's own buffers. They keep their order and their width."""
    if isinstance(kernel, TransferKernel):
        return [*kernel.inputs, *kernel.outputs]
    return [x for x in kernel.outputs if isinstance(x, Placeholder)]
