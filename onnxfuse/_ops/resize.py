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
from onnxfuse._ir.tensor import Map, Reader, Tensor, Window
from onnxfuse._ops.compose import elementwise, fusion_barrier, reduce, replaced, reshape, strided
from onnxfuse._ops.pointwise import clamp
from onnxfuse._ops.registry import Call, Kind, known_reals, op
from onnxfuse._symbolic.expression import Dim, divide_exactly
from onnxfuse._symbolic.indexing import Index

_TIE = 1e-6
_LONGEST_AXIS = 2**30  # so that every place fits 32 bits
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


def _near_cubic(a: float, distance: Scalar) -> Scalar:
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def _far_cubic(a: float, distance: Scalar) -> Scalar:
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def cubic_taps(a: float, x: Scalar) -> list[tuple[Scalar, Scalar]]:
    past = x - floor(x)
    weights = _far_cubic(a, past + 1), _near_cubic(a, past), _near_cubic(a, 1 - past), _far_cubic(a, 2 - past)
    return [(floor(x) + step, weight) for step, weight in enumerate(weights, -1)]


def _cubic(
    a: float, excludes_outside: bool, x: Scalar, resized: _AxisResize
) -> list[tuple[Scalar, Scalar | None]]:
    places, weights = map(list, zip(*cubic_taps(a, x), strict=True))
    if excludes_outside:
        weights = [
            select((p >= 0) & (p < real(resized.size)), w, 0) for p, w in zip(places, weights, strict=True)
        ]
        weights = [weight / functools.reduce(operator.add, weights) for weight in weights]
    return list(zip(places, weights, strict=True))


def _clamped(place: Scalar, resized: _AxisResize) -> Scalar:
    return clamp(cast(place, DataType.INT32), 0, cast(position(resized.size - 1), DataType.INT32))


def _resized_axis(x: Tensor, resized: _AxisResize, coordinates: str, taps: Taps) -> Tensor:
    def element(at: Reader, index: Index) -> Scalar:
        terms = []
        for place, weight in taps(_COORDINATES[coordinates](real(index[resized.axis]), resized), resized):
            value = at(x, replaced(index, resized.axis, at.lookup(_clamped(place, resized), resized.size)))
            terms.append(value if weight is None else value * cast(weight, value.dtype))
        return functools.reduce(operator.add, terms)

    return Map(x.dtype, replaced(x.shape, resized.axis, resized.length), element, operands=(x,))


def _antialiased_axis(call: Call, x: Tensor, resized: _AxisResize, coordinates: str) -> Tensor:
    """A window that is as much wider than the plain filter as the axis shrinks."""
    axis, is_cubic = resized.axis, call.attribute("mode") == "cubic"
    a, excludes_outside = call.attribute("cubic_coeff_a", -0.75), call.attribute("exclude_outside", 0)
    scale = minimum(resized.scale, 1)
    reach = int(decided(call.shape_env, ceil((2 if is_cubic else 1) / scale)))  # on each side

    def center(output: Dim) -> Scalar:
        return _COORDINATES[coordinates](real(output), resized)

    def place(index: Index) -> Scalar:
        tap, output = index
        return floor(center(output)) + real(tap + 1 - reach)

    def weight(at: Reader, index: Index) -> Scalar:
        distance = abs(place(index) - center(index[1])) * scale
        found = maximum(1 - distance, 0)
        if is_cubic:
            found = select(
                distance < 1, _near_cubic(a, distance), select(distance < 2, _far_cubic(a, distance), 0)
            )
        is_inside = (place(index) >= 0) & (place(index) < real(resized.size))
        return select(is_inside, found, 0) if excludes_outside else found

    # The tables follow the last axis's pass, so that each step between two barriers is one kernel.
    earlier = (x,) if isinstance(x, Map) and x.is_fusion_barrier else ()
    table = (2 * reach, resized.length)
    raw = Map(DataType.FLOAT, table, weight, operands=earlier)
    weights = fusion_barrier(elementwise(call, operator.truediv, raw, reduce(raw, "add", [0])))
    places = fusion_barrier(
        Map(DataType.INT32, table, lambda at, index: _clamped(place(index), resized), operands=earlier)
    )

    def term(at: Reader, index: Index, tap: Index) -> Scalar:
        whole, factor = (at(y, (*tap, index[axis])) for y in (places, weights))
        value = at(x, replaced(index, axis, at.lookup(whole, resized.size)))
        # A tap outside the filter must not turn an infinity into NaN.
        return select(equal(factor, 0), 0, value) * cast(factor, value.dtype)

    shape = replaced(x.shape, axis, resized.length)
    return Window(x.dtype, shape, "add", (2 * reach,), term, "pool", operands=(x, weights, places))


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
    antialiases = call.attribute("antialias", 0)
    call.require(not antialiases or mode != "nearest", "it antialiases the nearest pixel")
    call.require(mode == "nearest" or x.dtype in FLOATS, "it interpolates integers")
    call.require(x.size != 0, "its input is empty")
    result: Tensor = reshape(x, x.shape)
    resizes = _axis_resizes(call)
    if antialiases:
        # Each axis is a pass of its own. The last is the costliest, so it comes when the tensor is smallest.
        resizes.sort(
            key=lambda y: y.axis if call.shape_env.at_least(y.size, y.length) else 2 * x.rank - y.axis
        )
    for resized in resizes:
        call.require(call.shape_env.at_least(resized.length, 1), "its output is empty")
        if resized.repeats == 1:
            continue
        call.require(call.shape_env.at_least(_LONGEST_AXIS, resized.size), "an axis is too long")
        if resized.stated and (
            coordinates == "align_corners" or call.shape_env.equal(resized.length, resized.size)
        ):
            length = resized.stated * real(resized.size)
            is_whole = decided(call.shape_env, equal(length, floor(length)))
            call.require(is_whole, "runtimes disagree on a length that its scale does not make whole")
        if mode == "nearest" and resized.repeats and (coordinates, rounding) in _REPEATING:
            result = _repeated_axis(result, resized, resized.repeats)
        elif antialiases:
            result = _antialiased_axis(
                call, fusion_barrier(result) if isinstance(result, Window) else result, resized, coordinates
            )
        else:
            result = _resized_axis(result, resized, coordinates, modes[mode])
    return result if isinstance(result, Window) else _as_one_view(x, result)


def _as_one_view(x: Tensor, result: Tensor) -> Tensor:
    """A node counts as a view by its last step, so make that one a view only if every step is."""
    step = result
    while step is not x:
        if not isinstance(step, Map) or not step.view:
            return Map(result.dtype, result.shape, lambda at, index: at(result, index), operands=(result,))
        (step,) = step.operands
    return result
