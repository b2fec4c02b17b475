// Binds a plan to sizes: picks each kernel's variant, places the buffers, and lists the launches.

#include <string.h>

#include "library.h"
#include "run.h"

#define MOST_BYTES (1LL << 48)

// Returns the end of the scratch buffers, which all steps share from `start` on, or -1.
static Index bind_dispatches(Run* run, const ExecutionPlan* plan, uint64_t changed, Index start) {
  Index end = start;
  for (int number = 0; number < plan->dispatch_count; ++number) {
    const Dispatch* dispatch = plan->dispatches + number;
    Index* values = run->dispatch_values + dispatch->first_value;
    // Most of a decoder's kernels ignore the one size that changes from step to step.
    if (changed & dispatch->sizes_used) {
      const int choice = dispatch->select(run->sizes);
      if (choice < 0 || (run->variants[number] = dispatch->variants + choice)->evaluate(run->sizes, values)) return -1;
    }
    run->first_scratch[number] = run->address_count;
    for (Index i = 0, offset = start; i < run->variants[number]->scratch_count; ++i) {
      if (values[i] > MOST_BYTES) return -1;
      run->nbytes[run->address_count] = values[i], run->offsets[run->address_count++] = offset;
      if ((offset += ALIGNED(values[i])) > end) end = offset;
    }
  }
  return end;
}

static void list_commands(Run* run, const ExecutionPlan* plan) {
  Index* argument = run->arguments;
  run->command_count = run->checks_data = 0;
  for (const Step* step = plan->steps; step < plan->steps + plan->step_count; ++step) {
    const Variant* variant = run->variants[step->dispatch];
    const Index* values = run->dispatch_values + plan->dispatches[step->dispatch].first_value;
    for (const PlanLaunch* launch = variant->launches; launch < variant->launches + variant->launch_count; ++launch) {
      run->commands[run->command_count++] = (Command){launch, values + launch->values_at, argument};
      for (const int* x = launch->buffers; x < launch->buffers + launch->buffer_count; ++x) {
        run->checks_data |= *x == STATUS;
        *argument++ = *x >= 0        ? step->buffers[*x]
                      : *x > SCRATCH ? plan->buffer_count + (*x == STATUS)
                                     : run->first_scratch[step->dispatch] + (SCRATCH - *x);
      }
    }
  }
}

int bind_plan(Run* run, const ExecutionPlan* plan, Error* error) {
  const int size_count = MACHINE_SIZES + plan->symbol_count;
  uint64_t changed = run->plan == plan ? 0 : ~0ULL;
  for (int i = 0; i < size_count; ++i) changed |= (uint64_t)(run->sizes[i] != run->new_sizes[i]) << (i < 63 ? i : 63);
  if (!changed) return 0;
  memcpy(run->sizes, run->new_sizes, size_count * sizeof(Index));
  run->plan = 0;

  // A workspace starts with the buffers that must be zero when a run starts.
  const Index header = built_model.counter_bytes + ALIGNMENT;
  int fits = !plan->layout(run->sizes, run->values) && run->values[0] <= MOST_BYTES;
  for (int i = 0; fits && i < plan->buffer_count; ++i) {
    const Buffer* buffer = plan->buffers + i;
    fits = (run->nbytes[i] = run->values[buffer->nbytes_at]) <= MOST_BYTES;
    run->offsets[i] = buffer->kind == TEMPORARY ? header + run->values[buffer->place] : 0;
  }
  run->address_count = plan->buffer_count;
  run->nbytes[run->address_count] = built_model.counter_bytes, run->offsets[run->address_count++] = 0;
  run->nbytes[run->address_count] = sizeof(uint32_t), run->offsets[run->address_count++] = built_model.counter_bytes;
  if (!fits || (run->workspace_bytes = bind_dispatches(run, plan, changed, header + ALIGNED(run->values[0]))) < 0)
    return fail(error, FAILURE, "out of memory: these input sizes need more than any machine has");
  list_commands(run, plan);
  run->plan = plan, run->is_new = 1;
  return 0;
}
