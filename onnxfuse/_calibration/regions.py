"""The regions that can be narrowed, which are the products of the fused ops that float32 gives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfuse._fusion.format.file_format import FusedOp
from onnxfuse._graph.schemas import is_op
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._optimize.pipeline import Fusion
from onnxfuse._plan.passes.positions import find_positions, is_anchor
from onnxfuse._report import schema

_ATTENTION_OPS = ("Attention", "MultiHeadAttention", "GroupQueryAttention")


class Product(NamedTuple):
    """A MatMul, Gemm or Conv with a constant weight."""

    node: str
    weight: np.ndarray  # as the node takes it
    n_axis: int  # of the weight

    @property
    def matrix(self) -> np.ndarray:
        """The weight by input channel, tap and output channel."""
        moved = np.moveaxis(self.weight, self.n_axis, -1)
        return moved.reshape(len(moved), -1, moved.shape[-1])

    def like_weight(self, matrix: np.ndarray) -> np.ndarray:
        shape = np.moveaxis(self.weight, self.n_axis, -1).shape
        return np.ascontiguousarray(np.moveaxis(matrix.reshape(shape), -1, self.n_axis))


@dataclass(eq=False)
class Region:
    """It holds names, so that it fits any copy of the simplified model."""

    row: schema.FusedOp  # at float32
    nodes: list[str]
    operands: list[tuple[str, int]] = field(default_factory=list)  # from outside, by node and slot
    products: Sequence[Product] = ()  # all its nodes, if they share one input and can be quantized
    input_size: int = 0  # of that input, in elements
    reason: str | None = None  # why it must stay as it is

    @property
    def spatial_rank(self) -> int:
        """A convolution's, or 0."""
        return self.products[0].weight.ndim - 2


def find_regions(fusion: Fusion, rows: Sequence[schema.FusedOp]) -> Iterator[Region]:
    trace, by_id = fusion.example.trace, {x["id"]: x for x in rows}
    positions = find_positions(trace.context).nodes
    for fused_op in fusion.fused_ops:
        anchors, row = list(filter(is_anchor, fused_op.nodes)), by_id[fused_op.id]
        if not anchors or not row["flops"]:
            continue
        region = Region(row, [x.name or "" for x in anchors])
        if anchors[0].graph is not fusion.model.graph:
            region.reason = "it is inside an If or a Loop"
        elif not all(_multiplies_float32(x, trace) for x in anchors) or row.get("arithmetic") == "8-bit":
            region.reason = "the model has given it a type of its own"
        elif not positions.isdisjoint(anchors):
            region.reason = "an angle, a coordinate or an index depends on it"
        else:
            region.operands = list(_operands(fused_op, trace))
            products = [x for node in anchors if (x := _product(node, trace))]
            if len(products) == len(anchors) and len({x.inputs[0] for x in anchors}) == 1:
                assert anchors[0].inputs[0]
                region.products = products
                region.input_size = trace.shape_env.hint(trace[anchors[0].inputs[0]].size)
        yield region


def _multiplies_float32(node: ir.Node, trace: Trace) -> bool:
    for value in filter(None, node.inputs[:2]):
        producer, tensor = value.producer(), trace.find(value)
        if (
            not tensor
            or tensor.dtype != ir.DataType.FLOAT
            or (producer and producer.op_type == "DequantizeLinear")
        ):
            return False
    return True


def _operands(fused_op: FusedOp, trace: Trace) -> Iterator[tuple[str, int]]:
    inner: set[ir.Value | None] = set()
    for node in fused_op.nodes:
        if is_anchor(node):
            for slot, value in enumerate(node.inputs[: 3 if node.op_type in _ATTENTION_OPS else 2]):
                if value and value not in inner and trace[value].dtype == ir.DataType.FLOAT:
                    yield node.name or "", slot
        if is_anchor(node) or not inner.isdisjoint(node.inputs):
            inner.update(node.outputs)


def _product(node: ir.Node, trace: Trace) -> Product | None:
    if not is_op(node, "MatMul", "Gemm", "Conv"):
        return None
    (x, weight), constants, attributes = node.inputs[:2], trace.context.constants, node.attributes
    # An initializer that is also an input is only a default.
    if x in constants or weight is None or weight not in constants or weight.is_graph_input():
        return None
    if attributes.get_int("group", 1) != 1 or attributes.get_int("transA"):
        return None
    array, is_conv = constants[weight].numpy(), node.op_type == "Conv"
    if (array.ndim != 2 and not is_conv) or not np.isfinite(array).all():
        return None
    return Product(node.name or "", array, 0 if is_conv or attributes.get_int("transB") else 1)
