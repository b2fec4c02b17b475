"""What a model does with each input, which tells what the input may hold."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

import onnx_ir as ir

from onnxfuse._graph.schemas import optional_input
from onnxfuse._verify.dataflow import Dataflow, computes, moves, scalar_of

# By op, the position of each input that holds indices, and that of the table that they index.
_TABLES = {
    "Gather": {1: 0},
    "GatherElements": {1: 0},
    "GatherBlockQuantized": {1: 0},
    "EmbedLayerNormalization": {0: 2, 1: 4, 8: 3},
    "QEmbedLayerNormalization": {0: 2, 1: 4},
}
_MICROSOFT = "com.microsoft"
_GROUPED = _MICROSOFT, "GroupQueryAttention"
_ROTARY_TABLES = {("", "RotaryEmbedding"): {3: 1}, (_MICROSOFT, "RotaryEmbedding"): {1: 2}, _GROUPED: {9: 7}}
_CACHES = {
    ("", "Attention"): (4, 5),
    (_MICROSOFT, "Attention"): (4,),
    (_MICROSOFT, "MultiHeadAttention"): (6, 7),
    _GROUPED: (3, 4),
}
_LAST_POSITION, _TOTAL_LENGTH = 5, 6  # among the inputs of GroupQueryAttention
_ATTENTIONS = ("Softmax", "Attention", "MultiHeadAttention")
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_PRODUCTS = ("MatMul", "Gemm", "Einsum", "FusedMatMul")
_MOST_COORDINATES = 4  # of a point, or settings in one input; more numbers than that are features
_MOST_SEGMENTS = 16  # a smaller table is not one of positions
ANY_POSITION = 8192  # how many positions there are taken to be where no table limits them


class Kind(Enum):
    DATA = auto()
    INDICES = auto()
    POSITIONS = auto()
    ANGLES = auto()  # floats that become one, as a timestep or a coordinate does
    MASK = auto()
    ADDED_MASK = auto()
    COUNTED_MASK = auto()  # whose sum is taken for the length, so that it cannot be padded
    LENGTHS = auto()
    LAST_POSITION = auto()
    TOTAL_LENGTH = auto()
    CACHE = auto()
    SWITCH = auto()  # one value that decides an If or a Loop
    FACTORS = auto()  # a few floats that decide a size, as a speed does


MASKS = Kind.MASK, Kind.ADDED_MASK, Kind.COUNTED_MASK


@dataclass(frozen=True)
class Role:
    kind: Kind
    limit: int = 0  # indices and positions are below it
    axis: int = 0  # along which a cache grows
    choices: tuple[float, ...] = ()  # of a switch


def input_roles(flow: Dataflow) -> dict[str, Role]:
    inputs = {x.name: x for x in flow.graph.inputs if x.name and not x.is_initializer()}
    roles = {name: _role(flow, value) for name, value in inputs.items()}
    tokens = {name: x.limit for name, x in roles.items() if x.kind == Kind.INDICES}
    is_decoder = any(x.kind == Kind.CACHE for x in roles.values())
    for name, value in inputs.items():
        role = roles[name]
        is_beside_tokens = _rank(value) == 2 and any(value.shape == inputs[x].shape for x in tokens)
        # Tokens and learned positions are both looked up. Only a name or the tables' sizes tell them apart.
        if role.kind == Kind.INDICES and (
            "position" in name.lower() or (is_decoder and _MOST_SEGMENTS < role.limit < max(tokens.values()))
        ):
            roles[name] = replace(role, kind=Kind.POSITIONS)
        elif role.kind == Kind.DATA and is_beside_tokens and not _is_float(value):
            roles[name] = Role(Kind.MASK)
    return roles


def counted_positions(flow: Dataflow) -> int:
    """The position limit of a model that derives positions from the lengths of its inputs, or else 0."""
    limits: list[int] = []
    for node in flow.nodes:
        if node.op_type in ("Range", "CumSum"):
            limits += _table_sizes(flow, node.outputs[0])
            limits += [ANY_POSITION] * _makes_an_angle(flow, node.outputs[0], through_products=True)
        elif (node.domain, node.op_type) == _GROUPED and not optional_input(node, 9):
            limits += _rows(optional_input(node, 7), 0)
        elif node.op_type == "Slice" and (ends := optional_input(node, 2)) and ends.producer():
            limits += _rows(node.inputs[0], int(scalar_of(optional_input(node, 3)) or 0))
    return max(limits, default=0)


def _role(flow: Dataflow, value: ir.Value) -> Role:
    direct = list(flow.uses(value, moves))
    is_named_a_mask = "mask" in (value.name or "").lower() and _rank(value) > 0
    if choices := _choices(flow, value):
        return Role(Kind.SWITCH, choices=choices)
    if _is_float(value):
        if is_named_a_mask:
            is_added = any(
                node.op_type in _ATTENTIONS
                or (node.op_type == "Add" and scalar_of(node.inputs[1 - x]) is None)
                for node, x in direct
            )
            return Role(Kind.ADDED_MASK if is_added else Kind.MASK)
        return _role_of_floats(flow, value)
    rows = min(_table_sizes(flow, value), default=0)
    is_rotary = any(x in _ROTARY_TABLES.get((node.domain, node.op_type), ()) for node, x in direct)
    can_count = (
        not is_named_a_mask and value.dtype is not None and value.dtype.name.endswith(("16", "32", "64"))
    )
    if is_rotary or (can_count and _makes_an_angle(flow, value, through_products=True)):
        return Role(Kind.POSITIONS, rows or ANY_POSITION)
    if rows:
        return Role(Kind.INDICES, rows)
    for node, position in direct:
        if (node.domain, node.op_type) == _GROUPED and position in (_LAST_POSITION, _TOTAL_LENGTH):
            return Role(Kind.LAST_POSITION if position == _LAST_POSITION else Kind.TOTAL_LENGTH)
    if _rank(value) == 1 and _is_compared_with_a_range(flow, direct):
        return Role(Kind.LENGTHS)
    later = list(flow.uses(value, _masks))
    if any((node.domain, node.op_type) == _GROUPED and x == _LAST_POSITION for node, x in later):
        return Role(Kind.COUNTED_MASK)
    attends = _rank(value) > 1 and any(node.op_type in _ATTENTIONS for node, _ in later)
    return Role(Kind.MASK if is_named_a_mask or attends else Kind.DATA)


def _role_of_floats(flow: Dataflow, value: ir.Value) -> Role:
    if (axis := _cache_axis(flow, value)) is not None:
        return Role(Kind.CACHE, axis=axis)
    last = value.shape[-1] if value.shape else 1
    is_few = isinstance(last, int) and last <= _MOST_COORDINATES
    if _makes_an_angle(flow, value, through_products=is_few or _rank(value) == 1):
        return Role(Kind.ANGLES)
    if is_few and _rank(value) <= 1 and any(x.op_type == "Range" for x, _ in flow.uses(value, computes)):
        return Role(Kind.FACTORS)
    return Role(Kind.DATA)


def _rank(value: ir.Value) -> int:
    return len(value.shape or ())


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _masks(node: ir.Node, position: int) -> bool:
    """Whether a mask may pass through `node` on its way to a softmax."""
    arithmetic = ("Add", "Sub", "Mul", "And", "Or", "Not", "Equal", "Where", "ReduceSum", "GatherND")
    return moves(node, position) or node.op_type in arithmetic


def _makes_an_angle(flow: Dataflow, value: ir.Value, through_products: bool) -> bool:
    def scales(node: ir.Node, position: int) -> bool:
        return (
            moves(node, position)
            or node.op_type in ("Add", "Sub", "Mul", "Neg", *_PRODUCTS * through_products)
            or (node.op_type, position) == ("Div", 0)
        )

    return any(node.op_type in ("Sin", "Cos") for node, _ in flow.uses(value, scales))


def _is_compared_with_a_range(flow: Dataflow, uses: list[tuple[ir.Node, int]]) -> bool:
    others = {node.inputs[1 - position] for node, position in uses if node.op_type in _COMPARISONS}
    ranges = (node.outputs[0] for node in flow.nodes if node.op_type == "Range")
    return bool(others) and not others.isdisjoint(flow.values(ranges, moves))


def _choices(flow: Dataflow, value: ir.Value) -> tuple[float, ...]:
    """Values on both sides of whatever a single value is compared with, if that decides what runs."""
    if value.shape is None or any(x != 1 for x in value.shape):
        return ()
    if not any((node.op_type, x) in (("If", 0), ("Loop", 1)) for node, x in flow.uses(value, computes)):
        return ()
    if value.dtype == ir.DataType.BOOL:
        return True, False
    compared = (node.inputs[1 - x] for node, x in flow.uses(value, moves) if node.op_type in _COMPARISONS)
    marks = [x for x in map(scalar_of, compared) if x is not None] or [1]
    return tuple(dict.fromkeys([*marks, *(y for x in marks for y in (x // 2, x + 1, x - 1))]))


def _cache_axis(flow: Dataflow, value: ir.Value) -> int | None:
    """The axis along which an attention op or a Concat extends `value` into an output, if it is a cache."""
    if _rank(value) < 3:
        return None
    for node, position in flow.uses(value, lambda node, x: moves(node, x) and node.op_type != "Concat"):
        if position in _CACHES.get((node.domain, node.op_type), ()):
            return -2
        if (node.op_type, position) == ("Concat", 0) and any(
            x in flow.graph.outputs for x in flow.values(node.outputs, moves)
        ):
            axis = node.attributes.get_int("axis", 0) if node.inputs[0] is value else -2
            return axis if axis and abs(axis) < _rank(value) else None
    return None


def _table_sizes(flow: Dataflow, value: ir.Value) -> Iterator[int]:
    """For every table that `value` indexes, perhaps after a constant is added, the indices that it has."""

    def selects(node: ir.Node, position: int) -> bool:
        return moves(node, position) or (node.op_type == "Where" and position > 0)

    for node, position in flow.uses(value, selects):
        rotary = _ROTARY_TABLES.get((node.domain, node.op_type), {})
        if node.op_type == "Add" and (offset := scalar_of(node.inputs[1 - position])):
            yield from (int(x - offset) for x in _table_sizes(flow, node.outputs[0]) if x > offset)
        elif (place := (rotary or _TABLES.get(node.op_type, {})).get(position)) is not None:
            axis = node.attributes.get_int("axis", node.attributes.get_int("gather_axis", 0))
            yield from _rows(optional_input(node, place), axis)


def _rows(table: ir.Value | None, axis: int) -> list[int]:
    """The axis's length, if it is known. A table may be kept in a narrower type."""
    while table and (node := table.producer()) and node.op_type in ("Cast", "DequantizeLinear", "Identity"):
        table = node.inputs[0]
    if table is None:
        return []
    constant = ir.convenience.get_const_tensor(table)
    shape = table.shape if constant is None else constant.shape
    return [x for x in (shape.dims if shape else ())[axis:][:1] if isinstance(x, int)]
