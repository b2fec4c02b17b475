"""Convolution and pooling."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from onnxfuse._ir import scalar
from onnxfuse._ir.scalar import Scalar
from onnxfuse._ir.tensor import Contraction, Map, Reader, Tensor, Term, Window, identity_of
from onnxfuse._ops.compose import along_axis, elementwise, reshape
from onnxfuse._ops.registry import Call, Kind, op
from onnxfuse._symbolic.expression import Dim, is_nonnegative
from onnxfuse._symbolic.indexing import Index


@dataclass
class WindowAxis:
    """How a window slides along one spatial axis."""

    size: Dim
    taps: int
    stride: int
    dilation: int
    before: Dim
    after: Dim

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def place(self, output: Dim, tap: Dim) -> Dim:
        return output * self.stride + tap * self.dilation - self.before


def spatial_axes(call: Call, taps: Sequence[int]) -> list[WindowAxis]:
    x, count = call[0], len(taps)
    strides, dilations = (call.attribute(name) or [1] * count for name in ("strides", "dilations"))
    pads = call.attribute("pads") or [0] * (2 * count)
    fits = 0 < count == x.rank - 2 == len(strides) == len(dilations) == len(pads) / 2
    call.require(fits and min(*taps, *strides, *dilations) > 0 and min(pads) >= 0, "its window is malformed")
    call.require(0 not in x.shape[1:], "its input is empty")
    call.require(call.attribute("auto_pad", "NOTSET") == "NOTSET" or not any(pads), "it is padded twice")
    return list(map(WindowAxis, x.shape[2:], taps, strides, dilations, pads[:count], pads[count:]))


def _slide(
    call: Call, taps: Sequence[int], round_up: bool = False
) -> tuple[list[WindowAxis], tuple[Dim, ...]]:
    """The spatial axes with their padding worked out, and the output's spatial shape."""
    axes, mode = spatial_axes(call, taps), call.attribute("auto_pad", "NOTSET")
    call.require(mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), "its auto_pad is unknown")
    call.require(mode == "NOTSET" or not round_up, "it has both auto_pad and ceil_mode")
    shape = []
    for axis in axes:
        if mode.startswith("SAME"):
            call.require(axis.dilation == 1, "runtimes disagree on automatic padding with dilation")
            length = (axis.size + axis.stride - 1) // axis.stride
            total = (length - 1) * axis.stride + axis.span - axis.size
            call.require(
                axis.span >= axis.stride or call.shape_env.at_least(total, -1), "its padding is negative"
            )
            total = call.shape_env.maximum(total, 0)
            axis.before = (total + (mode == "SAME_LOWER")) // 2
            axis.after = total - axis.before
        else:
            room = axis.size + axis.before + axis.after - axis.span
            call.require(call.shape_env.at_least(room, 0), "its window is larger than its input")
            length = (room + axis.stride - 1 if round_up else room) // axis.stride + 1
            if round_up and call.shape_env.at_least(axis.place(length - 1, 0), axis.size):
                length -= 1
        shape.append(length)
    return axes, tuple(shape)


def _padded(
    at: Reader, x: Tensor, front: Index, axes: Sequence[WindowAxis], outputs: Index, taps: Index, fill: Scalar
) -> Scalar:
    places = tuple(map(WindowAxis.place, axes, outputs, taps))
    conditions = [*places, *(axis.size - 1 - place for axis, place in zip(axes, places, strict=True))]
    return at.when(conditions, partial(at, x, front + places), fill)


def weight_taps(call: Call) -> list[int]:
    x, weight = call[0], call[1]
    call.require(x.dtype == weight.dtype and weight.rank > 2 and weight.size != 0, "its weight is malformed")
    taps = [call.shape_env.fixed(size) for size in weight.shape[2:]]
    call.require(list(call.attribute("kernel_shape", taps)) == taps, "its kernel_shape is not its weight's")
    return taps


def channels_per_group(call: Call, channels: Dim) -> tuple[int, int]:
    groups, count = call.attribute("group", 1), call.shape_env.fixed(channels)
    call.require(groups > 0 and count % groups == 0, "its groups do not divide its channels")
    return groups, count // groups


def with_bias(call: Call, result: Tensor) -> Tensor:
    bias = call.optional(2)
    return (
        result if bias is None else elementwise(call, operator.add, result, along_axis(call, bias, 1, result))
    )


