"""The formats that a region can be given, and the time that each would save."""

import enum
import math
from collections.abc import Mapping

from onnxfuse._calibration.regions import Region
from onnxfuse._report import schema
from onnxfuse._support.precision import WINOGRAD
from onnxfuse._target_api.roofline import Roofline

BLOCK = 32  # of 4-bit weights along K, with one scale

# Scalar instructions for each element of a region's input, or of its weights.
_TO_QUANTIZE, _TO_FIND_RANGES, _TO_WIDEN = 6, 12, 2
_SHARE_OF_8_BIT_PEAK = 0.85  # the loads and the epilogue do not get faster with the products
_LEAST_GAIN = 0.1  # of a region's time. The estimates cannot tell less from nothing.


class Format(enum.StrEnum):
    """The values are those of the report. Where one is a precision's name, it is that precision."""

    FLOAT32 = "float32"
    WINOGRAD = WINOGRAD
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"
    INT8_PER_TOKEN = "int8 per token"
    FP8 = "fp8"
    INT8_WEIGHTS = "int8 weights"
    INT4_WEIGHTS = "int4 weights"

    @property
    def opset(self) -> int:
        """The first that can express it."""
        return {Format.FP8: 19, Format.INT4_WEIGHTS: 21}.get(self, 13)


# Of the formats that only round. Winograd's transforms err about as much as keeping that many would.
SIGNIFICAND_BITS = {Format.WINOGRAD: 16, Format.TF32: 11, Format.FP16: 11, Format.BF16: 8}


def savings(
    region: Region, rounded: Mapping[Format, schema.FusedOp], roofline: Roofline, has_fp8: bool
) -> dict[Format, float]:
    """Nanoseconds, for the formats that gain. `rounded` has the region as planned at each precision."""
    times: dict[Format, float] = {name: row["nanoseconds"] for name, row in rounded.items()}
    if region.products:
        times |= _quantized_times(region, roofline)
    if not has_fp8:
        times.pop(Format.FP8, None)
    before = region.row["nanoseconds"]
    return {name: before - x for name, x in times.items() if x < (1 - _LEAST_GAIN) * before}


def _quantized_times(region: Region, roofline: Roofline) -> dict[Format, float]:
    row, size = region.row, region.input_size
    weights = sum(x.weight.size for x in region.products)
    # A target may store float32 weights in 16 bits.
    activations = row["bytes"] - weights * min(row["bytes"] // weights // 2 * 2, 4)

    def time(weight_bytes: float, arithmetic: str, instructions: float, launches: int = 1) -> float:
        flops = row["flops"] / (_SHARE_OF_8_BIT_PEAK if arithmetic == "8-bit" else 1)
        moved = activations + math.ceil(weights * weight_bytes)
        return roofline.nanoseconds(launches, moved, flops, arithmetic, row["instructions"] + instructions)

    times = dict.fromkeys([Format.INT8, Format.FP8], time(1, "8-bit", _TO_QUANTIZE * size))
    if not region.spatial_rank:
        arithmetic = row.get("arithmetic", "float")
        times[Format.INT8_PER_TOKEN] = time(1, "8-bit", (_TO_QUANTIZE + _TO_FIND_RANGES) * size, launches=2)
        times[Format.INT8_WEIGHTS] = time(1, arithmetic, _TO_WIDEN * weights)
        if len(region.products[0].matrix) % BLOCK == 0:
            times[Format.INT4_WEIGHTS] = time(1 / 2 + 4 / BLOCK, arithmetic, 2 * _TO_WIDEN * weights)
    return times
