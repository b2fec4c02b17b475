"""The CUDA target: generated CUDA C++, compiled by NVRTC for one GPU architecture."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxfuse._codegen.generator import TensorLayout
from onnxfuse._codegen.weights import Weight
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.cost import CostModel
from onnxfuse._lowering.kernel_ir import kernels
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.recurrence import RecurrenceKernel
from onnxfuse._support.parallel import parallel_map
from onnxfuse._support.precision import PRECISIONS
from onnxfuse._target_api.target import Machine
from onnxfuse._targets.cuda.arch import GpuArch, arch_of_device
from onnxfuse._targets.cuda.arithmetic import INT8_MMA_K
from onnxfuse._targets.cuda.codegen.attention.template import AttentionTemplate
from onnxfuse._targets.cuda.codegen.elementwise.accumulation import AccumulationTemplate
from onnxfuse._targets.cuda.codegen.elementwise.pointwise import BundleTemplate, MapTemplate
from onnxfuse._targets.cuda.codegen.elementwise.scatter_index import ScatterIndexTemplate
from onnxfuse._targets.cuda.codegen.gemm.template import GemmTemplate
from onnxfuse._targets.cuda.codegen.recurrence import RecurrenceTemplate
from onnxfuse._targets.cuda.codegen.reduce.ranking import RankingTemplate
from onnxfuse._targets.cuda.codegen.reduce.scan import ScanTemplate
from onnxfuse._targets.cuda.codegen.reduce.template import ReduceTemplate
from onnxfuse._targets.cuda.codegen.template import Template
from onnxfuse._targets.cuda.cost_model import cost_model_of
from onnxfuse._targets.cuda.prepack import CudaPacker
from onnxfuse._toolchain import CompiledKernel, CompileError, compile_cuda

_TEMPLATES: dict[type[kernels.Kernel], type[Template[Any, Any]]] = {
    kernels.MapKernel: MapTemplate,
    kernels.BundleKernel: BundleTemplate,
    kernels.ReduceKernel: ReduceTemplate,
    kernels.ScanKernel: ScanTemplate,
    kernels.AccumulationKernel: AccumulationTemplate,
    kernels.RankingKernel: RankingTemplate,
    RecurrenceKernel: RecurrenceTemplate,
    kernels.ScatterIndexKernel: ScatterIndexTemplate,
    GemmKernel: GemmTemplate,
    kernels.AttentionKernel: AttentionTemplate,
}


@dataclass(frozen=True)
class CudaTarget:
    arch: GpuArch

    precisions = PRECISIONS
    overlaps_transfers = folds_norms = is_tunable = True
    int8_mma_k = INT8_MMA_K

    @classmethod
    def of_machine(cls, machine: Machine) -> "CudaTarget | None":
        if not re.fullmatch(r"sm_(7[5-9]|[89][0-9]|[1-9][0-9]{2})a?", machine.arch):
            return None
        return cls(arch_of_device(machine.name, machine.arch, machine.cores, machine.memory))

    @property
    def machine(self) -> Machine:
        x = self.arch
        return Machine(arch=x.arch, name=x.name, cores=x.multiprocessors, memory=x.shared_bytes)

    @property
    def cost_model(self) -> CostModel:
        return cost_model_of(self.arch)

    def prepack(
        self, kernel: GemmKernel, layouts: dict[Tensor, TensorLayout], weights: dict[Tensor, Weight]
    ) -> GemmKernel:
        return CudaPacker(layouts, weights).pack(kernel)

    def generator(self, kernel: kernels.Kernel, layouts: Mapping[Tensor, TensorLayout]) -> Template[Any, Any]:
        return _TEMPLATES[type(kernel)](kernel, layouts, self.arch)

    def compile(self, source: str) -> CompiledKernel:
        return compile_cuda(source, self.arch.arch)

    def compile_all(self, sources: Sequence[str]) -> list[CompiledKernel | CompileError]:
        def attempt(source: str) -> CompiledKernel | CompileError:
            try:
                return self.compile(source)
            except CompileError as error:
                return error

        return parallel_map(attempt, sources)
