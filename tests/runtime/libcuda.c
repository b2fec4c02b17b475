// A CUDA driver that only prints what it is asked, for checking our calls through the real cuda-bindings.
// It is compiled against CUDA's own header, so the structures and the signatures are the true ones.

#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#define SAY(...) (printf(__VA_ARGS__), puts(""), fflush(stdout), CUDA_SUCCESS)
#define NUMBER(handle) ((int)(size_t)(handle))

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int number) { return *device = number, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return *context = (CUcontext)(10L + device), CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return SAY("push %d", NUMBER(context)); }
CUresult cuCtxPopCurrent(CUcontext* context) { return SAY("pop"); }
CUresult cuGraphCreate(CUgraph* graph, unsigned flags) { return *graph = (CUgraph)20, CUDA_SUCCESS; }
CUresult cuGraphDestroy(CUgraph graph) { return SAY("destroy %d", NUMBER(graph)); }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return SAY("destroy %d", NUMBER(graph)); }

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  return stream ? SAY("launch %d on %d", NUMBER(graph), NUMBER(stream)) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  return *executable = (CUgraphExec)(NUMBER(graph) + 1L), CUDA_SUCCESS;
}

// Every kernel takes a pointer, a tensor map and an int.
static CUresult describe(const char* what, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* p) {
  unsigned long long pointer, map[16];
  int number;
  memcpy(&pointer, p->kernelParams[0], 8), memcpy(map, p->kernelParams[1], 128), memcpy(&number, p->kernelParams[2], 4);
  return SAY("%s %d: kernel %d, grid %u %u %u, block %u %u %u, shared %u, extra %d, arguments %llu %llu %d",
             what, NUMBER(node), NUMBER(p->func), p->gridDimX, p->gridDimY, p->gridDimZ, p->blockDimX, p->blockDimY,
             p->blockDimZ, p->sharedMemBytes, NUMBER(p->extra), pointer, map[15], number);
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count, const CUDA_KERNEL_NODE_PARAMS* p) {
  static long nodes = 30;
  *node = (CUgraphNode)nodes++;
  return describe("node after", count ? after[0] : 0, p);
}

#undef cuGraphAddDependencies
CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to, const CUgraphEdgeData* data, size_t count) {
  const CUgraphEdgeData programmatic = {.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
  for (size_t i = 0; i < count; ++i)
    SAY("%s edge from %d to %d", memcmp(&data[i], &programmatic, sizeof programmatic) ? "other" : "programmatic", NUMBER(from[i]), NUMBER(to[i]));
  return CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec graph, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* p) {
  return NUMBER(graph) == 21 ? describe("update", node, p) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address, const cuuint64_t* extents,
                                const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if ((size_t)map % 64 || rank != 2 || interleave || fill || steps[0] != 1 || steps[1] != 1) return CUDA_ERROR_INVALID_VALUE;
  map->opaque[15] = (size_t)address;
  return SAY("map of %s at %d: %lu x %lu, stride %lu, box %u x %u, swizzle %s", type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 ? "tf32" : "other",
             NUMBER(address), extents[0], extents[1], strides[0], box[0], box[1], swizzle == CU_TENSOR_MAP_SWIZZLE_128B ? "128" : "other");
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address, const cuuint64_t* extents,
                                 const cuuint64_t* strides, const int* lower, const int* upper, cuuint32_t channels, cuuint32_t pixels,
                                 const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if ((size_t)map % 64 || rank != 4 || interleave || fill || swizzle != CU_TENSOR_MAP_SWIZZLE_128B) return CUDA_ERROR_INVALID_VALUE;
  memset(map, 0xff, sizeof *map);
  return SAY("im2col map at %d: %lu x %lu x %lu x %lu, strides %lu %lu %lu, corners %d %d and %d %d, box %u x %u, steps %u %u %u %u",
             NUMBER(address), extents[0], extents[1], extents[2], extents[3], strides[0], strides[1], strides[2], lower[0], lower[1],
             upper[0], upper[1], channels, pixels, steps[0], steps[1], steps[2], steps[3]);
}

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags, CUdriverProcAddressQueryResult* status) {
  void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  char newer[200];
  snprintf(newer, sizeof newer, "%s_v2", name);
  if (!(*function = dlsym(self, newer))) *function = dlsym(self, name);
  if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}
