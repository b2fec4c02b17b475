"""For each op: which shares of its operands make a rank's share of its result."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxfuse._graph.rewrite import is_used
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._ops.registry import known_integers
from onnxfuse._symbolic.expression import Dim, divide_exactly, product
from onnxfuse._symbolic.indexing import Shape


class Split(NamedTuple):
    """The axis is `repeats` times these `sections`, and each rank holds an equal run of every section.

    A merged QKV has three sections, and an axis of batch times heads has a repeat for each of the batch.
    """

    axis: int
    sections: tuple[Dim, ...]
    repeats: Dim = 1
    is_padded: bool = False  # with zeros, up to a length that the ranks divide

    @property
    def is_one_run(self) -> bool:
        return self.repeats == 1 and len(self.sections) == 1

    def on(self, axis: int) -> "Split":
        return self._replace(axis=axis)


class Step(NamedTuple):
    """How a rank runs a node. None stands for a whole tensor, as does any slot that is not listed."""

    operands: Sequence[Split | None]
    results: Sequence[Split | None]
    divided_entries: Sequence[int] = ()  # of the sizes that are its second operand
    divided_attributes: Sequence[str] = ()
    heads: int = 0  # if it is a product of an attention
    broadcast: Sequence[int] = ()  # operands whose split axis may turn out to have one place

    def operand(self, slot: int) -> Split | None:
        return self.operands[slot] if slot < len(self.operands) else None


class Site:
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


Rule = Callable[[Site, Split], Step | None]
_RULES: dict[str, Rule] = {}
# These treat a padded row like any other, and have no operand that states its length.
_TAKE_PADDING: set[str] = set()


def step_for(node: ir.Node, trace: Trace, wanted: Sequence[Split | None]) -> Step | None:
    """A way to get these shares of its results, if there is one."""
    name, split = f"{node.domain}::{node.op_type}".removeprefix("::"), next(filter(None, wanted))
    if node in trace.unsupported or name not in (_TAKE_PADDING if split.is_padded else _RULES):
        return None
    site = Site(node, trace)
    step = _sections(site, wanted) if name == "Split" and site.axis(0) == split.axis else None
    step = step or _RULES[name](site, split)
    if step is None or any(map(is_used, node.outputs[len(step.results) :])):
        return None
    return step if all(x in (None, y) for x, y in zip(wanted, step.results, strict=False)) else None


def _rule(names: str, takes_padding: bool = False) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        _TAKE_PADDING.update(names.split() if takes_padding else ())
        return rule

    return register


def _broadcast(split: Split, operand: Shape, result: Shape) -> Split | None:
    axis = split.axis - len(result) + len(operand)
    return None if axis < 0 or (operand[axis] == 1 and result[split.axis] != 1) else split.on(axis)


@_rule(
    "Add Sub Mul Div Pow Neg Abs Sum Max Min Sqrt Reciprocal Exp Log Erf Tanh Sin Cos Clip Cast Identity "
    "Where IsNaN IsInf Equal Less LessOrEqual Greater GreaterOrEqual And Or Not "
    "Relu LeakyRelu Elu Sigmoid HardSigmoid HardSwish Softplus Mish Swish Gelu "
    "com.microsoft::Gelu com.microsoft::BiasGelu com.microsoft::FastGelu com.microsoft::QuickGelu",
    takes_padding=True,
)
def _elementwise(site: Site, split: Split) -> Step:
    return Step(
        [_broadcast(split, x, site.shape) for x in site.shapes], [split], broadcast=range(len(site.shapes))
    )


@_rule("QuantizeLinear DequantizeLinear")
def _quantization(site: Site, split: Split) -> Step | None:
    if site.attribute("block_size", 0):
        return None
    is_along = product(site.shapes[1]) != 1 and site.axis(1) == split.axis
    return Step([split, *[split.on(0)] * (2 if is_along else 0)], [split])


@_rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization", takes_padding=True)
def _norm(site: Site, split: Split) -> Step | None:
    return _elementwise(site, split) if split.axis < site.axis(-1) else None


@_rule("Softmax LogSoftmax")
def _softmax(site: Site, split: Split) -> Step | None:
    # Before opset 13 it also runs over all later axes.
    return Step([split], [split]) if split.axis < site.axis(-1 if site.opset >= 13 else 1) else None


@_rule("ReduceMean ReduceSum ReduceMax ReduceL2 ReduceSumSquare", takes_padding=True)
def _reduction(site: Site, split: Split) -> Step | None:
    axes = site.node.attributes.get_ints("axes") or site.sizes(1)
    is_in_front = bool(axes) and all(x % len(site.shapes[0]) > split.axis for x in axes)
    return Step([split], [split]) if is_in_front else None


@_rule("Transpose")
def _transpose(site: Site, split: Split) -> Step:
    order = site.node.attributes.get_ints("perm") or range(len(site.shape))[::-1]
    return Step([split.on(order[split.axis])], [split])


@_rule("Reshape Flatten Squeeze Unsqueeze")
def _reshape(site: Site, split: Split) -> Step | None:
    before = _same_elements(split, site.shape, site.shapes[0])
    if before is None:
        return None
    if site.node.op_type == "Squeeze" and not site.sizes(1) and "axes" not in site.node.attributes:
        return None  # it would also take an axis of which a rank holds one place
    if site.node.op_type != "Reshape":
        return Step([before], [split])
    target = site.sizes(1)
    # A zero copies the operand's size, which is a share only on the operand's split axis.
    if before.axis != split.axis and any(target[x : x + 1] == [0] for x in (before.axis, split.axis)):
        return None
    return Step([before], [split], [split.axis] * (target[split.axis] not in (0, -1)))


def _same_elements(split: Split, shape: Shape, other: Shape) -> Split | None:
    """The split of a reshaped tensor that gives each rank the same elements."""
    runs = product(shape[: split.axis]) * split.repeats
    for axis, extent in enumerate(other):
        repeats = divide_exactly(runs, product(other[:axis]))
        length = None if repeats is None else divide_exactly(extent, repeats)
        if repeats is None or not isinstance(length, int) or length == 1:
            continue
        if len(split.sections) == 1:
            return Split(axis, (length,), repeats)
        inner, others = product(shape[split.axis + 1 :]), product(other[axis + 1 :])
        sections = [divide_exactly(x * inner, others) for x in split.sections]
        return Split(axis, tuple(sections), repeats) if all(isinstance(x, int) for x in sections) else None
    return None


@_rule("Expand")
def _expand(site: Site, split: Split) -> Step:
    target = _broadcast(split, tuple(site.sizes(1)), site.shape)
    return Step([_broadcast(split, site.shapes[0], site.shape)], [split], [target.axis] if target else [])


@_rule("Slice")
def _slice(site: Site, split: Split) -> Step | None:
    axes = site.sizes(3) or range(len(site.sizes(1)))
    return None if split.axis in (x % len(site.shape) for x in axes) else Step([split], [split])


@_rule("Concat")
def _concat(site: Site, split: Split) -> Step | None:
    return None if site.axis(0) == split.axis else Step([split] * len(site.shapes), [split])


@_rule("Split")
def _split(site: Site, split: Split) -> Step | None:
    return None if site.axis(0) == split.axis else Step([split], [split] * len(site.node.outputs))


def _sections(site: Site, wanted: Sequence[Split | None]) -> Step | None:
    splits = [x for x in wanted if x and x.repeats == 1 and x.axis == site.axis(0)]
    if len(splits) < len(wanted):
        return None
    whole = Split(site.axis(0), tuple(length for x in splits for length in x.sections))
    return Step([whole], splits, range(len(site.sizes(1))), ["split"] * ("split" in site.node.attributes))


@_rule("Gather")
def _gather(site: Site, split: Split) -> Step | None:
    axis, rank = site.axis(0), len(site.shapes[1])
    if axis <= split.axis < axis + rank:
        return None
    return Step([split if split.axis < axis else split.on(split.axis - rank + 1)], [split])


@_rule("MatMul")
def _matmul(site: Site, split: Split) -> Step | None:
    (left, right), from_the_end = site.shapes, len(site.shape) - split.axis
    if min(len(left), len(right)) < 2 or from_the_end == 2:
        return None
    if from_the_end == 1:
        return Step([None, split.on(len(right) - 1)], [split], heads=int(len(right) > 2))
    return _elementwise(site, split)._replace(heads=sum(split.sections))


@_rule("Gemm")
def _gemm(site: Site, split: Split) -> Step | None:
    bias = [_broadcast(split, x, site.shape) for x in site.shapes[2:]]
    return Step([None, split.on(1 - site.attribute("transB", 0)), *bias], [split]) if split.axis else None


@_rule("RotaryEmbedding")
def _rotary(site: Site, split: Split) -> Step | None:
    if not _is_by_heads(site, split):
        return None
    return Step([split], [split], (), ["num_heads"] * bool(site.attribute("num_heads", 0)))


@_rule("Attention")
def _attention(site: Site, split: Split) -> Step | None:
    if not _is_by_heads(site, split):
        return None
    is_flat = len(site.shape) == 3
    heads, key_heads = (
        site.attribute(name, 0) if is_flat else shape[1]
        for name, shape in zip(("q_num_heads", "kv_num_heads"), site.shapes, strict=False)
    )
    query, key, value = (Split(split.axis, (x[split.axis],)) for x in site.shapes[:3])
    scores, cache = Split(1, (heads,)), Split(1, (key_heads,))
    mask = _broadcast(scores, (*site.shapes, ())[3], (0, heads, 0, 0))
    counts = ["q_num_heads", "kv_num_heads"]
    if key_heads == 1:
        key, value, cache, counts = None, None, None, counts[:1]
    counts = [x for x in counts if site.attribute(x, 0)]
    return Step(
        [query, key, value, mask, cache, cache], [split, cache, cache, scores], (), counts, heads, [3]
    )


def _is_by_heads(site: Site, split: Split) -> bool:
    return split.is_one_run and split.axis == (2 if len(site.shape) == 3 else 1)
