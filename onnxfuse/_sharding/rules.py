"""Sharding rules: for each op, which shards of its operands give a rank its shard of the result."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import onnx_ir as ir

from onnxfuse._graph.rewrite import is_used
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._ops.registry import known_integers
from onnxfuse._sharding.spec import ShardSpec, Strategy
from onnxfuse._symbolic.expression import Dim, divide_exactly, product
from onnxfuse._symbolic.indexing import Shape


class TracedNode:
    """A node with the shapes of its operands and of its first result."""

    def __init__(self, node: ir.Node, trace: Trace) -> None:
        self.node, self.opset, self._trace = node, trace.context.opset, trace
        self.shapes = [trace[x].shape if x else () for x in node.inputs]
        self.shape = trace[node.outputs[0]].shape

    def attribute(self, name: str, default: int) -> int:
        return self.node.attributes.get_int(name, default)

    def axis(self, default: int) -> int:
        return self.attribute("axis", default) % len(self.shapes[0])

    def sizes(self, slot: int) -> list[Dim]:
        value = self.node.inputs[slot] if slot < len(self.node.inputs) else None
        return (value and known_integers(self._trace[value])) or []


Rule = Callable[[TracedNode, ShardSpec], Strategy | None]
_AnyRule = TypeVar("_AnyRule", bound=Rule)
_RULES: dict[str, Rule] = {}
# These treat a padded row like any other, and have no operand that states its length.
_ACCEPT_PADDING: set[str] = set()


def strategy_for(node: ir.Node, trace: Trace, wanted: Sequence[ShardSpec | None]) -> Strategy | None:
    """The strategy that gives the node's results the `wanted` sharding, if there is one."""
    name, spec = f"{node.domain}::{node.op_type}".removeprefix("::"), next(filter(None, wanted))
    if node in trace.unsupported or name not in (_ACCEPT_PADDING if spec.is_padded else _RULES):
        return None
    traced = TracedNode(node, trace)
    strategy = _sections(traced, wanted) if name == "Split" and traced.axis(0) == spec.axis else None
    strategy = strategy or _RULES[name](traced, spec)
    if strategy is None or any(map(is_used, node.outputs[len(strategy.results) :])):
        return None
    return strategy if all(x in (None, y) for x, y in zip(wanted, strategy.results, strict=False)) else None


def _rule(names: str, accepts_padding: bool = False) -> Callable[[_AnyRule], _AnyRule]:
    def register(rule: _AnyRule) -> _AnyRule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        _ACCEPT_PADDING.update(names.split() if accepts_padding else ())
        return rule

    return register


def _broadcast(spec: ShardSpec, operand: Shape, result: Shape) -> ShardSpec | None:
    axis = spec.axis - len(result) + len(operand)
    return None if axis < 0 or (operand[axis] == 1 and result[spec.axis] != 1) else spec.on(axis)


@_rule(
    "Add Sub Mul Div Pow Neg Abs Sum Max Min Sqrt Reciprocal Exp Log Erf Tanh Sin Cos Clip Cast Identity "
    "Where IsNaN IsInf Equal Less LessOrEqual Greater GreaterOrEqual And Or Not "
    "Relu LeakyRelu Elu Sigmoid HardSigmoid HardSwish Softplus Mish Swish Gelu "
    "com.microsoft::Gelu com.microsoft::BiasGelu com.microsoft::FastGelu com.microsoft::QuickGelu",
    accepts_padding=True,
)
def _elementwise(traced: TracedNode, spec: ShardSpec) -> Strategy:
    return Strategy(
        [_broadcast(spec, x, traced.shape) for x in traced.shapes],
        [spec],
        broadcast=range(len(traced.shapes)),
    )


@_rule("QuantizeLinear DequantizeLinear")
def _quantization(traced: TracedNode, spec: ShardSpec) -> Strategy | None:
    if traced.attribute("block_size", 0):
        return None
    is_along = product(traced.shapes[1]) != 1 and traced.axis(1) == spec.axis
    return Strategy([spec, *[spec.on(0)] * (2 if is_along else 0)], [spec])


