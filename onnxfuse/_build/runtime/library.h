// What the parts of a built library share: the compiled plans, the state of a run, and the device's functions.
//
// A function that returns int gives 0, or an ErrorKind after it has filled `error`.

#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

typedef long long Index;

#define EXPORTED __attribute__((visibility("default")))
#define ALIGNMENT 256  // of every buffer in a workspace
#define ALIGNED(nbytes) (((nbytes) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT)

typedef struct {
  int32_t type;  // as in ONNX's TensorProto
  int32_t rank;
  const int64_t* shape;
  void* data;
} Tensor;

typedef enum { BAD_INPUT = 1, FAILURE } ErrorKind;
typedef struct {
  char text[768];
} Error;
int fail(Error* error, ErrorKind kind, const char* format, ...) __attribute__((format(printf, 3, 4)));
#define TRY(call) do { const int failure_ = (call); if (failure_) return failure_; } while (0)

// ---- The compiled plans. A field that ends in `_at` is a place in the values that an `Evaluate` writes.

// A plan's sizes start with these two, and go on with its symbols.
enum { THREADS, CACHE_BYTES, MACHINE_SIZES };
// Nonzero if a value overflows, or if it divides by zero.
typedef int Evaluate(const Index* sizes, Index* values);

// A launch's values. Its scalar parameters follow them.
enum { GRID_X, GRID_Y, GRID_Z, SHARED_BYTES, FIRST_SCALAR };
// A launch names a buffer by its position in the step, or by one of these. Scratch buffer n is SCRATCH - n.
enum { COUNTERS = -1, STATUS = -2, SCRATCH = -3 };

// A TMA descriptor, with its axes from the innermost out. Its values are its start in bytes, its extents, the strides
// of all axes but the first, and for im2col the lower and then the upper corner of the spatial axes.
typedef struct {
  int buffer;  // among the launch's
  int element_bytes, rounds_to_tf32, rank, values_at;  // counted from the launch's values
  const unsigned *box, *im2col_strides;                // the second is null for a tiled map
} PlanTensorMap;

// A kernel's parameters are the buffers, the tensor maps and the scalars, in that order.
typedef struct {
  int kernel;  // among the target's
  int threads, buffer_count, tensor_map_count, scalar_count, values_at;
  const int* buffers;
  const PlanTensorMap* tensor_maps;
} PlanLaunch;

typedef struct {
  Evaluate* evaluate;  // the first values are the bytes of the scratch buffers
  int scratch_count, launch_count;
  const PlanLaunch* launches;
} Variant;

typedef struct {
  int (*select)(const Index* sizes);  // a variant, or -1 if a size overflows
  const Variant* variants;
  uint64_t sizes_used;  // a bit for each size that matters to it; the last bit stands for all later ones too
  int first_value;      // of its variant, among those of a run
} Dispatch;

typedef struct {
  int dispatch;
  const int* buffers;
} Step;

typedef enum { INPUT, OUTPUT, WEIGHT, TEMPORARY } BufferKind;
typedef struct {
  BufferKind kind;
  int nbytes_at;
  Index place;  // the input, the first output, the offset in the weights, or the place of the offset's value
} Buffer;

typedef struct {
  int input;                      // among the partition's
  int type, rank, element_count;  // the host reads that many elements as sizes
  int dims_at;                    // the elements follow the dimensions
} PlanInput;

typedef struct {
  int input, position;  // in the plan's inputs, and in that one's dimensions and elements
} Symbol;

typedef struct {
  int value_at;
  Index low, high;
  int input;  // among the partition's: the one to blame
  const char* text;
} Guard;

typedef struct {
  int type, rank, dims_at;
  int buffer;                      // or -1 if the host computes it
  int element_count, elements_at;  // as bit patterns
} PlanOutput;

typedef struct {
  int input_count, symbol_count, guard_count, buffer_count, dispatch_count, step_count, output_count;
  const PlanInput* inputs;
  const Symbol* symbols;
  const Guard* guards;
  const Buffer* buffers;
  const Dispatch* dispatches;
  const Step* steps;
  const PlanOutput* outputs;
  Evaluate* signature;  // the values of `inputs` and `guards`
  Evaluate* layout;     // those of `buffers` and `outputs`, after the bytes of all temporaries
} ExecutionPlan;

typedef struct {
  Index offset, nbytes;
  uint64_t checksum[2];
} Weight;

typedef struct {
  int plan_count, weight_count;
  const ExecutionPlan* plans;
  const Weight* weights;
} TargetPlans;

