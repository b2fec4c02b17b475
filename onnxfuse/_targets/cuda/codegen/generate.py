"""Maps each kind of kernel in the kernel IR to its CUDA template."""

from collections.abc import Mapping
from typing import Any

from onnxfuse._codegen.launch import Generator, TensorLayout
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import (
    AttentionKernel,
    BundleKernel,
    Kernel,
    MapKernel,
    ReduceKernel,
    ScanKernel,
    ScatterIndexKernel,
)
from onnxfuse._targets.cuda.arch import GpuArch
from onnxfuse._targets.cuda.codegen.attention.template import AttentionTemplate
from onnxfuse._targets.cuda.codegen.elementwise.pointwise import BundleTemplate, MapTemplate
from onnxfuse._targets.cuda.codegen.elementwise.scatter_index import ScatterIndexTemplate
from onnxfuse._targets.cuda.codegen.gemm.template import GemmTemplate
from onnxfuse._targets.cuda.codegen.reduce.scan import ScanTemplate
from onnxfuse._targets.cuda.codegen.reduce.template import ReduceTemplate
from onnxfuse._targets.cuda.codegen.template import Template

_TEMPLATES: dict[type[Kernel], type[Template[Any]]] = {
    MapKernel: MapTemplate,
    BundleKernel: BundleTemplate,
    ReduceKernel: ReduceTemplate,
    ScanKernel: ScanTemplate,
    ScatterIndexKernel: ScatterIndexTemplate,
    GemmKernel: GemmTemplate,
    AttentionKernel: AttentionTemplate,
}


def cuda_generator(
    kernel: Kernel, layouts: Mapping[Tensor, TensorLayout], arch: GpuArch, precision: str
) -> Generator:
    return _TEMPLATES[type(kernel)](kernel, layouts, arch, precision)
