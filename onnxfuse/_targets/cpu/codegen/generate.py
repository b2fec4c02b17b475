"""Selects the C template for each class of kernel."""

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
from onnxfuse._targets.cpu.arch import CpuArch
from onnxfuse._targets.cpu.codegen.attention.template import AttentionTemplate
from onnxfuse._targets.cpu.codegen.gemm.grouped import GemmReduceTemplate
from onnxfuse._targets.cpu.codegen.gemm.winograd import gemm_template
from onnxfuse._targets.cpu.codegen.pointwise import MapTemplate, ScatterIndexTemplate
from onnxfuse._targets.cpu.codegen.reduce import ReduceTemplate
from onnxfuse._targets.cpu.codegen.scan import ScanTemplate
from onnxfuse._targets.cpu.codegen.template import Template

_TEMPLATES: dict[type[Kernel], type[Template[Any]]] = {
    MapKernel: MapTemplate,
    BundleKernel: MapTemplate,
    ReduceKernel: ReduceTemplate,
    ScanKernel: ScanTemplate,
    ScatterIndexKernel: ScatterIndexTemplate,
    AttentionKernel: AttentionTemplate,
}


def cpu_generator(kernel: Kernel, layouts: Mapping[Tensor, TensorLayout], arch: CpuArch) -> Generator:
    if isinstance(kernel, GemmKernel):
        return (GemmReduceTemplate if kernel.groups else gemm_template)(kernel, layouts, arch)
    return _TEMPLATES[type(kernel)](kernel, layouts, arch)
