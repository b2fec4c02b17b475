"""What the GEMM template asks of a mainloop."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._plan_ir.launches import (
    GlobalScratch,
)
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder
from onnxfuse._targets.cuda.codegen.gemm.problem import GemmConfig
from onnxfuse._targets.cuda.codegen.printer import TYPES


class MainloopCode(NamedTuple):
    loaders: list[str]
    run: list[str]  # may use `M`, `N`, the type `Output` and the epilogue `finish`
    prelude: Sequence[str] = ()  # at file scope


class MainloopEmitter(Protocol):
    def emit(self, builder: KernelBuilder, config: GemmConfig) -> MainloopCode:
        """Also includes the headers that the code needs."""

    def words(self, config: GemmConfig) -> list[str]:
        """The start of the kernel's description in reports."""


def split_k_arguments(builder: KernelBuilder, kernel: GemmKernel) -> str:
    """The scratch buffer of the partials, and the tiles' arrival counters."""
    partials = builder.scratch("partials", TYPES[kernel.acc_dtype])
    return f"{partials}, {builder.global_scratch(GlobalScratch.COUNTERS)}"
