"""The element types that kernels accept."""

import ml_dtypes
import numpy as np
from onnx_ir import DataType

HALVES = frozenset({DataType.FLOAT16, DataType.BFLOAT16})
FLOATS = HALVES | {DataType.FLOAT, DataType.DOUBLE}
SIGNED = frozenset({DataType.INT8, DataType.INT16, DataType.INT32, DataType.INT64})
UNSIGNED = frozenset({DataType.UINT8, DataType.UINT16, DataType.UINT32, DataType.UINT64})
INTEGERS = SIGNED | UNSIGNED
# These only hold values: ONNX moves and converts them, and does no arithmetic in them.
FLOAT8S = frozenset({DataType.FLOAT8E4M3FN, DataType.FLOAT8E5M2})
INT4S = frozenset({DataType.INT4, DataType.UINT4})
SUPPORTED = FLOATS | INTEGERS | FLOAT8S | INT4S | {DataType.BOOL}

BYTES = frozenset({DataType.INT8, DataType.UINT8})
QUANTIZED_TYPES = BYTES | INT4S | FLOAT8S  # the storage types of quantized operands

_COMPUTED_IN = {
    **dict.fromkeys(HALVES | FLOAT8S, DataType.FLOAT),
    DataType.INT4: DataType.INT8,
    DataType.UINT4: DataType.UINT8,
}


def compute_type(dtype: DataType) -> DataType:
    """Narrow tensors are computed on in a wider type, and rounded when stored or cast."""
    return _COMPUTED_IN.get(dtype, dtype)


def byte_size(dtype: DataType) -> int:
    """A 4-bit element has a byte to itself, as in NumPy, unless it is packed as a GEMM's weight."""
    return -(-dtype.bitwidth // 8)


def limits(dtype: DataType) -> tuple[float, float]:
    if dtype.is_floating_point():
        return -np.inf, np.inf
    if dtype == DataType.BOOL:
        return False, True
    info = ml_dtypes.iinfo(dtype.numpy())
    return int(info.min), int(info.max)


def finite_limits(dtype: DataType) -> tuple[float, float]:
    if not dtype.is_floating_point():
        return limits(dtype)
    largest = float(ml_dtypes.finfo(dtype.numpy()).max)
    return -largest, largest
