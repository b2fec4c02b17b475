"""Instantiates Hopper's persistent GEMM, and its warp-specialized mainloop."""

from typing import Any

from onnx_ir import DataType

from onnxfuse._ir.dtypes import byte_size
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._targets.cuda.arithmetic import Math
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass, flag, functor
from onnxfuse._targets.cuda.codegen.emitter import declare_sizes
from onnxfuse._targets.cuda.codegen.gemm.epilogue.elementwise import Epilogues
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame
from onnxfuse._targets.cuda.codegen.gemm.mainloop.interface import (
    MainloopCode,
    prefetch_lines,
    split_k_arguments,
)
from onnxfuse._targets.cuda.codegen.gemm.mainloop.sm90_wgmma import MainloopSm90
from onnxfuse._targets.cuda.codegen.gemm.mainloop.tiled import TiledGemm
from onnxfuse._targets.cuda.codegen.gemm.operands import OperandTile
from onnxfuse._targets.cuda.codegen.gemm.problem import WARPGROUP_THREADS, GemmConfig, Mainloop
from onnxfuse._targets.cuda.codegen.gemm.zero_points import zero_point_lines
from onnxfuse._targets.cuda.codegen.mma.wgmma import wgmma_instruction
from onnxfuse._targets.cuda.codegen.template import Template

# Of an epilogue. These take 64 KiB, which leaves the instruction cache room for the rest.
_MAX_UNROLLED_INSTRUCTIONS = 4096


class MainloopPersistent:
    def __init__(
        self,
        template: Template[GemmKernel, Any],
        size_class: SizeClass,
        tiled: TiledGemm,
        sm90: MainloopSm90,
        epilogues: Epilogues,
    ) -> None:
        self._epilogues = epilogues
        self._template, self._size_class, self._tiled, self._sm90 = template, size_class, tiled, sm90

    @property
    def is_computed(self) -> tuple[bool, bool]:
        """Whether A and B may pass through the producer's registers. Of several B operands, any one may."""
        tiled = self._tiled
        return not tiled.a.is_copied, not tiled.b.is_copied or tiled.kernel.b is None

    def emit(self, builder: KernelBuilder, config: GemmConfig) -> MainloopCode:
        tiled, kernel = self._tiled, self._tiled.kernel
        self._sm90.include_headers(builder)
        builder.include(
            "gemm/epilogue/tma_store", "gemm/mainloop/persistent", "gemm/mainloop/sm90_specialized"
        )
        math, prelude = config.math(tiled.fastest_math), self._sm90.instruction(config)
        corrections, repair = "void", ["const NoRepair repair;"]
        if math is Math.SPLIT_TF32:
            corrections, repair = "Corrections", self._fma_fallback(builder)
            prelude += wgmma_instruction(
                corrections,
                config.tile_n,
                DataType.BFLOAT16,
                DataType.BFLOAT16,
                in_registers=True,
                b_k_major=True,
            )
        loaders = [
            *declare_sizes(builder, {"batch_count": extent_of(kernel.batch)}),
            *tiled.loaders(
                builder, config.tile_m, config.tile_n // config.cluster, WARPGROUP_THREADS, tma=True
            ),
        ]
        offset = config.staging_bytes(byte_size(kernel.acc_dtype), reduces=kernel.reduces)
        flags = f"{flag(self._sm90.a_in_registers)}, {flag(any(self.is_computed))}"
        settings = f"{config.stages}, {config.cluster}, {flags}, {offset}"
        shape = f"{config.tile_m}, {config.tile_n}, {config.threads}"
        unrolled = len(kernel.parts) * config.acc_per_thread * self._epilogues.instructions
        unrolls = unrolled <= _MAX_UNROLLED_INSTRUCTIONS
        run = [
            f"using Warp = WarpMma<{math.cuda}, TileA, TileB, 16, {config.tile_n}>;",
            "constexpr u32 TMA_BYTES =",
            f"    decltype(loader_a)::TMA_BYTES + decltype(loader_b)::TMA_BYTES * {config.cluster};",
            f"using Mainloop = SpecializedMainloop<{math.cuda}, Wgmma, {corrections}, TileA, TileB,",
            f"    TMA_BYTES, {settings}, {flag(tiled.prefetches_b(builder))}>;",
            *zero_point_lines(builder, kernel),
            *repair,
            *functor("prefetch", "Index batch, Index row, Index column", self._epilogue_prefetch(builder)),
            f"PersistentGemm<Warp, Mainloop, Output, {shape}, {flag(unrolls)}>::run(",
            f"    batch_count, M, N, k_tiles, {split_k_arguments(builder, kernel)},",
            "    loader_a, loader_b, zeros, repair, prefetch, finish);",
        ]
        return MainloopCode(loaders=loaders, run=run, prelude=prelude)

    def words(self, config: GemmConfig) -> list[str]:
        consumers = "ping-pong" if config.mainloop is Mainloop.PING_PONG else "cooperative"
        clusters = [f"clusters of {config.cluster} with multicast"] if config.cluster > 1 else []
        return [*self._sm90.words(config), f"persistent with {consumers} consumers", *clusters]

    def _epilogue_prefetch(self, builder: KernelBuilder) -> list[str]:
        """Of the row-major operands that have an element for each result."""
        template, kernel = self._template, self._tiled.kernel
        if not (kernel.is_single and kernel.m and kernel.n):
            return []
        reads = [
            x
            for x in template.reads_in(kernel.epilogue_work(0).scalars)
            if not (x.guard or x.dependencies)
            and kernel.m[-1] in x.variables
            and template.has_unit_stride(self._size_class, x, kernel.n[-1])
        ]
        return prefetch_lines(builder, Frame(kernel, kernel.n), reads)

    def _fma_fallback(self, builder: KernelBuilder) -> list[str]:
        """Defines `repair`."""
        a = OperandTile(self._template, self._size_class, "a", k_major=True)
        b = OperandTile(self._template, self._size_class, "b", k_major=True)
        return [
            *a.register_lines(builder, to_tf32=False),
            *b.register_lines(builder, to_tf32=False),
            f"const auto repair = fma_fallback<{self._tiled.tile_k}, {a.width}, {b.width}>(load_a, load_b);",
        ]
