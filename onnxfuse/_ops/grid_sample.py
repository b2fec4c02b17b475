"""GridSample. Padding applies to each pixel that is read, as in ONNX Runtime and PyTorch."""

import functools
import itertools
import operator

from onnx_ir import DataType

from onnxfuse._ir.dtypes import FLOATS
from onnxfuse._ir.scalar import Scalar, apply, cast, maximum, position, select
from onnxfuse._ir.tensor import Map, Reader, Tensor
from onnxfuse._ops.compose import reshape
from onnxfuse._ops.pointwise import clamp
from onnxfuse._ops.registry import Call, Kind, op
from onnxfuse._ops.resize import cubic_taps, floor
from onnxfuse._symbolic.expression import Dim, product
from onnxfuse._symbolic.indexing import Index

_FARTHEST = 2.0**62  # ONNX Runtime reads a coordinate beyond this, or NaN, as the image's first edge


def _taps(mode: str, x: Scalar) -> list[tuple[Scalar, Scalar | None]]:
    if mode == "nearest":
        return [(apply("rint", x), None)]
    if mode == "linear":
        return [(floor(x), 1 - (x - floor(x))), (floor(x) + 1, x - floor(x))]
    return list(cubic_taps(-0.75, x))


def _reflected(place: Scalar, size: Scalar, aligns_corners: bool) -> Scalar:
    period = maximum(2 * size - 2, 1) if aligns_corners else 2 * size
    phase = place - floor(place / period) * period
    return select(phase < size, phase, period - phase if aligns_corners else period - 1 - phase)


@op("GridSample", Kind.VIEW)
def grid_sample(call: Call) -> Tensor:
    x, grid, prefix = call[0], call[1], "bi" if call.opset < 20 else ""
    modes = {"nearest": "nearest", f"{prefix}linear": "linear", f"{prefix}cubic": "cubic"}
    mode, padding = (
        modes.get(call.attribute("mode", f"{prefix}linear"), ""),
        call.attribute("padding_mode", "zeros"),
    )
    aligns_corners, spatial = bool(call.attribute("align_corners", 0)), x.shape[2:]
    call.require(bool(mode) and padding in ("zeros", "border", "reflection"), "its mode is unknown")
    call.require(x.dtype in FLOATS, "it interpolates integers")
    call.require(
        x.rank == grid.rank and 0 < len(spatial) <= (2 if mode == "cubic" else 3),
        "it has too many or too few axes",
    )
    call.require_equal([x.shape[0], len(spatial)], [grid.shape[0], grid.shape[-1]])
    call.require(0 not in spatial, "its input is empty")
    pixels = product(spatial)
    call.require(call.shape_env.at_least(2**31 - 1, pixels), "its input has too many pixels")
    images = reshape(x, (*x.shape[:2], pixels))

    def axis_taps(coordinate: Scalar, extent: Dim) -> list[tuple[Scalar, Scalar | None, Scalar | None]]:
        """For each pixel along one axis: a valid index, its weight, and whether it lies in the image."""
        size, last = cast(position(extent), coordinate.dtype), cast(position(extent - 1), DataType.INT32)
        scaled = (coordinate + 1) / 2 * (size - 1) if aligns_corners else ((coordinate + 1) * size - 1) / 2
        scaled = select(abs(scaled) <= _FARTHEST, scaled, 0 if aligns_corners else -0.5)
        found = []
        for place, weight in _taps(mode, scaled):
            is_inside = (place >= 0) & (place < size) if padding == "zeros" else None
            place = _reflected(place, size, aligns_corners) if padding == "reflection" else place
            # The second clamp is for a size that its type rounds.
            found.append((clamp(cast(clamp(place, 0, size - 1), DataType.INT32), 0, last), weight, is_inside))
        return found

    def element(at: Reader, index: Index) -> Scalar:
        coordinates = (at(grid, (index[0], *index[2:], axis)) for axis in reversed(range(len(spatial))))
        terms = []
        for corner in itertools.product(*map(axis_taps, coordinates, spatial)):
            (flat, *places), weights, tests = zip(*corner, strict=True)
            for place, extent in zip(places, spatial[1:], strict=True):
                flat = flat * cast(position(extent), DataType.INT32) + place
            value = at(images, (*index[:2], at.lookup(flat, pixels)))
            if padding == "zeros":
                value = select(functools.reduce(operator.and_, tests), value, 0)
            if mode != "nearest":
                value = value * cast(functools.reduce(operator.mul, weights), value.dtype)
            terms.append(value)
        return functools.reduce(operator.add, terms)

    return Map(x.dtype, (*x.shape[:2], *grid.shape[1:-1]), element, operands=(images, grid))
