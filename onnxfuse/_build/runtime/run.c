// One run of a partition: its outputs, the address of each buffer, the launches, and the check of its data.

#include <string.h>

#include "library.h"
#include "run.h"

static Index bytes_of(const Run* run, const PlanOutput* x) {
  return x->buffer < 0 ? x->element_count * element_bytes(x->type) : run->nbytes[x->buffer];
}

static int allocate_outputs(Run* run, const Host* host, Error* error) {
  for (int i = 0; i < run->plan->output_count; ++i) {
    const PlanOutput* x = run->plan->outputs + i;
    const Tensor description = {x->type, x->rank, (const int64_t*)run->values + x->dims_at};
    TRY(host->new_output(host->context, i, &description, bytes_of(run, x), run->outputs + i, error));
  }
  return 0;
}

// A caller may bind one buffer as an input and as an output, as for a KV cache.
static int overlaps_an_output(const Run* run, const void* data, Index nbytes) {
  for (int i = 0; i < run->plan->output_count; ++i) {
    const uintptr_t input = (uintptr_t)data, output = (uintptr_t)run->outputs[i];
    if (input < output + bytes_of(run, run->plan->outputs + i) && output < input + nbytes) return 1;
  }
  return 0;
}

// A kernel may read a list of sizes too, and a GPU's provider leaves those in the processor's memory.
static int is_off_the_gpu(const Session* session, const Host* host, const Buffer* input) {
  return host->is_on_gpu && input->place < session->partition->list_count;
}

// Gives room at the workspace's end to the tensors that kernels cannot use where they lie. Returns its size.
static Index stage(const Session* session, Run* run, const Host* host, const Tensor* inputs) {
  Index end = run->workspace_bytes;
  for (int i = 0; i < run->plan->buffer_count; ++i) {
    const Buffer* buffer = run->plan->buffers + i;
    int is_staged = 0;
    if (buffer->kind == INPUT) {
      const Tensor* x = inputs + buffer->place;
      is_staged = is_off_the_gpu(session, host, buffer) || !device_can_bind(host, x->data, element_bytes(x->type)) ||
                  overlaps_an_output(run, x->data, run->nbytes[i]);
    } else if (buffer->kind == OUTPUT)
      is_staged = !device_can_bind(host, run->outputs[buffer->place], element_bytes(run->plan->outputs[buffer->place].type));
    run->staged[i] = is_staged ? end : 0;
    if (is_staged) end += ALIGNED(run->nbytes[i]);
  }
  return end;
}

static void place(const Session* session, Run* run, const Host* host, const Tensor* inputs, char* workspace) {
  const char* weights = session->weights ? session->weights : host->weights;
  for (int i = 0; i < run->address_count; ++i) {
    const Buffer* buffer = i < run->plan->buffer_count ? run->plan->buffers + i : 0;
    run->addresses[i] = !buffer || buffer->kind == TEMPORARY ? workspace + run->offsets[i]
                        : buffer->kind == WEIGHT             ? (char*)weights + buffer->place
                        : run->staged[i]                     ? workspace + run->staged[i]
                        : buffer->kind == INPUT              ? inputs[buffer->place].data
                                                             : run->outputs[buffer->place];
  }
}

static int write_elements(Session* session, Run* run, const Host* host, const PlanOutput* x, char* to, Error* error) {
  const int width = element_bytes(x->type), most = 64;
  char bytes[64 * sizeof(Index)];
  for (int first = 0; first < x->element_count; first += most) {
    const int count = x->element_count - first < most ? x->element_count - first : most;
    // Every target is little-endian.
    for (int i = 0; i < count; ++i) memcpy(bytes + i * width, run->values + x->elements_at + first + i, width);
    TRY(device_write(session, host, to + first * width, bytes, count * width, error));
  }
  return 0;
}

static int execute(Session* session, Run* run, const Host* host, const Tensor* inputs, Error* error) {
  const ExecutionPlan* plan = run->plan;
  for (int i = 0; i < plan->buffer_count; ++i) {
    const Buffer* x = plan->buffers + i;
    if (x->kind != INPUT || !run->staged[i]) continue;
    if (is_off_the_gpu(session, host, x)) TRY(device_write(session, host, run->addresses[i], inputs[x->place].data, run->nbytes[i], error));
    else TRY(device_copy(run, host, run->addresses[i], inputs[x->place].data, run->nbytes[i], error));
  }
  TRY(device_launch(session, run, host, error));
  for (int i = 0; i < plan->output_count; ++i) {
    const PlanOutput* x = plan->outputs + i;
    if (x->buffer < 0) TRY(write_elements(session, run, host, x, run->outputs[i], error));
    // It is staged, or it repeats an input, a weight or another output.
    else if (run->addresses[x->buffer] != run->outputs[i])
      TRY(device_copy(run, host, run->outputs[i], run->addresses[x->buffer], run->nbytes[x->buffer], error));
  }
  return 0;
}

static int run_with(Session* session, Run* run, const Host* host, const Tensor* inputs, Error* error) {
  const ExecutionPlan* plan = choose_plan(session, run, inputs, error);
  if (!plan) return BAD_INPUT;
  device_describe(session, host, run->new_sizes);
  TRY(bind_plan(run, plan, error));
  TRY(allocate_outputs(run, host, error));
  char* workspace;
  TRY(device_begin(session, run, host, stage(session, run, host, inputs), built_model.counter_bytes + ALIGNMENT, &workspace, error));
  place(session, run, host, inputs, workspace);

  uint32_t status = 0;
  const int failure = execute(session, run, host, inputs, error);
  if (failure) return device_end(run, host, 0, &status, &(Error){0}), failure;
  TRY(device_end(run, host, run->checks_data ? run->addresses[plan->buffer_count + 1] : 0, &status, error));
  for (int bit = 0; bit < built_model.problem_count; ++bit)
    if (status >> bit & 1) return fail(error, BAD_INPUT, "%s", built_model.problems[bit]);
  return 0;
}

int run_session(Session* session, const Host* host, const Tensor* inputs, Error* error) {
  Run* run = take_run(session);
  if (!run) return fail(error, FAILURE, "out of memory");
  const int failure = run_with(session, run, host, inputs, error);
  return_run(session, run);
  return failure;
}
