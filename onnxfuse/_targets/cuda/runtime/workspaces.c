// Workspaces on a GPU. Each belongs to one stream, whose order lets the next run take it while kernels still use it.
// All partitions share them, so a stream needs the largest of its partitions' and not their sum.

typedef struct Workspace {
  struct Workspace* next;
  const Gpu* gpu;
  void* stream;
  int owns_stream;  // for a host that has no stream to give
  int holders;      // the sessions that have used it; it goes with the last
  int is_taken;
  int is_captured;  // a CUDA graph may use it at any time, so it never moves, and only captures take it
  int is_clean;     // its header is zero, as a run that ends well leaves it
  char* start;
  Index nbytes;
} Workspace;

typedef struct Hold {
  struct Hold* next;
  Workspace* workspace;
} Hold;

static pthread_mutex_t workspace_lock = PTHREAD_MUTEX_INITIALIZER;  // for the list, the holds, and what is not taken
static Workspace* workspaces;

// A capture cannot allocate. It needs one that is large enough, and prefers one that an earlier capture has set aside.
static Workspace* idle_workspace(const Gpu* gpu, const Host* host, Index nbytes, int is_capturing) {
  Workspace* found = 0;
  for (Workspace* x = workspaces; x; x = x->next) {
    if (x->is_taken || x->gpu != gpu || (host->is_on_gpu ? x->owns_stream || x->stream != host->stream : !x->owns_stream)) continue;
    if (is_capturing ? x->nbytes < nbytes : x->is_captured) continue;
    if (!found || x->is_captured > found->is_captured || (x->is_captured == found->is_captured && x->nbytes > found->nbytes)) found = x;
  }
  return found;
}

static int new_workspace(const Gpu* gpu, const Host* host, Workspace** result, Error* error) {
  Workspace* x = malloc(sizeof(Workspace));
  if (!x) return fail(error, FAILURE, "out of memory");
  *x = (Workspace){workspaces, gpu, host->stream, .owns_stream = !host->is_on_gpu};
  if (x->owns_stream && CHECKED(StreamCreate, &x->stream, STREAM_NON_BLOCKING)) return free(x), FAILURE;
  *result = workspaces = x;
  return 0;
}

static int hold_workspace(const Gpu* gpu, Hold** holds, const Host* host, Index nbytes, int is_capturing, Workspace** result, Error* error) {
  Workspace* x = idle_workspace(gpu, host, nbytes, is_capturing);
  if (!x && is_capturing) return unprepared_capture(error);
  Hold* hold = *holds;
  while (hold && hold->workspace != x) hold = hold->next;
  if (!hold) {
    if (!(hold = malloc(sizeof(Hold)))) return fail(error, FAILURE, "out of memory");
    if (!x && new_workspace(gpu, host, &x, error)) return free(hold), FAILURE;
    *hold = (Hold){*holds, x}, *holds = hold, ++x->holders;
  }
  x->is_taken = 1, x->is_captured = is_capturing;
  *result = x;
  return 0;
}

static void return_workspace(Workspace* x) {
  pthread_mutex_lock(&workspace_lock);
  x->is_taken = 0;
  pthread_mutex_unlock(&workspace_lock);
}

static int reserve(Workspace* x, Index nbytes, Error* error) {
  if (nbytes <= x->nbytes) return 0;
  const Index grown = x->nbytes + x->nbytes / 4;  // a decoder asks for a little more at every step
  if (x->start) {  // it goes first, since there may not be room for both
    CU(StreamSynchronize, x->stream);
    cu.MemFree(x->start);
    x->start = 0, x->nbytes = 0, x->is_clean = 0;
  }
  void* start;
  if (grown > nbytes && !cu.MemAlloc(&start, grown)) nbytes = grown;
  else CU(MemAlloc, &start, nbytes);
  x->start = start, x->nbytes = nbytes;
  return 0;
}

// `holds` is a session's list. The first `zeroed` bytes are zero for what the workspace's stream does next.
static int take_workspace(const Gpu* gpu, Hold** holds, const Host* host, Index nbytes, Index zeroed, int is_capturing, Workspace** result,
                          Error* error) {
  Workspace* x = 0;
  pthread_mutex_lock(&workspace_lock);
  int failure = hold_workspace(gpu, holds, host, nbytes, is_capturing, &x, error);
  pthread_mutex_unlock(&workspace_lock);
  if (failure) return failure;
  failure = reserve(x, nbytes, error);
  if (!failure && (!x->is_clean || is_capturing)) failure = CHECKED(MemsetD8Async, x->start, 0, zeroed, x->stream);
  x->is_clean = 0;
  if (failure) return_workspace(x);
  else *result = x;
  return failure;
}

static void release_workspaces(Hold* holds) {
  pthread_mutex_lock(&workspace_lock);
  for (Hold* next; holds; free(holds), holds = next) {
    Workspace *x = holds->workspace, **link = &workspaces;
    next = holds->next;
    if (--x->holders) continue;
    while (*link != x) link = &(*link)->next;
    *link = x->next;
    if (x->start) cu.MemFree(x->start);
    if (x->owns_stream) cu.StreamDestroy(x->stream);
    free(x);
  }
  pthread_mutex_unlock(&workspace_lock);
}
