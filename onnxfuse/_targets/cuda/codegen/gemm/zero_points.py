"""The hooks that give the matmul template the zero points of its codes."""

from onnxfuse._ir.scalar import Scalar
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel, GemmPart
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, flag, hook
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, declare_sizes, returning
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame, by_sibling


def sums_to_find(kernel: GemmKernel) -> tuple[bool, bool]:
    """Whether the main loop must add up the rows of the left operand, and the columns of the right."""
    return kernel.has_b_zeros, kernel.a_zero is not None and kernel.b_sums is None


def zero_point_lines(builder: KernelBuilder, kernel: GemmKernel) -> list[str]:
    """Defines `zeros` for sums of the type `Warp`."""
    if kernel.a_zero is None and not kernel.has_b_zeros:
        return ["const NoZeroPoints zeros;"]

    def value(frame: Frame, scalar: Scalar | None) -> list[str]:
        return ["return 0;"] if scalar is None else returning(ExprEmitter(builder, frame.coordinates), scalar)

    def right_zero(part: GemmPart, turn: int) -> list[str]:
        return value(Frame(kernel, part.n, "own"), part.zeros[turn])

    frame, sums = Frame(kernel, kernel.n), ", ".join(map(flag, sums_to_find(kernel)))
    right_zeros = by_sibling(kernel, 1, right_zero) if kernel.has_b_zeros else value(frame, None)
    return [
        *declare_sizes(builder, {"depth": extent_of(kernel.k)}),
        *hook("left_zero", "Index batch, Index row", value(frame, kernel.a_zero), "i32"),
        *hook("right_zero", "Index batch, Index column", right_zeros, "i32"),
        *hook("column_sum", "Index batch, Index column", value(frame, kernel.b_sums), "i32"),
        f"const auto zeros = zero_points<Warp, {sums}>(",
        "    depth, left_zero, right_zero, column_sum);",
    ]
