// What all of a library's sessions share on one GPU: its context, its target, the loaded kernels and the weights.

typedef struct {
  void *module, *function;
  Index shared_bytes;  // the most that it may be launched with
} LoadedKernel;

typedef struct Gpu {
  struct Gpu* next;
  int number, device, capability, users;
  void* context;
  const CudaTarget* target;
  // For hosts that have them in the processor's memory. Each is uploaded when a session first needs it.
  char* weights;
  unsigned char* is_uploaded;  // a bit for each ALIGNMENT bytes, set where such a weight starts
  LoadedKernel kernels[];
} Gpu;

static pthread_mutex_t gpu_lock = PTHREAD_MUTEX_INITIALIZER;  // for the driver's opening, the list, and each GPU's fields
static Gpu* gpus;

// Makes the GPU's context current until `leave`. The relaxed mode keeps this thread's calls from breaking another's capture.
static int enter(const Gpu* gpu, int* capture_mode, Error* error) {
  CU(CtxPushCurrent, gpu->context);
  *capture_mode = CAPTURE_MODE_RELAXED;
  cu.ThreadExchangeStreamCaptureMode(capture_mode);
  return 0;
}

static void leave(int capture_mode) {
  cu.ThreadExchangeStreamCaptureMode(&capture_mode);
  cu.CtxPopCurrent(&(void*){0});
}

static int unprepared_capture(Error* error) {
  return fail(error, FAILURE, "a CUDA graph is being captured at input sizes that this stream has not run yet: run them once outside a capture");
}

// A cubin runs on later GPUs of its major version. Those after that need the driver to compile the PTX.
static int takes_cubins(const CudaTarget* target, int capability) { return target->capability / 10 == capability / 10; }

// TARGETS goes from the latest architecture down.
static int choose_target(int capability, int shared_bytes, const CudaTarget** result, Error* error) {
  const CudaTarget *x = TARGETS, *end = TARGETS + sizeof TARGETS / sizeof *TARGETS;
  while (x < end && (x->capability > capability || (x->is_exact && x->capability != capability) || x->shared_bytes > shared_bytes)) ++x;
  if (x == end && capability < OLDEST_CAPABILITY)
    return fail(error, FAILURE, "this GPU is too old: it is sm_%d, and the kernels need sm_%d or later", capability, OLDEST_CAPABILITY);
  if (x == end)
    return fail(error, FAILURE, "this GPU is %s for this library, which was built for %s: it is sm_%d, with %d KiB of shared memory for a block; "
                "build again with its --arch", capability < end[-1].capability ? "too old" : "not right", TARGET_NAMES, capability, shared_bytes / 1024);
  if (!takes_cubins(x, capability) && driver_version < NVRTC_VERSION)
    return fail(error, FAILURE, "the NVIDIA driver is too old to compile this library's PTX for sm_%d: it has CUDA %d.%d, and needs %d.%d; "
                "update it, or build again with this GPU's --arch", capability, VERSION(driver_version), VERSION(NVRTC_VERSION));
  *result = x;
  return 0;
}

// The caller holds `gpu_lock`, here and in the rest of this file.
static int open_gpu(int number, Gpu** result, Error* error) {
  TRY(open_driver(error));
  for (Gpu* gpu = gpus; gpu; gpu = gpu->next)
    if (gpu->number == number) return ++gpu->users, *result = gpu, 0;
  int device, major, minor, shared_bytes;
  const CudaTarget* target = 0;
  void* context;
  CU(DeviceGet, &device, number);
  CU(DeviceGetAttribute, &major, CAPABILITY_MAJOR, device);
  CU(DeviceGetAttribute, &minor, CAPABILITY_MINOR, device);
  CU(DeviceGetAttribute, &shared_bytes, SHARED_BYTES_PER_BLOCK_OPTIN, device);
  TRY(choose_target(10 * major + minor, shared_bytes, &target, error));
  CU(DevicePrimaryCtxRetain, &context, device);  // the one that ONNX Runtime uses too
  Gpu* gpu = calloc(1, sizeof(Gpu) + target->kernel_count * sizeof(LoadedKernel));
  if (!gpu) return cu.DevicePrimaryCtxRelease(device), fail(error, FAILURE, "out of memory");
  *gpu = (Gpu){gpus, number, device, 10 * major + minor, 1, context, target};
  *result = gpus = gpu;
  return 0;
}

static void close_gpu(Gpu* gpu) {
  if (--gpu->users) return;
  Gpu** link = &gpus;
  while (*link != gpu) link = &(*link)->next;
  *link = gpu->next;
  int capture_mode;
  if (!enter(gpu, &capture_mode, &(Error){0})) {
    for (const LoadedKernel* x = gpu->kernels; x < gpu->kernels + gpu->target->kernel_count; ++x)
      if (x->module) cu.ModuleUnload(x->module);
    if (gpu->weights) cu.MemFree(gpu->weights);
    leave(capture_mode);
  }
  cu.DevicePrimaryCtxRelease(gpu->device);
  free(gpu->is_uploaded), free(gpu);
}

static int load_kernel(Gpu* gpu, int number, Index shared_bytes, int is_capturing, Error* error) {
  LoadedKernel* x = gpu->kernels + number;
  const KernelImage* image = gpu->target->kernels[number];
  if (x->function && shared_bytes <= x->shared_bytes) return 0;
  if (is_capturing) return unprepared_capture(error);
  void* handle;
  if (!x->module) {
    CU(ModuleLoadData, &handle, takes_cubins(gpu->target, gpu->capability) ? image->cubin : image->ptx);
    x->module = handle;
  }
  if (!x->function) {
    CU(ModuleGetFunction, &handle, x->module, image->name);
    x->function = handle;
  }
  CU(FuncSetAttribute, x->function, MAX_DYNAMIC_SHARED_BYTES, shared_bytes);
  x->shared_bytes = shared_bytes;
  return 0;
}

static int upload_weights(Gpu* gpu, const TargetPlans* plans, const char* weights, Error* error) {
  if (!gpu->is_uploaded && !(gpu->is_uploaded = calloc(built_model.weight_bytes / ALIGNMENT / 8 + 1, 1))) return fail(error, FAILURE, "out of memory");
  if (!gpu->weights) {
    void* memory;
    CU(MemAlloc, &memory, built_model.weight_bytes);
    gpu->weights = memory;
  }
  for (const Weight* x = plans->weights; x < plans->weights + plans->weight_count; ++x) {
    const Index bit = x->offset / ALIGNMENT;
    if (!x->nbytes || gpu->is_uploaded[bit / 8] >> bit % 8 & 1) continue;
    CU(MemcpyAsync, gpu->weights + x->offset, weights + x->offset, x->nbytes, 0);
    gpu->is_uploaded[bit / 8] |= 1 << bit % 8;
  }
  return CHECKED(StreamSynchronize, 0);
}
