"""A partition between lowering and code generation: its kernels in order, and their layouts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from onnxfuse._codegen.generator import TensorLayout
from onnxfuse._codegen.weights import Weight
from onnxfuse._fusion.format.file_format import FusedOp
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._ir.tensor import Placeholder, ShapeTensor, Tensor
from onnxfuse._lowering.kernel_ir.kernels import Kernel
from onnxfuse._lowering.kernel_ir.transfer import TransferKernel
from onnxfuse._plan.options import CompileOptions
from onnxfuse._plan.passes.positions import Positions
from onnxfuse._plan_ir.plan import Stream
from onnxfuse._symbolic.expression import Dim


class Count(NamedTuple):
    """The number of results of the node after a partition, which the partition ends by finding."""

    node: ir.Node
    value: ir.Value


class Padding(NamedTuple):
    """In every row of the input `mask`, the first element is 1, and all from `start` on are 0."""

    mask: Tensor
    start: Dim


@dataclass(frozen=True)
class KernelStep:
    kernel: Kernel
    nodes: Sequence[ir.Node]  # the fused op's, or one that is in none
    fused_op: FusedOp | None
    stream: Stream = Stream.MAIN
    ring: FusedOp | None = None  # set if that op's steps overlap on several streams
    precision_reason: str = ""  # for the report, if the kernel's precision is not its fused op's


@dataclass(frozen=True)
class KernelGraph:
    steps: Sequence[KernelStep]
    results: Mapping[ir.Value, Tensor]
    aliases: Mapping[Tensor, Tensor]  # reshapes that need no kernel and updates, with their originals
    rings: Mapping[FusedOp, str]  # how each op with a collective runs, and why
    cut_from: Mapping[Tensor, Tensor] = field(default_factory=dict)  # some rows, with their whole tensor
    stored_in_place: Sequence[FusedOp] = ()  # concatenations that their producers write
    folded_norms: Mapping[FusedOp, FusedOp] = field(default_factory=dict)  # with the GEMM that finishes each
    downcast: Mapping[Tensor, ir.DataType] = field(default_factory=dict)  # float32, but stored in a half type
    layouts: Mapping[Tensor, TensorLayout] = field(default_factory=dict)
    weights: Mapping[Tensor, Weight] = field(default_factory=dict)

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for step in self.steps]

    @property
    def exposed(self) -> list[Tensor]:
        """What the caller, an alias or another rank sees. It stays row-major and keeps its type."""
        found = [*self.results.values(), *self.aliases, *self.aliases.values()]
        for kernel in self.kernels:
            if isinstance(kernel, TransferKernel):
                found += [*kernel.inputs, *kernel.outputs]
            else:
                found += [x for x in kernel.outputs if isinstance(x, Placeholder)]  # a ring's own buffers
        return [x for x in found if not isinstance(x, ShapeTensor)]

    def owner(self, tensor: Tensor) -> Tensor:
        """The tensor whose memory `tensor` uses."""
        while tensor in self.aliases:
            tensor = self.aliases[tensor]
        return tensor


@dataclass(frozen=True)
class PassContext:
    trace: Trace
    options: CompileOptions
    positions: Callable[[], Positions]  # found only when a pass asks
    padding: Padding | None = None
