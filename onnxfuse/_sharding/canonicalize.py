"""Rewrite the patterns that would hide a block: CastLike to Cast, and Slices that tile an axis to Split."""

import itertools

import onnx_ir as ir

from onnxfuse._graph.names import value_names
from onnxfuse._graph.rewrite import remove_nodes, take_over
from onnxfuse._graph.schemas import is_op
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._sharding.rules import TracedNode
from onnxfuse._sharding.spec import required_input


def canonicalize(trace: Trace) -> None:
    nodes = [x for x in trace.context.nodes if x not in trace.unsupported]
    slices_of: dict[tuple[ir.Value, int], list[tuple[int, int, ir.Node]]] = {}
    for node in nodes:
        if is_op(node, "CastLike"):
            node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", trace[node.outputs[0]].dtype)
            node.resize_inputs(1)
        elif is_op(node, "Slice") and (bounds := _slice_of_last_axis(TracedNode(node, trace))):
            slices_of.setdefault((required_input(node, 0), bounds[0]), []).append((*bounds[1:], node))
    names = value_names(graph := trace.context.graph)
    for (value, extent), found in slices_of.items():
        starts, lengths, slices = zip(*sorted(found, key=lambda x: x[0]), strict=True)
        # Slices that tile a merged GEMM's N axis are one Split.
        if len(slices) > 1 and [*starts, extent] == list(itertools.accumulate(lengths, initial=0)):
            if trace.context.opset < 13:
                split = ir.node("Split", [value], {"axis": -1, "split": lengths}, num_outputs=len(slices))
            else:
                sizes = ir.val(names.fresh("lengths"), const_value=ir.tensor(lengths, ir.DataType.INT64))
                graph.register_initializer(sizes)
                split = ir.node("Split", [value, sizes], {"axis": -1}, num_outputs=len(slices))
            split.name = slices[0].name
            found[0][2].prepend(split)
            for old, new in zip(slices, split.outputs, strict=True):
                take_over(old.outputs[0], new)
            remove_nodes(graph, slices)


def _slice_of_last_axis(traced: TracedNode) -> tuple[int, int, int] | None:
    """The axis's extent, and the slice's start and length."""
    rank, starts = len(traced.shape), traced.sizes(1)
    if traced.sizes(3) not in ([-1], [rank - 1]) or traced.sizes(4) not in ([], [1]):
        return None
    extent, start, length = traced.shapes[0][-1], starts[0], traced.shape[-1]
    if not (isinstance(extent, int) and isinstance(start, int) and isinstance(length, int)):
        return None
    return extent, start + extent * (start < 0), length
