// The C API of api.h, for a model that is one partition. The build defines API(x), which adds its name to x.

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "library.h"

// For each input and output of the model, its name. Then the model's input for each of the partition's, and the
// partition's output for each of the model's.
extern const char *const api_input_names[], *const api_output_names[];
extern const int api_input_count, api_output_count, api_inputs[], api_outputs[];

typedef struct {
  Tensor tensor;  // its shape and its data share one allocation
  void* memory;
  size_t capacity;
} Output;

typedef struct {
  Session* session;
  void* weights;
  size_t weight_bytes;
  int threads;
  Tensor* inputs;
  Output *outputs, *earlier_outputs;  // they trade places at each run
} Handle;

static _Thread_local Error last_error;

static int new_output(void* context, int number, const Tensor* description, Index nbytes, void** data, Error* error) {
  Output* output = ((Handle*)context)->outputs + number;
  const size_t shape_bytes = description->rank * sizeof(int64_t), needed = ALIGNED(nbytes) + shape_bytes + 1;
  if (needed > output->capacity) {
    free(output->memory);
    // A decoder asks for a little more at every step.
    const size_t grown = output->capacity + output->capacity / 4, capacity = ALIGNED(needed > grown ? needed : grown);
    output->capacity = (output->memory = aligned_alloc(ALIGNMENT, capacity)) ? capacity : 0;
    if (!output->memory) return fail(error, FAILURE, "out of memory: %lld bytes cannot be had", nbytes);
  }
  const int64_t* shape = memcpy((char*)output->memory + ALIGNED(nbytes), description->shape, shape_bytes);
  output->tensor = (Tensor){description->type, description->rank, shape, *data = output->memory};
  return 0;
}

EXPORTED void API(close)(Handle* handle) {
  if (!handle) return;
  if (handle->session) close_session(handle->session);
  if (handle->weights) munmap(handle->weights, handle->weight_bytes);
  for (int i = 0; handle->outputs && handle->earlier_outputs && i < built_model.partitions->output_count; ++i)
    free(handle->outputs[i].memory), free(handle->earlier_outputs[i].memory);
  free(handle->inputs), free(handle->outputs), free(handle->earlier_outputs), free(handle);
}

static int map_weights(Handle* handle, const char* path, Error* error) {
  struct stat status;
  const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  void* weights = MAP_FAILED;
  if (file >= 0 && !fstat(file, &status)) {
    if (!S_ISREG(status.st_mode) || !status.st_size) errno = S_ISDIR(status.st_mode) ? EISDIR : ENODATA;
    else weights = mmap(0, status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
  }
  const int cause = errno;
  if (file >= 0) close(file);
  if (weights == MAP_FAILED) return fail(error, BAD_INPUT, "cannot read the weights %.500s: %s", path, strerror(cause));
  handle->weights = weights, handle->weight_bytes = status.st_size;
  return 0;
}

static int open_handle(Handle* handle, const char* path, Error* error) {
  const Partition* partition = built_model.partitions;
  handle->inputs = calloc(partition->input_count + 1, sizeof(Tensor));
  handle->outputs = calloc(partition->output_count, sizeof(Output));
  handle->earlier_outputs = calloc(partition->output_count, sizeof(Output));
  if (!handle->inputs || !handle->outputs || !handle->earlier_outputs) return fail(error, FAILURE, "out of memory");
  TRY(open_session(partition, 0, &handle->session, error));
  TRY(map_weights(handle, path, error));
  return load_weights(handle->session, &(Host){.weights = handle->weights}, handle->weight_bytes, error);
}

EXPORTED const char* API(open)(Handle** result, const char* weights, int threads) {
  *result = 0;
  if (!weights || threads < 0) return weights ? "the number of threads is negative" : "the path of the weights is null";
  Handle* handle = calloc(1, sizeof(Handle));
  if (!handle) return "out of memory";
  handle->threads = threads;
  if (open_handle(handle, weights, &last_error)) return API(close)(handle), last_error.text;
  *result = handle;
  return 0;
}

EXPORTED const char* API(run)(Handle* handle, const Tensor* inputs, Tensor* outputs) {
  for (int i = 0; i < built_model.partitions->input_count; ++i) {
    const Tensor* x = inputs + api_inputs[i];
    int is_empty = 0;
    for (int axis = 0; x->shape && axis < x->rank; ++axis) is_empty |= x->shape[axis] == 0;
    if (x->rank < 0 || (x->rank && !x->shape) || (!x->data && !is_empty))
      return fail(&last_error, BAD_INPUT, "input '%.200s' lacks a shape or data", api_input_names[api_inputs[i]]), last_error.text;
    handle->inputs[i] = *x;
  }
  const Host host = {handle, new_output, .threads = handle->threads, .weights = handle->weights};
  if (run_session(handle->session, &host, handle->inputs, &last_error)) return last_error.text;
  Output* made = handle->outputs;
  handle->outputs = handle->earlier_outputs, handle->earlier_outputs = made;
  for (int i = 0; i < api_output_count; ++i) outputs[i] = made[api_outputs[i]].tensor;
  return 0;
}

EXPORTED const char* API(input_name)(int index) { return index >= 0 && index < api_input_count ? api_input_names[index] : 0; }
EXPORTED const char* API(output_name)(int index) { return index >= 0 && index < api_output_count ? api_output_names[index] : 0; }
