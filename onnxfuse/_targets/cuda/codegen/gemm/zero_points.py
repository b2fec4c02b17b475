"""Emits the functors that give a quantized GEMM its zero points."""

from onnxfuse._ir.scalar import Scalar
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel, GemmPart
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, flag, functor
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, declare_sizes, returning
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame, dispatch_on_column


def needed_operand_sums(kernel: GemmKernel) -> tuple[bool, bool]:
    """Whether the mainloop must compute the row sums of A, and the column sums of B."""
    return kernel.has_b_zeros, kernel.a_zero is not None and kernel.b_sums is None


def zero_point_lines(builder: KernelBuilder, kernel: GemmKernel) -> list[str]:
    """Defines `zeros`, which corrects the accumulators of a `Warp`."""
    if kernel.a_zero is None and not kernel.has_b_zeros:
        return ["const NoZeroPoints zeros;"]

    def value(frame: Frame, scalar: Scalar | None) -> list[str]:
        return ["return 0;"] if scalar is None else returning(ExprEmitter(builder, frame.coordinates), scalar)

    def b_zero(part: GemmPart, gemm: int) -> list[str]:
        return value(Frame(kernel, part.n, "part_column"), part.zeros[gemm])

    frame, flags = Frame(kernel, kernel.n), ", ".join(map(flag, needed_operand_sums(kernel)))
    b_zeros = dispatch_on_column(kernel, 1, b_zero) if kernel.has_b_zeros else value(frame, None)
    return [
        *declare_sizes(builder, {"K": extent_of(kernel.k)}),
        *functor("a_zero", "Index batch, Index row", value(frame, kernel.a_zero), "i32"),
        *functor("b_zero", "Index batch, Index column", b_zeros, "i32"),
        *functor("column_sum", "Index batch, Index column", value(frame, kernel.b_sums), "i32"),
        f"const auto zeros = zero_points<Warp, {flags}>(",
        "    K, a_zero, b_zero, column_sum);",
    ]
