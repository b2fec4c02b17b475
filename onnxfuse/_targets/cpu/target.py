"""The CPU target: generated C, compiled for the host."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnx_ir import DataType

from onnxfuse._codegen.generator import Generator, TensorLayout
from onnxfuse._codegen.weights import Weight
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.cost import CostModel
from onnxfuse._lowering.kernel_ir import kernels
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.recurrence import RecurrenceKernel
from onnxfuse._support import cores
from onnxfuse._support.errors import UnavailableError
from onnxfuse._support.precision import WINOGRAD
from onnxfuse._target_api.target import Machine
from onnxfuse._targets.cpu.arch import FAMILIES, FEATURES, CpuArch, arch_with
from onnxfuse._targets.cpu.codegen.accumulation import AccumulationTemplate
from onnxfuse._targets.cpu.codegen.attention.template import AttentionTemplate
from onnxfuse._targets.cpu.codegen.gemm.choice import gemm_template
from onnxfuse._targets.cpu.codegen.gemm.grouped import GemmReduceTemplate
from onnxfuse._targets.cpu.codegen.pointwise import MapTemplate, ScatterIndexTemplate, map_template
from onnxfuse._targets.cpu.codegen.ranking import RankingTemplate
from onnxfuse._targets.cpu.codegen.recurrence import RecurrenceTemplate
from onnxfuse._targets.cpu.codegen.reduce import ReduceTemplate
from onnxfuse._targets.cpu.codegen.scan import ScanTemplate
from onnxfuse._targets.cpu.codegen.template import Template
from onnxfuse._targets.cpu.compiler import CompiledKernel, compile_kernels
from onnxfuse._targets.cpu.cost_model import cost_model_of
from onnxfuse._targets.cpu.prepack import CpuPacker
from onnxfuse._toolchain import CompileError, predefined_macros

_TEMPLATES: dict[type[kernels.Kernel], Callable[..., Template[Any, Any]]] = {
    kernels.MapKernel: map_template,
    kernels.BundleKernel: MapTemplate,
    kernels.ReduceKernel: ReduceTemplate,
    kernels.ScanKernel: ScanTemplate,
    kernels.AccumulationKernel: AccumulationTemplate,
    kernels.RankingKernel: RankingTemplate,
    RecurrenceKernel: RecurrenceTemplate,
    kernels.ScatterIndexKernel: ScatterIndexTemplate,
    kernels.AttentionKernel: AttentionTemplate,
}


@dataclass(frozen=True)
class CpuTarget:
    arch: CpuArch

    overlaps_transfers = False  # its cores copy their own messages, so nothing hides a transfer
    folds_norms = is_tunable = False
    int8_mma_k = 0

    @classmethod
    def of_host(cls) -> "CpuTarget":
        """Without a compiler to ask, the most modest instruction set."""
        try:
            macros = predefined_macros()
        except UnavailableError:
            macros = set()
        return cls(arch_with(macros, cores.cache_bytes(), cores.thread_count(None)))

    @classmethod
    def of_machine(cls, machine: Machine) -> "CpuTarget | None":
        family, *features = machine.name.split(" + ")
        if family not in FAMILIES or not FEATURES.keys() >= set(features):
            return None
        macros = FAMILIES[family] | {FEATURES[x][0] for x in features}
        return cls(arch_with(macros, machine.memory, machine.cores))

    @property
    def machine(self) -> Machine:
        x = replace(self.arch, is_portable=False, features=())
        family = next(
            name for name, macros in FAMILIES.items() if arch_with(macros, x.cache_bytes, x.threads) == x
        )
        name = " + ".join([family, *self.arch.features])
        return Machine(arch=x.name, name=name, cores=x.threads, memory=x.cache_bytes)

    @property
    def precisions(self) -> tuple[str, ...]:
        return ("fp32", "tf32", WINOGRAD, *("bf16",) * self.arch.has_bf16)

    @property
    def cost_model(self) -> CostModel:
        return cost_model_of(self.arch)

    def cost_model_for(self, operands: DataType) -> CostModel:
        """With the GEMM rate of `operands`, where the precision lets them be multiplied as they are."""
        return cost_model_of(self.arch, operands)

    def prepack(
        self, kernel: GemmKernel, layouts: dict[Tensor, TensorLayout], weights: dict[Tensor, Weight]
    ) -> GemmKernel:
        return CpuPacker(layouts, weights, self.arch).pack(kernel)

    def generator(
        self, kernel: kernels.Kernel, layouts: Mapping[Tensor, TensorLayout]
    ) -> Generator[Any, Any]:
        if isinstance(kernel, GemmKernel):
            return (GemmReduceTemplate if kernel.groups else gemm_template)(kernel, layouts, self.arch)
        return _TEMPLATES[type(kernel)](kernel, layouts, self.arch)

    def compile_all(self, sources: Sequence[str]) -> list[CompiledKernel | CompileError]:
        return compile_kernels(sources, self.arch)
