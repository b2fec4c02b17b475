"""Nodes that get kernels at run time, although their shapes cannot be known before it."""

import onnx_ir as ir

from onnxfuse._graph.schemas import is_op
from onnxfuse._graph.tracing.trace import Trace, is_size_list, op_for
from onnxfuse._ir.tensor import ShapeTensor
from onnxfuse._ops.registry import Kind, UnsupportedError, op_of

_RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def unplanned_nodes(trace: Trace) -> dict[ir.Node, int]:
    """The launch count of each such node.

    It has an input of unknown rank, or sizes that the host reads from a feed or an earlier partition. It is
    in no fused op, so it counts as one launch, or as none if it looks like a reshape or shape arithmetic.
    """
    launches: dict[ir.Node, int] = {}
    in_this_partition: set[ir.Value] = set()
    host_results: set[ir.Value] = set()

    def is_known(value: ir.Value) -> bool:
        return value in trace.context.constants or isinstance(trace.find(value), ShapeTensor)

    def is_readable(value: ir.Value) -> bool:
        tensor = trace.find(value)
        is_list = tensor is None or is_size_list(tensor.dtype, tensor.shape)
        return value in host_results or (value in trace.context.shape_deciders and is_list)

    def is_on_host(value: ir.Value) -> bool:
        return is_known(value) or (is_readable(value) and value not in in_this_partition)

    def waits_for_a_run(node: ir.Node, inputs: dict[int, ir.Value]) -> bool:
        try:
            slots = op_for(node, trace.context.opset).host_inputs
        except UnsupportedError:
            return False
        sizes = [x for slot, x in inputs.items() if slot in slots and not is_known(x)]
        unknown = [x for x in inputs.values() if trace.find(x) is None]
        are_tensors = all(isinstance(x.type, ir.TensorType | None) for x in unknown)
        return bool(sizes or unknown) and are_tensors and all(map(is_readable, sizes))

    for node in trace.context.nodes if trace.unsupported else ():
        inputs = {slot: x for slot, x in enumerate(node.inputs) if x}
        if node in trace.unsupported and not waits_for_a_run(node, inputs):
            in_this_partition.clear()
            continue
        if node in trace.awaited and trace.values.get(trace.awaited[node]) in in_this_partition:
            in_this_partition.clear()
        is_arithmetic = is_op(node, "Shape", "Size") or (
            _is_simple(node) and all(map(is_on_host, inputs.values()))
        )
        (host_results if is_arithmetic else in_this_partition).update(node.outputs)
        if node in trace.unsupported:
            launches[node] = int(not is_arithmetic and not is_op(node, *_RESHAPES))
    return launches


def _is_simple(node: ir.Node) -> bool:
    """Whether the host would evaluate the node if it knew its few input elements."""
    op = op_of(node)
    is_exact = op.cheap or op.kind == Kind.VIEW or is_op(node, "Div", "Mod", "ReduceProd")
    return is_exact and not is_op(node, "ConstantOfShape", "Expand", "Range")
