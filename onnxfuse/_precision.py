"""How float32 models are computed."""

from onnxfuse._errors import InputError

PRECISIONS = ("fp32", "tf32")
DEFAULT_PRECISION = "tf32"


def checked_precision(precision: str) -> str:
    if precision not in PRECISIONS:
        raise InputError(f"unknown precision {precision!r}: choose {' or '.join(PRECISIONS)}")
    return precision