@_rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization", accepts_padding=True)
def _norm(traced: TracedNode, spec: ShardSpec) -> Strategy | None:
    return _elementwise(traced, spec) if spec.axis < traced.axis(-1) else None


@_rule("Softmax LogSoftmax")
def _softmax(traced: TracedNode, spec: ShardSpec) -> Strategy | None:
    # Before opset 13 it also runs over all later axes.
    return Strategy([spec], [spec]) if spec.axis < traced.axis(-1 if traced.opset >= 13 else 1) else None


@_rule("ReduceMean ReduceSum ReduceMax ReduceL2 ReduceSumSquare", accepts_padding=True)
def _reduction(traced: TracedNode, spec: ShardSpec) -> Strategy | None:
    axes = traced.node.attributes.get_ints("axes") or traced.sizes(1)
    is_in_front = bool(axes) and all(
        isinstance(x, int) and x % len(traced.shapes[0]) > spec.axis for x in axes
    )
    return Strategy([spec], [spec]) if is_in_front else None


@_rule("Transpose")
def _transpose(traced: TracedNode, spec: ShardSpec) -> Strategy:
    order = traced.node.attributes.get_ints("perm") or range(len(traced.shape))[::-1]
    return Strategy([spec.on(order[spec.axis])], [spec])


@_rule("Reshape Flatten Squeeze Unsqueeze")
def _reshape(traced: TracedNode, spec: ShardSpec) -> Strategy | None:
    before = _same_elements(spec, traced.shape, traced.shapes[0])
    if before is None:
        return None
    if traced.node.op_type == "Squeeze" and not traced.sizes(1) and "axes" not in traced.node.attributes:
        return None  # it would also take an axis of which a shard has size 1
    if traced.node.op_type != "Reshape":
        return Strategy([before], [spec])
    target = traced.sizes(1)
    # A zero copies the operand's size, which is a shard's only on the operand's sharded axis.
    if before.axis != spec.axis and any(target[x : x + 1] == [0] for x in (before.axis, spec.axis)):
        return None
    return Strategy([before], [spec], divided_entries=[spec.axis] * (target[spec.axis] not in (0, -1)))


def _same_elements(spec: ShardSpec, shape: Shape, other: Shape) -> ShardSpec | None:
    """The sharding of a reshaped tensor that gives each rank the same elements."""
    runs = product(shape[: spec.axis]) * spec.repeats
    for axis, extent in enumerate(other):
        repeats = divide_exactly(runs, product(other[:axis]))
        length = None if repeats is None else divide_exactly(extent, repeats)
        if repeats is None or not isinstance(length, int) or length == 1:
            continue
        if len(spec.sections) == 1:
            return ShardSpec(axis, (length,), repeats)
        inner, others = product(shape[spec.axis + 1 :]), product(other[axis + 1 :])
        scaled = (divide_exactly(x * inner, others) for x in spec.sections)
        sections = tuple(x for x in scaled if isinstance(x, int))
        return ShardSpec(axis, sections, repeats) if len(sections) == len(spec.sections) else None
    return None


@_rule("Expand")
def _expand(traced: TracedNode, spec: ShardSpec) -> Strategy:
    target = _broadcast(spec, tuple(traced.sizes(1)), traced.shape)
    return Strategy(
        [_broadcast(spec, traced.shapes[0], traced.shape)],
        [spec],
        divided_entries=[target.axis] if target else [],
    )


@_rule("Slice")
def _slice(traced: TracedNode, spec: ShardSpec) -> Strategy | None:
    axes = traced.sizes(3) or range(len(traced.sizes(1)))
    return None if spec.axis in (x % len(traced.shape) for x in axes) else Strategy([spec], [spec])


@_rule("Concat")
def _concat(traced: TracedNode, spec: ShardSpec) -> Strategy | None:
    return None if traced.axis(0) == spec.axis else Strategy([spec] * len(traced.shapes), [spec])