// The most of each that any plan of a partition needs.
typedef struct {
  int sizes, values, buffers, dispatches, dispatch_values, commands, arguments, scalars;
} Capacity;

typedef struct {
  const char *op_type, *test_op_type;  // the second op says whether the first accepts its inputs
  int input_count, output_count;
  int list_count;  // the first inputs, whose elements the host reads
  const int* input_types;
  const char* const* input_names;
  const TargetPlans* targets;
  Capacity capacity;
} Partition;

typedef struct {
  const char* domain;
  Index weight_bytes;
  int partition_count;
  const Partition* partitions;
  int problem_count;
  const char* const* problems;  // for each bit of the status word
  Index counter_bytes;
} Model;
extern const Model built_model;

// ---- Running.

// What the caller of a run provides.
typedef struct {
  void* context;
  // Memory for an output, which must not be null unless the output is empty.
  int (*new_output)(void* context, int output, const Tensor* description, Index nbytes, void** data, Error*);
  // Calls `body` `count` times, on as many threads as it likes. If it is null the library starts `threads`.
  int (*parallel_for)(void* context, void (*body)(void*, size_t), size_t count, void* argument, Error*);
  int threads;  // 0 for one on each processor
  const void* weights;
  // Under a GPU's provider the weights and all tensors but the partition's lists are on that GPU, and work goes to `stream`.
  int is_on_gpu;
  void* stream;
} Host;

typedef struct {
  const PlanLaunch* launch;
  const Index* values;
  const Index* buffers;  // places in the run's `addresses`
} Command;

// The state of one call. It is kept for later calls, which often have the same sizes.
typedef struct Run {
  struct Run* next_idle;
  const ExecutionPlan* plan;  // that the fields down to `workspace_bytes` are for, or null
  Index *sizes, *values, *dispatch_values;
  const Variant** variants;
  Command* commands;
  Index* arguments;
  int command_count, checks_data;
  // The plan's buffers, the counters, the status word, and then the dispatches' scratch buffers.
  int address_count;
  Index *nbytes, *offsets;  // in the workspace
  Index workspace_bytes;
  int is_new;  // the commands have changed since the device last saw them
  char** addresses;
  Index *new_sizes, *signature_values, *first_scratch;
  Index* staged;  // for each input or output that kernels cannot use where it lies, its offset in the workspace
  void** outputs;
  struct DeviceRun* device;
} Run;

// One partition, ready to run. Threads may share it.
typedef struct {
  const Partition* partition;
  int target, gpu;
  pthread_mutex_t lock;
  const void* given_weights;  // as last checked
  const char* weights;        // the device's own copy, if it cannot use the host's
  Run* idle;
  struct Device* device;
} Session;

// `gpu` is the number of the GPU that will hold the host's tensors, or else 0.
int open_session(const Partition*, int gpu, Session**, Error*);
void close_session(Session*);
int load_weights(Session*, const Host*, Index nbytes, Error*);
int accepts(Session*, const Tensor* inputs, int* answer, Error*);
int run_session(Session*, const Host*, const Tensor* inputs, Error*);
// For a device's `device_load_weights`. `bytes` is the content of one weight, in host memory.
int check_weight(const Weight*, const void* bytes, Error*);

// ---- What each device implements.

// The provider of ONNX Runtime that keeps its tensors on this device, or null. Every device serves the CPU's provider.
extern const char* const device_provider;
// Sets the session's `target` and `device`, or says why this machine cannot run any target.
int device_open(Session*, Error*);
void device_close(Session*);
void device_close_run(Run*);
// Checks those of the host's weights that the session's target uses.
int device_load_weights(Session*, const Host*, Error*);
void device_describe(Session*, const Host*, Index machine_sizes[MACHINE_SIZES]);
// Whether kernels can use a tensor of the host's where it lies.
int device_can_bind(const Host*, const void* data, int element_bytes);
// Gives the run a workspace whose first `zeroed` bytes are zero. If it succeeds, `device_end` follows.
int device_begin(Session*, Run*, const Host*, Index nbytes, Index zeroed, char** workspace, Error*);
int device_copy(Run*, const Host*, void* to, const void* from, Index nbytes, Error*);
// From the processor's memory, which may be reused at once, to memory like that of the host's outputs.
int device_write(Session*, const Host*, void* to, const void* from, Index nbytes, Error*);
int device_launch(Session*, Run*, const Host*, Error*);
// Reads the status word, if `status_word` is not null, and takes the workspace back.
int device_end(Run*, const Host*, const void* status_word, uint32_t* status, Error*);
