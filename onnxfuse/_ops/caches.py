"""Writing new tokens into a KV cache, at positions that are data."""

from typing import NamedTuple

from onnx_ir import DataType

from onnxfuse._ir import scalar
from onnxfuse._ir.problems import Problem
from onnxfuse._ir.scalar import Scalar, cast, equal, maximum, position, select
from onnxfuse._ir.tensor import Map, Reader, Tensor, Update
from onnxfuse._ops.checks import checked
from onnxfuse._ops.compose import concatenate, elementwise, filled, part, replaced, reshape
from onnxfuse._ops.registry import Call, Kind, op
from onnxfuse._symbolic.expression import Dim
from onnxfuse._symbolic.indexing import Index

_KEEP, _CLEAR = -1, -2  # in place of a token


class Starts(NamedTuple):
    """Where each sequence's new tokens go."""

    given: Tensor
    checked: Tensor  # the same, unless that is out of range


def sources_of(
    call: Call, starts: Tensor, count: Dim, capacity: Dim, *, wraps: bool = False, clears_rest: bool = False
) -> Map:
    """For each (batch, position) of a cache, the new token that goes there. `starts` has been checked."""
    call.require(call.shape_env.at_least(2**31 - 1, count), "it has too many tokens")

    def element(at: Reader, index: Index) -> Scalar:
        row = position(index[1]) - at(starts, index[:1])
        if wraps:
            row = select(row < 0, row + position(capacity), row)
        row = select(row < 0, _KEEP, select(row < position(count), row, _CLEAR if clears_rest else _KEEP))
        return cast(row, DataType.INT32)

    return Map(DataType.INT32, (starts.shape[0], capacity), element, operands=(starts,))


def written(cache: Tensor, new: Tensor, sources: Tensor, axis: int) -> Map:
    def element(at: Reader, index: Index) -> Scalar:
        source = at(sources, (index[0], index[axis]))
        token = at(
            new, replaced(index, axis, at.lookup(cast(maximum(source, 0), DataType.INT64), new.shape[axis]))
        )
        return select(
            equal(source, _KEEP), at(cache, index), select(source < 0, scalar.constant(0, new.dtype), token)
        )

    return Map(cache.dtype, cache.shape, element, operands=(cache, new, sources))


def written_in_place(cache: Tensor, new: Tensor, starts: Starts, axis: int, wraps: bool = False) -> Update:
    """A sequence whose start is out of range keeps its cache, since the run is going to fail."""
    capacity = cache.shape[axis]

    def change(at: Reader, index: Index) -> tuple[Index, Scalar]:
        given, start = (cast(at(x, index[:1]), DataType.INT64) for x in starts)
        row = start + position(index[axis])
        if wraps:
            row = select(row < position(capacity), row, row - position(capacity))
        place = replaced(index, axis, at.lookup(row, capacity))
        value = at(new, index)
        return place, value if given is start else select(equal(given, start), value, at(cache, place))

    return Update(cache.dtype, cache.shape, new.shape, change, operands=(cache, new, *starts))


def from_the_start(batch: Dim) -> Starts:
    zeros = filled(scalar.constant(0, DataType.INT64), DataType.INT64, (batch,))
    return Starts(zeros, zeros)


@op("TensorScatter", Kind.VIEW, caches=((0, 0),))
def tensor_scatter(call: Call) -> Tensor:
    cache, new, starts = call[0], call[1], call.optional(2)
    axis, mode = call.axis(call.attribute("axis", -2), cache.rank), call.attribute("mode", "linear")
    call.require(axis > 0 and mode in ("linear", "circular") and new.rank == cache.rank, "it is malformed")
    call.require_equal(replaced(new.shape, axis), replaced(cache.shape, axis))
    count, capacity = new.shape[axis], cache.shape[axis]
    call.require(call.shape_env.at_least(capacity, count), "its update is longer than its cache")
    if new.size == 0:
        return reshape(cache, cache.shape)
    if starts is None and call.is_in_place(0):
        return written_in_place(cache, new, from_the_start(cache.shape[0]), axis)
    if starts is None:
        return concatenate(call, [new, part(cache, axis, count, call.shape_env.size(capacity - count))], axis)
    call.require_equal(starts.shape, cache.shape[:1])
    wraps = mode == "circular"

    def wrapped(x: Scalar) -> Scalar:
        x = cast(x, DataType.INT64)
        return select(x < 0, x, scalar.apply("fmod", x, position(capacity)))

    starts, limit = (
        (elementwise(call, wrapped, starts), capacity) if wraps else (starts, capacity - count + 1)
    )
    safe = checked(call, starts, limit, Problem.CACHE_INDEX)
    if call.is_in_place(0):
        return written_in_place(cache, new, Starts(starts, safe), axis, wraps)
    return written(cache, new, sources_of(call, safe, count, capacity, wraps=wraps), axis)
