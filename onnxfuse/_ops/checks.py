"""Run-time checks, as tensors that report bad data when computed. A node lists them so that all are run."""

from collections.abc import Sequence

from onnx_ir import DataType

from onnxfuse._ir.problems import Problem
from onnxfuse._ir.scalar import Scalar, cast, equal, position, select
from onnxfuse._ir.tensor import Map, Placeholder, Reader, ShapeTensor, Tensor
from onnxfuse._ops.compose import elementwise, reshape
from onnxfuse._ops.registry import Call
from onnxfuse._symbolic.expression import Dim
from onnxfuse._symbolic.indexing import Index


def checked(call: Call, places: Tensor, extent: Dim, problem: Problem = Problem.INDEX) -> Tensor:
    """`places`, checked to be below `extent`. Only an index may be negative, to count from the end."""
    least, at_least = -extent if problem == Problem.INDEX else 0, call.shape_env.at_least
    known = _extremes(places)
    if known is not None and all(at_least(x, least) and at_least(extent - 1, x) for x in known):
        return places
    call.checks.append(result := _reporting(places, extent, problem))
    return result


def check_divisor(call: Call, divisor: Tensor) -> None:
    """Check for zero separately from the division, which a kernel may also run on the padding of a tile."""
    if isinstance(divisor, ShapeTensor) and not any(call.shape_env.equal(x, 0) for x in divisor.values):
        return
    if isinstance(divisor, Placeholder) and divisor.data is not None and divisor.data.numpy().all():
        return
    is_zero = elementwise(call, lambda x: equal(x, 0), divisor, dtype=DataType.BOOL)
    call.checks.append(_reporting(is_zero, 1, Problem.DIVISOR))


def _reporting(places: Tensor, extent: Dim, problem: Problem) -> Tensor:
    def element(at: Reader, index: Index) -> Scalar:
        place = at(places, index)
        if problem != Problem.INDEX:
            place = cast(place, DataType.INT64)
            place = select(place < 0, position(extent), place)
        return cast(position(at.lookup(place, extent, problem)), dtype)

    dtype = DataType.BOOL if places.dtype == DataType.BOOL else DataType.INT64
    return Map(dtype, places.shape, element, reshape(places, places.shape).links, operands=(places,))


def _extremes(x: Tensor) -> Sequence[Dim] | None:
    """Elements that include the least and the largest, if the host knows them."""
    if x.size == 0:
        return ()
    if isinstance(x, Placeholder) and x.data is not None:
        return int(x.data.numpy().min()), int(x.data.numpy().max())
    return x.values if isinstance(x, ShapeTensor) else None
