// The cuda device of a built library. The build puts the table `TARGETS`, driver.c, gpu.c, workspaces.c and launch.c before this.
//
// Under ONNX Runtime's CUDA provider, tensors are used in place and work is queued on the provider's stream. For any other
// host they are copied in and out, on a stream of the workspace's.

struct Device {
  Gpu* gpu;
  Hold* holds;
};

struct DeviceRun {
  Workspace* workspace;
  int capture_mode, is_capturing, has_launched;
};

const char* const device_provider = "CUDAExecutionProvider";

int device_open(Session* session, Error* error) {
  struct Device* device = calloc(1, sizeof(struct Device));
  if (!device) return fail(error, FAILURE, "out of memory");
  pthread_mutex_lock(&gpu_lock);
  const int failure = open_gpu(session->gpu, &device->gpu, error);
  pthread_mutex_unlock(&gpu_lock);
  if (failure) return free(device), failure;
  session->device = device, session->target = device->gpu->target - TARGETS;
  return 0;
}

void device_close(Session* session) {
  int capture_mode;
  const int failure = enter(session->device->gpu, &capture_mode, &(Error){0});
  release_workspaces(session->device->holds);
  if (!failure) leave(capture_mode);
  pthread_mutex_lock(&gpu_lock);
  close_gpu(session->device->gpu);
  pthread_mutex_unlock(&gpu_lock);
  free(session->device);
}

void device_close_run(Run* run) { free(run->device); }

// When a kernel is created there is no stream yet. The null stream then follows ONNX Runtime's upload, and never captures.
static int check_weights_on_gpu(const TargetPlans* plans, const Host* host, Error* error) {
  int is_capturing = 0, failure = 0;
  CU(StreamIsCapturing, host->stream, &is_capturing);
  if (is_capturing) return unprepared_capture(error);
  if ((uintptr_t)host->weights % POINTER_ALIGNMENT) return fail(error, FAILURE, "the weights are not aligned on the GPU");
  for (const Weight* x = plans->weights; x < plans->weights + plans->weight_count && !failure; ++x) {
    if (!x->nbytes) continue;
    void* copy = malloc(x->nbytes);
    if (!copy) return fail(error, FAILURE, "out of memory");
    failure = CHECKED(MemcpyAsync, copy, (const char*)host->weights + x->offset, x->nbytes, host->stream);
    if (!failure) failure = CHECKED(StreamSynchronize, host->stream);
    if (!failure) failure = check_weight(x, copy, error);
    free(copy);
  }
  return failure;
}

static int check_and_upload_weights(Session* session, const TargetPlans* plans, const char* weights, Error* error) {
  for (const Weight* x = plans->weights; x < plans->weights + plans->weight_count; ++x) TRY(check_weight(x, weights + x->offset, error));
  if (session->weights) return 0;
  pthread_mutex_lock(&gpu_lock);
  const int failure = upload_weights(session->device->gpu, plans, weights, error);
  if (!failure) session->weights = session->device->gpu->weights;
  pthread_mutex_unlock(&gpu_lock);
  return failure;
}

int device_load_weights(Session* session, const Host* host, Error* error) {
  const TargetPlans* plans = session->partition->targets + session->target;
  int capture_mode;
  TRY(enter(session->device->gpu, &capture_mode, error));
  const int failure = host->is_on_gpu ? check_weights_on_gpu(plans, host, error) : check_and_upload_weights(session, plans, host->weights, error);
  leave(capture_mode);
  return failure;
}

// No plan for a GPU uses them.
void device_describe(Session* session, const Host* host, Index sizes[MACHINE_SIZES]) { sizes[THREADS] = sizes[CACHE_BYTES] = 0; }

int device_can_bind(const Host* host, const void* data, int element_bytes) { return host->is_on_gpu && (uintptr_t)data % POINTER_ALIGNMENT == 0; }

