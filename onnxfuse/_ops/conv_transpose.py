"""Transposed convolution, in polyphase form.

At stride s an output position is reached by only every s-th tap, and its phase decides by which. So each
phase is an ordinary convolution with those taps, and no zero is inserted into the input.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from onnxfuse._ir import scalar
from onnxfuse._ir.scalar import Scalar
from onnxfuse._ir.tensor import Contraction, Link, Reader, Tensor, View, Window
from onnxfuse._ops.compose import rearranged
from onnxfuse._ops.conv_pool import WindowAxis, channels_per_group, spatial_axes, weight_taps, with_bias
from onnxfuse._ops.registry import Call, Kind, op
from onnxfuse._symbolic.expression import Dim, divide_exactly
from onnxfuse._symbolic.indexing import Index


@dataclass(frozen=True)
class _Phases:
    """One axis of the output, as `steps` of `count` phases.

    The phases of a step come in `runs` of `width`. Those of one run read the same pixels, so they are more
    columns of one GEMM. Runs are numbered in the order of their taps, which keeps the weight's index affine.
    With one phase, every tap is tried at every position.
    """

    axis: WindowAxis
    steps: Dim
    runs: int = 1
    width: int = 1

    @classmethod
    def of(cls, axis: WindowAxis, length: Dim) -> "_Phases":
        steps = divide_exactly(length, axis.stride)
        if steps is None or axis.dilation > 1 or not isinstance(axis.before, int):
            return cls(axis, length)
        width = math.gcd(axis.stride, axis.before, axis.taps)
        return cls(axis, steps, axis.stride // width, width)

    @property
    def count(self) -> int:
        return self.runs * self.width

    @property
    def taps(self) -> int:
        """Of one phase."""
        return -(-self.axis.taps // self.count)

    def output(self, step: Dim, run: Dim, phase: Dim) -> Dim:
        return step * self.count + (run - self.axis.before // self.width) % self.runs * self.width + phase

    def split(self, output: Dim) -> tuple[Dim, Dim, Dim]:
        """The inverse of `output`."""
        run = (output // self.width + self.axis.before // self.width) % self.runs
        return output // self.count, run, output % self.width

    def tap(self, run: Dim, phase: Dim, own_tap: Dim) -> Dim:
        return own_tap * self.count + run * self.width + phase

    def pixel(self, step: Dim, run: Dim, own_tap: Dim) -> tuple[Dim, list[Dim]]:
        """Its place in the input, and the conditions on which there is one."""
        axis = self.axis
        if self.count == 1:
            scaled = step + axis.before - own_tap * axis.dilation
            place, is_reached = scaled // axis.stride, -(scaled % axis.stride)
        else:
            place = step - own_tap + (axis.before + self.count - 1 - run * self.width) // self.count
            is_reached = axis.taps - 1 - self.tap(run, 0, own_tap)
        return place, [place, axis.size - 1 - place, is_reached]


@op("ConvTranspose", Kind.ANCHOR)
def transposed_convolution(call: Call) -> Tensor:
    x, weight, taps = call[0], call[1], weight_taps(call)
    axes = spatial_axes(call, taps)
    groups, inputs = channels_per_group(call, weight.shape[0])
    call.require_equal([x.shape[1]], [weight.shape[0]])
    lengths, outputs = _output_lengths(call, axes), weight.shape[1]
    phases, rank = list(map(_Phases.of, axes, lengths)), len(axes)
    zero = scalar.constant(0, x.dtype)

    # An index is (batch, group, *runs, *steps, *phases in the runs, channel in the group).
    def unpacked(index: Index) -> list[Index]:
        return [index[2 + number * rank :][:rank] for number in range(3)]

    def image(at: Reader, index: Index, k: Index) -> Scalar:
        runs, steps, _ = unpacked(index)
        places, conditions = zip(*map(_Phases.pixel, phases, steps, runs, k), strict=True)
        pixel = partial(at, x, (index[0], index[1] * inputs + k[-1], *places))
        return at.when([one for own in conditions for one in own], pixel, zero)

    def filters(at: Reader, index: Index, k: Index) -> Scalar:
        runs, _, within = unpacked(index)
        own = tuple(map(_Phases.tap, phases, runs, within, k))
        exists = [count - 1 - tap for count, tap in zip(taps, own, strict=True)]
        return at.when(exists, partial(at, weight, (index[1] * inputs + k[-1], index[-1], *own)), zero)

    def product(at: Reader, index: Index, tap: Index) -> Scalar:
        return image(at, index, (*tap, 0)) * filters(at, index, (*tap, 0))

    def down(index: Index) -> Index:
        steps, runs, within = zip(*map(_Phases.split, phases, index[2:]), strict=True)
        return index[0], index[1] // outputs, *runs, *steps, *within, index[1] % outputs

    def up(index: Index) -> Index:
        runs, steps, within = unpacked(index)
        return index[0], index[1] * outputs + index[-1], *map(_Phases.output, phases, steps, runs, within)

    sizes = [*(one.runs for one in phases), *(one.steps for one in phases), *(one.width for one in phases)]
    shape, own_taps = (x.shape[0], groups, *sizes, outputs), tuple(one.taps for one in phases)
    result = (
        Window(x.dtype, shape, "add", own_taps, product, "conv", operands=(x, weight))
        if groups > 1 and inputs == 1
        else Contraction(x.dtype, shape, (*own_taps, inputs), image, filters, "conv", operands=(x, weight))
    )
    whole = (x.shape[0], groups * outputs, *lengths)
    return with_bias(call, rearranged(Link(result, down, up), whole, View.STRIDED))


def _output_lengths(call: Call, axes: Sequence[WindowAxis]) -> list[Dim]:
    """Also works out the padding of `axes`."""
    extras = call.attribute("output_padding") or [0] * len(axes)
    call.require(len(extras) == len(axes), "its output_padding is malformed")
    mode, stated = call.attribute("auto_pad", "NOTSET"), call.attribute("output_shape")
    call.require(mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), "its auto_pad is unknown")
    call.require(stated is None or len(stated) == len(axes), "its output_shape is malformed")
    spatial = []
    for number, (axis, extra) in enumerate(zip(axes, extras, strict=True)):
        full = (axis.size - 1) * axis.stride + axis.span + extra
        if stated or mode.startswith("SAME"):
            total = full - (stated[number] if stated else axis.size * axis.stride)
            # An output that is longer by less than a stride only gains positions that no input reaches.
            call.require(
                call.shape_env.at_least(total, 1 - axis.stride if stated else 0), "its padding is negative"
            )
            axis.before = (call.shape_env.maximum(total, 0) + (mode != "SAME_UPPER")) // 2
            axis.after = total - axis.before
        spatial.append(full - axis.before - axis.after)
    call.require(all(call.shape_env.at_least(size, 1) for size in spatial), "its output is empty")
    return spatial
