"""Instantiates tiled.cuh, for the mainloops that stage A and B in shared memory."""

from typing import Any

from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._targets.cuda.arch import Family
from onnxfuse._targets.cuda.arithmetic import Math
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass
from onnxfuse._targets.cuda.codegen.emitter import declare_sizes
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame
from onnxfuse._targets.cuda.codegen.gemm.mainloop.interface import (
    MainloopCode,
    has_constant_b,
    split_k_arguments,
)
from onnxfuse._targets.cuda.codegen.gemm.operands import OperandTile
from onnxfuse._targets.cuda.codegen.gemm.problem import GemmConfig
from onnxfuse._targets.cuda.codegen.gemm.zero_points import zero_point_lines
from onnxfuse._targets.cuda.codegen.mma.operands import math_words
from onnxfuse._targets.cuda.codegen.template import Template


class TiledGemm:
    def __init__(self, template: Template[GemmKernel, Any], size_class: SizeClass) -> None:
        self.kernel, self.arch, self.fastest_math = template.kernel, template.arch, template.fastest_math
        self._frame = Frame(self.kernel, self.kernel.n)
        self.tile_k = self._frame.tile_k
        self.a, self.b = OperandTile(template, size_class, "a"), OperandTile(template, size_class, "b")

    def include_headers(self, builder: KernelBuilder) -> None:
        builder.include("gemm/mainloop/sm80_mma", "gemm/mainloop/tiled")  # the first has the thread loader
        if self.fastest_math is Math.BYTE:
            builder.include("gemm/zero_points")

    def prefetches_b(self, builder: KernelBuilder) -> bool:
        """Whether B's first k-tiles are loaded before the wait for the previous kernel."""
        return self.arch.allows(Family.DEPENDENT_LAUNCH) and has_constant_b(builder, self.kernel)

    def loaders(
        self, builder: KernelBuilder, rows: int, columns: int, threads: int, *, tma: bool
    ) -> list[str]:
        """Defines `k_tiles` and the loaders. With `tma`, TMA loads each operand that has a tensor map."""
        lines = declare_sizes(builder, {"k_tiles": self._frame.k_tile.extent})
        for operand, extent in ((self.a, rows), (self.b, columns)):
            lines += operand.lines(builder, extent, threads, by_tma=tma and bool(operand.tensor_map))
        return lines

    def emit(self, builder: KernelBuilder, config: GemmConfig, mainloop: str, *, tma: bool) -> MainloopCode:
        """`mainloop` is the C++ type."""
        split_k = split_k_arguments(builder, self.kernel)
        loaders = self.loaders(builder, config.tile_m, config.tile_n, config.threads, tma=tma)
        math = config.math(self.fastest_math)
        run = [
            f"using Warp = WarpMma<{math.cuda}, TileA, TileB, {config.warp_shape}>;",
            f"using Mainloop = {mainloop};",
            *zero_point_lines(builder, self.kernel),
            *tiled_gemm_lines(config, split_k, "loader_a, loader_b"),
        ]
        return MainloopCode(loaders=loaders, run=run)

    def words(self, config: GemmConfig) -> list[str]:
        return [
            f"{config.tile_m}x{config.tile_n}x{self.tile_k} tiles",
            f"{config.stages} stages",
            math_words(config.math(self.fastest_math), self.kernel.dtype),
        ]


def tiled_gemm_lines(config: GemmConfig, split_k: str, loaders: str) -> list[str]:
    """Runs the GEMM, once `Warp`, `Mainloop` and `zeros` are defined."""
    shape = f"{config.tile_m}, {config.tile_n}, {config.warps_m}, {config.warps_n}"
    return [
        f"TiledGemm<Warp, Mainloop, Output, {shape}>::run(",
        f"    M, N, k_tiles, {split_k}, {loaders}, zeros, finish);",
    ]
