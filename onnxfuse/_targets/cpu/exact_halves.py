"""Finds float32 weights that 16 bits hold exactly, as those of a model that was trained or published in them.

Storing them so halves the memory that a run reads, and changes no bit of its results.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from onnxfuse._codegen.weights import Rows

_LEAST_ELEMENTS = 2**16  # fewer stay in a cache anyway
_CHUNK = 2**16


def _fits_bfloat16(bits: np.ndarray) -> bool:
    return not np.bitwise_or.reduce(bits) & 0xFFFF


def _fits_float16(bits: np.ndarray) -> bool:
    values = bits.view(np.float32)
    if np.bitwise_or.reduce(bits) & 0x1FFF or not np.abs(values).max() <= 65504:
        return False
    steps = values * np.float32(2**24)  # of the least subnormal
    return bool((np.rint(steps) == steps).all())


_TESTS: dict[DataType, Callable[[np.ndarray], bool]] = {
    DataType.BFLOAT16: _fits_bfloat16,
    DataType.FLOAT16: _fits_float16,
}


def exact_half_type(weights: list[Rows], least_elements: int = _LEAST_ELEMENTS) -> DataType | None:
    """One that holds them all, if they are large enough to gain."""
    if any(x.dtype != DataType.FLOAT for x in weights) or sum(x.nbytes for x in weights) < 4 * least_elements:
        return None
    return next((dtype for dtype in _TESTS if all(_fits(x.data, dtype) for x in weights)), None)


def _fits(data: ir.TensorProtocol, dtype: DataType) -> bool:
    # A model is planned several times, and this reads every weight.
    known = data.meta.setdefault("onnxfuse.fits", {})
    if dtype not in known:
        bits = np.ascontiguousarray(data.numpy()).reshape(-1).view(np.uint32)
        known[dtype] = all(_TESTS[dtype](bits[at : at + _CHUNK]) for at in range(0, len(bits), _CHUNK))
    return bool(known[dtype])
