"""Has the driver encode a tensor map for TMA."""

import ctypes
import functools
from ctypes import c_int, c_uint32, c_uint64, c_void_p

import numpy as np

from onnxfuse._plan_ir.launches import TensorMap
from onnxfuse._support.errors import OnnxfuseError
from onnxfuse._target_api.host_memory import aligned
from onnxfuse._targets.cuda.runtime.driver import checked

_TENSOR_MAP = np.dtype([("opaque", np.uint64, 16)])
_ENCODE = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_uint32, *[c_void_p] * 5, *[c_int] * 4)
_CUDA_VERSION = 12000  # whose form of the function that is


@functools.lru_cache(maxsize=4096)
def encoded(layout: TensorMap[int], address: int) -> np.ndarray:
    """An array of one structure, which CuPy passes to a kernel by value."""
    from cuda.bindings import driver

    # The driver asks for an aligned map, and the one that cuda-bindings would allocate is not.
    size, rank = _TENSOR_MAP.itemsize, len(layout.extents)
    tensor_map = aligned(np.zeros(2 * size, np.uint8), size)[:size]
    encode = _ENCODE(checked(driver.cuGetProcAddress(b"cuTensorMapEncodeTiled", _CUDA_VERSION, 0)))
    element = "TFLOAT32" if layout.rounds_to_tf32 else f"UINT{8 * layout.element_bytes}"
    status = encode(
        tensor_map.ctypes.data,
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        rank,
        address + layout.start,
        (c_uint64 * rank)(*layout.extents),
        (c_uint64 * rank)(*layout.strides),
        (c_uint32 * rank)(*layout.box),
        (c_uint32 * rank)(*[1] * rank),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{layout.box[0] * layout.element_bytes}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status:
        raise OnnxfuseError(f"the GPU's driver refused a tensor map: {driver.CUresult(status).name}")
    return tensor_map.view(_TENSOR_MAP)
