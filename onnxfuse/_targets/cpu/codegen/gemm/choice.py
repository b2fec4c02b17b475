"""Chooses among the GEMM templates."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from onnxfuse._codegen.generator import Schedule, TensorLayout
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._plan_ir.launches import Variant
from onnxfuse._targets.cpu.arch import CpuArch
from onnxfuse._targets.cpu.codegen.gemm.gemv import has_few_rows
from onnxfuse._targets.cpu.codegen.gemm.int8_blocks import Int8BlocksTemplate
from onnxfuse._targets.cpu.codegen.gemm.patches import PatchTemplate
from onnxfuse._targets.cpu.codegen.gemm.subnormals import ScaledWeightsTemplate, has_scaled_weights
from onnxfuse._targets.cpu.codegen.gemm.template import GemmTemplate, multiplies_pairs
from onnxfuse._targets.cpu.codegen.gemm.winograd import WinogradTemplate
from onnxfuse._targets.cpu.codegen.template import Template

# A patch's rows are all that reuse a panel of B. With a wide N, packing costs little beside fetching B.
_MIN_LINE, _MIN_LINE_WITH_WIDE_N, _WIDE_N = 48, 128, 128


class EitherTemplate(Template[GemmKernel, tuple[bool, Any]]):
    """`special` at the sizes that it `suits`, and otherwise `usual`."""

    def __init__(
        self, usual: Template[GemmKernel, Any], special: GemmTemplate, suits: Callable[[SizeGuards], bool]
    ) -> None:
        super().__init__(usual.kernel, usual.layouts, usual.arch)
        self._templates, self._suits = (usual, special), suits

    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> tuple[bool, Any]:
        is_special = self._suits(sizes)
        return is_special, self._templates[is_special].select(sizes)

    def generate(self, key: tuple[bool, Any]) -> Variant:
        template = self._templates[key[0]]
        template.temporaries, template.operands = self.temporaries, self.operands
        return template.generate(key[1])


def gemm_template(
    kernel: GemmKernel, layouts: Mapping[Tensor, TensorLayout], arch: CpuArch
) -> Template[GemmKernel, Any]:
    in_float32 = replace(kernel, precision="fp32")
    if kernel.a_block:
        return Int8BlocksTemplate(in_float32, layouts, arch)
    if has_scaled_weights(kernel):
        return ScaledWeightsTemplate(kernel, layouts, arch)
    if kernel.winograd_b:
        return WinogradTemplate(kernel, layouts, arch)
    plain, patches = GemmTemplate(kernel, layouts, arch), PatchTemplate.of(kernel, layouts, arch)
    if patches:
        return EitherTemplate(plain, patches, partial(_has_long_lines, kernel)) if kernel.m[1:] else patches
    if multiplies_pairs(kernel) and not plain.has_packed_b:
        # A few rows cannot pay for rounding B.
        return EitherTemplate(plain, GemmTemplate(in_float32, layouts, arch), partial(has_few_rows, kernel))
    return plain


def _has_long_lines(kernel: GemmKernel, sizes: SizeGuards) -> bool:
    is_wide = not sizes.at_most(sum(extent_of(part.n) for part in kernel.parts), _WIDE_N)
    return sizes.at_least(kernel.m[-1].extent, _MIN_LINE_WITH_WIDE_N if is_wide else _MIN_LINE)
