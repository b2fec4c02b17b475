"""The code generators, behind one door."""

from collections.abc import Mapping

from onnxfuse._codegen.launch import Generator, TensorLayout
from onnxfuse._codegen.prepack import Packer
from onnxfuse._codegen.transfer import TransferGenerator
from onnxfuse._codegen.weights import Weight
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.kernels import Kernel
from onnxfuse._lowering.kernel_ir.transfer import TransferKernel
from onnxfuse._targets.cpu.arch import CpuArch
from onnxfuse._targets.cpu.codegen.generate import cpu_generator
from onnxfuse._targets.cpu.prepack import CpuPacker
from onnxfuse._targets.cuda.arch import GpuArch
from onnxfuse._targets.cuda.codegen.generate import cuda_generator
from onnxfuse._targets.cuda.prepack import CudaPacker

Hardware = GpuArch | CpuArch


def generator_for(
    kernel: Kernel, layouts: Mapping[Tensor, TensorLayout], hardware: Hardware, precision: str
) -> Generator:
    if isinstance(kernel, TransferKernel):
        return TransferGenerator(kernel)
    if isinstance(hardware, CpuArch):
        return cpu_generator(kernel, layouts, hardware)
    return cuda_generator(kernel, layouts, hardware, precision)


def packer_for(
    hardware: Hardware, layouts: dict[Tensor, TensorLayout], weights: dict[Tensor, Weight], precision: str
) -> Packer:
    if isinstance(hardware, CpuArch):
        return CpuPacker(layouts, weights, hardware)
    return CudaPacker(layouts, weights, precision)
