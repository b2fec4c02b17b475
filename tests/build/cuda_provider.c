// Has ONNX Runtime's CPU provider play its CUDA provider, for the library at `library_path`.
//
// The library gets the real OrtApi with a few entries replaced. Only its ops for CUDA are registered, and their tensors
// are mirrored on the emulator by cuda_driver.py, except those that they declare as CPU inputs.

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "onnxruntime_c_api.h"

char library_path[4096];
void* provider_stream;
int provider_gpu;
void* (*mirror)(void* data, size_t nbytes, int is_output);
void (*finish_op)(void);

static const OrtApi* ort;
static OrtApi changed;
static OrtCustomOp original;
static _Thread_local struct {
  const OrtCustomOp* op;
  const OrtValue *on_host[16], *output;
  int host_count;
} current;

typedef struct {
  const OrtCustomOp* op;
  void* own;
} Kernel;

static OrtStatus* create(const OrtCustomOp* op, const OrtApi* api, const OrtKernelInfo* info, void** result) {
  Kernel* kernel = *result = calloc(1, sizeof(Kernel));
  current.host_count = 0, current.output = 0;
  return original.CreateKernelV2(kernel->op = op, &changed, info, &kernel->own);
}

static OrtStatus* compute(void* kernel, OrtKernelContext* context) {
  current.op = ((Kernel*)kernel)->op, current.host_count = 0, current.output = 0;
  OrtStatus* status = original.KernelComputeV2(((Kernel*)kernel)->own, context);
  finish_op();
  return status;
}

static void destroy(void* kernel) { original.KernelDestroy(((Kernel*)kernel)->own), free(kernel); }
static const char* cpu(const OrtCustomOp* op) { return "CPUExecutionProvider"; }

static OrtStatus* add(OrtCustomOpDomain* domain, const OrtCustomOp* given) {
  if (strcmp(given->GetExecutionProviderType(given), "CUDAExecutionProvider")) return 0;
  OrtCustomOp* op = (OrtCustomOp*)given;
  original = *op;
  op->GetExecutionProviderType = cpu, op->CreateKernelV2 = create, op->KernelComputeV2 = compute, op->KernelDestroy = destroy;
  return ort->CustomOpDomain_Add(domain, op);
}

static OrtStatus* input(const OrtKernelContext* context, size_t index, const OrtValue** value) {
  OrtStatus* status = ort->KernelContext_GetInput(context, index, value);
  const OrtCustomOp* op = current.op;
  if (index < op->GetInputTypeCount(op) && op->GetInputMemoryType(op, index) == OrtMemTypeCPUInput) current.on_host[current.host_count++] = *value;
  return status;
}

static OrtStatus* output(OrtKernelContext* context, size_t index, const int64_t* shape, size_t rank, OrtValue** value) {
  OrtStatus* status = ort->KernelContext_GetOutput(context, index, shape, rank, value);
  return current.output = *value, status;
}

static OrtStatus* data_of(OrtValue* value, void** data) {
  static const char widths[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8};
  OrtTensorTypeAndShapeInfo* info;
  ONNXTensorElementDataType type;
  size_t count;
  if (ort->GetTensorMutableData(value, data) || ort->GetTensorTypeAndShape(value, &info) || ort->GetTensorElementType(info, &type) ||
      ort->GetTensorShapeElementCount(info, &count))
    abort();
  ort->ReleaseTensorTypeAndShapeInfo(info);
  for (int i = 0; i < current.host_count; ++i)
    if (current.on_host[i] == value) return 0;
  return *data = mirror(*data, count * widths[type], value == current.output), NULL;
}

static OrtStatus* stream(const OrtKernelContext* context, void** result) { return *result = provider_stream, NULL; }
static OrtStatus* gpu(const OrtMemoryInfo* memory, int* number) { return *number = provider_gpu, NULL; }
static const OrtApi* api(uint32_t version) { return &changed; }

OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  changed = *(ort = base->GetApi(17));
  changed.CustomOpDomain_Add = add, changed.KernelContext_GetInput = input, changed.KernelContext_GetOutput = output;
  changed.GetTensorMutableData = data_of, changed.KernelContext_GetGPUComputeStream = stream, changed.MemoryInfoGetId = gpu;
  OrtStatus* (*own)(OrtSessionOptions*, const OrtApiBase*) = dlsym(dlopen(library_path, RTLD_NOW), "RegisterCustomOps");
  return own(options, &(OrtApiBase){api, base->GetVersionString});
}
