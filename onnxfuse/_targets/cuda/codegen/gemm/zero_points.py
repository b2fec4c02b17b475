"""The hooks that give the matmul template the zero points of its codes."""

from onnxfuse._ir.scalar import Scalar
from onnxfuse._lowering.kernel_ir.gemm import Part, ProductKernel
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._targets.cuda.codegen.builder import Source, flag, hook
from onnxfuse._targets.cuda.codegen.emitter import Block, declare_sizes, returning
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame, by_sibling


def sums_to_find(kernel: ProductKernel) -> tuple[bool, bool]:
    """Whether the main loop must add up the rows of the left operand, and the columns of the right."""
    return kernel.has_right_zeros, kernel.left_zero is not None and kernel.right_sums is None


def zero_point_lines(source: Source, kernel: ProductKernel) -> list[str]:
    """Defines `zeros` for sums of the type `Warp`."""
    if kernel.left_zero is None and not kernel.has_right_zeros:
        return ["const NoZeroPoints zeros;"]

    def value(frame: Frame, scalar: Scalar | None) -> list[str]:
        return ["return 0;"] if scalar is None else returning(Block(source, frame.coordinates), scalar)

    def right_zero(part: Part, turn: int) -> list[str]:
        return value(Frame(kernel, part.columns, "own"), part.zeros[turn])

    frame, sums = Frame(kernel, kernel.columns), ", ".join(map(flag, sums_to_find(kernel)))
    right_zeros = by_sibling(kernel, 1, right_zero) if kernel.has_right_zeros else value(frame, None)
    return [
        *declare_sizes(source, {"depth": extent_of(kernel.depth)}),
        *hook("left_zero", "Index batch, Index row", value(frame, kernel.left_zero), "i32"),
        *hook("right_zero", "Index batch, Index column", right_zeros, "i32"),
        *hook("column_sum", "Index batch, Index column", value(frame, kernel.right_sums), "i32"),
        f"const auto zeros = zero_points<Warp, {sums}>(",
        "    depth, left_zero, right_zero, column_sum);",
    ]
