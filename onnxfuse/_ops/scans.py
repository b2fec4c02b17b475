"""Cumulative sums and products."""

from onnxfuse._ir.tensor import Combine, Scan, Tensor, identity_of
from onnxfuse._ops.compose import concatenate, filled, flipped, part, replaced, reshape
from onnxfuse._ops.registry import Call, Kind, op


@op("CumSum CumProd", Kind.REDUCTION, host_inputs=(1,))
def cumulative(call: Call) -> Tensor:
    x, axes, is_reversed = call[0], call.integers(1) or [], call.attribute("reverse", 0)
    call.require(len(axes) == 1, "its axis is not one number")
    axis, is_exclusive = call.axis(axes[0], x.rank), call.attribute("exclusive", 0)
    combine: Combine = "add" if call.node.op_type == "CumSum" else "mul"
    if x.size == 0:
        return reshape(x, x.shape)
    terms = flipped(x, axis) if is_reversed else x
    if is_exclusive:
        first = filled(identity_of(combine, x.dtype), x.dtype, replaced(x.shape, axis, 1))
        terms = part(concatenate(call, [first, terms], axis), axis, 0, x.shape[axis])
    if x.shape[axis] == 1:
        return reshape(terms, x.shape)
    result = Scan(x.dtype, x.shape, combine, axis, operands=(terms,))
    return flipped(result, axis) if is_reversed else result
