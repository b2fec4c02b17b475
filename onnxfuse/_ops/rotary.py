"""Rotary position embedding."""

import operator

from onnx_ir import DataType

from onnxfuse._ir import scalar
from onnxfuse._ir.dtypes import FLOATS
from onnxfuse._ir.problems import Problem
from onnxfuse._ir.scalar import Scalar, select
from onnxfuse._ir.tensor import Map, Tensor
from onnxfuse._ops.attention import join_heads, split_heads
from onnxfuse._ops.compose import concatenate, elementwise, part, positions, replaced, reshape, strided
from onnxfuse._ops.gathers import rows_of
from onnxfuse._ops.registry import Call, Kind, op
from onnxfuse._symbolic.indexing import Shape


def rotated(call: Call, x: Tensor, cosines: Tensor, sines: Tensor, is_interleaved: bool) -> Tensor:
    """Rotate the first channels of (batch, head, token, channel) by angles of (batch, token, pair)."""
    fits = x.rank == 4 and cosines.rank == 3 and x.dtype == cosines.dtype == sines.dtype in FLOATS
    call.require(fits, "its inputs are malformed")
    call.require_equal(cosines.shape, sines.shape)
    channels, pairs = call.shape_env.fixed(x.shape[3]), call.shape_env.fixed(cosines.shape[2])
    call.require(0 < 2 * pairs <= channels, "it rotates more channels than a head has")
    side = 4 if is_interleaved else 3  # the axis that tells the two members of a pair apart

    def with_sides(front: Shape, count: int) -> Shape:
        return (*front, pairs, count) if is_interleaved else (*front, count, pairs)

    def rotate(own: Scalar, other: Scalar, cosine: Scalar, sine: Scalar, is_second: Scalar) -> Scalar:
        return own * cosine + select(is_second, other, -other) * sine

    members = reshape(part(x, 3, 0, 2 * pairs), with_sides(x.shape[:3], 2))
    partners = strided(members, members.shape, lambda index: replaced(index, side, 1 - index[side]))
    angles = (reshape(y, with_sides((y.shape[0], 1, y.shape[1]), 1)) for y in (cosines, sines))
    is_second = Map(DataType.BOOL, members.shape, lambda at, index: scalar.inside((index[side] - 1,)))
    result = elementwise(call, rotate, members, partners, *angles, is_second, shape=members.shape)
    front = reshape(result, replaced(x.shape, 3, 2 * pairs))
    if 2 * pairs == channels:
        return front
    return concatenate(call, [front, part(x, 3, 2 * pairs, channels - 2 * pairs)], 3)


def _rotary_embedding(call: Call, heads: int | None, cosines: Tensor, sines: Tensor) -> Tensor:
    x = split_heads(call, call[0], heads) if call[0].rank == 3 else call[0]
    result = rotated(call, x, cosines, sines, bool(call.attribute("interleaved", 0)))
    call.require_equal([2 * cosines.shape[2]], [call.attribute("rotary_embedding_dim", 0) or x.shape[3]])
    return join_heads(result) if call[0].rank == 3 else result


def _at_positions(call: Call, table: Tensor, places: Tensor) -> Tensor:
    return rows_of(call, table, places, problem=Problem.POSITION)


@op("RotaryEmbedding", Kind.POINTWISE)
def rotary_embedding(call: Call) -> Tensor:
    places = call.optional(3)
    angles = (x if places is None else _at_positions(call, x, places) for x in (call[1], call[2]))
    return _rotary_embedding(call, call.attribute("num_heads"), *angles)


@op("com.microsoft::RotaryEmbedding", Kind.POINTWISE)
def rotary_embedding_from_tables(call: Call) -> Tensor:
    x, places = call[0], call[1]
    is_plain = call.attribute("scale", 1) == 1 and not call.attribute("is_packed_batching", 0)
    call.require(is_plain and x.rank in (3, 4) and call[2].rank == 2, "it is scaled or packed")
    if places.rank < 2:  # the position of the first token
        call.require(places.size == 1, "its positions are malformed")
        places = elementwise(call, operator.add, positions((1, x.shape[-2]), 1), places)
    pairs = call.shape_env.fixed(call[2].shape[1])
    heads = call.attribute("num_heads", 0) or call.shape_env.fixed(x.shape[-1]) // max(2 * pairs, 1)
    return _rotary_embedding(call, heads, *(_at_positions(call, call[slot], places) for slot in (2, 3)))
