"""Ops whose indices are data."""

from onnx_ir import DataType

from onnxfuse._ir.problems import Problem
from onnxfuse._ir.scalar import Scalar, cast, equal, position, select
from onnxfuse._ir.tensor import Map, Reader, Tensor
from onnxfuse._ops.checks import checked
from onnxfuse._ops.compose import part, replaced, strided
from onnxfuse._ops.registry import Call, Kind, known_integers, op
from onnxfuse._symbolic.indexing import Index


def _operands(call: Call) -> tuple[Tensor, Tensor]:
    call.require(call[0].size != 0 or call[1].size == 0, "it gathers from an empty tensor")
    call.require(call[1].dtype.is_integer(), "its indices are not integers")
    return call[0], call[1]


@op("Gather", Kind.VIEW)
def gather(call: Call) -> Tensor:
    return rows_of(call, call[0], call[1], call.attribute("axis", 0))


def rows_of(
    call: Call, table: Tensor, places: Tensor, axis: int = 0, problem: Problem = Problem.INDEX
) -> Tensor:
    x, indices = _operands(call.with_inputs(table, places))
    axis = call.axis(axis, x.rank)
    shape, end = replaced(x.shape, axis, *indices.shape), axis + indices.rank
    if problem == Problem.INDEX and indices.size == 1 and (known := known_integers(indices)):
        place = known[0] if call.shape_env.at_least(known[0], 0) else known[0] + x.shape[axis]
        # ONNX Runtime's error names the node, which is how a model asserts something of its sizes.
        inside = call.shape_env.at_least(place, 0) and call.shape_env.at_least(x.shape[axis] - 1, place)
        call.require(inside, "its index is out of range")
        return strided(x, shape, lambda index: (*index[:axis], place, *index[end:]))
    indices = checked(call, indices, x.shape[axis], problem)

    def element(at: Reader, index: Index) -> Scalar:
        return at(x, (*index[:axis], at.lookup(at(indices, index[axis:end]), x.shape[axis]), *index[end:]))

    return Map(x.dtype, shape, element, read_whole=(indices,), operands=(x, indices))


@op("GatherElements", Kind.VIEW)
def gather_elements(call: Call) -> Tensor:
    x, indices = _operands(call)
    axis = call.axis(call.attribute("axis", 0), x.rank)
    fits = x.rank == indices.rank and all(
        map(call.shape_env.at_least, replaced(x.shape, axis), replaced(indices.shape, axis))
    )
    call.require(fits, "its input shapes do not fit together")
    indices = checked(call, indices, x.shape[axis])

    def element(at: Reader, index: Index) -> Scalar:
        return at(x, replaced(index, axis, at.lookup(at(indices, index), x.shape[axis])))

    return Map(x.dtype, indices.shape, element, read_whole=(indices,), operands=(x, indices))


@op("GatherND", Kind.VIEW)
def gather_nd(call: Call) -> Tensor:
    x, indices = _operands(call)
    batch, outer = call.attribute("batch_dims", 0), indices.rank - 1
    call.require(0 <= batch <= outer, "its batch_dims is out of range")
    depth = call.shape_env.fixed(indices.shape[-1])
    call.require(0 < depth <= x.rank - batch, "its indices do not fit its input's rank")
    call.require_equal(x.shape[:batch], indices.shape[:batch])
    extents = x.shape[batch : batch + depth]
    places = tuple(checked(call, part(indices, outer, k, 1), size) for k, size in enumerate(extents))

    def element(at: Reader, index: Index) -> Scalar:
        found = [at.lookup(at(y, (*index[:outer], 0)), size) for y, size in zip(places, extents, strict=True)]
        return at(x, (*index[:batch], *found, *index[outer:]))

    shape = indices.shape[:-1] + x.shape[batch + depth :]
    return Map(x.dtype, shape, element, read_whole=places, operands=(x, *places))


@op("OneHot", Kind.POINTWISE, host_inputs=(1,))
def one_hot(call: Call) -> Tensor:
    indices, values, depths = call[0], call[2], call.sizes(1) or []
    fits = len(depths) == 1 and call.shape_env.at_least(depths[0], 1) and values.shape == (2,)
    call.require(fits and indices.dtype.is_integer(), "its inputs are malformed")
    axis = call.axis(call.attribute("axis", -1), indices.rank + 1)

    def element(at: Reader, index: Index) -> Scalar:
        found = cast(at(indices, replaced(index, axis)), DataType.INT64)
        is_hot = equal(found, position(index[axis])) | equal(found, position(index[axis] - depths[0]))
        return select(is_hot, at(values, (1,)), at(values, (0,)))

    shape = (*indices.shape[:axis], depths[0], *indices.shape[axis:])
    return Map(values.dtype, shape, element, operands=(indices, values))
