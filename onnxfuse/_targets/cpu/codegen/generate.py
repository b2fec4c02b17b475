"""Match each kind of kernel description with its C template."""

from collections.abc import Mapping
from typing import Any

from onnxfuse._codegen.launch import Generator, Storage
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.gemm import ProductKernel
from onnxfuse._lowering.kernel_ir.kernels import (
    AttentionKernel,
    BundleKernel,
    Kernel,
    MapKernel,
    ReduceKernel,
)
from onnxfuse._lowering.scan import ScanKernel
from onnxfuse._lowering.scatter_index import InversionKernel
from onnxfuse._targets.cpu.arch import Processor
from onnxfuse._targets.cpu.codegen.attention.template import AttentionTemplate
from onnxfuse._targets.cpu.codegen.gemm.grouped import GroupedProductTemplate
from onnxfuse._targets.cpu.codegen.gemm.winograd import product_template
from onnxfuse._targets.cpu.codegen.pointwise import InversionTemplate, MapTemplate
from onnxfuse._targets.cpu.codegen.reduce import ReduceTemplate
from onnxfuse._targets.cpu.codegen.scan import ScanTemplate
from onnxfuse._targets.cpu.codegen.template import Template

_TEMPLATES: dict[type[Kernel], type[Template[Any]]] = {
    MapKernel: MapTemplate,
    BundleKernel: MapTemplate,
    ReduceKernel: ReduceTemplate,
    ScanKernel: ScanTemplate,
    InversionKernel: InversionTemplate,
    AttentionKernel: AttentionTemplate,
}


def cpu_generator(kernel: Kernel, storage: Mapping[Tensor, Storage], processor: Processor) -> Generator:
    if isinstance(kernel, ProductKernel):
        return (GroupedProductTemplate if kernel.groups else product_template)(kernel, storage, processor)
    return _TEMPLATES[type(kernel)](kernel, storage, processor)
