"""A GEMM whose B is quantized in blocks along K, and whose A may be too. Each block is a sum of integers.

sum(sa a * sb (b - zb)) = sa sb (sum(a b) - zb sum(a))
"""

from onnx_ir import DataType

from onnxfuse._codegen.text import braced
from onnxfuse._ir.scalar import Read, Scalar
from onnxfuse._lowering.gemm.block_quantized import Dequantization, dequantization_of
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel, GemmPart
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.expression import Variable, evaluate, substitute
from onnxfuse._targets.cpu.arch import PACK_LD
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder, header
from onnxfuse._targets.cpu.codegen.emitter import ExprEmitter, Frame
from onnxfuse._targets.cpu.codegen.gemm.blocking import KC_UNIT
from onnxfuse._targets.cpu.codegen.gemm.packing import pack_panel
from onnxfuse._targets.cpu.codegen.gemm.template import GemmTemplate

_SCALE_TYPES = {
    DataType.FLOAT: "SCALES_F32",
    DataType.FLOAT16: "SCALES_F16",
    DataType.BFLOAT16: "SCALES_BF16",
}


def suits_int8_blocks(kernel: GemmKernel) -> bool:
    found = [dequantization_of(b) for part in kernel.parts for b in part.b_operands]
    is_alike = all(found) and len({x.bits for x in found if x}) == 1
    return kernel.a_block != 0 and kernel.acc_dtype == DataType.FLOAT and is_alike


class Int8BlocksTemplate(GemmTemplate):
    """B's codes are prepacked, with four bytes of a column to a word."""

    _A_COST = 400  # each task rounds its own rows, and B streams several times as fast as floats do

    @cached_property
    def _bits(self) -> int:
        return self._dequantization(self.kernel.parts[0].b_operands[0]).bits

    def _dequantization(self, b: Scalar) -> Dequantization:
        found = dequantization_of(b)
        assert found
        return found

    @cached_property
    def _lda(self) -> int:
        return 0

    @property
    def _kc_unit(self) -> int:
        return max(KC_UNIT, self.kernel.a_block)

    @property
    def _packed_lda(self) -> int:
        return PACK_LD

    def _is_packed(self, b: Scalar) -> bool:
        return True

    def _constants(self) -> dict[str, int | str]:
        return super()._constants() | {
            "GEMM_TYPE": f"GEMM_BLOCKS{self._bits}",
            "K_PER_PREFETCH": 32 // self._bits,
            "BLOCK_LENGTH": self.kernel.a_block,
        }

    def _helpers(self) -> list[str]:
        return [header("gemm/int8_blocks.h")]

    def _pack_a(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        rounding = "for (Index row = 0; row < m1 - m0; ++row) quantize_row(packed + row * PACK_LD, k1 - k0);"
        return [*super()._pack_a(builder, frame), rounding]

    def _b_panel(self, builder: KernelBuilder, frame: Frame, part: GemmPart, b: Scalar) -> list[str]:
        return self._packed_panel(builder, frame, part, self._dequantization(b).byte, 32 // self._bits)

    def _adjust_args(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        length = self.kernel.a_block
        block = Variable("block", evaluate(extent_of(self.kernel.k), {}) // length)
        frame = frame.at(block.expr * length, self.kernel.k)

        def by_block(part: GemmPart, field: str, x: Scalar, end: str) -> list[str]:
            """Points `field` at NR values of `x` for each block."""
            blocks, columns = ((block,), "first", end), (part.n, "n0", "n1")
            packing = pack_panel(builder, frame, x, DataType.FLOAT, blocks, columns, may_transpose=False)
            return braced("", ["f32* const packed = scratch;", f"args->{field} = packed;", *packing])

        def parameters(part: GemmPart, b: Scalar) -> list[str]:
            found = self._dequantization(b)
            is_shared = found.zero.variables.isdisjoint(self.kernel.k)
            in_place = self._scales_in_place(builder, frame, part, block, found.scale)
            return [
                *(in_place or by_block(part, "scales", found.scale, "end")),
                "scratch += NR * PACK_LD / 2;",
                *by_block(part, "zeros", found.zero, "first + 1" if is_shared else "end"),
                f"args->zeros_ld = {0 if is_shared else 'NR'};",
                "return;",
            ]

        return [
            "const Index first = k0 / BLOCK_LENGTH, end = k1 / BLOCK_LENGTH;",
            "args->k = end - first, args->block_length = BLOCK_LENGTH;",
            *self._by_operand(builder, parameters),
        ]

    def _scales_in_place(
        self, builder: KernelBuilder, frame: Frame, part: GemmPart, block: Variable, x: Scalar
    ) -> list[str]:
        """No lines, unless NR scales are stored for each block."""
        nr = self.tile.nr
        panel, column = Variable("part_panel", (extent_of(part.n) + nr - 1) // nr), Variable("column", nr)
        if not isinstance(x, Read) or not (scale_type := _SCALE_TYPES.get(self.layouts[x.tensor].dtype)):
            return []
        emitter = ExprEmitter(builder, frame.at(panel.expr * nr + column.expr, part.n))
        offset = emitter.offset(x.tensor, x.index)
        start = substitute(offset, {block: 0, column: 0})
        if offset - start != block.expr * nr + column.expr:
            return []
        found = [
            f"args->scales = {builder.input(x.tensor)} + ({emitter.index(start)}) + first * NR;",
            f"args->scale_type = {scale_type};",
        ]
        return braced("", ["const Index part_panel = n0 / NR;", *emitter.lines(), *found])
