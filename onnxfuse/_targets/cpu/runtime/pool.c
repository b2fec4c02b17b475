// Threads that take a plan's launches in order, and sleep between plans.
//
// Each thread has a share of a launch's tasks, so that it tends to meet the data that it wrote. When that is
// done it takes from the others' shares. So a launch waits for unfinished tasks, and never for a late thread.

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "interrupts.h"

#define LOAD(x) __atomic_load_n(&(x), __ATOMIC_ACQUIRE)
#define SPINS 2000  // before giving way to others, or sleeping

typedef struct {
  Kernel* kernel;
  Index bound, first_buffer;  // its places in the plan's `scalars` and `buffers`
} Launch;

typedef struct {
  Index launch_count;
  const Launch* launches;
  const Index* buffers;
  const Index* scalars;  // where each bound launch's begin, and then for each its task count and its arguments
  const Microkernels* const* microkernels;
  // The rest belongs to one run.
  char* const* addresses;
  char* scratch;
  Index scratch_bytes;  // of one thread
  Index is_alone;       // the caller takes all the tasks
  Index* stamps;        // null, or zeros for the time at which the plan starts and each launch ends
} Plan;

typedef struct Pool Pool;

typedef struct {
  _Alignas(128) u64 cursor;  // the launch in the upper half, and the tasks taken from this share in the lower
  Pool* pool;
  pthread_t thread;
} Member;

struct Pool {
  pthread_mutex_t lock;
  pthread_cond_t wake;
  pid_t process;  // that has the threads
  int size, started, is_closing, busy;
  int is_stopped;  // the plan, by an exception in the caller
  u64 round;
  const Plan* plan;  // while threads may join it
  _Alignas(128) Index finished;
  Member members[];  // the first is the caller
};