static int load_kernels(Gpu* gpu, const Run* run, int is_capturing, Error* error) {
  for (const Command* x = run->commands; x < run->commands + run->command_count; ++x) {
    TRY(check_limits(x, gpu->target->kernels[x->launch->kernel], error));
    TRY(load_kernel(gpu, x->launch->kernel, x->values[SHARED_BYTES], is_capturing, error));
  }
  return 0;
}

static int prepare(struct Device* device, Run* run, const Host* host, Index nbytes, Index zeroed, Error* error) {
  struct DeviceRun* own = run->device;
  int capture_status = 0;
  if (host->is_on_gpu) CU(StreamIsCapturing, host->stream, &capture_status);
  own->is_capturing = capture_status != 0, own->has_launched = 0;
  if (run->is_new) {
    pthread_mutex_lock(&gpu_lock);
    const int failure = load_kernels(device->gpu, run, own->is_capturing, error);
    pthread_mutex_unlock(&gpu_lock);
    if (failure) return failure;
    run->is_new = 0;
  }
  return take_workspace(device->gpu, &device->holds, host, nbytes, zeroed, own->is_capturing, &own->workspace, error);
}

int device_begin(Session* session, Run* run, const Host* host, Index nbytes, Index zeroed, char** workspace, Error* error) {
  if (!run->device && !(run->device = calloc(1, sizeof(struct DeviceRun)))) return fail(error, FAILURE, "out of memory");
  TRY(enter(session->device->gpu, &run->device->capture_mode, error));
  const int failure = prepare(session->device, run, host, nbytes, zeroed, error);
  if (failure) leave(run->device->capture_mode);
  else *workspace = run->device->workspace->start;
  return failure;
}

// With unified addressing, the driver sees which side each address is on.
int device_copy(Run* run, const Host* host, void* to, const void* from, Index nbytes, Error* error) {
  return nbytes ? CHECKED(MemcpyAsync, to, from, nbytes, run->device->workspace->stream) : 0;
}

// A memset holds its value. A copy would read `from` again at each replay of a graph, or late if that is pinned.
static int write_by_memsets(char* to, const char* from, Index nbytes, void* stream, Error* error) {
  Index done = 0;
  for (uint32_t word; (uintptr_t)to % 4 == 0 && done + 4 <= nbytes; done += 4) {
    memcpy(&word, from + done, 4);
    CU(MemsetD32Async, to + done, word, 1, stream);
  }
  for (; done < nbytes; ++done) CU(MemsetD8Async, to + done, from[done], 1, stream);
  return 0;
}

int device_write(Session* session, const Host* host, void* to, const void* from, Index nbytes, Error* error) {
  if (!host->is_on_gpu) return memcpy(to, from, nbytes), 0;
  int capture_mode;
  TRY(enter(session->device->gpu, &capture_mode, error));
  const int failure = write_by_memsets(to, from, nbytes, host->stream, error);
  leave(capture_mode);
  return failure;
}

int device_launch(Session* session, Run* run, const Host* host, Error* error) {
  for (int i = 0; i < run->command_count; ++i)
    TRY(launch(session->device->gpu, run->commands + i, run->addresses, run->device->workspace->stream, i > 0, error));
  run->device->has_launched = 1;
  return 0;
}

// Under the provider only a run that checks its data waits for the GPU. A capture cannot, so a replay reports no bad data.
int device_end(Run* run, const Host* host, const void* status_word, uint32_t* status, Error* error) {
  struct DeviceRun* own = run->device;
  Workspace* workspace = own->workspace;
  const int reads_status = status_word && !own->is_capturing;
  int failure = reads_status ? device_copy(run, host, status, status_word, sizeof *status, error) : 0;
  if ((reads_status || !host->is_on_gpu) && CHECKED(StreamSynchronize, workspace->stream)) failure = FAILURE;
  workspace->is_clean = own->has_launched && !failure && (!run->checks_data || (reads_status && !*status));
  return_workspace(workspace);
  leave(own->capture_mode);
  return failure;
}
