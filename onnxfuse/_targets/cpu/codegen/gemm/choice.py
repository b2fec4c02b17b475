"""Chooses among the GEMM templates."""

from collections.abc import Mapping
from typing import Any

from onnxfuse._codegen.generator import Schedule, TensorLayout
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._plan_ir.launches import Variant
from onnxfuse._targets.cpu.arch import CpuArch
from onnxfuse._targets.cpu.codegen.gemm.int8_blocks import Int8BlocksTemplate
from onnxfuse._targets.cpu.codegen.gemm.patches import PatchTemplate
from onnxfuse._targets.cpu.codegen.gemm.subnormals import ScaledWeightsTemplate, has_scaled_weights
from onnxfuse._targets.cpu.codegen.gemm.template import GemmKey, GemmTemplate
from onnxfuse._targets.cpu.codegen.gemm.winograd import WinogradTemplate
from onnxfuse._targets.cpu.codegen.template import Template

# A patch's rows are all that reuse a panel of B. With a wide N, packing costs little beside fetching B.
_MIN_LINE, _MIN_LINE_WITH_WIDE_N, _WIDE_N = 48, 128, 128


class ConvolutionTemplate(Template[GemmKernel, tuple[bool, GemmKey]]):
    """Patches for long lines, and im2col for short ones."""

    def __init__(self, im2col: GemmTemplate, patches: PatchTemplate) -> None:
        super().__init__(im2col.kernel, im2col.layouts, im2col.arch)
        self._templates = im2col, patches

    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> tuple[bool, GemmKey]:
        is_wide = not sizes.at_most(sum(extent_of(part.n) for part in self.kernel.parts), _WIDE_N)
        is_long = sizes.at_least(self.kernel.m[-1].extent, _MIN_LINE_WITH_WIDE_N if is_wide else _MIN_LINE)
        return is_long, self._templates[is_long].select(sizes)

    def generate(self, key: tuple[bool, GemmKey]) -> Variant:
        template = self._templates[key[0]]
        template.temporaries, template.operands = self.temporaries, self.operands
        return template.generate(key[1])


def gemm_template(
    kernel: GemmKernel, layouts: Mapping[Tensor, TensorLayout], arch: CpuArch
) -> Template[GemmKernel, Any]:
    if kernel.a_block:
        return Int8BlocksTemplate(kernel, layouts, arch)
    if has_scaled_weights(kernel):
        return ScaledWeightsTemplate(kernel, layouts, arch)
    if kernel.winograd_b:
        return WinogradTemplate(kernel, layouts, arch)
    plain, patches = GemmTemplate(kernel, layouts, arch), PatchTemplate.of(kernel, layouts, arch)
    if patches is None:
        return plain
    return ConvolutionTemplate(plain, patches) if len(kernel.m) > 1 else patches
