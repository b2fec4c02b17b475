"""Find the values that angles, coordinates and indices are made from, which no precision may round.

An activation tolerates a relative error of a thousandth. A position does not: at 8,000 radians, that
error is more than a full turn.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir import DataType

from onnxfuse._graph.control_flow import If, Loop
from onnxfuse._graph.edges import nested_graphs, subgraphs
from onnxfuse._graph.tracing.trace import Context
from onnxfuse._ops.registry import Kind, find_op
from onnxfuse._support.locks import cached_property


def _each(op_types: str, *slots: int) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(op_types.split(), slots)


# The inputs that are positions.
_POSITIONS = {
    **_each("Sin Cos Tan AffineGrid OneHot", 0),
    **_each("GridSample RoiAlign MaxRoiPool CropAndResize Upsample", 1),
    **_each("Gather GatherElements GatherND Scatter ScatterElements ScatterND", 1),
    **_each("DeformConv", 2),
    **_each("Resize", 1, 2),
    **_each("Range", 0, 1, 2),
}
_ROUNDINGS = {"Floor", "Ceil", "Round", "Mod"}
_SHORT_TYPES = (DataType.INT16, DataType.UINT16)
_INDEX_TYPES = (DataType.INT32, DataType.INT64, DataType.UINT32, DataType.UINT64)
# Outputs that are selected by comparing scores. A whole network may lie behind those, as behind any output.
_SELECTIONS = {**_each("ArgMax ArgMin Hardmax NonZero NonMaxSuppression", 0), **_each("TopK", 1)}
_COMPARISONS = _each("Equal Greater GreaterOrEqual Less LessOrEqual IsInf IsNaN", 0)
_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_SUMS = {"Add", "Sub", "Sum", "Mean", "Neg", "CumSum", "ReduceSum", "ReduceMean", "If", "Loop"}
_GEMMS = {"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "FusedMatMul", "TransposeMatMul"}
# With two operands that come from GEMMs, as in x * sigmoid(x), these are activations.
_SCALINGS = {"Mul", "Div", "Mod", "Where", "Cast", "CastLike", "Floor", "Ceil", "Round"}
# Activations that map integers to integers, as plain arithmetic does.
_CLAMPS = {"Relu", "Clip", "Abs", "Min", "Max", "ReduceMin", "ReduceMax"}


@dataclass
class Positions:
    values: set[ir.Value] = field(default_factory=set)  # these are stored in the model's own type
    nodes: set[ir.Node] = field(default_factory=set)  # these keep float32's accuracy
    direct: set[ir.Node] = field(default_factory=set)  # those with no activation between them and a position


class _Path(NamedTuple):
    """What lies between a value and the position that it leads to."""

    has_gemm: bool = False
    has_activation: bool = False  # with a GEMM after it
    is_coarse: bool = False  # it ends in a selection or a rounding, so only the last GEMMs matter
    is_integral: bool = False  # it ends in an integer, and every step maps integers to integers


def find_positions(context: Context) -> Positions:
    flow, found = _Dataflow(context), Positions()
    pending = [x for node in flow.nodes for x in _positions_of(node, context)]
    seen: set[tuple[ir.Value, _Path]] = set()
    while pending:
        value, path = step = pending.pop()
        if step in seen or value in context.constants:
            continue
        seen.add(step)
        found.values.add(value)
        if node := value.producer():
            is_compared = _is_compared(node, value)
            is_integral = (
                path.is_integral and not is_compared and (node.op_type in _CLAMPS or flow.is_linear(node))
            )
            path = _Path(
                path.has_gemm or is_anchor(node),
                path.has_activation or (path.has_gemm and not is_integral and not flow.is_linear(node)),
                path.is_coarse or is_compared,
                is_integral,
            )
            if node.op_type in _QUANTIZERS or (path.has_activation and path.is_coarse):
                continue
            found.nodes.add(node)
            if not path.has_activation:
                found.direct.add(node)
        pending += [(source, path) for source in flow.sources(value)]
    return found


def _positions_of(node: ir.Node, context: Context) -> Iterator[tuple[ir.Value, _Path]]:
    """The positions among the inputs and outputs of `node`."""
    op_type, cast_type = node.op_type, _cast_type(node)
    for slot, value in enumerate(node.inputs):
        if value and slot in _POSITIONS.get(op_type, ()):
            yield value, _Path()
    # A comparison with one constant is an activation or a threshold, and any other is a mask or a selection.
    is_mask = op_type in _COMPARISONS and sum(not _is_scalar(x, context) for x in node.inputs) > 1
    for slot, value in enumerate(node.outputs):
        if cast_type in _INDEX_TYPES:
            yield value, _Path(is_integral=True)
        elif (
            slot in _SELECTIONS.get(op_type, ())
            or is_mask
            or op_type in _ROUNDINGS
            or cast_type in _SHORT_TYPES
        ):
            yield value, _Path(is_coarse=True)


def _is_scalar(value: ir.Value | None, context: Context) -> bool:
    return value is None or (value in context.constants and context.constants[value].size == 1)


def _cast_type(node: ir.Node) -> int | None:
    if node.op_type == "Cast" and (to := node.attributes.get("to")):
        return to.value
    like = node.inputs[-1] if node.op_type == "CastLike" and node.inputs else None
    return like.dtype if like else None


def _is_compared(node: ir.Node, output: ir.Value) -> bool:
    return output.index() in (_SELECTIONS.get(node.op_type) or _COMPARISONS.get(node.op_type, ()))


def is_anchor(node: ir.Node) -> bool:
    return (op := find_op(node)) is not None and op.kind == Kind.ANCHOR


class _Dataflow:
    """The whole model's dataflow, through fallbacks and into and out of control-flow bodies."""

    def __init__(self, context: Context) -> None:
        self.nodes = [node for graph in nested_graphs(context.graph) for node in graph]
        self._constants = context.constants
        self._forwarded: dict[ir.Value, list[ir.Value]] = defaultdict(list)  # across a body's boundary
        for node in self.nodes:
            if isinstance(flow := context.control_flow.get(node), If):
                for slot, value in enumerate(node.outputs):
                    self._forwarded[value] += [flow.condition, *(x.outputs[slot] for x in flow.bodies)]
            elif isinstance(flow, Loop):
                for value, initial, (taken, given) in zip(
                    node.outputs, flow.initial, flow.carried, strict=False
                ):
                    self._forwarded[value] = self._forwarded[taken] = [initial, given]
                for value, given in zip(node.outputs[len(flow.initial) :], flow.scanned, strict=True):
                    self._forwarded[value] = [given]
            elif bodies := subgraphs(node):
                everything = [*filter(None, node.inputs), *(x for body in bodies for x in body.outputs)]
                for value in (*node.outputs, *(x for body in bodies for x in body.inputs)):
                    self._forwarded[value] = everything

    def sources(self, value: ir.Value) -> list[ir.Value]:
        """The values whose elements go into `value`."""
        if value in self._forwarded or (node := value.producer()) is None:
            return self._forwarded.get(value, [])
        ignored = op.shape_inputs if (op := find_op(node)) else ()
        return [x for slot, x in enumerate(node.inputs) if x and slot not in ignored]

    def is_linear(self, node: ir.Node) -> bool:
        if node.op_type in _SCALINGS:
            return sum(x in self._from_gemms for x in self.sources(node.outputs[0])) <= 1
        is_view = (op := find_op(node)) is not None and op.kind == Kind.VIEW
        return is_view or node.op_type in _SUMS or node.op_type in _GEMMS

    @cached_property
    def _from_gemms(self) -> set[ir.Value]:
        readers = defaultdict(list)
        for value in {*self._forwarded, *(x for node in self.nodes for x in node.outputs)}:
            for source in self.sources(value):
                readers[source].append(value)
        pending = [x for node in self.nodes if is_anchor(node) for x in node.outputs]
        found: set[ir.Value] = set()
        while pending:
            if (value := pending.pop()) not in found and value not in self._constants:
                found.add(value)
                pending += readers[value]
        return found
