// The cpu device of a built library. The build puts pool.c, blocking.c and the table `TARGETS` before this.

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "library.h"

#define PAGE 4096
#define HUGE_PAGE (1 << 21)
#define RUNS_TO_COUNT_THREADS 8

// ---- The machine.

int is_intel;  // for the kernels' prefetching

#if defined(__x86_64__)
#include <cpuid.h>

// On load, since sessions may open while others run.
__attribute__((constructor)) static void find_vendor(void) {
  unsigned a, b, c, d;
  __cpuid(0, a, b, c, d);
  is_intel = b == signature_INTEL_ebx;
}

static unsigned features_of_processor(void) {
  unsigned a, b, c, d, basic, saved, features = 0;
  __cpuid(1, a, b, basic, d);
  const unsigned wanted = 1 << 12 | 1 << 27 | 1 << 28 | 1 << 29;  // FMA, XGETBV, AVX and F16C
  if ((basic & wanted) != wanted || __get_cpuid_max(0, 0) < 7) return 0;
  __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));  // the registers that the system saves
  __cpuid_count(7, 0, a, b, c, d);
  const unsigned avx2 = 1 << 3 | 1 << 5 | 1 << 8, avx512 = 1 << 16 | 1 << 17 | 1 << 30 | 1u << 31;  // with BMI; F, DQ, BW, VL
  if ((saved & 6) != 6 || (b & avx2) != avx2) return 0;
  features = AVX2;
  if ((saved & 0xe0) == 0xe0 && (b & avx512) == avx512) features |= AVX512 | (c >> 11 & 1 ? AVX512_VNNI : 0);
  if (a < 1) return features;
  __cpuid_count(7, 1, a, b, c, d);
  return features | (a >> 4 & 1 ? AVX_VNNI : 0);
}
#else
#include <sys/auxv.h>

static unsigned features_of_processor(void) {
  const unsigned long i8mm = 1 << 13;  // HWCAP2_I8MM, which older headers lack
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? DOT_PRODUCTS | (getauxval(AT_HWCAP2) & i8mm ? I8MM : 0) : 0;
}
#endif

static int allowed_processors(void) {
  cpu_set_t sets[8];
  return sched_getaffinity(0, sizeof sets, sets) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT_S(sizeof sets, sets);
}

static Index number_in(const char* format, int index) {
  char path[96];
  snprintf(path, sizeof path, format, index);
  Index number = 0;
  FILE* file = fopen(path, "re");
  if (file && fscanf(file, "%lld", &number) != 1) number = 0;
  if (file) fclose(file);
  return number;
}

// Of one core's second level, as a session finds it.
static Index cache_bytes(void) {
  for (int index = 0; index < 4; ++index)
    if (number_in("/sys/devices/system/cpu/cpu0/cache/index%d/level", index) == 2) {
      const Index kibibytes = number_in("/sys/devices/system/cpu/cpu0/cache/index%d/size", index);
      if (kibibytes) return (kibibytes < 256 ? 256 : kibibytes) << 10;
    }
  return 1 << 20;
}

// ---- Workspaces. All partitions share them, so a model needs the largest of its partitions' and not their sum.

typedef struct Workspace {
  struct Workspace* next_idle;
  void* mapping;
  size_t mapped_bytes;
  char* start;
  Index nbytes;
} Workspace;

static struct {
  pthread_mutex_t lock;
  Workspace* idle;
  int users;
} workspaces = {PTHREAD_MUTEX_INITIALIZER};

static void unmap(Workspace* x) {
  if (x->mapping) munmap(x->mapping, x->mapped_bytes);
  *x = (Workspace){0};
}

