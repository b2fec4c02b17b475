"""Ops that move elements without computing on them."""

import itertools
from functools import partial

from onnxfuse._ir import scalar
from onnxfuse._ir.scalar import Scalar
from onnxfuse._ir.tensor import Map, Reader, Tensor, View
from onnxfuse._ops.compose import (
    broadcast_shape,
    concatenate,
    elementwise,
    part,
    reshape,
    sliced,
    strided,
    transpose,
)
from onnxfuse._ops.registry import Call, Kind, op
from onnxfuse._symbolic.expression import Dim, divide_exactly, product
from onnxfuse._symbolic.indexing import Index


@op("Identity", Kind.VIEW)
def identity(call: Call) -> Tensor:
    return reshape(call[0], call[0].shape)


@op("Reshape", Kind.VIEW, host_inputs=(1,))
def reshape_op(call: Call) -> Tensor:
    x, shape_env = call[0], call.shape_env
    allow_zero = call.attribute("allowzero", 0)
    shape: list[Dim] = []
    for axis, wanted in enumerate(call.sizes(1) or []):
        size = wanted if shape_env.at_least(wanted, 1) else shape_env.fixed(wanted)
        if size == 0 and not allow_zero:
            size = x.shape[call.axis(axis, x.rank)]
        call.require(shape_env.at_least(size, -1), "its target shape is negative")
        shape.append(size)
    if -1 in shape:
        others = product(size for size in shape if size != -1)
        call.require(others != 0 and shape.count(-1) == 1, "its target shape is ambiguous")
        exact = divide_exactly(x.size, others)
        shape[shape.index(-1)] = x.size // others if exact is None else exact
    if product(shape) != x.size:
        # Cancel the shared axes first, so that what is left can tell two sizes to be the same.
        before, after = list(x.shape), []
        for size in shape:
            if size != 0 and size in before:
                before.remove(size)
            else:
                after.append(size)
        call.require_equal([product(before)], [product(after)])
    return reshape(x, shape)


@op("Flatten", Kind.VIEW)
def flatten(call: Call) -> Tensor:
    x, axis = call[0], call.attribute("axis", 1)
    call.require(-x.rank <= axis <= x.rank, f"axis {axis} is outside rank {x.rank}")
    return reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@op("Squeeze", Kind.VIEW, host_inputs=(1,))
def squeeze(call: Call) -> Tensor:
    x, listed = call[0], call.integers(1, "axes")
    call.require(listed != [], "runtimes disagree on an empty list of axes")
    ones = (axis for axis, size in enumerate(x.shape) if call.shape_env.equal(size, 1))
    axes = list(ones) if listed is None else call.axes(listed, x.rank)
    call.require_equal([x.shape[axis] for axis in axes], [1] * len(axes))
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@op("Unsqueeze", Kind.VIEW, host_inputs=(1,))
def unsqueeze(call: Call) -> Tensor:
    shape, listed = list(call[0].shape), call.integers(1, "axes") or []
    for axis in sorted(call.axes(listed, len(shape) + len(listed))):
        shape.insert(axis, 1)
    return reshape(call[0], shape)


@op("Transpose", Kind.VIEW)
def transpose_op(call: Call) -> Tensor:
    axes = list(range(call[0].rank))
    order = list(call.attribute("perm", axes[::-1]))
    call.require(sorted(order) == axes, "its perm is not a permutation of the axes")
    return transpose(call[0], order)


@op("DepthToSpace", Kind.VIEW)
def depth_to_space(call: Call) -> Tensor:
    x, side, mode = call[0], call.attribute("blocksize"), call.attribute("mode", "DCR")
    call.require(x.rank == 4 and side > 0 and mode in ("DCR", "CRD"), "its blocks are malformed")
    batch, depth, height, width = x.shape
    channels = depth // side**2
    call.require_equal([depth], [channels * side**2])
    if mode == "DCR":
        blocks = transpose(reshape(x, [batch, side, side, channels, height, width]), [0, 3, 4, 1, 5, 2])
    else:
        blocks = transpose(reshape(x, [batch, channels, side, side, height, width]), [0, 1, 4, 2, 5, 3])
    return reshape(blocks, [batch, channels, height * side, width * side])


@op("SpaceToDepth", Kind.VIEW)
def space_to_depth(call: Call) -> Tensor:
    x, side, mode = call[0], call.attribute("blocksize"), call.attribute("mode", "DCR")
    call.require(x.rank == 4 and side > 0 and mode in ("DCR", "CRD"), "its blocks are malformed")
    batch, channels, height, width = *x.shape[:2], x.shape[2] // side, x.shape[3] // side
    call.require_equal(x.shape[2:], [height * side, width * side])
    blocks = reshape(x, [batch, channels, height, side, width, side])
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    return reshape(transpose(blocks, order), [batch, channels * side**2, height, width])


@op("Expand", Kind.VIEW, host_inputs=(1,))
def expand(call: Call) -> Tensor:
    wanted = call.sizes(1) or []
    call.require(all(call.shape_env.at_least(size, 0) for size in wanted), "its target shape is negative")
    shape = broadcast_shape(call, [call[0].shape, tuple(map(call.shape_env.size, wanted))])
    return elementwise(call, lambda x: x, call[0], shape=shape, view=View.STRIDED)


@op("Tile", Kind.VIEW, host_inputs=(1,))
def tile(call: Call) -> Tensor:
    x, repeats = call[0], call.sizes(1) or []
    call.require(
        len(repeats) == x.rank and all(call.shape_env.at_least(n, 0) for n in repeats), "bad repeats"
    )
    shape = tuple(size * call.shape_env.size(count) for size, count in zip(x.shape, repeats, strict=True))
    return strided(
        x, shape, lambda index: tuple(place % size for place, size in zip(index, x.shape, strict=True))
    )


