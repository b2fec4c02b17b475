// The part of CUDA's driver API that a built library uses. It is declared here and found by dlopen, so that neither
// the build nor the library needs the CUDA toolkit. Handles and device addresses are all `void*`.

#include <dlfcn.h>

enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, SHARED_BYTES_PER_BLOCK_OPTIN = 97 };  // of a device
enum { MAX_DYNAMIC_SHARED_BYTES = 8 };                                                     // of a function
enum { STREAM_NON_BLOCKING = 1, CAPTURE_MODE_RELAXED = 2, PROGRAMMATIC_STREAM_SERIALIZATION = 6 };

typedef struct {
  int id;
  _Alignas(8) int value[16];
} LaunchAttribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
} LaunchConfig;

// Each function's name, its symbol's suffix and its parameters. CUDA 12.0 has them all.
#define DRIVER_FUNCTIONS(F)                                                                                              \
  F(Init, "", unsigned)                                                                                                  \
  F(GetErrorName, "", int, const char**)                                                                                 \
  F(DeviceGet, "", int*, int)                                                                                            \
  F(DeviceGetAttribute, "", int*, int, int)                                                                              \
  F(DevicePrimaryCtxRetain, "", void**, int)                                                                             \
  F(DevicePrimaryCtxRelease, "_v2", int)                                                                                 \
  F(CtxPushCurrent, "_v2", void*)                                                                                        \
  F(CtxPopCurrent, "_v2", void**)                                                                                        \
  F(ThreadExchangeStreamCaptureMode, "", int*)                                                                           \
  F(StreamCreate, "", void**, unsigned)                                                                                  \
  F(StreamDestroy, "_v2", void*)                                                                                         \
  F(StreamIsCapturing, "", void*, int*)                                                                                  \
  F(StreamSynchronize, "", void*)                                                                                        \
  F(MemAlloc, "_v2", void**, size_t)                                                                                     \
  F(MemFree, "_v2", void*)                                                                                               \
  F(MemcpyAsync, "", void*, const void*, size_t, void*)                                                                  \
  F(MemsetD8Async, "", void*, unsigned char, size_t, void*)                                                              \
  F(MemsetD32Async, "", void*, unsigned, size_t, void*)                                                                  \
  F(ModuleLoadData, "", void**, const void*)                                                                             \
  F(ModuleUnload, "", void*)                                                                                             \
  F(ModuleGetFunction, "", void**, void*, const char*)                                                                   \
  F(FuncSetAttribute, "", void*, int, int)                                                                               \
  F(LaunchKernelEx, "", const LaunchConfig*, void*, void**, void**)                                                      \
  F(TensorMapEncodeTiled, "", void*, int, unsigned, void*, const Index*, const Index*, const unsigned*, const unsigned*, \
    int, int, int, int)                                                                                                  \
  F(TensorMapEncodeIm2col, "", void*, int, unsigned, void*, const Index*, const Index*, const int*, const int*,          \
    unsigned, unsigned, const unsigned*, int, int, int, int)

#define DECLARE(name, suffix, ...) int (*name)(__VA_ARGS__);
static struct { DRIVER_FUNCTIONS(DECLARE) } cu;
static int driver_version;  // as 1000 * major + 10 * minor, once the driver is open
#define VERSION(x) (x) / 1000, (x) % 1000 / 10

static int checked(int status, const char* call, Error* error) {
  const char* name = 0;
  if (!status) return 0;
  cu.GetErrorName(status, &name);
  return fail(error, FAILURE, "the GPU failed: cu%s gave %s (%d)", call, name ? name : "an unknown error", status);
}
#define CHECKED(name, ...) checked(cu.name(__VA_ARGS__), #name, error)
#define CU(...) TRY(CHECKED(__VA_ARGS__))

// For one thread at a time. The driver is never unloaded, since it has threads of its own.
static int open_driver(Error* error) {
  if (driver_version) return 0;
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NODELETE);
  if (!library) return fail(error, FAILURE, "this library was built for cuda, and there is no NVIDIA driver here (%s)", dlerror());
  int version = 0, (*get_version)(int*) = dlsym(library, "cuDriverGetVersion");
  if (get_version) get_version(&version);
  if (version / 1000 < NVRTC_VERSION / 1000)
    return fail(error, FAILURE, "the NVIDIA driver is too old for this library: it has CUDA %d.%d, and the kernels need %d.0 or later",
                VERSION(version), NVRTC_VERSION / 1000);
#define FIND(name, suffix, ...) \
  if (!(cu.name = dlsym(library, "cu" #name suffix))) return fail(error, FAILURE, "the NVIDIA driver lacks cu" #name suffix);
  DRIVER_FUNCTIONS(FIND)
  CU(Init, 0);
  driver_version = version;
  return 0;
}
