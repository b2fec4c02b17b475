// The steps of a run, which no device needs to know.

Run* take_run(Session*);
void return_run(Session*, Run*);
// The first plan that accepts the inputs. It leaves the plan's symbols in the run's `new_sizes`.
const ExecutionPlan* choose_plan(const Session*, Run*, const Tensor* inputs, Error*);
// Makes the run's commands and offsets those of `plan` at the run's `new_sizes`.
int bind_plan(Run*, const ExecutionPlan* plan, Error*);
int element_bytes(int type);
