"""Whether overlapping a collective with its GEMMs pays, in whole nanoseconds.

The figures are polynomials in the sizes and the verdict is a guard, and the cost model is always the
reference. So all ranks reach the same verdict, whatever their devices are and whatever they have run before.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Read, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.collectives.chunking import ChunkableGemm
from onnxfuse._lowering.cost import REFERENCE
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._symbolic.expression import Dim
from onnxfuse._symbolic.shape_env import ShapeEnv


@dataclass(frozen=True)
class RingEstimate:
    transfer: Dim  # of the blocking collective
    compute: Dim
    hidden: Dim  # of the transfer
    added: Dim

    @property
    def saving(self) -> Dim:
        return self.hidden - self.added

    def words(self, shape_env: ShapeEnv) -> str:
        transfer, compute, hidden, added = (
            f"{shape_env.hint(x) / 1000:,.1f} us"
            for x in (self.transfer, self.compute, self.hidden, self.added)
        )
        return (
            f"by estimate the transfer takes {transfer} and the GEMM {compute}, "
            f"and chunks hide {hidden} at a cost of {added}"
        )


def bytes_of(*tensors: Tensor) -> Dim:
    return sum(x.size * byte_size(x.dtype) for x in tensors)


def estimate(
    shape_env: ShapeEnv,
    gemms: Sequence[ChunkableGemm],
    count: int,
    blocking: Dim,
    sent: Dim,
    exposed: Dim,
    copied: Dim,
) -> RingEstimate:
    """A rank sends `blocking` bytes in the blocking collective, and `sent` in a ring of `count` chunks.

    No GEMM overlaps the last `exposed` of those. `copied` is the traffic of the ring's own kernels.
    """
    link, memory, flops = (
        REFERENCE.link_bytes_per_ns,
        REFERENCE.memory_bytes_per_ns,
        REFERENCE.gemm_flops_per_ns,
    )
    compute = sum(x.kernel.gemm_flops * byte_size(x.kernel.dtype) // (4 * flops) for x in gemms)
    overlapped = shape_env.minimum((sent - exposed) // link, compute * (count - 1) // count)
    # A compute-bound GEMM has bandwidth to spare, which is taken to be half of its time.
    again = shape_env.maximum((count - 1) * sum(map(_moved_again, gemms)) // memory - compute // 2, 0)
    return RingEstimate(
        transfer=blocking // link,
        compute=compute,
        hidden=overlapped + (blocking - sent) // link,
        added=count * len(gemms) * (REFERENCE.launch_ns + REFERENCE.link_latency_ns)
        + copied // memory
        + again,
    )


def _moved_again(gemm: ChunkableGemm) -> Dim:
    """The bytes that each chunk moves again: a shared operand, or the accumulators that it passes on."""
    kernel = gemm.kernel
    if gemm.dimension == "K":
        results = sum(extent_of(x.n) * len(x.results) for x in kernel.parts)
        return 2 * extent_of(kernel.batch, kernel.m) * results * byte_size(kernel.acc_dtype)
    shared = (x for x in walk(kernel.operands) if isinstance(x, Read) and gemm.along not in x.variables)
    return bytes_of(*dict.fromkeys(x.tensor for x in shared if x.tensor.size != 1))
