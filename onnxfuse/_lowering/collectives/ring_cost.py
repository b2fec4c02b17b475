"""Whether windows pay, in whole nanoseconds.

The figures are polynomials in the sizes and the verdict is a guard, and the cost model is always the
reference. So all ranks reach the same verdict, whatever their devices are and whatever they have run before.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Read, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.collectives.cuts import Cut
from onnxfuse._lowering.cost import REFERENCE
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._symbolic.expression import Dim
from onnxfuse._symbolic.shape_env import ShapeEnv


@dataclass(frozen=True)
class Estimate:
    transfer: Dim  # of the blocking collective
    products: Dim
    hidden: Dim  # of the transfer
    added: Dim

    @property
    def saving(self) -> Dim:
        return self.hidden - self.added

    def words(self, shape_env: ShapeEnv) -> str:
        transfer, products, hidden, added = (
            f"{shape_env.hint(x) / 1000:,.1f} us"
            for x in (self.transfer, self.products, self.hidden, self.added)
        )
        return (
            f"by estimate the transfer takes {transfer} and the product {products}, "
            f"and windows hide {hidden} at a cost of {added}"
        )


def bytes_of(*tensors: Tensor) -> Dim:
    return sum(x.size * byte_size(x.dtype) for x in tensors)


def estimate(
    shape_env: ShapeEnv, cuts: Sequence[Cut], count: int, blocking: Dim, sent: Dim, exposed: Dim, copied: Dim
) -> Estimate:
    """A rank sends `blocking` bytes without windows and `sent` with `count` of them.

    No product runs beside the last `exposed` of those. `copied` is the traffic of the ring's own kernels.
    """
    link, memory, flops = (
        REFERENCE.link_bytes_per_ns,
        REFERENCE.memory_bytes_per_ns,
        REFERENCE.gemm_flops_per_ns,
    )
    products = sum(x.kernel.gemm_flops * byte_size(x.kernel.dtype) // (4 * flops) for x in cuts)
    beside = shape_env.minimum((sent - exposed) // link, products * (count - 1) // count)
    # A product that is bound by arithmetic has bandwidth to spare. Half of its time is taken to be that.
    again = shape_env.maximum((count - 1) * sum(map(_moved_again, cuts)) // memory - products // 2, 0)
    return Estimate(
        transfer=blocking // link,
        products=products,
        hidden=beside + (blocking - sent) // link,
        added=count * len(cuts) * (REFERENCE.launch_ns + REFERENCE.link_latency_ns)
        + copied // memory
        + again,
    )


def _moved_again(cut: Cut) -> Dim:
    """By each window: an operand that they all share, or the sums that they hand on."""
    kernel = cut.kernel
    if cut.loops == "depth":
        results = sum(extent_of(x.n) * len(x.results) for x in kernel.parts)
        return 2 * extent_of(kernel.batch, kernel.m) * results * byte_size(kernel.acc_dtype)
    shared = (x for x in walk(kernel.operands) if isinstance(x, Read) and cut.along not in x.variables)
    return bytes_of(*dict.fromkeys(x.tensor for x in shared if x.tensor.size != 1))
