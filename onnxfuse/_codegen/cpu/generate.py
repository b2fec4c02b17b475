"""Match each kind of kernel description with its C template."""

from collections.abc import Mapping
from typing import Any

from onnxfuse._codegen.cpu.attention import AttentionTemplate
from onnxfuse._codegen.cpu.grouped_product import GroupedProductTemplate
from onnxfuse._codegen.cpu.pointwise import InversionTemplate, MapTemplate
from onnxfuse._codegen.cpu.processor import Processor
from onnxfuse._codegen.cpu.reduce import ReduceTemplate
from onnxfuse._codegen.cpu.scan import ScanTemplate
from onnxfuse._codegen.cpu.template import Template
from onnxfuse._codegen.cpu.winograd import product_template
from onnxfuse._codegen.launch import Generator, Storage
from onnxfuse._lowering.inversion import InversionKernel
from onnxfuse._lowering.kernels import AttentionKernel, BundleKernel, Kernel, MapKernel, ReduceKernel
from onnxfuse._lowering.product_kernel import ProductKernel
from onnxfuse._lowering.scan import ScanKernel
from onnxfuse._ops.tensor import Tensor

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
