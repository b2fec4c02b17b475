"""Instantiates the GEMV mainloop, which streams B through registers for a small M."""

from dataclasses import dataclass
from typing import Any

from onnxfuse._ir.dtypes import byte_size
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._targets.cuda.arch import Family
from onnxfuse._targets.cuda.arithmetic import Math
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass, functor
from onnxfuse._targets.cuda.codegen.emitter import declare_sizes
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame
from onnxfuse._targets.cuda.codegen.gemm.mainloop.interface import (
    MainloopCode,
    has_constant_b,
    prefetch_lines,
    split_k_arguments,
)
from onnxfuse._targets.cuda.codegen.gemm.operands import OperandTile
from onnxfuse._targets.cuda.codegen.gemm.problem import GemmConfig
from onnxfuse._targets.cuda.codegen.mma.operands import leading_read, math_words
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.template import VECTOR_BYTES, Template

_LANES_PER_COLUMN = 4


@dataclass(frozen=True, kw_only=True)
class MainloopGemv:
    kernel: GemmKernel
    a: OperandTile
    b: OperandTile
    tile_k: int
    math: Math
    is_dependent: bool

    def emit(self, builder: KernelBuilder, config: GemmConfig) -> MainloopCode:
        builder.include("gemm/mainloop/gemv")
        split_k = split_k_arguments(builder, self.kernel)
        loaders = declare_sizes(builder, {"K": extent_of(self.kernel.k)})
        for operand in (self.a, self.b):
            loaders += operand.register_lines(builder, to_tf32=self.math is Math.TF32)
        loaders += functor(
            "prefetch_b", "Index batch, Index column, Index k_tile, Index k", self._prefetch(builder)
        )
        types = f"{TYPES[self.kernel.dtype]}, {TYPES[self.kernel.b_dtype]}"
        shape = f"{config.tile_m}, {config.tile_n}, {config.warps_m}, {self.b.width}, {self.a.width}"
        run = [
            f"Gemv<{self.math.cuda}, {types}, Output, {shape}>::run(",
            f"    M, N, K, {split_k}, load_a, load_b, prefetch_b, finish);",
        ]
        return MainloopCode(loaders=loaders, run=run)

    def words(self, config: GemmConfig) -> list[str]:
        shape = f"GEMV of {config.tile_n} columns by {config.warps_m} warps"
        return [shape, math_words(self.math, self.kernel.dtype)]

    def _prefetch(self, builder: KernelBuilder) -> list[str]:
        kernel = self.kernel
        read = None if kernel.b is None else leading_read(kernel.b)
        if not self.is_dependent or read is None or read.guard or not has_constant_b(builder, kernel):
            return []
        return prefetch_lines(builder, Frame(kernel, kernel.n, tile_k=self.tile_k), [read])


def gemv_mainloop(
    template: Template[GemmKernel, Any], size_class: SizeClass, tiled_b: OperandTile
) -> MainloopGemv | None:
    """None unless each lane can load 16 bytes of a column of B at once."""
    kernel, math = template.kernel, template.fastest_math.unsplit
    has_zeros = kernel.a_zero is not None or kernel.has_b_zeros
    if has_zeros or not tiled_b.k_major or byte_size(kernel.acc_dtype) != 4:
        return None
    width = max(8 * VECTOR_BYTES // tiled_b.stored_bits, VECTOR_BYTES // byte_size(kernel.dtype))
    tile_k = _LANES_PER_COLUMN * width
    a = OperandTile(template, size_class, "a", tile_k, k_major=True)
    b = OperandTile(template, size_class, "b", tile_k, width, k_major=True)
    if math is Math.TF32 and not b.is_copied:
        math = Math.SIMT  # rounding each computed element would cost more than its FMA
    if b.width != width:
        return None
    is_dependent = template.arch.allows(Family.DEPENDENT_LAUNCH)
    return MainloopGemv(kernel=kernel, a=a, b=b, tile_k=tile_k, math=math, is_dependent=is_dependent)
