"""The code generators, behind one door."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from onnxfuse._codegen.launch import Generator, TensorLayout
from onnxfuse._codegen.transfer import TransferGenerator
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import Kernel
from onnxfuse._lowering.kernel_ir.transfer import TransferKernel
from onnxfuse._targets.cpu.arch import CpuArch
from onnxfuse._targets.cpu.codegen.gemm.template import tile_of
from onnxfuse._targets.cpu.codegen.gemm.winograd import suits_winograd
from onnxfuse._targets.cpu.codegen.generate import cpu_generator
from onnxfuse._targets.cuda.arch import GpuArch
from onnxfuse._targets.cuda.codegen.generate import cuda_generator

Hardware = GpuArch | CpuArch


def generator_for(
    kernel: Kernel, layouts: Mapping[Tensor, TensorLayout], hardware: Hardware, precision: str
) -> Generator:
    if isinstance(kernel, TransferKernel):
        return TransferGenerator(kernel)
    if isinstance(hardware, CpuArch):
        return cpu_generator(kernel, layouts, hardware)
    return cuda_generator(kernel, layouts, hardware, precision)


class PanelForm(NamedTuple):
    """How a product wants its constant right operands."""

    columns: int  # of one panel
    also_winograd: bool


def panel_forms(hardware: Hardware) -> Callable[[GemmKernel], PanelForm] | None:
    """None where products take their right operands as rows."""
    if not isinstance(hardware, CpuArch):
        return None
    return lambda kernel: PanelForm(tile_of(kernel, hardware).panel, suits_winograd(kernel))
