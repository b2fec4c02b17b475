"""Has the driver describe a tensor for Hopper's copy unit."""

import ctypes
import functools

import numpy as np

from onnxfuse._codegen.launch import Boxes
from onnxfuse._errors import OnnxfuseError

_TENSOR_MAP = np.dtype([("opaque", np.uint64, 16)])


@functools.lru_cache(maxsize=4096)
def encoded(boxes: Boxes, address: int) -> np.ndarray:
    """An array of one structure, which CuPy passes to a kernel by value."""
    from cuda.bindings import driver

    element = "TFLOAT32" if boxes.rounds_to_tf32 else f"UINT{8 * boxes.element_bytes}"
    status, tensor_map = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        len(boxes.extents),
        address + boxes.start,
        list(map(driver.cuuint64_t, boxes.extents)),
        list(map(driver.cuuint64_t, boxes.strides)),
        list(map(driver.cuuint32_t, boxes.box)),
        [driver.cuuint32_t(1) for _ in boxes.box],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{boxes.box[0] * boxes.element_bytes}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise OnnxfuseError(f"the GPU's driver refused a tensor map: {status.name}")
    return np.frombuffer(ctypes.string_at(tensor_map.getPtr(), _TENSOR_MAP.itemsize), _TENSOR_MAP).copy()
