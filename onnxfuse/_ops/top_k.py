"""TopK: a ranking finds the places, and the values are gathered from there."""

from onnx_ir import DataType

from onnxfuse._ir.scalar import Scalar, constant
from onnxfuse._ir.tensor import Map, Ranking, Reader, Tensor
from onnxfuse._ops.compose import filled, replaced, reshape
from onnxfuse._ops.reductions import converted
from onnxfuse._ops.registry import Call, Kind, op
from onnxfuse._symbolic.indexing import Index


@op("TopK", Kind.REDUCTION, host_inputs=(1,))
def top_k(call: Call) -> list[Tensor]:
    x, at_least = call[0], call.shape_env.at_least
    axis, is_descending = call.axis(call.attribute("axis", -1), x.rank), bool(call.attribute("largest", 1))
    counts = [call.attribute("k", -1)] if call.opset < 10 else call.sizes(1) or []
    is_one = len(counts) == 1 and (call.opset < 10 or call[1].rank == 1)
    call.require(
        is_one and at_least(counts[0], 0) and at_least(x.shape[axis], counts[0]), "its k is out of range"
    )
    count, length = call.shape_env.size(counts[0]), x.shape[axis]
    call.require(at_least(Ranking.MOST, count), f"a kernel ranks at most {Ranking.MOST} elements of a row")
    call.require(at_least(2**31 - 1, length), "its rows are too long")
    is_ordered = call.attribute("sorted", 1) or at_least(1, count)
    call.require(is_ordered, "runtimes disagree on the order of results that are not sorted")
    shape = replaced(x.shape, axis, count)
    if 0 in shape:
        return [filled(constant(0, dtype), dtype, shape) for dtype in (x.dtype, DataType.INT64)]
    # Rounded as they would be stored, so that fusing their producer changes no tie.
    exact = converted(call, x, x.dtype)
    places = Ranking(DataType.INT64, shape, axis, is_descending, operands=(exact,))

    def element(at: Reader, index: Index) -> Scalar:
        return at(exact, replaced(index, axis, at.lookup(at(places, index), length)))

    return [Map(x.dtype, shape, element, reshape(places, shape).links, operands=(exact, places)), places]
