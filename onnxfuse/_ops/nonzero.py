"""NonZero. One partition counts the elements, and the next has that count as a symbol and compacts them."""

import itertools

import numpy as np
from onnx_ir import DataType

from onnxfuse._ir.scalar import Constant, Scalar, cast, equal, inside, position, select
from onnxfuse._ir.tensor import Map, Reader, Scan, ScatterIndex, ShapeTensor, Tensor
from onnxfuse._ops.compose import elementwise, filled, fusion_barrier, positions, reduce, reshape
from onnxfuse._ops.registry import Call, DependsOnDataError, Kind, op
from onnxfuse._symbolic.expression import Dim, Expr
from onnxfuse._symbolic.indexing import Index, Shape, element_count, loop_index, unflatten

_MOST_INLINED = 8  # tensors between a ConstantOfShape and the NonZero


@op("NonZero", Kind.REDUCTION, is_counted=True)
def non_zero(call: Call) -> Tensor:
    x = call[0]
    call.require(x.rank > 0, "runtimes disagree on a scalar")
    if x.size == 0:
        return ShapeTensor(DataType.INT64, (x.rank, 0), ())
    if (known := _known_flags(call, x)) is not None:
        found = np.array(np.nonzero(known))
        return ShapeTensor(DataType.INT64, found.shape, tuple(found.ravel().tolist()))
    if (fill := _fill(x)) is not None:  # which is how `arange` is exported before opset 11
        return _coordinates(positions((1, x.size if fill.value else 0), 1), x.shape)
    call.require(call.shape_env.at_least(2**31 - 2, x.size), "it has too many elements")
    flags = elementwise(
        call, lambda y: cast(~equal(y, 0), DataType.INT32), reshape(x, (1, x.size)), dtype=DataType.INT32
    )
    if call.count is None:
        raise DependsOnDataError(reshape(reduce(flags, "add", [1]), ()))
    if call.count == 0 or x.size == 1:
        return filled(position(0), DataType.INT64, (x.rank, call.count))
    return _coordinates(_compacted(call, flags, call.count), x.shape)


def _known_flags(call: Call, x: Tensor) -> np.ndarray | None:
    if not isinstance(x, ShapeTensor) or any(isinstance(y, Scalar) for y in x.values):
        return None
    flags = [not call.shape_env.equal(y, 0) if isinstance(y, Expr) else y != 0 for y in x.values]
    return np.array(flags, bool).reshape(tuple(map(call.shape_env.fixed, x.shape)))


def _fill(x: Tensor) -> Constant | None:
    """The value of every element, if they are all one constant."""
    visited = itertools.count()
    element = Reader(lambda _: next(visited) > _MOST_INLINED)(x, loop_index("i", x.shape))
    return element if isinstance(element, Constant) else None


def _compacted(call: Call, flags: Tensor, count: Dim) -> Tensor:
    """The place of the n-th flag that is set, which is the last place that has n of them before it."""
    through = Scan(DataType.INT32, flags.shape, "add", 1, operands=(flags,))
    before = fusion_barrier(elementwise(call, lambda total, own: total - own, through, flags))
    last = ScatterIndex(DataType.INT32, (1, count + 1), operands=(before,))
    return Map(DataType.INT32, (1, count), lambda at, index: at(last, index), operands=(last,))


def _coordinates(places: Tensor, shape: Shape) -> Tensor:
    """One row for each axis of `shape`, from one row of row-major `places`."""

    def element(at: Reader, index: Index) -> Scalar:
        place = at.lookup(cast(at(places, (0, index[1])), DataType.INT64), element_count(shape))
        *earlier, result = map(position, unflatten(place, shape))
        for axis in reversed(range(len(earlier))):
            result = select(inside((axis - index[0],)), earlier[axis], result)
        return result

    return Map(DataType.INT64, (len(shape), places.shape[1]), element, operands=(places,))
