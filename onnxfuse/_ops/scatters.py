"""Scatters. Without a reduction they are gathers: each element looks up the last update that names it.

With one, the updates are combined in their order. Either way nothing races.
"""

from collections.abc import Callable

from onnx_ir import DataType

from onnxfuse._ir.dtypes import compute_type
from onnxfuse._ir.scalar import Scalar, cast, maximum, position, select
from onnxfuse._ir.tensor import Accumulation, Combine, Map, Reader, ScatterIndex, Tensor
from onnxfuse._ops.compose import replaced, reshape
from onnxfuse._ops.reductions import converted
from onnxfuse._ops.registry import Call, Kind, op
from onnxfuse._symbolic.expression import product
from onnxfuse._symbolic.indexing import Index, Shape, dense_strides, offset_of, unflatten

_Target = Callable[[Reader, Index], Index]
_COMBINES: dict[str, Combine] = {"add": "add", "mul": "mul", "max": "max", "min": "min"}
_ON_BOOLEANS: dict[str, Combine] = {**_COMBINES, "add": "max", "mul": "min"}


def _scattered(call: Call, writers: range, depth: int, target: _Target) -> Tensor:
    """An update goes to its own index, with the `depth` places of `target` for its axes `writers`."""
    x, updates, reduction = call[0], call[2], call.attribute("reduction", "none")
    call.require(
        reduction == "none" or reduction in _COMBINES, f"kernels take the reductions {', '.join(_COMBINES)}"
    )
    call.require(call[1].dtype.is_integer() and x.dtype == updates.dtype, "its inputs are malformed")
    if updates.size == 0:
        return reshape(x, x.shape)
    call.require(x.size != 0, "it scatters into an empty tensor")
    if reduction != "none":
        return _accumulated(call, reduction, writers, target)
    if call.node.op_type == "ScatterND":
        return _replaced(call, updates.shape[: writers.stop], depth, target)

    def whole_target(at: Reader, index: Index) -> Index:
        return replaced(index, writers.start, *target(at, index))

    return _replaced(call, updates.shape, x.rank, whole_target)


def _accumulated(call: Call, reduction: str, writers: range, target: _Target) -> Tensor:
    dtype, is_boolean = call[0].dtype, call[0].dtype == DataType.BOOL
    wide, combine = (
        (DataType.UINT8, _ON_BOOLEANS[reduction])
        if is_boolean
        else (compute_type(dtype), _COMBINES[reduction])
    )
    operands = (converted(call, call[0], wide), converted(call, call[2], wide), call[1])
    call.checks.append(
        result := Accumulation(wide, call[0].shape, combine, writers, target, operands=operands)
    )
    return result if wide == dtype else converted(call, result, dtype)


def _replaced(call: Call, writers: Shape, depth: int, target: _Target) -> Tensor:
    """Each of the `writers` replaces the slice that `target` names on the first `depth` axes."""
    x, updates, count = call[0], call[2], product(writers)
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
    call.require_equal(call[2].shape, indices.shape[:-1] + x.shape[depth:])

    def target(at: Reader, index: Index) -> Index:
        writer = index[: indices.rank - 1]
        return tuple(at.lookup(at(indices, (*writer, axis)), x.shape[axis]) for axis in range(depth))

    return _scattered(call, range(indices.rank - 1), depth, target)


@op("ScatterElements Scatter", Kind.VIEW)
def scatter_elements(call: Call) -> Tensor:
    x, indices = call[0], call[1]
    axis = call.axis(call.attribute("axis", 0), x.rank)
    fits = x.rank == indices.rank and all(
        map(call.shape_env.at_least, replaced(x.shape, axis), replaced(indices.shape, axis))
    )
    call.require(fits, "its input shapes do not fit together")
    call.require_equal(call[2].shape, indices.shape)
    return _scattered(
        call, range(axis, axis + 1), 1, lambda at, index: (at.lookup(at(indices, index), x.shape[axis]),)
    )
