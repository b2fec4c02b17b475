// Native code that runs for long without the GIL, and still lets Python handle signals such as Ctrl-C.

#include <time.h>

#ifndef CLOCK_MONOTONIC_COARSE
#define CLOCK_MONOTONIC_COARSE CLOCK_MONOTONIC
#endif
#define MILLISECONDS_BETWEEN_CHECKS 100

typedef struct {
  void* (*release_gil)(void);
  void (*take_gil)(void* thread);
  int (*check_signals)(void);  // null in a thread that handles none
} Python;

typedef struct {
  const Python* python;
  void* thread;
  long long checked_at;
} Caller;

static inline long long milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000LL + now.tv_nsec / 1000000;
}

static inline Caller leave_python(const Python* python) { return (Caller){python, python->release_gil(), milliseconds()}; }

static inline void return_to_python(Caller* caller) { caller->python->take_gil(caller->thread); }

// Cheap enough for every task. If true, a handler has raised, and the function must return without asking again.
static inline int is_interrupted(Caller* caller) {
  if (!caller->python->check_signals || milliseconds() - caller->checked_at < MILLISECONDS_BETWEEN_CHECKS) return 0;
  return_to_python(caller);
  const int has_raised = caller->python->check_signals();
  *caller = leave_python(caller->python);
  return has_raised;
}
