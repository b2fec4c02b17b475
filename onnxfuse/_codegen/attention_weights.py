"""An attention's weights, where the softmax's sum divides last."""

from onnxfuse._codegen.expressions import Expressions
from onnxfuse._ir.scalar import Apply, walk
from onnxfuse._lowering.kernel_ir.kernels import AttentionKernel


def weight_steps(kernel: AttentionKernel) -> list[Apply]:
    """The steps from the probability to the weight."""
    probability = kernel.probability
    steps = walk([kernel.weight], lambda x: x is probability)
    return [x for x in steps if isinstance(x, Apply) and x is not probability and probability in walk([x])]


def bind_unnormalized(block: Expressions, kernel: AttentionKernel, power: str, false: str) -> None:
    """Makes the kernel's weight that of `power`, an exponential that the sum has not yet divided."""
    block.bind(kernel.probability, power)
    steps = weight_steps(kernel)
    for x in steps:
        # A row with a NaN is settled apart, so a guard against NaN has no work here.
        if x.function == "select" and x.operands[0] in steps:
            block.bind(x.operands[0], false)
    for x in steps:
        # Before the sum divides it, a weight may be too large to round. It is rounded as it is used.
        if x.function.startswith("round_"):
            block.bind(x, block.value(x.operands[0]))
