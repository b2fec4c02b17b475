"""The attention ops that ONNX Runtime's transformer optimizer writes."""

import operator

from onnx_ir import DataType

from onnxfuse._ir import scalar
from onnxfuse._ir.dtypes import finite_limits
from onnxfuse._ir.problems import Problem
from onnxfuse._ir.scalar import cast, minimum, position, select
from onnxfuse._ir.tensor import ShapeTensor, Tensor
from onnxfuse._ops.attention import (
    all_of,
    appended,
    join_heads,
    keys_before,
    keys_near,
    per_batch,
    scaled_scores,
    split_heads,
    weighted_values,
)
from onnxfuse._ops.checks import checked
from onnxfuse._ops.compose import added, concatenate, elementwise, fusion_barrier, part, reshape
from onnxfuse._ops.reductions import softmax_over
from onnxfuse._ops.registry import Call, Kind, op
from onnxfuse._symbolic.expression import Dim
from onnxfuse._symbolic.indexing import Shape


def _unpadded(call: Call, mask: Tensor, scores: Shape) -> Tensor:
    """Which keys are not padding, from lengths, from ends and starts, or from a flag per key or score."""
    batch, _, queries, keys = scores
    call.require(mask.dtype.is_integer() and 1 <= mask.rank <= 3, "no kernel takes its form of mask")
    if mask.rank == 1 and call.node.op_type == "Attention":  # MultiHeadAttention takes a negative one for 0
        capped = elementwise(call, lambda x: minimum(x, cast(position(keys), x.dtype)), mask)
        mask = checked(call, capped, keys + 1, Problem.KEY_COUNT)
    if mask.rank == 1 and call.shape_env.match(mask.shape[0], batch):
        return keys_before(call, per_batch(call, mask, scores), scores)
    if mask.rank == 1:
        call.require(call.shape_env.equal(mask.shape[0], 2 * batch), "no kernel takes its form of mask")
        end, start = (
            keys_before(call, per_batch(call, part(mask, 0, x, batch), scores), scores) for x in (0, batch)
        )
        return all_of(call, [end, elementwise(call, operator.invert, start)])
    call.require_equal(mask.shape, (batch, keys) if mask.rank == 2 else (batch, queries, keys))
    flags = reshape(mask, (batch, 1, 1 if mask.rank == 2 else queries, keys))
    return elementwise(call, lambda x: x > 0, flags, dtype=DataType.BOOL)


def _attended(
    call: Call, query: Tensor, key: Tensor, value: Tensor, past: Dim, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    """A padded key's score gains `mask_filter_value`, and a causally masked one the lowest float instead."""
    call.require_equal(key.shape[:3], value.shape[:3])
    scores = scaled_scores(call, query, key, call.attribute("scale") or None)
    shape, fill = scores.shape, call.attribute("mask_filter_value", -10000.0)
    zero, lowest = scalar.constant(0, scores.dtype), finite_limits(scores.dtype)[0]
    penalty: Tensor | None = None
    if mask is not None:
        penalty = elementwise(
            call, lambda x: select(x, zero, fill), _unpadded(call, mask, shape), dtype=scores.dtype
        )
    if call.attribute("unidirectional", 0):
        call.require_equal([shape[3]], [past + shape[2]])
        (is_earlier,) = keys_near(call, past, -1, 0, shape)
        penalty = penalty or ShapeTensor(scores.dtype, (), (0,))
        penalty = elementwise(call, lambda x, is_seen: select(is_seen, x, lowest), penalty, is_earlier)
    if bias is not None:
        penalty = bias if penalty is None else elementwise(call, operator.add, penalty, bias)
    if penalty is not None:
        scores = elementwise(call, operator.add, scores, penalty, shape=shape)
    return join_heads(weighted_values(call, softmax_over(call, scores, [3]), value))


@op("com.microsoft::MultiHeadAttention", Kind.ANCHOR, fits_a_function=lambda types: len(types) == 1)
def multi_head_attention(call: Call) -> list[Tensor]:
    heads, bias, past_key, past_value = call.attribute("num_heads"), *map(call.optional, (3, 6, 7))
    call.require(call.optional(8) is call.optional(9) is None, "no kernel updates a cache in place")
    call.require(call[0].rank == 3 and call[1].rank == call[2].rank in (3, 4), "its inputs are packed")
    call.require((past_key is None) == (past_value is None), "it has half of a cache")
    call.require(call[1].rank == 3 or past_key is None, "it has both split keys and a cache")
    operands, start = [], 0
    for x in (call[0], call[1], call[2]):
        if x.rank == 3 and bias is not None:
            width = call.shape_env.fixed(x.shape[2])
            call.require(
                bias.rank == 1 and call.shape_env.at_least(bias.size, start + width), "its bias is too short"
            )
            x, start = fusion_barrier(added(call, x, part(bias, 0, start, width))), start + width
        operands.append(split_heads(call, x, heads) if x.rank == 3 else x)
    key, value = appended(call, past_key, operands[1]), appended(call, past_value, operands[2])
    past = 0 if past_key is None else past_key.shape[2]
    return [_attended(call, operands[0], key, value, past, call.optional(4), call.optional(5)), key, value]


@op("com.microsoft::Attention", Kind.ANCHOR)
def projected_attention(call: Call) -> list[Tensor]:
    x, weight, past, heads = call[0], call[1], call.optional(4), call.attribute("num_heads")
    call.require(not call.attribute("past_present_share_buffer", 0), "no kernel updates a cache in place")
    call.require(not call.attribute("do_rotary", 0), "no kernel takes its rotary embedding")
    call.attribute("rotary_embedding_dim")
    call.require(x.rank == 3 and weight.rank == 2, "its inputs are malformed")
    columns = call.shape_env.fixed(weight.shape[1])
    widths = call.attribute("qkv_hidden_sizes") or [columns // 3] * 3
    call.require(
        len(widths) == 3 and min(widths) > 0 and sum(widths) == columns, "its widths do not fit its weight"
    )
    projected = fusion_barrier(added(call, call.standard("MatMul", x, weight), call.optional(2)))
    query, key, value = (
        split_heads(call, part(projected, 2, sum(widths[:place]), width), heads)
        for place, width in enumerate(widths)
    )
    outputs = []
    call.require(past is None or call.has_output(1), "it does not return its cache")
    if call.has_output(1):
        call.require(past is None or past.rank == 5, "its cache is malformed")
        present = appended(
            call, past, concatenate(call, [reshape(y, (1, *y.shape)) for y in (key, value)], 0)
        )
        if past is not None:
            key, value = (reshape(part(present, 0, place, 1), present.shape[1:]) for place in (0, 1))
        outputs.append(present)
    earlier = 0 if past is None else past.shape[3]
    return [_attended(call, query, key, value, earlier, call.optional(3), call.optional(5)), *outputs]
