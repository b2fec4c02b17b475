// The library as custom ops of ONNX Runtime, one for each partition. It never links to ONNX Runtime.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "library.h"
#include "onnxruntime_c_api.h"

#define API_VERSION 17  // the oldest with ParallelFor; the header's own is later

static const OrtApi* ort;

typedef struct {
  OrtCustomOp functions;
  const Partition* partition;
  int is_test, is_on_gpu;
} Op;
#define OP(x) ((const Op*)(x))

typedef struct {
  const Op* op;
  Session* session;  // null until the weights have shown which GPU it is for
  int has_warned;
} Kernel;

static OrtStatus* status_of(int failure, const Error* error) {
  return failure ? ort->CreateStatus(failure == BAD_INPUT ? ORT_INVALID_ARGUMENT : ORT_FAIL, error->text) : 0;
}

static int failure_of(OrtStatus* status, Error* error) {
  if (!status) return 0;
  fail(error, FAILURE, "%s", ort->GetErrorMessage(status));
  ort->ReleaseStatus(status);
  return FAILURE;
}
#define ORT(call) TRY(failure_of(ort->call, error))

// No plan takes a higher rank, so only the dimensions that a message shows are lost.
#define MOST_AXES 32

static int describe(const OrtValue* value, Tensor* tensor, int64_t shape[MOST_AXES], Error* error) {
  OrtTensorTypeAndShapeInfo* info;
  ONNXTensorElementDataType type = 0;
  size_t rank = 0;
  ORT(GetTensorTypeAndShape(value, &info));
  OrtStatus* status = ort->GetTensorElementType(info, &type);
  if (!status) status = ort->GetDimensionsCount(info, &rank);
  if (!status) status = ort->GetDimensions(info, shape, rank = rank < MOST_AXES ? rank : MOST_AXES);
  ort->ReleaseTensorTypeAndShapeInfo(info);
  *tensor = (Tensor){type, rank, shape};
  return failure_of(status ? status : ort->GetTensorMutableData((OrtValue*)value, &tensor->data), error);
}