def _implicit_gemm(call: Call, shape: Index, k: Index, image: Term, weight: Term) -> Tensor:
    """`shape` is (batch, group, channel in group, *spatial); `k` is (*taps, input channel in group)."""
    result = Contraction(call[0].dtype, shape, k, image, weight, "conv", operands=(call[0], call[1]))
    return with_bias(call, reshape(result, (shape[0], shape[1] * shape[2], *shape[3:])))


@op("Conv", Kind.ANCHOR)
def convolution(call: Call) -> Tensor:
    x, weight, taps = call[0], call[1], weight_taps(call)
    axes, spatial = _slide(call, taps)
    groups, outputs = channels_per_group(call, weight.shape[0])
    inputs, zero = weight.shape[1], scalar.constant(0, x.dtype)
    call.require_equal([x.shape[1]], [inputs * groups])

    def depthwise(at: Reader, index: Index, tap: Index) -> Scalar:
        pixel = _padded(at, x, (index[0], index[1] // outputs), axes, index[2:], tap, zero)
        return pixel * at(weight, (index[1], 0, *tap))

    if groups > 1 and inputs == 1:
        shape = (x.shape[0], groups * outputs, *spatial)
        return with_bias(
            call, Window(x.dtype, shape, "add", tuple(taps), depthwise, "conv", operands=(x, weight))
        )
    return _implicit_gemm(
        call,
        (x.shape[0], groups, outputs, *spatial),
        (*taps, inputs),
        lambda at, index, k: _padded(
            at, x, (index[0], index[1] * inputs + k[-1]), axes, index[3:], k[:-1], zero
        ),
        lambda at, index, k: at(weight, (index[1] * outputs + index[2], k[-1], *k[:-1])),
    )


@op("MaxPool AveragePool", Kind.ANCHOR)
def pool(call: Call) -> Tensor:
    x, taps = call[0], tuple(call.attribute("kernel_shape"))
    call.attribute("storage_order")
    axes, spatial = _slide(call, taps, bool(call.attribute("ceil_mode", 0)))
    for axis in axes:
        is_unpadded = axis.before == axis.after == 0
        reaches_input = is_unpadded or (
            all(call.shape_env.at_least(axis.span - 1, pad) for pad in (axis.before, axis.after))
            and call.shape_env.at_least(axis.size, axis.dilation)
        )
        call.require(reaches_input, "runtimes disagree on a window that holds only padding")
    fill = identity_of("max" if call.node.op_type == "MaxPool" else "add", x.dtype)
    window = Window(
        x.dtype,
        x.shape[:2] + spatial,
        "max" if call.node.op_type == "MaxPool" else "add",
        taps,
        lambda at, index, tap: _padded(at, x, index[:2], axes, index[2:], tap, fill),
        "pool",
        operands=(x,),
    )
    if call.node.op_type == "MaxPool":
        return window
    count_padding = call.attribute("count_include_pad", 0)
    for axis, length in zip(axes, spatial, strict=True):
        # For quantized pooling, ONNX Runtime counts what lies past the padding too.
        if count_padding and (axis.dilation > 1 or call.node.op_type == "QLinearAveragePool"):
            fits = call.shape_env.at_least(axis.size + axis.after - 1, axis.place(length - 1, axis.taps - 1))
            call.require(fits, "runtimes disagree on counting a window that overhangs the padding")

    def cells(axis: WindowAxis, output: Dim) -> Scalar:
        low, end = (-axis.before, axis.size + axis.after) if count_padding else (0, axis.size)
        tests = [
            (axis.place(output, tap) - low, end - 1 - axis.place(output, tap)) for tap in range(axis.taps)
        ]
        unsure = [tuple(x for x in test if not is_nonnegative(x)) for test in tests]
        counted = (scalar.cast(scalar.inside(test), fill.dtype) for test in unsure if test)
        return reduce(operator.add, counted, scalar.constant(unsure.count(()), fill.dtype))

    def average(at: Reader, index: Index) -> Scalar:
        return at(window, index) / reduce(operator.mul, map(cells, axes, index[2:]))

    return Map(x.dtype, window.shape, average, reshape(window, window.shape).links, operands=(window,))
