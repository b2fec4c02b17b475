"""Scatters, as gathers: each element looks up the last update that names it, so nothing races."""

from collections.abc import Callable

from onnx_ir import DataType

from onnxfuse._ir.scalar import Scalar, cast, maximum, position, select
from onnxfuse._ir.tensor import Map, Reader, ScatterIndex, Tensor
from onnxfuse._ops.compose import replaced, reshape
from onnxfuse._ops.registry import Call, Kind, op
from onnxfuse._symbolic.expression import product
from onnxfuse._symbolic.indexing import Index, Shape, dense_strides, offset_of, unflatten


def _scattered(call: Call, writers: Shape, depth: int, target: Callable[[Reader, Index], Index]) -> Tensor:
    """Each of the `writers` replaces the slice that `target` names on the first `depth` axes."""
    x, updates, count = call[0], call[2], product(writers)
    call.require(call.attribute("reduction", "none") == "none", "no kernel combines the updates of a scatter")
    call.require(call[1].dtype.is_integer() and x.dtype == updates.dtype, "its inputs are malformed")
    call.require_equal(updates.shape, writers + x.shape[depth:])
    if updates.size == 0:
        return reshape(x, x.shape)
    call.require(x.size != 0, "it scatters into an empty tensor")
    call.require(call.shape_env.at_least(2**31 - 1, count), "it has too many updates")
    strides = dense_strides(x.shape[:depth])

    def place(at: Reader, index: Index) -> Scalar:
        return position(offset_of(target(at, unflatten(index[1], writers)), strides))

    places = Map(DataType.INT64, (1, count), place, operands=(call[1],))
    last = ScatterIndex(DataType.INT32, (1, product(x.shape[:depth])), operands=(places,))
    call.checks.append(last)
    rows = reshape(updates, (count, *x.shape[depth:]))

    def element(at: Reader, index: Index) -> Scalar:
        writer = at(last, (0, offset_of(index[:depth], strides)))
        row = at.lookup(cast(maximum(writer, 0), DataType.INT64), count)
        return select(writer < 0, at(x, index), at(rows, (row, *index[depth:])))

    return Map(x.dtype, x.shape, element, reshape(x, x.shape).links, operands=(x, rows, last))


@op("ScatterND", Kind.VIEW)
def scatter_nd(call: Call) -> Tensor:
    x, indices = call[0], call[1]
    depth = call.shape_env.fixed(indices.shape[-1]) if indices.rank else 0
    call.require(0 < depth <= x.rank, "its indices do not fit its input's rank")

    def target(at: Reader, writer: Index) -> Index:
        return tuple(at.lookup(at(indices, (*writer, axis)), x.shape[axis]) for axis in range(depth))

    return _scattered(call, indices.shape[:-1], depth, target)


@op("ScatterElements Scatter", Kind.VIEW)
def scatter_elements(call: Call) -> Tensor:
    x, indices = call[0], call[1]
    axis = call.axis(call.attribute("axis", 0), x.rank)
    fits = x.rank == indices.rank and all(
        map(call.shape_env.at_least, replaced(x.shape, axis), replaced(indices.shape, axis))
    )
    call.require(fits, "its input shapes do not fit together")

    def target(at: Reader, writer: Index) -> Index:
        return replaced(writer, axis, at.lookup(at(indices, writer), x.shape[axis]))

    return _scattered(call, indices.shape, x.rank, target)