@_rule("Split")
def _split(traced: TracedNode, spec: ShardSpec) -> Strategy | None:
    return None if traced.axis(0) == spec.axis else Strategy([spec], [spec] * len(traced.node.outputs))


def _sections(traced: TracedNode, wanted: Sequence[ShardSpec | None]) -> Strategy | None:
    specs = [x for x in wanted if x and x.repeats == 1 and x.axis == traced.axis(0)]
    if len(specs) < len(wanted):
        return None
    whole = ShardSpec(traced.axis(0), tuple(length for x in specs for length in x.sections))
    return Strategy(
        [whole],
        specs,
        divided_entries=range(len(traced.sizes(1))),
        divided_attributes=["split"] * ("split" in traced.node.attributes),
    )


@_rule("Gather")
def _gather(traced: TracedNode, spec: ShardSpec) -> Strategy | None:
    axis, rank = traced.axis(0), len(traced.shapes[1])
    if axis <= spec.axis < axis + rank:
        return None
    return Strategy([spec if spec.axis < axis else spec.on(spec.axis - rank + 1)], [spec])


@_rule("MatMul")
def _matmul(traced: TracedNode, spec: ShardSpec) -> Strategy | None:
    (a, b), from_the_end = traced.shapes, len(traced.shape) - spec.axis
    if min(len(a), len(b)) < 2 or from_the_end == 2:
        return None
    if from_the_end == 1:
        return Strategy([None, spec.on(len(b) - 1)], [spec], heads=int(len(b) > 2))
    return _elementwise(traced, spec)._replace(heads=sum(spec.sections))


@_rule("Gemm")
def _gemm(traced: TracedNode, spec: ShardSpec) -> Strategy | None:
    bias = [_broadcast(spec, x, traced.shape) for x in traced.shapes[2:]]
    return Strategy([None, spec.on(1 - traced.attribute("transB", 0)), *bias], [spec]) if spec.axis else None


@_rule("RotaryEmbedding")
def _rotary(traced: TracedNode, spec: ShardSpec) -> Strategy | None:
    if not _is_by_heads(traced, spec):
        return None
    return Strategy([spec], [spec], divided_attributes=["num_heads"] * bool(traced.attribute("num_heads", 0)))


@_rule("Attention")
def _attention(traced: TracedNode, spec: ShardSpec) -> Strategy | None:
    if not _is_by_heads(traced, spec):
        return None
    is_flat = len(traced.shape) == 3
    heads, kv_heads = (
        traced.attribute(name, 0) if is_flat else shape[1]
        for name, shape in zip(("q_num_heads", "kv_num_heads"), traced.shapes, strict=False)
    )
    sizes = [x for x in (heads, kv_heads, *(x[spec.axis] for x in traced.shapes[:3])) if isinstance(x, int)]
    if len(sizes) < 5:
        return None  # a dynamic size might not divide among the ranks
    scores, cache, query, key, value = (
        ShardSpec(axis, (size,)) for axis, size in zip((1, 1, *[spec.axis] * 3), sizes, strict=True)
    )
    mask = _broadcast(scores, (*traced.shapes, ())[3], (0, heads, 0, 0))

    def per_kv_head(sharded: ShardSpec) -> ShardSpec | None:
        return None if kv_heads == 1 else sharded  # a single KV head is replicated

    counts = ["q_num_heads"] if kv_heads == 1 else ["q_num_heads", "kv_num_heads"]
    return Strategy(
        operands=[query, per_kv_head(key), per_kv_head(value), mask, *[per_kv_head(cache)] * 2],
        results=[spec, *[per_kv_head(cache)] * 2, scores],
        divided_attributes=[x for x in counts if traced.attribute(x, 0)],
        heads=scores.sections[0],
        broadcast=[3],
    )


def _is_by_heads(traced: TracedNode, spec: ShardSpec) -> bool:
    return spec.is_contiguous and spec.axis == (2 if len(traced.shape) == 3 else 1)
