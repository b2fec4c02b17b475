"""Resize, one axis after another. Coordinates are rounded as ONNX Runtime's are, which settles the ties."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx_ir import DataType

from onnxfuse._ir.dtypes import FLOATS
from onnxfuse._ir.real_sizes import decided, real, truncated
from onnxfuse._ir.scalar import Scalar, apply, cast, constant, equal, maximum, minimum, position, select
from onnxfuse._ir.tensor import Map, Reader, Tensor
from onnxfuse._ops.compose import replaced, reshape, strided
from onnxfuse._ops.pointwise import clamp
from onnxfuse._ops.registry import Call, Kind, known_reals, op
from onnxfuse._symbolic.expression import Dim, divide_exactly
from onnxfuse._symbolic.indexing import Index

_TIE = 1e-6
floor, ceil = functools.partial(apply, "floor"), functools.partial(apply, "ceil")


@dataclass(frozen=True)
class _AxisResize:
    axis: int
    size: Dim
    length: Dim  # of the result
    stated: Scalar | None  # the scale, unless it follows from the two

    @property
    def scale(self) -> Scalar:
        return self.stated or real(self.length) / real(self.size)

    @property
    def repeats(self) -> int | None:
        """The scale, if it is a whole number."""
        count = divide_exactly(self.length, self.size)
        if isinstance(count, int) and self.stated in (None, constant(count, DataType.FLOAT)):
            return count
        return None


def _symmetric(x: Scalar, s: _AxisResize) -> Scalar:
    offset = real(s.size) / 2 * (1 - real(s.length) / (s.scale * real(s.size)))
    x, offset, scale = (cast(y, DataType.DOUBLE) for y in (x, offset, s.scale))
    return cast(offset + (x + 0.5) / scale - 0.5, DataType.FLOAT)


_COORDINATES: dict[str, Callable[[Scalar, _AxisResize], Scalar]] = {
    "asymmetric": lambda x, s: x / s.scale,
    "half_pixel": lambda x, s: (x + 0.5) / s.scale - 0.5,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda x, s: select(real(s.length) > 1, (x + 0.5) / s.scale - 0.5, 0),
    "align_corners": lambda x, s: select(real(s.length) > 1, x * real(s.size - 1) / real(s.length - 1), 0),
}
_ROUNDINGS: dict[str, Callable[[Scalar, _AxisResize], Scalar]] = {
    "floor": lambda x, s: floor(x),
    "ceil": lambda x, s: ceil(x),
    "round_prefer_floor": lambda x, s: select(x - floor(x) - 0.5 <= _TIE, floor(x), ceil(x)),
    "round_prefer_ceil": lambda x, s: select(x - floor(x) - 0.5 < -_TIE, floor(x), ceil(x)),
    "before opset 11": lambda x, s: select(s.scale < 1, ceil(x), floor(x)),
}
# With these, a whole scale only repeats each element.
_REPEATING = {("asymmetric", "floor"), ("asymmetric", "before opset 11")} | {
    (coordinates, rounding)
    for coordinates in ("half_pixel", "pytorch_half_pixel")
    for rounding in ("round_prefer_floor", "round_prefer_ceil")
}

Taps = Callable[
    [Scalar, _AxisResize], list[tuple[Scalar, Scalar | None]]
]  # the indices to read, with weights


def _linear(x: Scalar, resized: _AxisResize) -> list[tuple[Scalar, Scalar | None]]:
    x = clamp(x, 0, real(resized.size - 1))
    return [(floor(x), 1 - (x - floor(x))), (floor(x) + 1, x - floor(x))]


def _cubic(
    a: float, excludes_outside: bool, x: Scalar, resized: _AxisResize
) -> list[tuple[Scalar, Scalar | None]]:
    places = [floor(x) + step for step in (-1, 0, 1, 2)]
    outer, inner, next_inner, next_outer = (abs(x - place) for place in places)
    far = [((a * d - 5 * a) * d + 8 * a) * d - 4 * a for d in (outer, next_outer)]
    weights = [far[0], *(((a + 2) * d - (a + 3)) * d * d + 1 for d in (inner, next_inner)), far[1]]
    if excludes_outside:
        weights = [
            select((p >= 0) & (p < real(resized.size)), w, 0) for p, w in zip(places, weights, strict=True)
        ]
        weights = [weight / functools.reduce(operator.add, weights) for weight in weights]
    return list(zip(places, weights, strict=True))


def _resized_axis(x: Tensor, resized: _AxisResize, coordinates: str, taps: Taps) -> Tensor:
    def element(at: Reader, index: Index) -> Scalar:
        terms = []
        for place, weight in taps(_COORDINATES[coordinates](real(index[resized.axis]), resized), resized):
            whole = clamp(cast(place, DataType.INT64), 0, position(resized.size - 1))
            value = at(x, replaced(index, resized.axis, at.lookup(whole, resized.size)))
            terms.append(value if weight is None else value * cast(weight, value.dtype))
        return functools.reduce(operator.add, terms)

    return Map(x.dtype, replaced(x.shape, resized.axis, resized.length), element, operands=(x,))


def _repeated_axis(x: Tensor, resized: _AxisResize, repeats: int) -> Tensor:
    axis = resized.axis
    shape = replaced(x.shape, axis, resized.length)
    return strided(x, shape, lambda index: replaced(index, axis, index[axis] // repeats))


def _stated(call: Call, axis: int, scale: Scalar, rounding: float = 0) -> _AxisResize:
    size = call[0].shape[axis]
    length = cast(scale * real(size), DataType.DOUBLE) + rounding
    return _AxisResize(axis, size, truncated(call.shape_env, length), scale)


def _axis_resizes(call: Call) -> list[_AxisResize]:
    x, given = call[0], call.optional(1 if call.opset < 11 else 2)
    axes: Sequence[int] = call.axes(call.attribute("axes") or range(x.rank), x.rank)
    policy, scales = call.attribute("keep_aspect_ratio_policy", "stretch"), call.attribute("scales")
    sizes = [x.shape[axis] for axis in axes]
    if scales is None and given is not None and given.size != 0:
        scales = known_reals(given, call.shape_env)
        call.require(scales is not None, "its output shape depends on data")
    if scales is not None:
        call.require(len(scales) == len(axes), "its scales do not fit its input")
        call.require(all(0 < scale < math.inf for scale in scales), "a scale is not positive")
        return [
            _stated(call, axis, constant(x, DataType.FLOAT)) for axis, x in zip(axes, scales, strict=True)
        ]
    lengths = call.sizes(3) or []
    call.require(len(lengths) == len(axes), "its sizes do not fit its input")
    if policy == "stretch":
        return [_AxisResize(*each, None) for each in zip(axes, sizes, lengths, strict=True)]
    call.require(policy in ("not_larger", "not_smaller"), "its keep_aspect_ratio_policy is unknown")
    ratios = (real(length) / real(size) for length, size in zip(lengths, sizes, strict=True))
    scale = functools.reduce(minimum if policy == "not_larger" else maximum, ratios)
    return [_stated(call, axis, scale, rounding=0.5) for axis in axes]


@op("Resize Upsample", Kind.VIEW, host_inputs=(1, 2, 3))
def resize(call: Call) -> Tensor:
    x, mode, is_old = call[0], call.attribute("mode", "nearest"), call.opset < 11
    coordinates = call.attribute("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    rounding = call.attribute("nearest_mode", "before opset 11" if is_old else "round_prefer_floor")
    call.attribute("extrapolation_value")  # only for tf_crop_and_resize
    modes: dict[str, Taps] = {
        "nearest": lambda place, resized: [(_ROUNDINGS[rounding](place, resized), None)],
        "linear": _linear,
        "cubic": functools.partial(
            _cubic, call.attribute("cubic_coeff_a", -0.75), call.attribute("exclude_outside", 0)
        ),
    }
    call.require(coordinates in _COORDINATES, f"kernels take the coordinates {', '.join(_COORDINATES)}")
    call.require(mode in modes and rounding in _ROUNDINGS, "its mode is unknown")
    call.require(not call.attribute("antialias", 0), "no kernel antialiases")
    call.require(mode == "nearest" or x.dtype in FLOATS, "it interpolates integers")
    call.require(x.size != 0, "its input is empty")
    result: Tensor = reshape(x, x.shape)
    for resized in _axis_resizes(call):
        call.require(call.shape_env.at_least(resized.length, 1), "its output is empty")
        if resized.repeats == 1:
            continue
        if resized.stated and (
            coordinates == "align_corners" or call.shape_env.equal(resized.length, resized.size)
        ):
            length = resized.stated * real(resized.size)
            is_whole = decided(call.shape_env, equal(length, floor(length)))
            call.require(is_whole, "runtimes disagree on a length that its scale does not make whole")
        if mode == "nearest" and resized.repeats and (coordinates, rounding) in _REPEATING:
            result = _repeated_axis(result, resized, resized.repeats)
        else:
            result = _resized_axis(result, resized, coordinates, modes[mode])
    return _as_one_view(x, result)


def _as_one_view(x: Tensor, result: Tensor) -> Tensor:
    """A node counts as a view by its last step, so make that one a view only if every step is."""
    step = result
    while step is not x:
        if not isinstance(step, Map) or not step.view:
            return Map(result.dtype, result.shape, lambda at, index: at(result, index), operands=(result,))
        (step,) = step.operands
    return result
