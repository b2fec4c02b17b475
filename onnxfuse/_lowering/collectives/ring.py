"""What the two kinds of ring share: chunks, streams, and the decision to overlap at all."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from onnxfuse._ir.tensor import Reader, Tensor
from onnxfuse._lowering.collectives.chunking import ChunkableGemm, ShardedAxis
from onnxfuse._lowering.collectives.collective import Collective
from onnxfuse._lowering.collectives.ring_cost import RingEstimate
from onnxfuse._lowering.kernel_ir.kernels import Kernel, MapKernel, Store
from onnxfuse._lowering.region import NotOneKernelError, axes_of
from onnxfuse._plan_ir.plan import Stream
from onnxfuse._symbolic.expression import Dim
from onnxfuse._symbolic.indexing import Index, element_count, loop_index

MOST_RANKS = 32  # a ring is unrolled, and each chunk has code of its own

_Found = TypeVar("_Found")


class Queued(NamedTuple):
    kernel: Kernel
    stream: Stream = Stream.MAIN


class Ring(NamedTuple):
    """A collective and its GEMMs as overlapping steps, in the order that they are queued."""

    steps: list[Queued]
    description: str  # for the report


class Chunk(NamedTuple):
    start: Dim
    length: Dim


def chunks_of(collective: Collective, gemm: ChunkableGemm, count: int, length: Dim) -> list[Chunk]:
    """`count` chunks of `length`, of which the last takes the remainder."""
    rest, shape_env = gemm.along.extent - (count - 1) * length, collective.trace.shape_env
    if not (shape_env.at_least(length, 1) and shape_env.at_least(rest, 1)):
        raise NotOneKernelError(
            f"an axis of {shape_env.hint(gemm.along.extent)} would leave one of {count} chunks empty"
        )
    return [Chunk(number * length, length if number < count - 1 else rest) for number in range(count)]


def stream_for_step(step: int) -> Stream:
    return Stream.SECOND if step % 2 else Stream.MAIN


def contiguous_shardings(collective: Collective, tensor: Tensor) -> Iterator[ShardedAxis]:
    """The ways to shard `tensor` into contiguous chunks: by whole rows first, within a single row last."""
    shape_env, size, rank = collective.trace.shape_env, collective.trace.context.ranks.size, tensor.rank
    is_all_to_all = collective.node.op_type == "AllToAll"
    for sharded in (ShardedAxis(tensor, 0, last) for last in range(max(rank - 1, 1), 0, -1) if rank):
        if not is_all_to_all or shape_env.equal(sharded.length % size, 0):
            yield sharded
    if rank > 1 and not is_all_to_all and shape_env.at_least(1, element_count(tensor.shape[:-1])):
        yield ShardedAxis(tensor, rank - 1, rank)


def first_that_fits(shardings: Iterator[ShardedAxis], attempt: Callable[[ShardedAxis], _Found]) -> _Found:
    problems = []
    for sharded in shardings:
        try:
            return attempt(sharded)
        except NotOneKernelError as problem:
            problems.append(problem)
    raise problems[0] if problems else NotOneKernelError("its chunks do not hold whole rows")


def require_a_ring(collective: Collective) -> None:
    if not 2 <= collective.trace.context.ranks.size <= MOST_RANKS:
        raise NotOneKernelError(f"a ring has from 2 to {MOST_RANKS} ranks")
    if len(collective.node.outputs) > 1:
        raise NotOneKernelError("a ring carries one of a collective's tensors, and this has several")


def verdict(collective: Collective, estimate: RingEstimate, must_pay: bool) -> str:
    """Why the ring is used. Raises NotOneKernelError with the reason if it is not."""
    shape_env = collective.trace.shape_env
    if must_pay and not shape_env.at_least(estimate.saving, 1):
        ranks = collective.trace.context.ranks.size
        raise NotOneKernelError(
            f"it would not pay at these shapes on {ranks} ranks: {estimate.words(shape_env)}; "
            "a larger --shape may"
        )
    return ("" if must_pay else "as asked for; ") + estimate.words(shape_env)


def pointwise_store(
    value: Tensor, into: Tensor, memory: Sequence[Tensor] = (), place: Callable[[Index], Index] = tuple
) -> Kernel:
    """Pointwise work on a ring's own buffers and on `memory`."""
    index = loop_index("i", value.shape)
    store = Store(into, place(index), Reader(memory.__contains__)(value, index))
    return MapKernel(kind="pointwise", stores=(store,), axes=axes_of(index))
