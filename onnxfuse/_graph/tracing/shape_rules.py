"""Shape rules for the nodes that neither the op table nor ONNX's inference covers.

Like an inferred shape, a rule steers planning and the report only.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxfuse._graph.schemas import is_op
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._ir.scalar import Apply, Constant, IndexValue, Scalar
from onnxfuse._ir.tensor import Map, Placeholder, Reader, Tensor
from onnxfuse._ops.registry import Call, UnsupportedError, known_integers
from onnxfuse._symbolic.expression import Dim, Symbol, leaves_of, lone_atom

_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "cast": lambda x: x,
}
_MOST_INLINED = 48  # tensors, in one index


def outputs_by_rule(trace: Trace, node: ir.Node) -> Sequence[Tensor]:
    """The outputs of a node without a kernel. Raises UnsupportedError unless a rule accepts it."""
    rule = _RULES.get((node.domain, node.op_type))
    inputs = [trace.find(value) if value else None for value in node.inputs]
    if rule is None or any(value and not x for value, x in zip(node.inputs, inputs, strict=True)):
        raise UnsupportedError
    return rule(Call(node, inputs, trace.context.opset, trace.shape_env))


def _recurrent(call: Call) -> list[Tensor]:
    x, weight, recurrence = call[0], call[1], call[2]
    call.require(x.rank == weight.rank == recurrence.rank == 3 and not call.attribute("layout", 0), "")
    (steps, batch, features), (directions, _, hidden) = x.shape, recurrence.shape
    call.require_equal([features], weight.shape[2:])
    state = (directions, batch, hidden)
    for slot, shape in {4: (batch,), 5: state, 6: state}.items():
        if given := call.optional(slot):
            call.require_equal(given.shape, shape)
    return [Placeholder(x.dtype, shape) for shape in ((steps, *state), state, state)]


def _short_time_fourier_transform(call: Call) -> list[Tensor]:
    """ONNX Runtime also takes a signal without its last axis, for which ONNX infers nothing."""
    signal, window = call[0], call.optional(2)
    steps, lengths = call.sizes(1) or [], call.sizes(3) or (window.shape if window else ())
    call.require(signal.rank in (2, 3) and len(steps) == len(lengths) == 1, "")
    room = signal.shape[1] - lengths[0]
    call.require(all(call.shape_env.at_least(*x) for x in ((steps[0], 1), (lengths[0], 1), (room, 0))), "")
    bins = lengths[0] // 2 + 1 if call.attribute("onesided", 1) else lengths[0]
    return [Placeholder(signal.dtype, (signal.shape[0], room // steps[0] + 1, bins, 2))]


def _top_k(call: Call) -> list[Tensor]:
    x, counts = call[0], call.sizes(1) or [call.attribute("k", -1)]
    axis = call.axis(call.attribute("axis", -1), x.rank)
    call.require(
        call.shape_env.at_least(counts[0], 0) and call.shape_env.at_least(x.shape[axis], counts[0]), ""
    )
    shape = (*x.shape[:axis], counts[0], *x.shape[axis + 1 :])
    return [Placeholder(x.dtype, shape), Placeholder(ir.DataType.INT64, shape)]


def _group_query_attention(call: Call) -> list[Tensor]:
    query, heads, groups = call[0], call.attribute("num_heads"), call.attribute("kv_num_heads")
    call.require(query.rank == 3 and all(isinstance(x, int) and x > 0 for x in (heads, groups)), "")
    batch, tokens, width = query.shape
    # Without a key, the query holds the keys and the values too.
    head = width // (heads if call.optional(1) else heads + 2 * groups)
    pasts = list(filter(None, map(call.optional, (3, 4))))
    for past in pasts:
        call.require(past.rank == 4, "")
        call.require_equal(past.shape, (batch, groups, pasts[0].shape[2], head))
    total = tokens + (pasts[0].shape[2] if pasts else 0)
    call.require_equal(call.sizes(6) or [], [total])
    cache = (batch, groups, total, head)
    return [Placeholder(query.dtype, shape) for shape in ((batch, tokens, heads * head), cache, cache)]


_RULES: dict[tuple[str, str], Callable[[Call], Sequence[Tensor]]] = {
    ("", "GRU"): _recurrent,
    ("", "LSTM"): _recurrent,
    ("", "RNN"): _recurrent,
    ("", "STFT"): _short_time_fourier_transform,
    ("", "TopK"): _top_k,
    ("com.microsoft", "GroupQueryAttention"): _group_query_attention,
}


def gathered_extents(trace: Trace, node: ir.Node) -> list[tuple[Dim, Dim]]:
    """For a gather whose last index follows from sizes alone: each axis's size, and the size that it reads.

    That is how a decoder may say that its mask covers the past and the new tokens.
    """
    if not is_op(node, "Gather", "GatherND"):
        return []
    table, indices = (trace[value] for value in node.inputs if value)
    if node.op_type == "Gather" and indices.size == 1 and (known := known_integers(indices)):
        reach = known[0] + 1 if trace.shape_env.hint(known[0]) >= 0 else -known[0]
        return [(table.shape[node.attributes.get_int("axis", 0)], trace.shape_env.hint(reach))]
    if not isinstance(indices, Map):
        return []
    last = tuple(size - 1 for size in indices.shape)
    if node.op_type == "Gather":
        places = {node.attributes.get_int("axis", 0): last}
    else:
        first = node.attributes.get_int("batch_dims", 0)
        places = {first + x: (*last[:-1], x) for x in range(trace.shape_env.hint(indices.shape[-1]))}
    reader: Reader = Reader(lambda _: len(reader.elements) > _MOST_INLINED)
    found = {axis: _as_size(reader(indices, place)) for axis, place in places.items()}
    return [(table.shape[axis], index + 1) for axis, index in found.items() if index is not None]


def is_read_whole(extent: Dim, reach: Dim) -> bool:
    """An axis with a symbol of its own, which a gather reads up to another size, is meant to be that size."""
    own, others = lone_atom(extent), leaves_of(reach)
    return own is not None and bool(others) and own not in others


def unify_gathered_sizes(trace: Trace, node: ir.Node) -> None:
    """Give an axis that `node` reads whole the size that it reads, which also proves its indices in range."""
    for extent, reach in gathered_extents(trace, node):
        if is_read_whole(extent, reach):
            trace.shape_env.unify(extent, reach)


def _as_size(x: Scalar) -> Dim | None:
    if not x.dtype.is_integer():
        return None
    if isinstance(x, Constant):
        return int(x.value)
    if isinstance(x, IndexValue) and all(isinstance(atom, Symbol) for atom in leaves_of(x.value)):
        return x.value
    if isinstance(x, Apply) and x.function in _ARITHMETIC:
        operands = list(map(_as_size, x.operands))
        return None if None in operands else _ARITHMETIC[x.function](*operands)
    return None