@op("Slice", Kind.VIEW, host_inputs=(1, 2, 3, 4))
def slice_op(call: Call) -> Tensor:
    x, shape_env = call[0], call.shape_env
    starts, ends = call.sizes(1, "starts") or [], call.sizes(2, "ends") or []
    axes = call.axes(call.integers(3, "axes") or range(len(starts)), x.rank)
    steps = call.integers(4) or [1] * len(starts)
    call.require(len(starts) == len(ends) == len(axes) == len(steps) and 0 not in steps, "bad bounds")

    def clamped(bound: Dim, size: Dim, low: int, high: Dim) -> Dim:
        return shape_env.minimum(
            shape_env.maximum(bound if shape_env.at_least(bound, 0) else bound + size, low), high
        )

    cuts: dict[int, tuple[Dim, Dim, int]] = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        call.require(abs(step) < 2**30, "its step is too large for an index")
        if step > 0:
            first = clamped(start, size, 0, size)
            span = clamped(end, size, 0, size) - first
        else:
            is_largest = any(shape_env.equal(end, largest) for largest in (2**31 - 1, 2**63 - 1))
            call.require(not is_largest, "runtimes disagree on its end")
            first = clamped(start, size, 0, size - 1)
            span = first - clamped(end, size, -1, size - 1)
        length = shape_env.size((span + abs(step) - 1) // abs(step))
        cuts[axis] = (first, length, step if length != 1 else 1)
    return sliced(x, cuts)


@op("Split", Kind.VIEW, host_inputs=(1,))
def split(call: Call) -> list[Tensor]:
    x, count = call[0], len(call.node.outputs)
    axis = call.axis(call.attribute("axis", 0), x.rank)
    uneven = call.attribute("num_outputs") == count
    lengths = call.sizes(1, "split")
    if not lengths:
        most = (x.shape[axis] + (count - 1) * uneven) // count
        lengths = [most] * (count - 1) + [x.shape[axis] - most * (count - 1) if uneven else most]
    call.require(len(lengths) == count and all(call.shape_env.at_least(n, 0) for n in lengths), "bad lengths")
    call.require_equal([sum(lengths)], [x.shape[axis]])
    starts = itertools.accumulate(lengths, initial=0)
    return [part(x, axis, start, call.shape_env.size(n)) for start, n in zip(starts, lengths, strict=False)]


@op("Concat", Kind.VIEW)
def concat(call: Call) -> Tensor:
    return concatenate(call, call.inputs, call.axis(call.attribute("axis"), call[0].rank))


@op("Pad", Kind.VIEW, host_inputs=(1, 3))
def pad(call: Call) -> Tensor:
    x, fill, mode = call[0], call.optional(2), call.attribute("mode", "constant")
    pads, listed = call.sizes(1, "pads") or [], call.integers(3)
    axes = call.axes(range(x.rank) if listed is None else listed, x.rank)
    call.require(len(pads) == 2 * len(axes) and (fill is None or fill.size == 1), "bad pads")
    before: list[Dim] = [0] * x.rank
    shape = list(x.shape)
    for axis, low, high in zip(axes, pads, pads[len(axes) :], strict=False):
        call.require(call.shape_env.at_least(x.shape[axis] + low + high, 0), "it crops more than there is")
        before[axis], shape[axis] = low, call.shape_env.size(x.shape[axis] + low + high)
        if mode != "constant":
            most = x.shape[axis] - 1 if mode != "edge" or x.size == 0 else None
            for amount in (low, high):
                fits = call.shape_env.at_least(amount, 0) and (
                    most is None or call.shape_env.at_least(most, amount)
                )
                call.require(fits, f"it pads in {mode} mode by a negative amount or a whole axis")
    value = scalar.constant(call.attribute("value", 0), x.dtype)

    def mirrored(at: Reader, place: Dim, size: Dim) -> Dim:
        number, last = scalar.position(place), scalar.position(size - 1)
        if mode == "edge":
            return at.lookup(scalar.minimum(scalar.maximum(number, 0), last), size)
        return at.lookup(last - abs(last - abs(number)), size) if mode == "reflect" else (place + size) % size

    def element(at: Reader, index: Index) -> Scalar:
        inner = tuple(place - low for place, low in zip(index, before, strict=True))
        if mode != "constant":
            axes = zip(inner, x.shape, shape, strict=True)
            return at(
                x, tuple(place if size == full else mirrored(at, place, size) for place, size, full in axes)
            )
        outside = value if fill is None else at(fill, (0,) * fill.rank)
        conditions = [*inner, *(size - 1 - place for place, size in zip(inner, x.shape, strict=True))]
        return outside if x.size == 0 else at.when(conditions, partial(at, x, inner), outside)

    call.require(mode in ("constant", "edge", "reflect", "wrap"), "its mode is unknown")
    return Map(x.dtype, tuple(shape), element, operands=(x,) if fill is None else (x, fill))


@op("Trilu", Kind.POINTWISE, cheap=True, host_inputs=(1,))
def triangle(call: Call) -> Tensor:
    x, (diagonal, *_) = call[0], call.sizes(1) or [0]
    call.require(x.rank >= 2, "its input is not a matrix")
    call.require(
        call.shape_env.at_least(2**30, diagonal) and call.shape_env.at_least(diagonal, -(2**30)), "bad k"
    )
    sign = 1 if call.attribute("upper", 1) else -1

    def element(at: Reader, index: Index) -> Scalar:
        kept = scalar.inside(((index[-1] - index[-2] - diagonal) * sign,))
        return scalar.select(kept, at(x, index), 0)

    return Map(x.dtype, x.shape, element, reshape(x, x.shape).links, operands=(x,))
