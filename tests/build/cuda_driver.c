// A libcuda.so.1 that passes each call on to cuda_driver.py, as its name and a list of numbers.
// It is compiled against CUDA's own header, so the symbols, the structures and the constants are the true ones.

#include <cuda.h>
#include <stdint.h>

int (*driver_call)(const char* name, const int64_t* numbers, int count);

#define N(x) (int64_t)(x)
#define CALL(...) driver_call(__func__, (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))
#define REQUIRE(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE

CUresult cuGetErrorName(CUresult status, const char** name) {
  *name = status == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : status == CUDA_ERROR_NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : 0;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDriverGetVersion(int* version) { return CALL(N(version)); }
CUresult cuInit(unsigned flags) { return CALL(flags); }
CUresult cuDeviceGet(CUdevice* device, int number) { return *device = number, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  const int place = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR            ? 0
                    : which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR          ? 1
                    : which == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 2
                                                                                     : 3;
  return CALL(N(value), place);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return CALL(N(context), device); }
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return CALL(device); }
CUresult cuCtxPushCurrent(CUcontext context) { return CALL(N(context)); }
CUresult cuCtxPopCurrent(CUcontext* context) { return CALL(); }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  static _Thread_local CUstreamCaptureMode own = CU_STREAM_CAPTURE_MODE_GLOBAL;
  const CUstreamCaptureMode earlier = own;
  own = *mode, *mode = earlier;
  return CALL(own == CU_STREAM_CAPTURE_MODE_RELAXED);
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  REQUIRE(flags == CU_STREAM_NON_BLOCKING);
  return CALL(N(stream));
}

CUresult cuStreamDestroy(CUstream stream) { return CALL(N(stream)); }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) { return CALL(N(stream), N(status)); }
CUresult cuStreamSynchronize(CUstream stream) { return CALL(N(stream)); }
CUresult cuMemAlloc(CUdeviceptr* address, size_t nbytes) { return CALL(N(address), nbytes); }
CUresult cuMemFree(CUdeviceptr address) { return CALL(address); }
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t nbytes, CUstream stream) { return CALL(to, from, nbytes, N(stream)); }
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) { return CALL(to, value, count, N(stream)); }

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  REQUIRE(to % 4 == 0);
  return CALL(to, value, count, N(stream));
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) { return CALL(N(module), N(image)); }
CUresult cuModuleUnload(CUmodule module) { return CALL(N(module)); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) { return CALL(N(function), N(module), N(name)); }

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  REQUIRE(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  return CALL(N(function), value);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* x, CUfunction function, void** parameters, void** extra) {
  REQUIRE(!extra && x->blockDimY == 1 && x->blockDimZ == 1 && x->numAttrs <= 1);
  REQUIRE(!x->numAttrs || x->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
  const int is_early = x->numAttrs && x->attrs->value.programmaticStreamSerializationAllowed;
  return CALL(N(function), N(parameters), N(x->hStream), is_early, x->sharedMemBytes, x->blockDimX, x->gridDimX, x->gridDimY, x->gridDimZ);
}

static int element_bytes(CUtensorMapDataType x) {
  return x == CU_TENSOR_MAP_DATA_TYPE_UINT8                                           ? 1
         : x == CU_TENSOR_MAP_DATA_TYPE_UINT16                                        ? 2
         : x == CU_TENSOR_MAP_DATA_TYPE_UINT32 || x == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 ? 4
                                                                                      : 8 * (x == CU_TENSOR_MAP_DATA_TYPE_UINT64);
}

static int swizzle_bytes(CUtensorMapSwizzle x) {
  return x == CU_TENSOR_MAP_SWIZZLE_128B ? 128 : x == CU_TENSOR_MAP_SWIZZLE_64B ? 64 : 32 * (x == CU_TENSOR_MAP_SWIZZLE_32B);
}

#define OPTIONS const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill
#define TENSOR CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address, const cuuint64_t *extents, const cuuint64_t *strides
#define ENCODE(...)                                                                                                             \
  REQUIRE((size_t)map % 64 == 0 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE &&  \
          promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_128B);                                                                     \
  return CALL(N(map), element_bytes(type), type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, rank, N(address), N(extents), N(strides),  \
              N(steps), swizzle_bytes(swizzle), __VA_ARGS__)

CUresult cuTensorMapEncodeTiled(TENSOR, const cuuint32_t* box, OPTIONS) { ENCODE(N(box)); }
CUresult cuTensorMapEncodeIm2col(TENSOR, const int* lower, const int* upper, cuuint32_t channels, cuuint32_t pixels, OPTIONS) {
  ENCODE(N(lower), N(upper), channels, pixels);
}
