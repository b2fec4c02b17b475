"""How float32 models are computed."""

from onnxfuse._errors import InputError

PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
DEFAULT_PRECISION = "fp32"
# Only for single kernels: fp32 with no tensor core, so that sums of whole numbers are exact.
PLAIN_FP32 = "plain fp32"


def keeps_float32(precision: str) -> bool:
    return precision in ("fp32", PLAIN_FP32)


def checked_precision(precision: str) -> str:
    if precision not in PRECISIONS:
        raise InputError(f"unknown precision {precision!r}: choose one of {', '.join(PRECISIONS)}")
    return precision
