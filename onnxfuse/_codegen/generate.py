"""The code generators, behind one door."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from onnxfuse._codegen.cpu.generate import cpu_generator
from onnxfuse._codegen.cpu.processor import Processor
from onnxfuse._codegen.cpu.product import tile_of
from onnxfuse._codegen.cpu.winograd import suits_winograd
from onnxfuse._codegen.cuda.generate import cuda_generator
from onnxfuse._codegen.cuda.target import Target
from onnxfuse._codegen.launch import Generator, Storage
from onnxfuse._codegen.transfer import TransferGenerator
from onnxfuse._lowering.kernels import Kernel
from onnxfuse._lowering.product_kernel import ProductKernel
from onnxfuse._lowering.transfers import TransferKernel
from onnxfuse._ops.tensor import Tensor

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