// `weights` is needed only under a GPU's provider.
static int open_kernel(Kernel* kernel, const OrtValue* weights, Error* error) {
  if (__atomic_load_n(&kernel->session, __ATOMIC_ACQUIRE)) return 0;
  int gpu = 0;
  if (kernel->op->is_on_gpu) {
    const OrtMemoryInfo* memory;
    ORT(GetTensorMemoryInfo(weights, &memory));
    ORT(MemoryInfoGetId(memory, &gpu));
  }
  Session *session, *other = 0;
  TRY(open_session(kernel->op->partition, gpu, &session, error));
  if (!__atomic_compare_exchange_n(&kernel->session, &other, session, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) close_session(session);
  return 0;
}

// The weights are each op's last input. This opens the kernel's session, and gives `host` the weights.
static int take_weights(Kernel* kernel, const OrtValue* value, Host* host, Error* error) {
  TRY(open_kernel(kernel, value, error));
  if (kernel->op->is_test) return 0;
  Tensor weights;
  int64_t shape[MOST_AXES];
  TRY(describe(value, &weights, shape, error));
  host->weights = weights.data;
  const int is_bytes = weights.type == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8 && weights.rank == 1;
  return load_weights(kernel->session, host, is_bytes ? shape[0] : 0, error);
}

static int new_output(void* context, int output, const Tensor* description, Index nbytes, void** data, Error* error) {
  OrtValue* value = 0;
  ORT(KernelContext_GetOutput(context, output, description->shape, description->rank, &value));
  if (!value) return fail(error, FAILURE, "the model's node lacks an output that this library was built with");
  // An output of another type would be too small.
  Tensor made;
  int64_t shape[MOST_AXES];
  TRY(describe(value, &made, shape, error));
  *data = made.data;
  return made.type == description->type ? 0 : fail(error, FAILURE, "the model gives an output another type than this library was built with");
}

static int parallel_for(void* context, void (*body)(void*, size_t), size_t count, void* argument, Error* error) {
  return failure_of(ort->KernelContext_ParallelFor(context, body, count, 0, argument), error);
}

static int input_at(OrtKernelContext* context, int number, const OrtValue** value, Error* error) {
  *value = 0;
  ORT(KernelContext_GetInput(context, number, value));
  return *value ? 0 : fail(error, FAILURE, "the model's node lacks an input that this library was built with");
}

// Once, since the same sizes tend to come again. `error` says why no plan suits them.
static int warn_of_original_nodes(Kernel* kernel, const OrtKernelContext* context, Error* error) {
  if (__atomic_exchange_n(&kernel->has_warned, 1, __ATOMIC_ACQ_REL)) return 0;
  char text[sizeof error->text + 64];
  snprintf(text, sizeof text, "%s. Such sizes run on the original nodes.", error->text);
  const OrtLogger* logger;
  ORT(KernelContext_GetLogger(context, &logger));
  return failure_of(ort->Logger_LogMessage(logger, ORT_LOGGING_LEVEL_WARNING, text, "onnxfuse", 0, ""), error);
}

// `inputs` has room for each input, and then for their shapes.
static int compute(Kernel* kernel, OrtKernelContext* context, Tensor* inputs, Error* error) {
  const int count = kernel->op->partition->input_count;
  const OrtValue* value;
  for (int i = 0; i < count; ++i) {
    TRY(input_at(context, i, &value, error));
    TRY(describe(value, inputs + i, (int64_t*)(inputs + count) + i * MOST_AXES, error));
  }
  Host host = {context, new_output, parallel_for, .is_on_gpu = kernel->op->is_on_gpu};
  if (host.is_on_gpu) ORT(KernelContext_GetGPUComputeStream(context, &host.stream));  // which may differ from run to run
  TRY(input_at(context, count, &value, error));
  TRY(take_weights(kernel, value, &host, error));
  if (!kernel->op->is_test) return run_session(kernel->session, &host, inputs, error);
  int answer;
  void* data;
  TRY(accepts(kernel->session, inputs, &answer, error));
  if (!answer) TRY(warn_of_original_nodes(kernel, context, error));
  TRY(new_output(context, 0, &(Tensor){ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL}, 1, &data, error));
  return device_write(kernel->session, &host, data, &(char){answer}, 1, error);
}

static OrtStatus* run_kernel(void* kernel, OrtKernelContext* context) {
  Error error;
  Tensor* inputs = malloc((((Kernel*)kernel)->op->partition->input_count + 1) * (sizeof(Tensor) + MOST_AXES * sizeof(int64_t)));
  const int failure = inputs ? compute(kernel, context, inputs, &error) : fail(&error, FAILURE, "out of memory");
  free(inputs);
  return status_of(failure, &error);
}

// Refuses early what it can. In the body of an If or a Loop, ONNX Runtime shows the weights only to a run.
static int prepare(Kernel* kernel, const OrtKernelInfo* info, Error* error) {
  int is_constant = 0;
  const OrtValue* weights = 0;
  ORT(KernelInfoGetConstantInput_tensor(info, kernel->op->partition->input_count, &is_constant, &weights));
  if (is_constant) return take_weights(kernel, weights, &(Host){.is_on_gpu = kernel->op->is_on_gpu}, error);
  return kernel->op->is_on_gpu ? 0 : open_kernel(kernel, 0, error);
}

static void destroy_kernel(void* kernel) {
  if (kernel && ((Kernel*)kernel)->session) close_session(((Kernel*)kernel)->session);
  free(kernel);
}

static OrtStatus* create_kernel(const OrtCustomOp* op, const OrtApi* api, const OrtKernelInfo* info, void** result) {
  Error error;
  Kernel* kernel = malloc(sizeof(Kernel));
  if (kernel) *kernel = (Kernel){OP(op)};
  const int failure = kernel ? prepare(kernel, info, &error) : fail(&error, FAILURE, "out of memory");
  if (failure) destroy_kernel(kernel);
  *result = failure ? 0 : kernel;
  return status_of(failure, &error);
}

static const char* name(const OrtCustomOp* op) { return OP(op)->is_test ? OP(op)->partition->test_op_type : OP(op)->partition->op_type; }
static const char* provider(const OrtCustomOp* op) { return OP(op)->is_on_gpu ? device_provider : "CPUExecutionProvider"; }
static size_t one(const OrtCustomOp* op) { return 1; }
static int yes(const OrtCustomOp* op) { return 1; }
static int no(const OrtCustomOp* op) { return 0; }
static int any_version(const OrtCustomOp* op) { return INT32_MAX; }
static ONNXTensorElementDataType any_type(const OrtCustomOp* op, size_t index) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; }
static OrtCustomOpInputOutputCharacteristic variadic(const OrtCustomOp* op, size_t index) { return INPUT_OUTPUT_VARIADIC; }

