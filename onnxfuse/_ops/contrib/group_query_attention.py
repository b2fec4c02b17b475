"""GroupQueryAttention, which is the whole attention layer of most published decoders.

Each sequence has its own length, and is padded on the right. A first prompt has no earlier tokens.
"""

import operator
from functools import partial

from onnx_ir import DataType

from onnxfuse._ir import scalar
from onnxfuse._ir.problems import Problem
from onnxfuse._ir.scalar import Scalar, position, select
from onnxfuse._ir.tensor import Map, Reader, Tensor
from onnxfuse._ops.attention import (
    all_of,
    guarded_softmax,
    hidden_outside,
    join_heads,
    keys_before,
    keys_near,
    per_batch,
    scaled_scores,
    soft_capped,
    split_heads,
    weighted_values,
)
from onnxfuse._ops.caches import Starts, from_the_start, sources_of, written, written_in_place
from onnxfuse._ops.checks import checked
from onnxfuse._ops.compose import (
    concatenate,
    elementwise,
    filled,
    fusion_barrier,
    part,
    positions,
    replaced,
    reshape,
)
from onnxfuse._ops.gathers import rows_of
from onnxfuse._ops.registry import Call, Kind, op
from onnxfuse._ops.rotary import rotated
from onnxfuse._symbolic.expression import Dim
from onnxfuse._symbolic.indexing import Index

_PAST_KEY, _PAST_VALUE, _LAST_POSITIONS, _TOTAL, _COSINES, _SINES, _POSITIONS, _BIAS = range(3, 11)
_CACHES = ((1, _PAST_KEY), (2, _PAST_VALUE))
_UNTAKEN_INPUTS = {11: "attention sinks", 12: "a quantized cache", 13: "a quantized cache"}
_UNTAKEN_INPUTS |= {14: "a norm of its queries", 15: "a norm of its keys", 16: "padded chunks"}
_UNUSED_ATTRIBUTES: dict[str, tuple[object, ...]] = {
    "smooth_softmax": (0, -1),
    "qk_output": (0,),
    "sliding_window_cache": (0,),
}
_UNUSED_ATTRIBUTES |= {"k_quant_type": ("NONE",), "v_quant_type": ("NONE",)}


@op("com.microsoft::GroupQueryAttention", Kind.ANCHOR, host_inputs=(_TOTAL,), caches=_CACHES)
def group_query_attention(call: Call) -> list[Tensor]:
    _refuse_extensions(call)
    query, key, value = _heads(call)
    (batch, _, tokens, _), shape_env = query.shape, call.shape_env
    total, capacity = _lengths(call, key)
    shape = (batch, query.shape[1], tokens, total)

    lasts = per_batch(call, call[_LAST_POSITIONS], shape)
    starts: Tensor | None = None
    written_at = from_the_start(batch)
    if shape_env.equal(tokens, total):
        ends = elementwise(call, lambda x: x + 1, checked(call, lasts, total, Problem.KEY_COUNT))
    else:
        given = elementwise(call, lambda x: x - position(tokens - 1), lasts)
        starts = checked(call, given, total - tokens + 1, Problem.KEY_COUNT)
        written_at = Starts(reshape(given, (batch,)), reshape(starts, (batch,)))
        ends = elementwise(call, lambda x: x + position(tokens), starts)

    in_place = all(call.is_in_place(output) and call[slot].shape[2] == capacity for output, slot in _CACHES)
    query, key = _rotated(call, query, key, starts, stores_key=not in_place)
    keys: Tensor
    values: Tensor
    if in_place:
        keys, values = (
            written_in_place(call[slot], x, written_at, 2)
            for slot, x in ((_PAST_KEY, key), (_PAST_VALUE, value))
        )
    else:
        keys, values = _presents(call, key, value, written_at.checked if starts else None, capacity)
    if starts:
        key, value = (
            _filled_rows(x, ends, total) if in_place else part(x, 2, 0, total) for x in (keys, values)
        )
    else:
        key, value = (fusion_barrier(_unpadded(call, ends, x)) for x in (key, value))
    scores = soft_capped(call, scaled_scores(call, query, key, call.attribute("scale") or None))
    if (bias := call.optional(_BIAS)) is not None:
        call.require(bias.rank == 4 and bias.dtype == query.dtype, "its bias is malformed")
        call.require_equal(bias.shape[2:], shape[2:])
        scores = elementwise(call, operator.add, scores, bias, shape=shape)

    window, is_causal = call.attribute("local_window_size", -1), call.attribute("causal", 1)
    call.require(
        is_causal in (0, 1) and (window == -1 or (window > 0 and is_causal)), "its window is malformed"
    )
    conditions = [keys_before(call, ends, shape)]
    if is_causal:
        # The longest sequence's bound holds for all, and lets a kernel skip tiles.
        conditions += keys_near(call, total - tokens, -1, 0, shape)
        conditions += keys_near(call, starts or 0, window - 1, 0 if starts else -1, shape)
    visible = all_of(call, conditions)
    # Only a window can leave a padding token with no key.
    probabilities = guarded_softmax(
        call, hidden_outside(call, scores, visible), visible if window > 0 and not starts else None
    )
    return [join_heads(weighted_values(call, probabilities, value)), keys, values]


