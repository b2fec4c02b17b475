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
        """B must be usable straight from shared memory. Only half types may be N-major there."""
        tiled, kernel = self._tiled, self._tiled.kernel
        if not tiled.arch.has_wgmma or tiled.fastest_math.unsplit is Math.SIMT:
            return False
        return not any(needed_operand_sums(kernel)) and (kernel.dtype in HALVES or self._is_ready(tiled.b))

    def emit(self, builder: KernelBuilder, config: GemmConfig) -> MainloopCode:
        tiled, kernel = self._tiled, self._tiled.kernel
        tiled.include_headers(builder)
        builder.include("mma/wgmma", "gemm/mainloop/sm90_wgmma")
        in_registers, b_k_major = not self._is_ready(tiled.a), bool(tiled.b.tensor_map) or tiled.b.k_major
        prelude = wgmma_instruction(
            "Wgmma", config.tile_n, kernel.dtype, kernel.b_dtype, in_registers, b_k_major
        )
        mbarriers = config.tile_bytes(byte_size(kernel.acc_dtype))
        mainloop = f"MainloopSm90<Wgmma, TileA, TileB, {config.stages}, {flag(in_registers)}, {mbarriers}>"
        return tiled.emit(builder, config, mainloop, tma=True)._replace(prelude=prelude)

    def words(self, config: GemmConfig) -> list[str]:
        uses_tma = self._tiled.a.tensor_map or self._tiled.b.tensor_map
        return [*self._tiled.words(config), "wgmma fed by TMA" if uses_tma else "wgmma"]

    def _is_ready(self, operand: OperandTile) -> bool:
        """Whether its tile is K-major and, for tf32, already rounded. TMA sees to both."""
        if operand.tensor_map:
            return True
        return operand.k_major and (operand.is_rounded or self._tiled.fastest_math is not Math.TF32)
