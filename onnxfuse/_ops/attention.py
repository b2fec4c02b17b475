"""The Attention op, and the steps that every packaged attention is made of.

It is written as two GEMMs around a softmax, so the lowering recognises it as it does any decomposed form.
Queries, keys and values are (batch, head, token, channel); scores are (batch, head, query, key).
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from onnx_ir import DataType

from onnxfuse._ir import scalar
from onnxfuse._ir.dtypes import FLOATS, compute_type, finite_limits
from onnxfuse._ir.problems import Problem
from onnxfuse._ir.scalar import Scalar, apply, select
from onnxfuse._ir.tensor import Map, Tensor
from onnxfuse._ops.checks import checked
from onnxfuse._ops.compose import (
    concatenate,
    elementwise,
    filled,
    fusion_barrier,
    positions,
    replaced,
    reshape,
    transpose,
)
from onnxfuse._ops.reductions import softmax_over
from onnxfuse._ops.registry import Call, Kind, op
from onnxfuse._symbolic.expression import Dim
from onnxfuse._symbolic.indexing import Shape

_WIDEST_WINDOW = 2**30  # a wider one hides nothing, and would overflow an index


def split_heads(call: Call, x: Tensor, heads: int | None) -> Tensor:
    """From (batch, token, head * channel)."""
    fits = x.rank == 3 and heads is not None and heads > 0 and x.shape[2] != 0
    call.require(fits, "its heads are malformed")
    assert heads is not None
    batch, tokens, hidden = *x.shape[:2], call.shape_env.fixed(x.shape[2])
    call.require(hidden % heads == 0, "its heads do not divide its channels")
    return transpose(reshape(x, [batch, tokens, heads, hidden // heads]), [0, 2, 1, 3])


def join_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, channels = x.shape
    return reshape(transpose(x, [0, 2, 1, 3]), [batch, tokens, heads * channels])


def appended(call: Call, past: Tensor | None, new: Tensor) -> Tensor:
    """The cache with the new tokens at its end. A GEMM needs it in memory."""
    return new if past is None else fusion_barrier(concatenate(call, [past, new], new.rank - 2))


def _by_group(call: Call, many: Tensor, few: Tensor) -> Tensor:
    """A grouped-query MatMul, in which adjacent heads of `many` share one head of `few`."""
    call.require(many.rank == few.rank == 4 and many.dtype in FLOATS, "its inputs are malformed")
    call.require_equal(many.shape[:1], few.shape[:1])
    heads, groups = (call.shape_env.fixed(x.shape[1]) for x in (many, few))
    call.require(groups > 0 and heads % groups == 0, "its key heads do not divide its query heads")
    left = reshape(many, replaced(many.shape, 1, groups, heads // groups))
    result = call.standard("MatMul", left, reshape(few, replaced(few.shape, 1, groups, 1)))
    return reshape(result, (result.shape[0], heads, *result.shape[3:]))


def scaled_scores(call: Call, query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    call.require(query.rank == key.rank == 4 and query.shape[3] != 0, "its inputs are malformed")
    factor = 1 / math.sqrt(call.shape_env.fixed(query.shape[3])) if scale is None else scale
    product = _by_group(call, query, transpose(key, [0, 1, 3, 2]))
    return elementwise(call, lambda x: x * factor, product, dtype=compute_type(query.dtype))


def soft_capped(call: Call, scores: Tensor) -> Tensor:
    cap = call.attribute("softcap", 0)
    return elementwise(call, lambda x: apply("tanh", x * (1 / cap)) * cap, scores) if cap > 0 else scores


def weighted_values(call: Call, probabilities: Tensor, value: Tensor) -> Tensor:
    return _by_group(call, elementwise(call, lambda x: x, probabilities, dtype=value.dtype), value)


def per_batch(call: Call, vector: Tensor, scores: Shape) -> Tensor:
    call.require(vector.dtype.is_integer(), "its lengths are not integers")
    call.require_equal([vector.size], scores[:1])
    wide = elementwise(call, lambda x: scalar.cast(x, DataType.INT64), vector, dtype=DataType.INT64)
    return reshape(wide, (scores[0], 1, 1, 1))


def keys_before(call: Call, end: Tensor, scores: Shape) -> Tensor:
    return elementwise(call, operator.lt, positions(scores[3:], 0), end, dtype=DataType.BOOL)


def keys_near(call: Call, offset: Dim | Tensor, left: int, right: int, scores: Shape) -> list[Tensor]:
    """The sliding-window conditions: a key is at most `left` before and `right` after its query.

    Query i is at key position i + `offset`. A negative bound means no bound.
    """
    bounds = [(sign, most) for sign, most in ((-1, left), (1, right)) if 0 <= most < _WIDEST_WINDOW]

    def within(sign: int, most: int) -> Tensor:
        if not isinstance(offset, Tensor):
            return Map(
                DataType.BOOL,
                scores[2:],
                lambda at, index: scalar.inside((most - sign * (index[1] - index[0] - offset),)),
            )
        ahead = Map(DataType.INT64, scores[2:], lambda at, index: scalar.position(index[1] - index[0]))
        return elementwise(
            call, lambda x, shift: (x - shift) * sign <= most, ahead, offset, dtype=DataType.BOOL
        )

    return [within(*bound) for bound in bounds]


def all_of(call: Call, conditions: Sequence[Tensor]) -> Tensor:
    return elementwise(call, lambda *xs: functools.reduce(operator.and_, xs), *conditions)


def hidden_outside(call: Call, scores: Tensor, visible: Tensor, fill: float = -math.inf) -> Tensor:
    def lowered(score: Scalar, is_visible: Scalar) -> Scalar:
        return score + select(is_visible, scalar.constant(0, score.dtype), fill)

    return elementwise(call, lowered, scores, visible, shape=scores.shape)


def guarded_softmax(call: Call, scores: Tensor, visible: Tensor | None) -> Tensor:
    """A row with no visible key gives zeros, while a NaN score still spoils its row."""
    probabilities = softmax_over(call, scores, [3])
    if visible is None:
        return probabilities
    return elementwise(call, lambda p, is_visible: select(is_visible, p, 0), probabilities, visible)


def _padded_mask(call: Call, mask: Tensor, keys: Dim) -> Tensor:
    """A short mask hides the keys past its end."""
    call.require(
        0 < mask.rank <= 4 and call.shape_env.at_least(keys, mask.shape[-1]), "its mask is malformed"
    )
    if call.shape_env.match(mask.shape[-1], keys):
        return mask
    fill = scalar.constant(False if mask.dtype == DataType.BOOL else -math.inf, mask.dtype)
    rest = filled(fill, mask.dtype, (*mask.shape[:-1], keys - mask.shape[-1]))
    return concatenate(call, [mask, rest], mask.rank - 1)


def _masked(call: Call, scores: Tensor, past: Dim) -> tuple[Tensor, Tensor | None]:
    """The scores with every mask added, and which of them are visible."""
    shape, mask, lengths = scores.shape, call.optional(3), call.optional(6)
    offset: Dim | Tensor = past
    conditions = []
    if lengths is not None:
        end = checked(call, per_batch(call, lengths, shape), shape[3] + 1, Problem.KEY_COUNT)
        conditions.append(keys_before(call, end, shape))
        offset = elementwise(call, lambda count: count - scalar.position(shape[2]), end)
    left, right = (call.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    conditions += keys_near(call, offset, left, 0 if call.attribute("is_causal", 0) else right, shape)
    # Causality alone leaves each query the first key.
    may_hide_a_row = mask is not None or lengths is not None or left >= 0
    if mask is not None:
        mask = _padded_mask(call, mask, shape[3])
        if mask.dtype == DataType.BOOL:
            conditions.append(mask)
    if conditions:
        scores = hidden_outside(call, scores, all_of(call, conditions))
    if mask is not None and mask.dtype != DataType.BOOL:
        call.require(mask.dtype == call[0].dtype, "its mask is neither boolean nor of its queries' type")
        scores = elementwise(call, operator.add, scores, mask, shape=shape)
        # ONNX Runtime takes the lowest finite number for minus infinity.
        lowest = finite_limits(mask.dtype)[0]
        conditions.append(elementwise(call, lambda x: ~(x <= lowest), mask, dtype=DataType.BOOL))
    return scores, all_of(call, conditions) if may_hide_a_row and conditions else None


@op("Attention", Kind.ANCHOR)
def attention(call: Call) -> list[Tensor]:
    query, key, value, past_key, past_value = call[0], call[1], call[2], call.optional(4), call.optional(5)
    query_heads, key_heads = call.attribute("q_num_heads"), call.attribute("kv_num_heads")
    if call[0].rank == 3:
        query = split_heads(call, query, query_heads)
        key, value = (split_heads(call, x, key_heads) for x in (key, value))
    call.require(query.rank == key.rank == value.rank == 4, "its inputs are neither 3-D nor 4-D")
    call.require_equal(
        [query_heads or query.shape[1], key_heads or key.shape[1]], [query.shape[1], key.shape[1]]
    )
    call.require((past_key is None) == (past_value is None), "it has half of a cache")
    call.require(past_key is None or call.optional(6) is None, "it has both a cache and key lengths")
    key, value = appended(call, past_key, key), appended(call, past_value, value)
    call.require_equal(key.shape[:3], value.shape[:3])
    call.attribute("softmax_precision")  # never less than float32, as for Softmax

    raw = scaled_scores(call, query, key, call.attribute("scale"))
    capped = soft_capped(call, raw)
    masked, visible = _masked(call, capped, 0 if past_key is None else past_key.shape[2])
    steps = [raw, capped, masked, guarded_softmax(call, masked, visible)]
    result = weighted_values(call, steps[-1], value)
    shown = call.attribute("qk_matmul_output_mode", 0)
    call.require(0 <= shown < len(steps), "its qk_matmul_output_mode is unknown")
    scores = elementwise(call, lambda x: x, steps[shown], dtype=query.dtype)
    return [join_heads(result) if call[0].rank == 3 else result, key, value, scores]