// The lists of sizes are declared one by one, since a variadic input has one kind of memory. One variadic input follows.
static int is_list(const OrtCustomOp* op, size_t index) { return index < (size_t)OP(op)->partition->list_count; }
static size_t input_count(const OrtCustomOp* op) { return OP(op)->partition->list_count + 1; }
static ONNXTensorElementDataType input_type(const OrtCustomOp* op, size_t index) {
  return is_list(op, index) ? OP(op)->partition->input_types[index] : any_type(op, index);
}
static OrtCustomOpInputOutputCharacteristic input_kind(const OrtCustomOp* op, size_t index) {
  return is_list(op, index) ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_VARIADIC;
}
static OrtMemType input_memory(const OrtCustomOp* op, size_t index) {
  return OP(op)->is_on_gpu && is_list(op, index) ? OrtMemTypeCPUInput : OrtMemTypeDefault;
}

static Op op_of(const Partition* partition, int is_test, int is_on_gpu) {
  const OrtCustomOp functions = {
      .version = API_VERSION,
      .GetName = name,
      .GetExecutionProviderType = provider,
      .CreateKernelV2 = create_kernel,
      .KernelComputeV2 = run_kernel,
      .KernelDestroy = destroy_kernel,
      .GetInputTypeCount = input_count,
      .GetInputType = input_type,
      .GetInputCharacteristic = input_kind,
      .GetInputMemoryType = input_memory,
      .GetVariadicInputMinArity = yes,
      .GetVariadicInputHomogeneity = no,
      .GetOutputTypeCount = one,
      .GetOutputType = any_type,
      .GetOutputCharacteristic = variadic,
      .GetVariadicOutputMinArity = yes,
      .GetVariadicOutputHomogeneity = no,
      .GetStartVersion = yes,
      .GetEndVersion = any_version,
  };
  return (Op){functions, partition, is_test, is_on_gpu};
}

// All options that register the library share one domain, which lives until the library is unloaded.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static OrtCustomOpDomain* domain;
static Op* ops;

__attribute__((destructor)) static void release_domain(void) {
  if (domain) ort->ReleaseCustomOpDomain(domain);
  free(ops);
  domain = 0, ops = 0;
}

static OrtStatus* create_domain(void) {
  const int each = device_provider ? 4 : 2, count = each * built_model.partition_count;
  if (!(ops = calloc(count + 1, sizeof(Op)))) return ort->CreateStatus(ORT_FAIL, "out of memory");
  OrtStatus* status = ort->CreateCustomOpDomain(built_model.domain, &domain);
  for (int i = 0; i < count && !status; ++i) {
    ops[i] = op_of(built_model.partitions + i / each, i % 2, i % each / 2);
    if (name(&ops[i].functions)) status = ort->CustomOpDomain_Add(domain, &ops[i].functions);
  }
  if (status) release_domain();
  return status;
}

// ONNX Runtime fails on a domain that is added twice, as by two models whose libraries are the same. The mark
// names the options, since a copy of them can have the entries and lack the domains.
static OrtStatus* add_domain(OrtSessionOptions* options) {
  char mark[32], found[32] = "";
  size_t size = sizeof found;
  snprintf(mark, sizeof mark, "%p", (void*)options);
  OrtStatus* status = ort->GetSessionConfigEntry(options, built_model.domain, found, &size);
  if (status) ort->ReleaseStatus(status);
  else if (!strcmp(mark, found)) return 0;
  status = ort->AddCustomOpDomain(options, domain);
  return status ? status : ort->AddSessionConfigEntry(options, built_model.domain, mark);
}

EXPORTED OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  const OrtApi* api = base->GetApi(API_VERSION);
  if (!api) return base->GetApi(1)->CreateStatus(ORT_FAIL, "this library needs ONNX Runtime 1.17 or later");
  pthread_mutex_lock(&lock);
  if (!ort) ort = api;
  OrtStatus* status = api != ort ? api->CreateStatus(ORT_FAIL, "another copy of ONNX Runtime in this process already uses this library")
                      : domain   ? 0
                                 : create_domain();
  pthread_mutex_unlock(&lock);
  return status ? status : add_domain(options);
}
