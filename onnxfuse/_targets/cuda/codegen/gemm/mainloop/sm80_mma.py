"""Instantiates the multistage mma.sync mainloop, which takes any operands on any architecture."""

from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, flag
from onnxfuse._targets.cuda.codegen.gemm.mainloop.interface import MainloopCode
from onnxfuse._targets.cuda.codegen.gemm.mainloop.tiled import TiledGemm
from onnxfuse._targets.cuda.codegen.gemm.problem import GemmConfig


class MainloopSm80:
    def __init__(self, tiled: TiledGemm) -> None:
        self._tiled, k = tiled, extent_of(tiled.kernel.k)
        self.used_k = min(k, tiled.tile_k) if isinstance(k, int) else tiled.tile_k  # SIMT skips the padding

    def emit(self, builder: KernelBuilder, config: GemmConfig) -> MainloopCode:
        self._tiled.include_headers(builder)
        math = config.math(self._tiled.fastest_math)
        settings = f"{config.stages}, {self.used_k}, {flag(self._tiled.prefetches_b(builder))}"
        mainloop = f"MainloopSm80<{math.cuda}, TileA, TileB, Warp, {settings}>"
        return self._tiled.emit(builder, config, mainloop, tma=False)

    def words(self, config: GemmConfig) -> list[str]:
        return self._tiled.words(config)
