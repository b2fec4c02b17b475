// Chooses the plan that suits a run's inputs, or says which input none suits.

#include <stdio.h>

#include "library.h"
#include "run.h"

enum { UINT8 = 2, INT8, UINT16, INT16, INT32, INT64, UINT32 = 12 };

int element_bytes(int type) {
  static const char bytes[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 8, 16, 2};
  return type < (int)sizeof bytes ? bytes[type] : 1;
}

// The dimensions, and then the elements.
static Index size_at(const Tensor* x, int position) {
  if (position < x->rank) return x->shape[position];
  position -= x->rank;
  switch (x->type) {
    case UINT8: return ((const uint8_t*)x->data)[position];
    case INT8: return ((const int8_t*)x->data)[position];
    case UINT16: return ((const uint16_t*)x->data)[position];
    case INT16: return ((const int16_t*)x->data)[position];
    case INT32: return ((const int32_t*)x->data)[position];
    case UINT32: return ((const uint32_t*)x->data)[position];
    default: return ((const int64_t*)x->data)[position];
  }
}

typedef struct {
  enum { NONE, TYPE, RANK, COUNT, NOT_EMPTY, EMPTY, OVERFLOW, SIZE, GUARD } kind;  // the later, the closer
  int input, position;
  Index wanted;
  const char* text;
} Mismatch;

static Mismatch match(const ExecutionPlan* plan, const Tensor* inputs, Index* sizes, Index* values) {
  for (const PlanInput* x = plan->inputs; x < plan->inputs + plan->input_count; ++x) {
    const Tensor* given = inputs + x->input;
    if (given->type != x->type) return (Mismatch){TYPE, x->input, .wanted = x->type};
    if (given->rank != x->rank) return (Mismatch){RANK, x->input, .wanted = x->rank};
    if (x->element_count && x->rank && given->shape[0] != x->element_count)
      return (Mismatch){COUNT, x->input, .wanted = x->element_count};
  }
  for (int i = 0; i < plan->symbol_count; ++i) {
    const int input = plan->inputs[plan->symbols[i].input].input, position = plan->symbols[i].position;
    if ((sizes[MACHINE_SIZES + i] = size_at(inputs + input, position)) < 1) return (Mismatch){EMPTY, input, position};
  }
  if (plan->signature(sizes, values)) return (Mismatch){OVERFLOW, plan->inputs->input};
  for (const PlanInput* x = plan->inputs; x < plan->inputs + plan->input_count; ++x)
    for (int position = 0; position < x->rank + x->element_count; ++position)
      if (size_at(inputs + x->input, position) != values[x->dims_at + position])
        return (Mismatch){values[x->dims_at + position] ? SIZE : NOT_EMPTY, x->input, position, values[x->dims_at + position]};
  for (const Guard* x = plan->guards; x < plan->guards + plan->guard_count; ++x)
    if (values[x->value_at] < x->low || values[x->value_at] > x->high) return (Mismatch){GUARD, x->input, .text = x->text};
  return (Mismatch){NONE};
}

static void explain(const Partition* partition, const Tensor* inputs, Mismatch x, Error* error) {
  const Tensor* given = inputs + x.input;
  char shape[192] = "", reason[320];
  for (size_t axis = 0, end = 0; (int)axis < given->rank && end < sizeof shape; ++axis)
    end += snprintf(shape + end, sizeof shape - end, axis ? ", %lld" : "%lld", (Index)given->shape[axis]);
  const char* part = x.position < given->rank ? "axis" : "element";
  const int place = x.position < given->rank ? x.position : x.position - given->rank;
#define BECAUSE(...) snprintf(reason, sizeof reason, __VA_ARGS__); break
  switch (x.kind) {
    case TYPE: BECAUSE("its ONNX element type must be %lld, not %d", x.wanted, (int)given->type);
    case RANK: BECAUSE("its rank must be %lld", x.wanted);
    case COUNT: BECAUSE("it must have %lld elements", x.wanted);
    case EMPTY: BECAUSE("%s %d must be at least 1", part, place);
    case NOT_EMPTY:
    case SIZE: BECAUSE("%s %d must be %lld", part, place, x.wanted);
    case GUARD: BECAUSE("its kernels need %s", x.text);
    default: BECAUSE("the sizes that follow from it overflow");
  }
  fail(error, BAD_INPUT, "this library cannot run input '%.200s' of shape [%s]: %s", partition->input_names[x.input], shape, reason);
}

const ExecutionPlan* choose_plan(const Session* session, Run* run, const Tensor* inputs, Error* error) {
  const TargetPlans* target = session->partition->targets + session->target;
  Mismatch closest = {NONE};
  for (const ExecutionPlan* plan = target->plans; plan < target->plans + target->plan_count; ++plan) {
    const Mismatch found = match(plan, inputs, run->new_sizes, run->signature_values);
    if (found.kind == NONE) return plan;
    if (found.kind > closest.kind) closest = found;
  }
  explain(session->partition, inputs, closest, error);
  return 0;
}

int accepts(Session* session, const Tensor* inputs, int* answer, Error* error) {
  Run* run = take_run(session);
  if (!run) return fail(error, FAILURE, "out of memory");
  *answer = choose_plan(session, run, inputs, error) != 0;
  return_run(session, run);
  return 0;
}