static void relax(int spins) {
  if (spins > SPINS) sched_yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

// The next task of one member's share, or -1.
static Index claim(Pool* pool, int owner, u64 launch, Index tasks) {
  const Index size = pool->started, first = (tasks * owner + size - 1) / size, end = (tasks * (owner + 1) + size - 1) / size;
  u64* const cursor = &pool->members[owner].cursor;
  for (u64 seen = LOAD(*cursor); seen >> 32 <= launch;) {
    const Index taken = seen >> 32 == launch ? (u32)seen : 0;
    if (first + taken == end) break;
    if (__atomic_compare_exchange_n(cursor, &seen, launch << 32 | (taken + 1), 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
      return first + taken;
  }
  return -1;
}

static int must_stop(Pool* pool, Caller* caller) {
  if (caller && is_interrupted(caller)) __atomic_store_n(&pool->is_stopped, 1, __ATOMIC_RELEASE);
  return LOAD(pool->is_stopped);
}

// The first thread to get there writes it, since another may be late.
static void stamp(const Plan* plan, Index place) {
  if (!plan->stamps) return;
  struct timespec now;
  Index unset = 0;
  clock_gettime(CLOCK_MONOTONIC, &now);
  __atomic_compare_exchange_n(plan->stamps + place, &unset, now.tv_sec * 1000000000LL + now.tv_nsec, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

// `caller` is null in the pool's own threads.
static void work(Pool* pool, const Plan* plan, int self, Caller* caller) {
  Call call = {plan->addresses, 0, 0, plan->scratch + self * plan->scratch_bytes, plan->microkernels};
  Index due = 0;
  stamp(plan, 0);
  for (Index number = 0; number < plan->launch_count; ++number) {
    const Launch* launch = plan->launches + number;
    const Index *scalars = plan->scalars + plan->scalars[launch->bound], tasks = scalars[0];
    call.buffers = plan->buffers + launch->first_buffer, call.scalars = scalars + 1;
    Index done = 0;
    for (int turn = 0; turn < (tasks > 1 ? pool->started : 1); ++turn)
      for (Index task; (task = claim(pool, (self + turn) % pool->started, number, tasks)) >= 0; ++done) {
        if (must_stop(pool, caller)) return;
        launch->kernel(&call, task);
      }
    if (done) __atomic_fetch_add(&pool->finished, done, __ATOMIC_ACQ_REL);
    due += tasks;
    for (int spins = 0; LOAD(pool->finished) < due; spins += spins <= SPINS) {
      if (LOAD(pool->is_stopped)) return;
      relax(spins);
    }
    stamp(plan, number + 1);
  }
}

static void* serve(void* argument) {
  Pool* const pool = ((Member*)argument)->pool;
  for (u64 round = 0;;) {
    for (int spins = 0; spins < SPINS && LOAD(pool->round) == round; ++spins) relax(spins);
    pthread_mutex_lock(&pool->lock);
    while (pool->round == round && !pool->is_closing) pthread_cond_wait(&pool->wake, &pool->lock);
    const Plan* plan = pool->plan;
    const int is_closing = pool->is_closing;
    round = pool->round;
    if (plan) __atomic_fetch_add(&pool->busy, 1, __ATOMIC_ACQ_REL);
    pthread_mutex_unlock(&pool->lock);
    if (is_closing) return 0;
    if (!plan) continue;
    work(pool, plan, (Member*)argument - pool->members, 0);
    __atomic_fetch_sub(&pool->busy, 1, __ATOMIC_ACQ_REL);
  }
}

// Also in a forked child, which has none of the threads. If the system refuses some, the others do their work.
static void start(Pool* pool) {
  pthread_mutex_init(&pool->lock, 0);
  pthread_cond_init(&pool->wake, 0);
  pool->process = getpid(), pool->plan = 0, pool->busy = 0;
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // signals are for the program's own threads
  for (pool->started = 1; pool->started < pool->size; ++pool->started) {
    Member* member = pool->members + pool->started;
    member->pool = pool;
    if (pthread_create(&member->thread, 0, serve, member)) break;
  }
  pthread_sigmask(SIG_SETMASK, &before, 0);
}

static void offer(Pool* pool, const Plan* plan) {
  pthread_mutex_lock(&pool->lock);
  if ((pool->plan = plan)) __atomic_fetch_add(&pool->round, 1, __ATOMIC_ACQ_REL);
  pthread_mutex_unlock(&pool->lock);
  if (plan) pthread_cond_broadcast(&pool->wake);
}

Pool* open_pool(int size) {
  Pool* pool = aligned_alloc(_Alignof(Pool), sizeof(Pool) + size * sizeof(Member));
  if (pool) *pool = (Pool){.size = size, .started = 1};
  return pool;
}

static int is_shared(const Plan* plan) {
  for (Index i = 0; i < plan->launch_count; ++i)
    if (plan->scalars[plan->scalars[plan->launches[i].bound]] > 1) return 1;
  return 0;
}

static void rewind_pool(Pool* pool) {
  pool->finished = pool->is_stopped = 0;
  for (int i = 0; i < pool->size; ++i) pool->members[i].cursor = 0;
}

// One call at a time. `caller` is null outside Python.
static void run_on_pool(Pool* pool, const Plan* plan, Caller* caller) {
  const int needs_threads = !plan->is_alone && is_shared(plan);
  if (needs_threads && pool->process != getpid()) start(pool);
  rewind_pool(pool);
  if (needs_threads) offer(pool, plan);
  work(pool, plan, 0, caller);
  if (needs_threads) offer(pool, 0);
  for (int spins = 0; needs_threads && LOAD(pool->busy); spins += spins <= SPINS) relax(spins);
}

void run_plan(Pool* pool, const Plan* plan, const Python* python) {
  Caller caller = leave_python(python);
  run_on_pool(pool, plan, &caller);
  return_to_python(&caller);
}

void close_pool(Pool* pool) {
  if (pool->process == getpid()) {
    pthread_mutex_lock(&pool->lock);
    pool->is_closing = 1;
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 1; i < pool->started; ++i) pthread_join(pool->members[i].thread, 0);
  }
  free(pool);
}
