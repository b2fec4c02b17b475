"""Building blocks that the entries of the op table share."""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from onnx_ir import DataType

from onnxfuse._ir import scalar
from onnxfuse._ir.scalar import Scalar
from onnxfuse._ir.tensor import Combine, Link, Map, Reader, Reduction, Tensor, View, identity_of
from onnxfuse._ops.registry import Call
from onnxfuse._symbolic.expression import Dim, product
from onnxfuse._symbolic.indexing import Index, Shape, reshape_index


def filled(value: Scalar, dtype: DataType, shape: Shape) -> Map:
    return Map(dtype, shape, lambda at, index: value)


def positions(shape: Shape, axis: int) -> Map:
    """Each element is its own index along `axis`."""
    return Map(DataType.INT64, shape, lambda at, index: scalar.position(index[axis]))


def broadcast_shape(call: Call, shapes: Sequence[Shape]) -> Shape:
    if shapes.count(shapes[0]) == len(shapes):
        return tuple(shapes[0])
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size == 1:
                continue
            if result[axis] == 1:
                result[axis] = size
            elif not call.shape_env.match(result[axis], size) and not call.shape_env.equal(size, 1):
                call.require(call.shape_env.equal(result[axis], 1), "its input shapes do not broadcast")
                result[axis] = size
    return tuple(result)


def stretched_axes(call: Call, shape: Shape, target: Shape) -> list[bool]:
    """For each axis of `shape`, whether broadcasting to `target` repeats it."""
    aligned = target[len(target) - len(shape) :]
    return [
        size == 1 or not call.shape_env.equal(size, full) for size, full in zip(shape, aligned, strict=True)
    ]


def broadcast_index(stretched: Sequence[bool], index: Index) -> Index:
    aligned = index[len(index) - len(stretched) :]
    return tuple(0 if repeat else place for repeat, place in zip(stretched, aligned, strict=True))


def elementwise(
    call: Call,
    formula: Callable[..., Scalar],
    *operands: Tensor,
    dtype: DataType | None = None,
    shape: Shape | None = None,
    view: View = View.NONE,
) -> Map:
    """`formula` over broadcast operands. If `shape` is given, they must broadcast to exactly that."""
    full = broadcast_shape(call, [*([] if shape is None else [shape]), *(x.shape for x in operands)])
    if shape is not None:
        call.require_equal(full, shape)
    downs: list[Callable[[Index], Index]] = []
    links = []
    for operand in operands:
        if operand.shape == full and 1 not in full:
            downs.append(tuple)
            links.append(Link(operand, tuple, tuple))
            continue
        downs.append(down := partial(broadcast_index, stretched_axes(call, operand.shape, full)))
        padding = len(full) - operand.rank
        if (1,) * padding + operand.shape == full:
            links.append(Link(operand, down, partial(tuple.__add__, (0,) * padding)))

    def element(at: Reader, index: Index) -> Scalar:
        return formula(*[at(operand, down(index)) for operand, down in zip(operands, downs, strict=True)])

    dtype = dtype or operands[0].dtype
    return Map(dtype, full, element, tuple(links), view, read_whole=operands, operands=operands)


def added(call: Call, x: Tensor, *others: Tensor | None) -> Tensor:
    for other in filter(None, others):
        call.require(other.dtype == x.dtype, "its inputs differ in type")
        x = elementwise(call, operator.add, x, other, shape=x.shape)
    return x


def strided(x: Tensor, shape: Shape, down: Callable[[Index], Index]) -> Map:
    return Map(x.dtype, shape, lambda at, index: at(x, down(index)), (), View.STRIDED, operands=(x,))


def rearranged(link: Link, shape: Shape, view: View) -> Map:
    x = link.operand
    return Map(x.dtype, shape, lambda at, index: at(x, link.down(index)), (link,), view, operands=(x,))


def reshape(x: Tensor, shape: Sequence[Dim]) -> Map:
    shape = tuple(shape)
    down = partial(reshape_index, source=shape, target=x.shape)
    up = partial(reshape_index, source=x.shape, target=shape)
    return rearranged(Link(x, down, up), shape, View.RESHAPE)


