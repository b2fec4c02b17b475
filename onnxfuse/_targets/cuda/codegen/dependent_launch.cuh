// Programmatic dependent launch: a kernel starts while the one before it still runs. Without
// DEPENDENT_LAUNCH these do nothing.

// Returns once the previous kernel has finished and its writes are visible. Until then a thread may read
// only constants, and may write no global memory. That kernel has waited too, so all earlier ones are done.
DEVICE void grid_dependency_wait() {
#if DEPENDENT_LAUNCH
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, once every block has called this or has exited. It publishes no writes.
DEVICE void launch_dependents() {
#if DEPENDENT_LAUNCH
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

#if DEPENDENT_LAUNCH
// ld.global.nc is outside the memory model, so the wait does not order it.
#define __ldg(from) (*(from))
#endif
