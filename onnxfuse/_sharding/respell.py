"""Spellings that would hide a block, replaced by equal ones that do not."""

import itertools

import onnx_ir as ir

from onnxfuse._graph.names import value_names
from onnxfuse._graph.rewrite import remove_nodes, take_over
from onnxfuse._graph.schemas import is_op
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._sharding.splits import Site


def respell(trace: Trace) -> None:
    nodes = [x for x in trace.context.nodes if x not in trace.unsupported]
    cuts: dict[tuple[ir.Value, int], list[tuple[int, int, ir.Node]]] = {}
    for node in nodes:
        if is_op(node, "CastLike"):
            node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", trace[node.outputs[0]].dtype)
            node.resize_inputs(1)
        elif is_op(node, "Slice") and (run := _run_of_last_axis(Site(node, trace))):
            cuts.setdefault((node.inputs[0], run[0]), []).append((*run[1:], node))
    names = value_names(graph := trace.context.graph)
    for (value, extent), found in cuts.items():
        starts, lengths, slices = zip(*sorted(found, key=lambda x: x[0]), strict=True)
        # Slices that tile a merged product's columns are one Split.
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


def _run_of_last_axis(site: Site) -> tuple[int, int, int] | None:
    """The axis's extent, and the run's start and length."""
    rank, starts = len(site.shape), site.sizes(1)
    if site.sizes(3) not in ([-1], [rank - 1]) or site.sizes(4) not in ([], [1]):
        return None
    extent, start, length = site.shapes[0][-1], starts[0], site.shape[-1]
    if not all(isinstance(x, int) for x in (extent, start, length)):
        return None
    return extent, start + extent * (start < 0), length