def _refuse_extensions(call: Call) -> None:
    for slot, words in _UNTAKEN_INPUTS.items():
        call.require(call.optional(slot) is None, f"no kernel takes {words}")
    for name, unused in _UNUSED_ATTRIBUTES.items():
        call.require(call.attribute(name, unused[0]) in unused, f"no kernel takes its attribute {name}")


def _heads(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    heads, groups = call.attribute("num_heads", 0), call.attribute("kv_num_heads", 0)
    call.require(min(heads, groups) > 0 and call[0].size != 0, "its heads are malformed")
    if call.optional(1) is call.optional(2) is None:
        packed = split_heads(call, call[0], heads + 2 * groups)
        return (
            part(packed, 1, 0, heads),
            part(packed, 1, heads, groups),
            part(packed, 1, heads + groups, groups),
        )
    query, key, value = (
        split_heads(call, call[slot], count) for slot, count in enumerate((heads, groups, groups))
    )
    call.require(query.dtype == key.dtype == value.dtype, "its inputs differ in type")
    call.require_equal(key.shape, replaced(query.shape, 1, groups))
    call.require_equal(value.shape, key.shape)
    return query, key, value


def _lengths(call: Call, key: Tensor) -> tuple[Dim, Dim]:
    """Of the longest sequence, and of the cache, which grows by the new tokens or has room for them."""
    totals, tokens, shape_env = call.sizes(_TOTAL) or [], key.shape[2], call.shape_env
    pasts = list(filter(None, map(call.optional, (_PAST_KEY, _PAST_VALUE))))
    call.require(len(totals) == 1 and len(pasts) != 1, "its inputs are malformed")
    for past in pasts:
        call.require(past.rank == 4 and past.dtype == key.dtype, "its cache is malformed")
        call.require_equal(past.shape, replaced(key.shape, 2, pasts[0].shape[2]))
    held = pasts[0].shape[2] if pasts else 0
    if shape_env.match(totals[0], held + tokens):
        return held + tokens, held + tokens
    fits = shape_env.at_least(held, totals[0]) and shape_env.at_least(totals[0], tokens)
    call.require(fits, "its total length does not fit its cache")
    return totals[0], held


def _rotated(
    call: Call, query: Tensor, key: Tensor, starts: Tensor | None, stores_key: bool
) -> tuple[Tensor, Tensor]:
    interleaved = call.attribute("rotary_interleaved", 0)
    if not call.attribute("do_rotary", 0):
        return query, key
    batch, _, tokens, _ = query.shape
    call.require(interleaved in (0, 1) and call[_COSINES].rank == 2, "its rotary embedding is malformed")
    places: Tensor = positions((1, tokens), 1)
    if (given := call.optional(_POSITIONS)) is not None:
        call.require_equal(given.shape, (batch, tokens))
        # A first prompt counts on from the first position alone.
        first = part(part(given, 0, 0, 1), 1, 0, 1)
        places = given if starts else elementwise(call, operator.add, places, first)
    elif starts:
        places = elementwise(call, operator.add, places, reshape(starts, (batch, 1)))
    cosines, sines = (rows_of(call, call[x], places, problem=Problem.POSITION) for x in (_COSINES, _SINES))
    query, key = (rotated(call, x, cosines, sines, bool(interleaved)) for x in (query, key))
    return fusion_barrier(query), fusion_barrier(key) if stores_key else key


def _unpadded(call: Call, ends: Tensor, x: Tensor) -> Tensor:
    """With zeros for the padding, since a weight of 0 would not hide an infinity there."""
    is_real = elementwise(call, operator.lt, positions((x.shape[2], 1), 0), ends, dtype=DataType.BOOL)
    return elementwise(call, lambda y, keeps: select(keeps, y, 0), x, is_real)


def _filled_rows(cache: Tensor, ends: Tensor, total: Dim) -> Tensor:
    """What follows a sequence is never loaded, since nothing has cleared it in the caller's memory."""

    def element(at: Reader, index: Index) -> Scalar:
        end = at.lookup(at(ends, (index[0], 0, 0, 0)), total + 1)
        return at.when([end - 1 - index[2]], partial(at, cache, index), scalar.constant(0, cache.dtype))

    return Map(cache.dtype, replaced(cache.shape, 2, total), element, operands=(cache, ends))


def _presents(call: Call, key: Tensor, value: Tensor, starts: Tensor | None, capacity: Dim) -> list[Tensor]:
    """Each sequence's earlier tokens, then its new ones, and then zeros."""
    # Stored, since working it out for each row of each head would take longer than copying the row.
    sources = starts and fusion_barrier(sources_of(call, starts, key.shape[2], capacity, clears_rest=True))

    def padded(x: Tensor) -> Tensor:
        room = replaced(x.shape, 2, call.shape_env.size(capacity - x.shape[2]))
        return concatenate(call, [x, filled(scalar.constant(0, x.dtype), x.dtype, room)], 2)

    return [
        fusion_barrier(written(padded(past), new, sources, 2) if past and sources else padded(new))
        for past, new in ((call.optional(_PAST_KEY), key), (call.optional(_PAST_VALUE), value))
    ]
