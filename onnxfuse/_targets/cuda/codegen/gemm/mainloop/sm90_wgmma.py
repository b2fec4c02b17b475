"""Instantiates Hopper's wgmma mainloop, fed by TMA where an operand has a tensor map."""

from onnxfuse._ir.dtypes import HALVES, byte_size
from onnxfuse._support.locks import cached_property
from onnxfuse._targets.cuda.arithmetic import Math
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, flag
from onnxfuse._targets.cuda.codegen.gemm.mainloop.interface import MainloopCode
from onnxfuse._targets.cuda.codegen.gemm.mainloop.tiled import TiledGemm
from onnxfuse._targets.cuda.codegen.gemm.operands import OperandTile
from onnxfuse._targets.cuda.codegen.gemm.problem import GemmConfig
from onnxfuse._targets.cuda.codegen.gemm.zero_points import needed_operand_sums
from onnxfuse._targets.cuda.codegen.mma.wgmma import wgmma_instruction


class MainloopSm90:
    def __init__(self, tiled: TiledGemm) -> None:
        self._tiled = tiled

    @cached_property
    def can_implement(self) -> bool:
        """Whether wgmma can take the operands. Only half types may be N-major in shared memory."""
        tiled, kernel = self._tiled, self._tiled.kernel
        if not tiled.arch.has_wgmma or tiled.fastest_math is Math.SIMT:
            return False
        return not any(needed_operand_sums(kernel)) and (kernel.dtype in HALVES or self._is_ready(tiled.b))

    @property
    def a_in_registers(self) -> bool:
        return self._tiled.fastest_math is Math.SPLIT_TF32 or not self._is_ready(self._tiled.a)

    def include_headers(self, builder: KernelBuilder) -> None:
        self._tiled.include_headers(builder)
        builder.include("mma/wgmma", "mma/pipeline", "gemm/mainloop/tma_loader")

    def instruction(self, config: GemmConfig) -> list[str]:
        """Defines the type `Wgmma`."""
        kernel, b = self._tiled.kernel, self._tiled.b
        b_k_major = bool(b.tensor_map) or b.k_major
        return wgmma_instruction(
            "Wgmma", config.tile_n, kernel.dtype, kernel.b_dtype, self.a_in_registers, b_k_major
        )

    def emit(self, builder: KernelBuilder, config: GemmConfig) -> MainloopCode:
        tiled = self._tiled
        self.include_headers(builder)
        builder.include("gemm/mainloop/sm90_wgmma")
        mbarriers = config.tile_bytes(byte_size(tiled.kernel.acc_dtype))
        settings = (
            f"{config.stages}, {flag(self.a_in_registers)}, {mbarriers}, {flag(tiled.prefetches_b(builder))}"
        )
        mainloop = f"MainloopSm90<Wgmma, TileA, TileB, {settings}>"
        return tiled.emit(builder, config, mainloop, tma=True)._replace(prelude=self.instruction(config))

    def words(self, config: GemmConfig) -> list[str]:
        uses_tma = self._tiled.a.tensor_map or self._tiled.b.tensor_map
        return [*self._tiled.words(config), "wgmma fed by TMA" if uses_tma else "wgmma"]

    def _is_ready(self, operand: OperandTile) -> bool:
        """Whether its tile is K-major and, for tf32, already rounded. TMA sees to both."""
        if operand.tensor_map:
            return True
        return operand.k_major and (operand.is_rounded or self._tiled.fastest_math is not Math.TF32)