static int reserve(Workspace* x, Index nbytes) {
  if (nbytes <= x->nbytes) return 1;
  const Index grown = x->nbytes + x->nbytes / 4;  // a decoder asks for a little more at every step
  if (nbytes < grown) nbytes = grown;
  unmap(x);  // first, since there may not be room for both
  void* mapping = mmap(0, nbytes + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return 0;
  *x = (Workspace){0, mapping, nbytes + HUGE_PAGE, (char*)mapping + -(uintptr_t)mapping % HUGE_PAGE, nbytes};
  if (nbytes >= HUGE_PAGE) madvise(x->start, nbytes, MADV_HUGEPAGE);
  return 1;
}

static Workspace* take_workspace(void) {
  pthread_mutex_lock(&workspaces.lock);
  Workspace* x = workspaces.idle;
  if (x) workspaces.idle = x->next_idle;
  pthread_mutex_unlock(&workspaces.lock);
  return x ? x : calloc(1, sizeof(Workspace));
}

static void return_workspace(Workspace* x) {
  pthread_mutex_lock(&workspaces.lock);
  x->next_idle = workspaces.idle, workspaces.idle = x;
  pthread_mutex_unlock(&workspaces.lock);
}

static void count_users(int change) {
  pthread_mutex_lock(&workspaces.lock);
  if (!(workspaces.users += change))
    for (Workspace* x; (x = workspaces.idle); unmap(x), free(x)) workspaces.idle = x->next_idle;
  pthread_mutex_unlock(&workspaces.lock);
}

// ---- The device.

struct Device {
  const CpuTarget* target;
  const Microkernels* const* microkernels;
  Index cache_bytes;
  int processors;
  // ONNX Runtime does not tell how many threads it has, so the first runs count those that join in.
  int counted_runs, most_joined;
};

struct DeviceRun {
  Pool* pool;
  Workspace* workspace;
  Plan plan;
  int joined, is_done;
  Launch launches[];  // and then the plan's scalars
};

const char* const device_provider = 0;

int device_open(Session* session, Error* error) {
  const unsigned features = features_of_processor();
  const CpuTarget *target = TARGETS, *end = TARGETS + sizeof TARGETS / sizeof *TARGETS;
  while (target < end && (features & target->needs) != target->needs) ++target;
  if (target == end) return fail(error, FAILURE, "this processor is too old for this library, which needs %s", end[-1].name);
  if (!(session->device = malloc(sizeof(struct Device)))) return fail(error, FAILURE, "out of memory");
  int level = MOST_EXTENSIONS;
  while (level && !(features & target->extensions[level - 1])) --level;
  *session->device = (struct Device){target, target->microkernels[level], cache_bytes(), allowed_processors()};
  session->target = target - TARGETS;
  count_users(1);
  return 0;
}

void device_close(Session* session) { free(session->device), count_users(-1); }

void device_close_run(Run* run) {
  if (run->device && run->device->pool) close_pool(run->device->pool);
  free(run->device);
}

int device_load_weights(Session* session, const Host* host, Error* error) {
  const char* weights = host->weights;
  const TargetPlans* target = session->partition->targets + session->target;
  if ((uintptr_t)weights % sizeof(double)) return fail(error, FAILURE, "the weights are not aligned in their file: build the model again");
  for (const Weight* x = target->weights; x < target->weights + target->weight_count; ++x)
    TRY(check_weight(x, weights + x->offset, error));
  return 0;
}

static int most_threads(const struct Device* device, const Host* host) {
  return host->threads && host->threads < device->processors ? host->threads : device->processors;
}

void device_describe(Session* session, const Host* host, Index sizes[MACHINE_SIZES]) {
  struct Device* device = session->device;
  const int is_counted = LOAD(device->counted_runs) >= RUNS_TO_COUNT_THREADS;
  sizes[THREADS] = is_counted ? LOAD(device->most_joined) : most_threads(device, host);
  sizes[CACHE_BYTES] = device->cache_bytes;
}

int device_can_bind(const Host* host, const void* data, int element_bytes) { return (uintptr_t)data % element_bytes == 0; }

// The run's commands, as the tables that the pool walks.
static void translate(const struct Device* device, Run* run) {
  struct DeviceRun* own = run->device;
  Index *scalars = (Index*)own->plan.scalars, end = run->command_count, scratch_bytes = 0;
  for (int i = 0; i < run->command_count; ++i) {
    const Command* x = run->commands + i;
    own->launches[i] = (Launch){device->target->kernels[x->launch->kernel], i, x->buffers - run->arguments};
    scalars[i] = end, scalars[end++] = x->values[GRID_X];
    for (int k = 0; k < x->launch->scalar_count; ++k) scalars[end++] = x->values[FIRST_SCALAR + k];
    if (x->values[SHARED_BYTES] > scratch_bytes) scratch_bytes = x->values[SHARED_BYTES];
  }
  own->plan.launch_count = run->command_count, own->plan.scratch_bytes = (scratch_bytes + PAGE - 1) / PAGE * PAGE;
  run->is_new = 0;
}

int device_begin(Session* session, Run* run, const Host* host, Index nbytes, Index zeroed, char** workspace, Error* error) {
  const Capacity* most = &session->partition->capacity;
  const size_t tables = most->commands * sizeof(Launch) + (2 * most->commands + most->scalars) * sizeof(Index);
  if (!run->device && (run->device = calloc(1, sizeof(struct DeviceRun) + tables))) {
    const Index* scalars = (Index*)(run->device->launches + most->commands);
    run->device->plan = (Plan){0, run->device->launches, run->arguments, scalars, session->device->microkernels, run->addresses};
  }
  struct DeviceRun* own = run->device;
  if (own && !own->pool) own->pool = open_pool(most_threads(session->device, host));
  if (!own || !own->pool || !(own->workspace = take_workspace())) return fail(error, FAILURE, "out of memory");
  if (run->is_new) translate(session->device, run);
  const Index scratch = (nbytes + PAGE - 1) / PAGE * PAGE, total = scratch + own->pool->size * own->plan.scratch_bytes;
  if (!reserve(own->workspace, total))
    return return_workspace(own->workspace), fail(error, FAILURE, "out of memory: %lld bytes cannot be had", total);
  own->plan.scratch = own->workspace->start + scratch;
  *workspace = memset(own->workspace->start, 0, zeroed);
  return 0;
}

int device_copy(Run* run, const Host* host, void* to, const void* from, Index nbytes, Error* error) {
  if (nbytes) memmove(to, from, nbytes);
  return 0;
}

int device_write(Session* session, const Host* host, void* to, const void* from, Index nbytes, Error* error) {
  return device_copy(0, host, to, from, nbytes, error);
}

// A thread that has finished takes the remaining calls and leaves them at once, so `joined` counts threads.
static void join(void* argument, size_t ignored) {
  struct DeviceRun* own = argument;
  if (LOAD(own->is_done)) return;
  work(own->pool, &own->plan, __atomic_fetch_add(&own->joined, 1, __ATOMIC_ACQ_REL), 0);
  __atomic_fetch_add(&own->is_done, 1, __ATOMIC_ACQ_REL);
}

static void count_threads(struct Device* device, int joined) {
  for (int most = LOAD(device->most_joined); most < joined;)
    __atomic_compare_exchange_n(&device->most_joined, &most, joined, 1, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
  if (LOAD(device->counted_runs) < RUNS_TO_COUNT_THREADS) __atomic_fetch_add(&device->counted_runs, 1, __ATOMIC_ACQ_REL);
}

int device_launch(Session* session, Run* run, const Host* host, Error* error) {
  struct DeviceRun* own = run->device;
  if (!host->parallel_for || !is_shared(&own->plan)) return run_on_pool(own->pool, &own->plan, 0), 0;
  // One call for the whole plan, since each costs microseconds. `work` never waits for a thread that is late.
  rewind_pool(own->pool);
  own->pool->started = run->sizes[THREADS], own->joined = 0;
  __atomic_store_n(&own->is_done, 0, __ATOMIC_RELEASE);
  TRY(host->parallel_for(host->context, join, own->pool->size, own, error));
  count_threads(session->device, LOAD(own->is_done));
  return 0;
}

int device_end(Run* run, const Host* host, const void* status_word, uint32_t* status, Error* error) {
  if (status_word) *status = *(const uint32_t*)status_word;
  return_workspace(run->device->workspace);
  return 0;
}
