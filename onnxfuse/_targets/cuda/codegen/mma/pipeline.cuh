// Hopper's asynchronous pipelines: mbarriers, TMA copies, clusters and warp specialization. Needs tiles.cuh.
//
// A `tile` is an offset in shared memory, as in tiles.cuh.

// ---- Warp specialization

// The shuffle tells the compiler that the index is warp-uniform.
DEVICE u32 warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// True in one lane of a converged warp. Unlike a test of threadIdx, this lets the compiler keep a TMA copy's
// operands in uniform registers.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// A whole warpgroup sets its registers per thread, to a multiple of 8. An increase waits for others' decreases,
// so the block's total must stay within what it was launched with.
template <int REGISTERS> DEVICE void decrease_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> DEVICE void increase_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// A barrier of THREADS threads, in whole warps. `id` is 1 to 15, since __syncthreads uses 0.
template <int THREADS> struct NamedBarrier {
  u32 id;

  DEVICE void sync() const { asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(THREADS) : "memory"); }
  DEVICE void arrive() const { asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(THREADS) : "memory"); }
  DEVICE bool sync_or(bool value) const {
    u32 any;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.b32 %0, 1, 0, p; }"
                 : "=r"(any) : "r"(u32(value)), "r"(id), "n"(THREADS) : "memory");
    return any;
  }
};

// ---- Clusters

DEVICE u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory"); }

// ---- mbarriers

struct Mbarrier {
  static constexpr u32 BYTES = 8;
  u32 address;

  DEVICE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
  // Arrives, and makes the phase also wait for `bytes` of TMA copies.
  DEVICE void arrive_and_expect(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // The mbarrier in the same place in block `rank` of the cluster. It allows only `arrive_remotely`.
  DEVICE Mbarrier in_block(u32 rank) const {
    Mbarrier remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote.address) : "r"(address), "r"(rank));
    return remote;
  }
  DEVICE void arrive_remotely() const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
  }

  // Waits for the phase of this parity to complete. On a new mbarrier, parity 1 passes at once.
  //
  // A deadlock traps rather than hangs, once the wait has seen the clock's high word change 8 times: about
  // 16 s at 2 GHz. Time spent preempted or stopped in a debugger counts as one change, however long it is.
  DEVICE void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred p; .reg .u32 before, now, changes;\n"
        "  mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra done;\n"
        "  mov.u32 before, %%clock_hi; mov.u32 changes, 0;\n"
        "again:\n"
        "  mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra done;\n"
        "  mov.u32 now, %%clock_hi; setp.ne.u32 p, now, before; @p add.u32 changes, changes, 1; mov.u32 before, now;\n"
        "  setp.lt.u32 p, changes, 8; @p bra again;\n"
        "  trap;\n"
        "done: }" ::"r"(address), "r"(parity) : "memory");
  }
};

// Comes between Mbarrier::init and the block's or the cluster's barrier, so that TMA and other blocks see it.
DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  fence_proxy_async();
}

// A position in a ring of stages. The producer and each consumer keep their own, and all start from {}.
template <int STAGES> struct PipelineState {
  u32 stage = 0, parity = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
  DEVICE void advance(u32 count) {
    stage += count;
    parity ^= stage / STAGES % 2;
    stage %= STAGES;
  }
};

// A full and an empty mbarrier for each stage, in BYTES of shared memory from `offset` on.
template <int STAGES> struct Pipeline {
  using State = PipelineState<STAGES>;
  static constexpr u32 BYTES = 2 * STAGES * Mbarrier::BYTES;
  u32 offset;

  DEVICE Mbarrier full(u32 stage) const { return {shared_address(offset + stage * Mbarrier::BYTES)}; }
  DEVICE Mbarrier empty(u32 stage) const { return {shared_address(offset + (STAGES + stage) * Mbarrier::BYTES)}; }

  // One thread calls this, and then fence_mbarrier_init. The counts are the arrivals in each phase.
  DEVICE void init(u32 producers, u32 consumers) const {
#pragma unroll
    for (u32 stage = 0; stage < STAGES; ++stage) full(stage).init(producers), empty(stage).init(consumers);
  }
  DEVICE void producer_acquire(State state) const { empty(state.stage).wait(state.parity ^ 1); }
  DEVICE void consumer_wait(State state) const { full(state.stage).wait(state.parity); }
  DEVICE void consumer_release(State state) const { empty(state.stage).arrive(); }
};

// ---- TMA. One thread issues each copy. Coordinates go from the innermost axis out, and only RANK are used.

struct alignas(64) TensorMap { char opaque[128]; };

DEVICE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// `BEFORE` and `AFTER` are the operands around the tensor map's, and the other inputs are numbered from %6.
#define TMA_OF_RANK(DIMENSIONS, COORDINATES, FORM, BEFORE, AFTER, ...)                                   \
  asm volatile("cp.async.bulk.tensor." DIMENSIONS FORM " " BEFORE "[%0, {" COORDINATES "}]" AFTER ";"    \
               ::"l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), __VA_ARGS__ : "memory")
#define TMA(...)                                                                \
  if constexpr (RANK == 2) TMA_OF_RANK("2d", "%1, %2", __VA_ARGS__);            \
  else if constexpr (RANK == 3) TMA_OF_RANK("3d", "%1, %2, %3", __VA_ARGS__);   \
  else if constexpr (RANK == 4) TMA_OF_RANK("4d", "%1, %2, %3, %4", __VA_ARGS__); \
  else TMA_OF_RANK("5d", "%1, %2, %3, %4, %5", __VA_ARGS__)

// Loads a box, with zeros where it is out of bounds. `full` counts the whole box's bytes.
template <int RANK> DEVICE void tma_load(u32 tile, const TensorMap& map, const int (&at)[5], Mbarrier full) {
  TMA(".shared::cluster.global.mbarrier::complete_tx::bytes", "[%6], ", ", [%7]", "r"(shared_address(tile)), "r"(full.address));
}
// The same, into each block of the cluster whose bit is set in `blocks`. Each block's own `full` counts the bytes.
template <int RANK> DEVICE void tma_multicast(u32 tile, const TensorMap& map, const int (&at)[5], Mbarrier full, u16 blocks) {
  TMA(".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster", "[%6], ", ", [%7], %8",
      "r"(shared_address(tile)), "r"(full.address), "h"(blocks));
}
// Stores the part of a box that is in bounds. Its writers must have run fence_proxy_async, and then a barrier.
template <int RANK> DEVICE void tma_store(const TensorMap& map, const int (&at)[5], u32 tile) {
  TMA(".global.shared::cta.bulk_group", "", ", [%6]", "r"(shared_address(tile)));
}
DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Waits until all but the newest PENDING of this thread's groups of stores have read their shared memory.
template <int PENDING> DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
