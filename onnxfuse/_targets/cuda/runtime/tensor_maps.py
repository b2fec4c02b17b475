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
_CUDA_VERSION = 12000  # whose forms of the functions these are
_TENSOR = (
    c_void_p,
    c_int,
    c_uint32,
    *[c_void_p] * 3,
)  # the map, the type, the rank, the address and two arrays
_OPTIONS = c_void_p, *[c_int] * 4  # the traversal strides, and four enumerations
_SIGNATURES = {
    "Tiled": ctypes.CFUNCTYPE(c_int, *_TENSOR, c_void_p, *_OPTIONS),
    "Im2col": ctypes.CFUNCTYPE(c_int, *_TENSOR, c_void_p, c_void_p, c_uint32, c_uint32, *_OPTIONS),
}
# Drivers up to CUDA 13.1 set a bit that is wrong for a tensor under 128 KiB. CUTLASS and Triton clear it too.
LAST_FAULTY_DRIVER, SMALL_TENSOR_BYTES, FAULTY_BIT = 13010, 128 * 1024, 85


@functools.lru_cache(maxsize=4096)
def encoded(layout: TensorMap[int], address: int) -> np.ndarray:
    """An array of one structure, which CuPy passes to a kernel by value."""
    from cuda.bindings import driver

    # The driver asks for an aligned map, and the one that cuda-bindings would allocate is not.
    size, rank = _TENSOR_MAP.itemsize, len(layout.extents)
    tensor_map = aligned(np.zeros(2 * size, np.uint8), size)[:size]
    box: tuple[object, ...]
    if layout.im2col:
        # The corners go from the innermost axis out, as CUTLASS and Triton pass them. cuda.h says {D, H, W}.
        lower, upper, strides = layout.im2col
        corner = c_int * len(lower)
        mode, box, traversal = "Im2col", (corner(*lower), corner(*upper), *layout.box), (1, *strides, 1)
    else:
        mode, box, traversal = "Tiled", ((c_uint32 * rank)(*layout.box),), (1,) * rank
    function = checked(driver.cuGetProcAddress(f"cuTensorMapEncode{mode}".encode(), _CUDA_VERSION, 0))
    element = "TFLOAT32" if layout.rounds_to_tf32 else f"UINT{8 * layout.element_bytes}"
    status = _SIGNATURES[mode](function)(
        tensor_map.ctypes.data,
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        rank,
        address + layout.start,
        (c_uint64 * rank)(*layout.extents),
        (c_uint64 * rank)(*layout.strides),
        *box,
        (c_uint32 * rank)(*traversal),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{layout.box[0] * layout.element_bytes}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status:
        raise OnnxfuseError(f"the GPU's driver refused a tensor map: {driver.CUresult(status).name}")
    if (
        _spanned_bytes(layout) < SMALL_TENSOR_BYTES
        and checked(driver.cuDriverGetVersion()) <= LAST_FAULTY_DRIVER
    ):
        tensor_map[FAULTY_BIT // 8] &= 0xFF ^ 1 << FAULTY_BIT % 8
    return tensor_map.view(_TENSOR_MAP)


def _spanned_bytes(layout: TensorMap[int]) -> int:
    steps = zip(layout.extents, (layout.element_bytes, *layout.strides), strict=True)
    return sum((extent - 1) * stride for extent, stride in steps) + layout.element_bytes
