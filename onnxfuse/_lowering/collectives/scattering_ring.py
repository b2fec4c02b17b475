"""A GEMM, then a ReduceScatter, an AllReduce or an AllToAll: each chunk is sent while the next is computed.

A chunk goes straight to the rank that owns it, one place further round the ring each step. That sends as
many bytes as adding at every hop would, and leaves one sum, in rank order and in float32.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from onnxfuse._ir.tensor import Placeholder, Tensor
from onnxfuse._lowering.collectives.chunking import ShardedAxis, chunkable_along
from onnxfuse._lowering.collectives.collective import Collective
from onnxfuse._lowering.collectives.ring import (
    Chunk,
    Queued,
    Ring,
    Stream,
    chunks_of,
    contiguous_shardings,
    first_that_fits,
    pointwise_store,
    require_a_ring,
    stream_for_step,
    verdict,
)
from onnxfuse._lowering.collectives.ring_cost import RingEstimate, bytes_of, estimate
from onnxfuse._lowering.kernel_ir.kernels import Kernel
from onnxfuse._lowering.kernel_ir.transfer import TransferKernel, TransferRange
from onnxfuse._lowering.region import NotOneKernelError
from onnxfuse._ops.contrib.collectives import padded, summed
from onnxfuse._symbolic.expression import Dim
from onnxfuse._symbolic.indexing import Index, element_count, unflatten

# An AllReduce gathers each lap's sums during the next lap's GEMMs, so only the last gather is exposed.
_MORE_LAPS = (2, 4)


def scattering_ring(collective: Collective, kernels: Sequence[Kernel], is_kept: bool, must_pay: bool) -> Ring:
    """`kernels` come before the collective, and `is_kept` says that others read its operand too."""
    require_a_ring(collective)
    operand, op_type = collective.operand, collective.node.op_type
    writers = [number for number, x in enumerate(kernels) for store in x.stores if store.tensor is operand]
    if len(writers) != 1:
        raise NotOneKernelError("no single GEMM makes its operand")
    before, (producer, *after) = kernels[: writers[0]], kernels[writers[0] :]
    shardings = (
        iter([ShardedAxis(operand, collective.axis, collective.axis + 1)])
        if op_type == "ReduceScatter"
        else contiguous_shardings(collective, operand)
    )
    ring = first_that_fits(shardings, partial(_ScatteringRing, collective, producer))
    if op_type == "AllReduce":
        ring.take_more_laps(must_pay)
    reason = verdict(collective, ring.estimate(ring.laps), must_pay)
    steps = ring.steps(is_kept or any(operand in x.inputs for x in after))
    return Ring(
        [*map(Queued, before), *steps, *map(Queued, after)],
        f"{len(ring.chunks)} chunks along {ring.gemm.dimension}, then {op_type}; {reason}",
    )


class _ScatteringRing:
    def __init__(self, collective: Collective, producer: Kernel, sharded: ShardedAxis) -> None:
        self._collective, self._sharded, self._op_type = collective, sharded, collective.node.op_type
        self._own, self._count = collective.trace.context.ranks
        self.gemm, self.laps = chunkable_along(producer, sharded), 1
        if self.gemm.along.extent != sharded.length:
            raise NotOneKernelError("the GEMM's loops do not run over its operand")
        is_padded = self._op_type == "ReduceScatter"
        length = collective.result.shape[sharded.first] if is_padded else sharded.length // self._count
        self.chunks = chunks_of(collective, self.gemm, self._count, length)

    def take_more_laps(self, must_pay: bool) -> None:
        """Take more laps if that pays. A forced ring takes two, so both halves of an AllReduce overlap."""
        shape_env, length = self._collective.trace.shape_env, self._sharded.length
        for laps in _MORE_LAPS:
            count = laps * self._count
            is_better = shape_env.at_least(self.estimate(laps).saving, self.estimate(self.laps).saving + 1)
            if shape_env.at_least(length, count) and (is_better or (laps == 2 and not must_pay)):
                self.laps, self.chunks = laps, chunks_of(self._collective, self.gemm, count, length // count)

    def estimate(self, laps: int) -> RingEstimate:
        whole, count = bytes_of(self._sharded.tensor), self._count
        scattered = whole * (count - 1) // count
        gathered = scattered if self._op_type == "AllReduce" else 0
        return estimate(
            self._collective.trace.shape_env,
            [self.gemm],
            laps * count,
            blocking=scattered + gathered,
            sent=scattered + gathered,
            exposed=gathered // laps,
            copied=0 if self._op_type == "AllToAll" else whole + whole // count,
        )

    def steps(self, is_kept: bool) -> Iterator[Queued]:
        own, count, result = self._own, self._count, self._collective.result
        for lap in range(self.laps):
            chunks = self.chunks[lap * count : (lap + 1) * count]
            partials: list[Tensor] = [self._buffer(chunks[own]) for _ in range(count)]
            for step in range(1, count):
                to, origin = (own + step) % count, (own - step) % count
                piece = self._buffer(chunks[to])
                yield Queued(self._chunk_kernel(chunks[to], piece, is_kept), stream_for_step(count - step))
                is_summed = self._op_type != "AllToAll"
                destination = (
                    TransferRange.whole(partials[origin], origin)
                    if is_summed
                    else self._in_result(chunks, origin)
                )
                yield self._exchange([TransferRange.whole(piece, to)], [destination])
            if self._op_type == "AllToAll":
                yield Queued(self._chunk_kernel(chunks[own], result, is_kept))
                continue
            yield Queued(self._chunk_kernel(chunks[own], partials[own], is_kept))
            if self._op_type == "ReduceScatter":
                axis = self._sharded.first
                yield Queued(pointwise_store(padded(summed(partials), axis, result.shape[axis]), result))
                continue
            yield Queued(
                pointwise_store(summed(partials), result, place=partial(self._place, chunks[own].start))
            )
            others = [(own + step) % count for step in range(1, count)]
            yield self._exchange(
                [self._in_result(chunks, own)._replace(peer=x) for x in others],
                [self._in_result(chunks, x) for x in others],
            )

    def _buffer(self, chunk: Chunk) -> Placeholder:
        return Placeholder(self._sharded.tensor.dtype, self._sharded.shape(chunk.length))

    def _chunk_kernel(self, chunk: Chunk, into: Tensor, is_kept: bool) -> Kernel:
        kernel, place = self.gemm.chunk(*chunk)
        (whole,) = (x for x in kernel.stores if x.tensor is self._sharded.tensor)
        index = whole.index if into is self._collective.result else self._sharded.index(whole.index, place)
        others = (x for x in kernel.stores if is_kept or x is not whole)
        return replace(kernel, stores=(*others, replace(whole, tensor=into, index=index)))

    def _place(self, start: Dim, index: Index) -> Index:
        first, shape = (
            self._sharded.first,
            self._sharded.tensor.shape[self._sharded.first : self._sharded.last],
        )
        return (*index[:first], *unflatten(start + index[first], shape), *index[first + 1 :])

    def _in_result(self, chunks: Sequence[Chunk], rank: int) -> TransferRange:
        width, (start, length) = element_count(self._sharded.shape(1)), chunks[rank]
        return TransferRange(self._collective.result, start * width, length * width, rank)

    def _exchange(self, sent: Sequence[TransferRange], received: Sequence[TransferRange]) -> Queued:
        shape = self._sharded.shape(self.chunks[0].length)
        signature = (*self._collective.signature, f"after {len(self.chunks)} chunks of", shape)
        return Queued(
            TransferKernel(
                kind="exchange", stores=(), sent=tuple(sent), received=tuple(received), signature=signature
            ),
            Stream.TRANSFERS,
        )
