"""A product of a few rows with a computed operand, such as 4-bit weights, that is never written to memory."""

from onnx_ir import DataType

from onnxfuse._ir.scalar import Scalar, walk
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import Axes, extent_of
from onnxfuse._symbolic.expression import Variable
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder
from onnxfuse._targets.cpu.codegen.emitter import ExprEmitter, Frame, Loop, nested
from onnxfuse._targets.cpu.codegen.sweep import Sweep

_MOST_ROWS = 4
_GROUP = 16  # terms that are unrolled. Blocks of codes are no shorter, so a group has one scale.


def thin_rows(kernel: GemmKernel, rows: int) -> int:
    """How many rows such code is written for, or 0 if it does not suit."""
    depth = extent_of(kernel.k)
    suits = (
        kernel.acc_dtype == DataType.FLOAT and isinstance(depth, int) and depth > 0 and depth % _GROUP == 0
    )
    return 0 if not suits or rows > _MOST_ROWS else 1 if rows == 1 else _MOST_ROWS


def multiply_in_registers(
    builder: KernelBuilder, frame: Frame, depth: Axes, columns: Axes, right: Scalar
) -> list[str]:
    """Does for the terms from `first` to `end` what a routine does for a `tile` of `height` rows."""
    group, term = Variable("group", extent_of(depth) // _GROUP), Variable("term", _GROUP)
    frame = frame.at(group.expr * _GROUP + term.expr, depth)
    sweep = Sweep(builder, frame, columns, [x for x in walk([right]) if x.indices], "column", "left", "right")
    unrolled = Loop(term, f"UNROLLED for (Index term = 0; term < {_GROUP}; ++term)")
    emitter = ExprEmitter(builder, sweep.frame, sweep.vector, [unrolled])
    factor = f"splat_f32(rows[row][group * {_GROUP} + term - first])"
    # Two sums for each row, so that one need not wait for the other.
    emitter.add(
        f"THIN_ROWS sums[row][term % 2] = multiply_add({factor}, {emitter.value(right)}, sums[row][term % 2]);"
    )
    to = f"(f32*)tile->sums + row * PANEL + ({sweep.position} - left)"
    total = f"load_f32({to}, {sweep.count}) + (sums[row][0] + sums[row][1])"
    body = [
        "vf32 sums[THIN][2] = {0};",
        *emitter.lines(),
        f"THIN_ROWS if (row < height) store_f32({to}, {total}, {sweep.count});",
    ]
    groups = Loop(group, f"for (Index group = first / {_GROUP}; group < end / {_GROUP}; ++group)")
    return [
        "#define THIN_ROWS UNROLLED for (int row = 0; row < THIN; ++row)",
        "const f32* rows[THIN];",
        "THIN_ROWS rows[row] = (const f32*)tile->left + at_most(row, height - 1) * tile->left_pitch;",
        "if (!tile->adds) __builtin_memset(tile->sums, 0, height * PANEL * sizeof(f32));",
        *nested([groups, *sweep.loops], body),
        "return;",
    ]
