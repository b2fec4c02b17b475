"""The element types that kernels accept."""

import ml_dtypes
import numpy as np
from onnx_ir import DataType

HALVES = frozenset({DataType.FLOAT16, DataType.BFLOAT16})
FLOATS = HALVES | {DataType.FLOAT, DataType.DOUBLE}
SIGNED = frozenset({DataType.INT8, DataType.INT16, DataType.INT32, DataType.INT64})
UNSIGNED = frozenset({DataType.UINT8, DataType.UINT16, DataType.UINT32, DataType.UINT64})
INTEGERS = SIGNED | UNSIGNED
SUPPORTED = FLOATS | INTEGERS | {DataType.BOOL}


def compute_type(dtype: DataType) -> DataType:
    """Half-width tensors are computed on in float32, and rounded when stored or cast."""
    return DataType.FLOAT if dtype in HALVES else dtype


def byte_size(dtype: DataType) -> int:
    return dtype.bitwidth // 8


def limits(dtype: DataType) -> tuple[float, float]:
    if dtype in FLOATS:
        return -np.inf, np.inf
    if dtype == DataType.BOOL:
        return False, True
    info = np.iinfo(dtype.numpy())
    return int(info.min), int(info.max)


def finite_limits(dtype: DataType) -> tuple[float, float]:
    if dtype not in FLOATS:
        return limits(dtype)
    largest = float(ml_dtypes.finfo(dtype.numpy()).max)
    return -largest, largest
