"""What the GEMM template asks of a mainloop."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from onnxfuse._ir.scalar import Read, walk
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._plan_ir.launches import (
    GlobalScratch,
)
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame
from onnxfuse._targets.cuda.codegen.gemm.problem import GemmConfig
from onnxfuse._targets.cuda.codegen.printer import TYPES


class MainloopCode(NamedTuple):
    loaders: list[str]
    run: list[str]  # may use `M`, `N`, the type `Output` and the epilogue `finish`
    prelude: Sequence[str] = ()  # at file scope


class MainloopEmitter(Protocol):
    def emit(self, builder: KernelBuilder, config: GemmConfig) -> MainloopCode:
        """Also includes the headers that the code needs. The code waits for the previous kernel itself."""

    def words(self, config: GemmConfig) -> list[str]:
        """The start of the kernel's description in reports."""


def has_constant_b(builder: KernelBuilder, kernel: GemmKernel) -> bool:
    operands = [kernel.b] if kernel.b is not None else [b for part in kernel.parts for b in part.b_operands]
    return all(builder.is_constant(x.tensor) for x in walk(operands) if isinstance(x, Read))


def prefetch_lines(builder: KernelBuilder, frame: Frame, reads: Iterable[Read]) -> list[str]:
    """Prefetches to L2 each read's element at the frame's coordinates."""
    emitter = ExprEmitter(builder, frame.coordinates)
    prefetches = [f'asm volatile("prefetch.global.L2 [%0];" ::"l"({emitter.address(x)}));' for x in reads]
    return [*emitter.lines(), *prefetches]


def split_k_arguments(builder: KernelBuilder, kernel: GemmKernel) -> str:
    """The scratch buffer of the partials, and the tiles' arrival counters."""
    partials = builder.scratch("partials", TYPES[kernel.acc_dtype])
    return f"{partials}, {builder.global_scratch(GlobalScratch.COUNTERS)}"
