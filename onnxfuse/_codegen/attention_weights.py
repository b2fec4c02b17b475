"""The attention weights under an online softmax, which divides by the row sum last."""

from onnxfuse._codegen.expressions import ExprEmitterBase
from onnxfuse._ir.scalar import Apply, walk
from onnxfuse._lowering.kernel_ir.kernels import AttentionKernel


def weight_steps(kernel: AttentionKernel) -> list[Apply]:
    """The ops between the softmax probability and the weight that multiplies V."""
    probability = kernel.probability
    steps = walk([kernel.weight], lambda x: x is probability)
    return [x for x in steps if isinstance(x, Apply) and x is not probability and probability in walk([x])]


def bind_unnormalized(
    emitter: ExprEmitterBase, kernel: AttentionKernel, exponential: str, false: str
) -> None:
    """Binds the kernel's probability to `exponential`, which the row sum has not yet divided."""
    emitter.bind(kernel.probability, exponential)
    steps = weight_steps(kernel)
    for x in steps:
        # A row with a NaN is handled separately, so a select on NaN is always false here.
        if x.function == "select" and x.operands[0] in steps:
            emitter.bind(x.operands[0], false)
    for x in steps:
        # An unnormalized weight may overflow the narrow type, so it is only rounded as a GEMM operand.
        if x.function.startswith("round_"):
            emitter.bind(x, emitter.value(x.operands[0]))
