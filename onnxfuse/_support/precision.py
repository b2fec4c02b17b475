"""How float32 models are computed."""

from onnxfuse._support.errors import InputError

DEFAULT_PRECISION = "fp32"
PLAIN_FP32 = "ieee"  # fp32 with no tensor core, so that products of whole numbers are exact
AUTO = "auto"  # for `optimize` alone, which then chooses one for each region
WINOGRAD = "winograd"  # for a fused op's mark alone: what tf32 means on a CPU, and fp32 on a GPU
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", PLAIN_FP32)


def keeps_float32(precision: str) -> bool:
    return precision in ("fp32", PLAIN_FP32)


def checked_precision(precision: str) -> str:
    if precision == AUTO:
        raise InputError("the precision auto is chosen by optimize, with data: open the model that it writes")
    if precision not in PRECISIONS:
        raise InputError(f"unknown precision {precision!r}: choose one of {', '.join(PRECISIONS)}")
    return precision
