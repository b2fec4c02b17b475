"""The compile-time half of a back end."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from onnxfuse._codegen.generator import Generator, TensorLayout
from onnxfuse._codegen.weights import Weight
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.cost import CostModel
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import Kernel
from onnxfuse._support.precision import WINOGRAD


class Machine(NamedTuple):
    """All that a report must keep to get the same target again."""

    arch: str
    name: str
    cores: int
    memory: int  # bytes of a block's shared memory, or of a core's L2 cache


class Target(Protocol):
    """A kind of hardware to generate code for. Planning for it needs neither the hardware nor a compiler."""

    @property
    def machine(self) -> Machine: ...

    @property
    def cost_model(self) -> CostModel: ...

    @property
    def precisions(self) -> tuple[str, ...]:
        """Those that it tells apart. It computes at fp32 when asked for any other."""

    @property
    def overlaps_transfers(self) -> bool:
        """Whether kernels can run while a transfer between ranks is under way."""

    @property
    def folds_norms(self) -> bool:
        """Whether its GEMMs implement `GemmKernel.norm`."""

    @property
    def int8_mma_k(self) -> int:
        """The least `a_block` that its GEMMs take from an earlier kernel. 0 if they round A themselves."""

    @property
    def is_tunable(self) -> bool: ...

    def prepack(
        self, kernel: GemmKernel, layouts: dict[Tensor, TensorLayout], weights: dict[Tensor, Weight]
    ) -> GemmKernel:
        """`kernel` with its constant operands packed. New tensors are entered in `layouts` and `weights`."""

    def generator(self, kernel: Kernel, layouts: Mapping[Tensor, TensorLayout]) -> Generator[Any, Any]: ...

    def compile_all(self, sources: Sequence[str]) -> list[Any]:
        """For each, what `Device.load` takes, or a CompileError. It may be called from several threads."""


def same_hardware(arch: str, other: str) -> bool:
    """sm_90a is sm_90 with more kernels to choose from."""
    return arch.removesuffix("a") == other.removesuffix("a")


def precision_on(target: Target, precision: str) -> str:
    """The precision that `target` really computes at."""
    if precision not in target.precisions:
        return "fp32"
    return "tf32" if precision == WINOGRAD else str(precision)