def transpose(x: Tensor, order: Sequence[int]) -> Map:
    def up(index: Index) -> Index:
        return tuple(index[axis] for axis in order)

    def down(index: Index) -> Index:
        return tuple(index[order.index(axis)] for axis in range(x.rank))

    moved = [axis for axis in order if x.shape[axis] != 1]
    return rearranged(
        Link(x, down, up), up(x.shape), View.RESHAPE if moved == sorted(moved) else View.STRIDED
    )


def flipped(x: Tensor, axis: int) -> Map:
    def mirror(index: Index) -> Index:
        return replaced(index, axis, x.shape[axis] - 1 - index[axis])

    return rearranged(Link(x, mirror, mirror), x.shape, View.STRIDED)


def sliced(x: Tensor, cuts: dict[int, tuple[Dim, Dim, int]]) -> Map:
    """`cuts` gives the start, length and step of each axis that is cut."""
    axes = [cuts.get(axis, (0, size, 1)) for axis, size in enumerate(x.shape)]
    if all(cut == (0, size, 1) for cut, size in zip(axes, x.shape, strict=True)):
        return reshape(x, x.shape)
    return strided(
        x,
        tuple(length for _, length, _ in axes),
        lambda index: tuple(
            start + place * step for place, (start, _, step) in zip(index, axes, strict=True)
        ),
    )


def part(x: Tensor, axis: int, start: Dim, length: Dim) -> Map:
    return sliced(x, {axis: (start, length, 1)})


def concatenate(call: Call, tensors: Sequence[Tensor], axis: int) -> Map:
    first = tensors[0]
    for x in tensors:
        call.require(x.rank == first.rank and x.dtype == first.dtype, "its inputs differ in rank or type")
        call.require_equal(replaced(x.shape, axis), replaced(first.shape, axis))
    operands = tuple(x for x in tensors if x.shape[axis] != 0)
    starts = list(itertools.accumulate((x.shape[axis] for x in operands), initial=0))

    def shifted(by: Dim, index: Index) -> Index:
        return replaced(index, axis, index[axis] + by)

    pieces = tuple(
        Link(x, partial(shifted, -start), partial(shifted, start))
        for x, start in zip(operands, starts, strict=False)
    )

    def element(at: Reader, index: Index) -> Scalar:
        result: Scalar = scalar.constant(0, first.dtype)
        for piece in pieces:
            x, inner = piece.operand, piece.down(index)
            result = at.when([inner[axis], x.shape[axis] - 1 - inner[axis]], partial(at, x, inner), result)
        return result

    shape = replaced(first.shape, axis, starts[-1])
    return Map(first.dtype, shape, element, pieces=pieces, operands=operands)


def fusion_barrier(x: Tensor) -> Map:
    """`x`, marked as the point at which to split a node that needs several kernels."""
    return replace(reshape(x, x.shape), is_fusion_barrier=True)


def along_axis(call: Call, vector: Tensor, axis: int, x: Tensor) -> Map:
    """One value per position of `axis`, shaped to broadcast against `x`."""
    call.require_equal(vector.shape, [x.shape[axis]])
    return reshape(vector, vector.shape + (1,) * (x.rank - axis - 1))


def reduce(x: Tensor, combine: Combine, axes: Sequence[int]) -> Tensor:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if x.size == 0:
        return filled(identity_of(combine, x.dtype), x.dtype, shape)
    if shape == x.shape:
        return reshape(x, shape)
    return Reduction(x.dtype, shape, combine, tuple(sorted(axes)), operands=(x,))


def mean(call: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
    count = product(x.shape[axis] for axis in axes)
    call.require(count != 0, "it is a mean of nothing")
    return elementwise(
        call, lambda total: total / scalar.cast(scalar.position(count), total.dtype), reduce(x, "add", axes)
    )


def replaced(index: Index, axis: int, *places: Dim) -> Index:
    return (*index[:axis], *places, *index[axis + 1 :])
