"""Instantiates the mma.sync mainloop on int8 codes, where A and B are both dequantized in blocks along K."""

from dataclasses import replace
from typing import Any

from onnx_ir import DataType

from onnxfuse._ir.scalar import Apply, Read, Scalar
from onnxfuse._lowering.gemm.block_quantized import dequantization_of
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import extent_of, flat_index
from onnxfuse._symbolic.expression import variables_of
from onnxfuse._targets.cuda.arithmetic import INT8_MMA_K, Math
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass, functor
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, declare_sizes, returning
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame
from onnxfuse._targets.cuda.codegen.gemm.mainloop.interface import MainloopCode, split_k_arguments
from onnxfuse._targets.cuda.codegen.gemm.mainloop.tiled import TiledGemm, tiled_gemm_lines
from onnxfuse._targets.cuda.codegen.gemm.problem import GemmConfig
from onnxfuse._targets.cuda.codegen.template import Template


class MainloopInt8Blocks:
    def __init__(self, kernel: GemmKernel, codes: TiledGemm, a_scale: Scalar, b_scale: Scalar) -> None:
        """`codes` is `kernel` with its operands' codes in their place."""
        self._kernel, self._codes, self._scales = kernel, codes, (a_scale, b_scale)

    def emit(self, builder: KernelBuilder, config: GemmConfig) -> MainloopCode:
        codes, kernel = self._codes, self._codes.kernel
        codes.include_headers(builder)
        builder.include("gemm/mainloop/int8_blocks")
        loaders = codes.loaders(builder, config.tile_m, config.tile_n, config.threads, tma=False)
        loaders += declare_sizes(builder, {"K": extent_of(kernel.k)})
        for side, line, scale in zip("ab", ("row", "column"), self._scales, strict=True):
            lines = returning(ExprEmitter(builder, Frame(kernel, kernel.n).coordinates), scale)
            made = f"scaled_loader<Tile{side.upper()}, {config.threads}>(loader_{side}, scale_{side}, K)"
            loaders += functor(
                f"scale_{side}", f"Index batch, Index {line}, Index k_tile, Index k", lines, "float"
            )
            loaders += [f"const auto scaled_{side} = {made};"]
        tiles, settings = "ScaledTile<TileA>, ScaledTile<TileB>", f"{config.stages}, {codes.tile_k}, false"
        run = [
            f"using Warp = ScaledWarpMma<TileA, TileB, {config.warp_shape}>;",
            f"using Mainloop = MainloopSm80<{Math.BYTE.cuda}, {tiles}, Warp, {settings}>;",
            "const NoZeroPoints zeros;",
            *tiled_gemm_lines(config, split_k_arguments(builder, self._kernel), "scaled_a, scaled_b"),
        ]
        return MainloopCode(loaders=loaders, run=run)

    def words(self, config: GemmConfig) -> list[str]:
        return [*self._codes.words(config), f"scaled in blocks of {self._codes.kernel.a_block}"]


def int8_blocks_mainloop(
    template: Template[GemmKernel, Any], size_class: SizeClass
) -> MainloopInt8Blocks | None:
    kernel = template.kernel
    found = dequantization_of(kernel.b) if kernel.b is not None and kernel.a_block >= INT8_MMA_K else None
    if not found or not (b := found.centered) or kernel.dtype != DataType.FLOAT:
        return None
    match kernel.a:
        case Apply(
            function="mul",
            operands=(Apply(function="cast", operands=(Read(dtype=DataType.INT8) as a,)), Read() as a_scale),
        ) if _is_per_block(a_scale, kernel):
            parts = (replace(kernel.parts[0], b_operands=(b,)),) if kernel.is_single else kernel.parts
            codes = replace(kernel, dtype=DataType.INT8, a=a, parts=parts, fused_b=b)
            tiled = TiledGemm(Template(codes, template.layouts, template.arch), size_class)
            return MainloopInt8Blocks(kernel, tiled, a_scale, found.scale)
    return None


def _is_per_block(scale: Read, kernel: GemmKernel) -> bool:
    block = flat_index(kernel.k) // kernel.a_block
    return variables_of(*scale.guard, *(x for x in scale.index if x != block)).isdisjoint(kernel.k)
