"""An AllGather or an AllToAll, then GEMMs: each shard is multiplied while the next one arrives."""

from collections.abc import Sequence
from functools import partial

from onnxfuse._ir.scalar import Read, Scalar, with_reads
from onnxfuse._ir.tensor import Placeholder, Reader, Tensor
from onnxfuse._lowering.collectives.chunking import (
    ChunkableGemm,
    ShardedAxis,
    chained_along_k,
    chunkable_along,
    with_scalars,
)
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
from onnxfuse._lowering.collectives.transfers import in_memory, signature_of
from onnxfuse._lowering.gemm.quantized import with_quantized_operands
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import Kernel
from onnxfuse._lowering.kernel_ir.transfer import TransferKernel, TransferRange
from onnxfuse._lowering.region import NotOneKernelError
from onnxfuse._ops.compose import concatenate, part, reshape, strided
from onnxfuse._symbolic.indexing import reshape_index


def gathering_ring(collective: Collective, kernels: Sequence[Kernel], is_kept: bool, must_pay: bool) -> Ring:
    """`kernels` follow the collective, and `is_kept` says that others read its result too."""
    require_a_ring(collective)
    result, is_gather = collective.result, collective.node.op_type == "AllGather"
    shardings = (
        iter([ShardedAxis(result, collective.axis, collective.axis + 1)])
        if is_gather
        else contiguous_shardings(collective, result)
    )
    ring = first_that_fits(shardings, partial(_GatheringRing, collective, kernels))
    is_kept = is_kept or any(result in x.inputs for x in ring.others)
    reason = verdict(collective, ring.estimate(is_kept), must_pay)
    dimensions = " and ".join(dict.fromkeys(gemm.dimension for gemm, _ in ring.gemms))
    words = [f"{collective.node.op_type}, then {ring.count} chunks along {dimensions}"]
    words += [f"{len(ring.gemms)} GEMMs share the ring"] * (len(ring.gemms) > 1)
    words += [f"{collective.carried[0].dtype.name.lower()} travels"] * bool(collective.front)
    return Ring(ring.steps(is_kept), f"{', '.join(words)}; {reason}")


class _GatheringRing:
    def __init__(self, collective: Collective, kernels: Sequence[Kernel], sharded: ShardedAxis) -> None:
        self._collective, self._sharded = collective, sharded
        self._own, self.count = collective.trace.context.ranks
        self._length = sharded.length // self.count
        self._is_gather = collective.node.op_type == "AllGather"
        self.gemms: list[tuple[ChunkableGemm, list[Chunk]]] = []
        self.others: list[Kernel] = []  # which follow the ring
        problems = []
        for kernel in kernels:
            waits = any(x in other.outputs for other in kernels for x in kernel.inputs)
            if sharded.tensor in kernel.inputs and not waits:
                try:
                    gemm = chunkable_along(kernel, sharded)
                    self.gemms.append((gemm, chunks_of(collective, gemm, self.count, self._length)))
                    continue
                except NotOneKernelError as problem:
                    problems.append(problem)
            self.others.append(kernel)
        if not self.gemms:
            raise problems[0] if problems else NotOneKernelError("no GEMM starts from its result")

    def estimate(self, is_kept: bool) -> RingEstimate:
        collective, shares = self._collective, 1 if self._is_gather else self.count
        values, *scales = collective.carried
        return estimate(
            collective.trace.shape_env,
            [gemm for gemm, _ in self.gemms],
            self.count,
            blocking=(self.count - 1) * (bytes_of(collective.operand) // shares),
            sent=(self.count - 1) * (bytes_of(values) // shares + bytes_of(*scales)),
            exposed=0,
            copied=2 * bytes_of(collective.result) * is_kept,
        )

    def steps(self, is_kept: bool) -> list[Queued]:
        collective, sharded, carried = self._collective, self._sharded, self._collective.carried
        first: list[Kernel] = []
        own = [in_memory(x, carried.__contains__, first) for x in carried]
        shapes = [sharded.shape(self._length), *(x.shape for x in own[1:])]
        buffers = [own] + [
            list(map(Placeholder, (x.dtype for x in own), shapes)) for _ in range(self.count - 1)
        ]
        origins = [(self._own - step) % self.count for step in range(self.count)]
        shards = {origin: self._shard(x, origin) for origin, x in zip(origins, buffers, strict=True)}
        chunk_kernels = []
        for gemm, chunks in self.gemms:
            kernels = [self._chunk_kernel(gemm, chunks[x], shards[x], own) for x in origins]
            chunk_kernels.append((gemm, chained_along_k(kernels) if gemm.dimension == "K" else kernels))

        steps = list(map(Queued, first))
        for step in range(self.count):
            if step < self.count - 1:
                steps.append(Queued(self._exchange(buffers, step), Stream.TRANSFERS))
            steps += [
                Queued(x[step], stream_for_step(step * (gemm.dimension != "K"))) for gemm, x in chunk_kernels
            ]
        if is_kept:
            whole = concatenate(collective.call, [shards[x] for x in range(self.count)], sharded.first)
            place = partial(reshape_index, source=whole.shape, target=sharded.tensor.shape)
            steps.append(Queued(pointwise_store(whole, sharded.tensor, own, place)))
        return steps + list(map(Queued, self.others))

    def _exchange(self, buffers: Sequence[Sequence[Tensor]], step: int) -> TransferKernel:
        """An AllGather hands the latest shard on to the next rank. An AllToAll reaches further each step."""
        distance = 1 if self._is_gather else step + 1
        to, origin = (self._own + distance) % self.count, (self._own - distance) % self.count
        sent = [TransferRange.whole(x, to) for x in buffers[step if self._is_gather else 0]]
        if not self._is_gather:
            size = buffers[1][0].size
            sent[0] = sent[0]._replace(start=to * size, length=size)
        received = tuple(TransferRange.whole(x, origin) for x in buffers[step + 1])
        carried = (x for piece in received for x in signature_of(piece.tensor))
        return TransferKernel(
            kind="exchange",
            stores=(),
            sent=tuple(sent),
            received=received,
            signature=(
                *self._collective.signature,
                *self._collective.front_signature,
                "in chunks of",
                *carried,
            ),
        )

    def _shard(self, buffers: Sequence[Tensor], origin: int) -> Tensor:
        """What the result has from the rank `origin`."""
        if self._is_gather:
            return self._collective.operand_from(buffers)
        sharded, start = self._sharded, self._own * self._length
        values, flat = buffers[0], sharded.shape(sharded.length)
        if origin != self._own:
            # Its scales are laid out for its whole operand, of which only this rank's chunk is ever read.
            values = strided(values, flat, lambda index: (index[0] - start, *index[1:]))
            values = reshape(values, sharded.tensor.shape)
        return part(
            reshape(self._collective.operand_from([values, *buffers[1:]]), flat), 0, start, self._length
        )

    def _chunk_kernel(
        self, gemm: ChunkableGemm, chunk: Chunk, shard: Tensor, memory: Sequence[Tensor]
    ) -> GemmKernel:
        kernel, place = gemm.chunk(*chunk)
        at = Reader(memory.__contains__)

        def from_shard(one: Read) -> Scalar:
            if one.tensor is not self._sharded.tensor:
                return one
            at.guard = one.guard
            return at(shard, self._sharded.index(one.index, place))

        kernel = with_scalars(kernel, lambda x: with_reads(x, from_shard))
        try:
            return with_quantized_operands(kernel)
        except NotOneKernelError:  # siblings that are not quantized alike
            return kernel
