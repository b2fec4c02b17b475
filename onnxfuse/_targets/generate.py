"""The code generators, behind one door."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from onnxfuse._codegen.launch import Generator, Storage
from onnxfuse._codegen.transfer import TransferGenerator
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.collectives.transfers import TransferKernel
from onnxfuse._lowering.kernel_ir.gemm import ProductKernel
from onnxfuse._lowering.kernel_ir.kernels import Kernel
from onnxfuse._targets.cpu.arch import Processor
from onnxfuse._targets.cpu.codegen.gemm.template import tile_of
from onnxfuse._targets.cpu.codegen.gemm.winograd import suits_winograd
from onnxfuse._targets.cpu.codegen.generate import cpu_generator
from onnxfuse._targets.cuda.arch import Target
from onnxfuse._targets.cuda.codegen.generate import cuda_generator

Hardware = Target | Processor


def generator_for(
    kernel: Kernel, storage: Mapping[Tensor, Storage], hardware: Hardware, precision: str
) -> Generator:
    if isinstance(kernel, TransferKernel):
        return TransferGenerator(kernel)
    if isinstance(hardware, Processor):
        return cpu_generator(kernel, storage, hardware)
    return cuda_generator(kernel, storage, hardware, precision)


class PanelForm(NamedTuple):
    """How a product wants its constant right operands."""

    columns: int  # of one panel
    also_winograd: bool


def panel_forms(hardware: Hardware) -> Callable[[ProductKernel], PanelForm] | None:
    """None where products take their right operands as rows."""
    if not isinstance(hardware, Processor):
        return None
    return lambda kernel: PanelForm(tile_of(kernel, hardware).panel, suits_winograd(kernel))
