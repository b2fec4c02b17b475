"""The matmul's three main loops: which of them can take a product's operands, and the code that runs each."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from onnxfuse._codegen.launch import GlobalScratch
from onnxfuse._ir.dtypes import HALVES, byte_size
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass, flag
from onnxfuse._targets.cuda.codegen.emitter import declare_sizes
from onnxfuse._targets.cuda.codegen.gemm.config import GemmConfig
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame
from onnxfuse._targets.cuda.codegen.gemm.operands import OperandTile
from onnxfuse._targets.cuda.codegen.gemm.zero_points import sums_to_find, zero_point_lines
from onnxfuse._targets.cuda.codegen.mma.operands import math_in_loop
from onnxfuse._targets.cuda.codegen.mma.wgmma import instruction_lines
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.template import VECTOR_BYTES, Template

_LANES_PER_COLUMN = 4


class LoopCode(NamedTuple):
    """`running` comes after `Results` and `finish` are defined."""

    hooks: list[str]
    running: list[str]
    headers: list[str]
    prelude: Sequence[str] = ()


class ThinOperands(NamedTuple):
    left: OperandTile
    right: OperandTile
    terms: int  # in one slab
    math: str


class MainLoops:
    def __init__(self, template: Template[GemmKernel], size_class: SizeClass) -> None:
        self._template, self._size_class, self._kernel = template, size_class, template.kernel
        self._frame = Frame(self._kernel, self._kernel.n)
        self.terms = self._frame.terms
        depth = extent_of(self._kernel.k)
        self.used_terms = min(depth, self.terms) if isinstance(depth, int) else self.terms
        self.left, self.right = (OperandTile(template, size_class, side) for side in ("left", "right"))

    @cached_property
    def takes_wgmma(self) -> bool:
        """Its right operand must be in shared memory as the tensor cores want it."""
        kernel, math, right = self._kernel, self._template.math, self.right
        if not self._template.arch.has_wgmma or math in ("Exact", "Split") or any(sums_to_find(kernel)):
            return False
        return bool(right.boxes) or kernel.dtype in HALVES or self._is_ready(right)

    @cached_property
    def thin(self) -> ThinOperands | None:
        """Each lane must be able to read 16 bytes of a column's terms at once."""
        kernel, math = self._kernel, math_in_loop(self._template.math, "thin")
        has_zeros = kernel.a_zero is not None or kernel.has_b_zeros
        if has_zeros or not self.right.along_depth or byte_size(kernel.acc_dtype) != 4:
            return None
        width = max(8 * VECTOR_BYTES // self.right.stored_bits, VECTOR_BYTES // byte_size(kernel.dtype))
        terms = _LANES_PER_COLUMN * width
        left = OperandTile(self._template, self._size_class, "left", terms, along_depth=True)
        right = OperandTile(self._template, self._size_class, "right", terms, width, along_depth=True)
        # Rounding each computed term would cost more than multiplying it exactly.
        math = "Exact" if math == "Tf32" and not right.is_copied else math
        return ThinOperands(left, right, terms, math) if right.width == width else None

    def write(self, builder: KernelBuilder, tiling: GemmConfig) -> LoopCode:
        total = TYPES[self._kernel.acc_dtype]
        joining = f"{builder.workspace('partials', total)}, {builder.shared(GlobalScratch.COUNTERS)}"
        return (self._thin if tiling.loop == "thin" else self._tiled)(builder, tiling, joining)

    def _is_ready(self, operand: OperandTile) -> bool:
        return operand.along_depth and (operand.is_rounded or self._template.math != "Tf32")

    def _tiled(self, builder: KernelBuilder, tiling: GemmConfig, joining: str) -> LoopCode:
        kernel, is_wgmma = self._kernel, tiling.loop == "wgmma"
        math = math_in_loop(self._template.math, tiling.loop)
        hooks = declare_sizes(builder, {"slabs": self._frame.slab.extent})
        for operand, extent in ((self.left, tiling.tile_m), (self.right, tiling.tile_n)):
            hooks += operand.lines(builder, extent, tiling.threads, by_tma=is_wgmma and bool(operand.boxes))
        headers, prelude = ["gemm/mainloop/sm80_mma", *["gemm/zero_points"] * (math == "Codes")], []
        loop = f"WarpLoop<Math::{math}, Left, Right, Warp, {tiling.stages}, {self.used_terms}>"
        if is_wgmma:
            in_registers = not (self.left.boxes or self._is_ready(self.left))
            along_depth = bool(self.right.boxes) or self.right.along_depth
            prelude = instruction_lines(
                "Wgmma", tiling.tile_n, kernel.dtype, kernel.b_dtype, in_registers, along_depth
            )
            mbarriers = tiling.tile_bytes(byte_size(kernel.acc_dtype))
            loop = f"GroupLoop<Wgmma, Left, Right, {tiling.stages}, {flag(in_registers)}, {mbarriers}>"
            headers += ["mma/wgmma", "gemm/mainloop/sm90_wgmma"]
        warp = f"{tiling.tile_m // tiling.warps_m}, {tiling.tile_n // tiling.warps_n}"
        shape = f"{tiling.tile_m}, {tiling.tile_n}, {tiling.warps_m}, {tiling.warps_n}"
        running = [
            f"using Warp = WarpProduct<Math::{math}, Left, Right, {warp}>;",
            f"using Loop = {loop};",
            *zero_point_lines(builder, kernel),
            f"Matmul<Warp, Loop, Results, {shape}>::run(",
            f"    rows, columns, slabs, {joining}, left, right, zeros, finish);",
        ]
        return LoopCode(hooks, running, headers, prelude)

    def _thin(self, builder: KernelBuilder, tiling: GemmConfig, joining: str) -> LoopCode:
        assert self.thin
        kernel, (left, right, _, math) = self._kernel, self.thin
        hooks = declare_sizes(builder, {"depth": extent_of(kernel.k)})
        hooks += (line for side in (left, right) for line in side.register_lines(builder, math == "Tf32"))
        types = f"{TYPES[kernel.dtype]}, {TYPES[kernel.b_dtype]}"
        shape = f"{tiling.tile_m}, {tiling.tile_n}, {tiling.warps_m}, {right.width}, {left.width}"
        running = [
            f"ThinMatmul<Math::{math}, {types}, Results, {shape}>::run(",
            f"    rows, columns, depth, {joining}, load_left, load_right, finish);",
        ]
        return LoopCode(hooks, running, ["gemm/mainloop/gemv"])
