// The warp-specialized mainloop of sm_90a: a producer warpgroup fills a ring of stages, and consumer warpgroups
// multiply them with wgmma. The stages start at byte OFFSET, and their mbarriers follow.
//
// Where TMA loads both operands, one thread produces. In a cluster, each block then loads one slice of B, which is
// what TileB describes, and multicasts it. Otherwise the producer's threads copy what TMA cannot, and commit each
// stage LAG stages later.
//
// With Math::SplitTf32, as in warp_mma.cuh, consumers split A in registers. wgmma takes B only from shared memory, so
// the producer's threads split it there: they round it in place, and write its corrections as a third tile, which
// the bfloat16 instruction `Corrections` multiplies.
template <Math MATH, class Instruction, class Corrections, class TileA, class TileB, u32 TMA_BYTES, int STAGES,
          int CLUSTER, bool A_IN_REGISTERS, bool HAS_PROLOGUE, u32 OFFSET, bool PREFETCHES_B>
struct SpecializedMainloop {
  static constexpr bool SPLITS = MATH == Math::SplitTf32, IS_PROMOTED = PROMOTES<MATH, typename TileA::Element>;
  static constexpr bool THREADS_COPY = TMA_BYTES < TileA::BYTES + TileB::BYTES * CLUSTER;
  static constexpr bool THREADS_PRODUCE = THREADS_COPY || SPLITS;
  static constexpr u32 STAGE_BYTES = TileA::BYTES + TileB::BYTES * CLUSTER * (SPLITS ? 2 : 1);
  // A prologue may need any number of registers, and ptxas 13.5 can crash where setmaxnreg leaves it too few.
  static constexpr bool GIVES_UP_REGISTERS = !HAS_PROLOGUE;
  static constexpr int BLOCKS = CLUSTER, PRODUCER_REGISTERS = THREADS_COPY ? 104 : SPLITS ? 56 : 40;
  // A consumer releases a stage only once it has the next, so a longer lag than STAGES - 2 would deadlock.
  static constexpr int LAG = STAGES / 2;
  static_assert(LAG <= STAGES - 2 && (CLUSTER == 1 || !THREADS_PRODUCE));
  using State = PipelineState<STAGES>;

  static DEVICE u32 tile_a(u32 stage) { return OFFSET + stage * STAGE_BYTES; }
  static DEVICE u32 tile_b(u32 stage) { return tile_a(stage) + TileA::BYTES; }
  static DEVICE Pipeline<STAGES> pipeline() { return {tile_a(STAGES)}; }
  // What counts a stage's TMA bytes. A stage that is yet to be split is not full.
  static DEVICE Mbarrier loaded(u32 stage) {
    if constexpr (!SPLITS) return pipeline().full(stage);
    return {shared_address(tile_a(STAGES) + Pipeline<STAGES>::BYTES + stage * Mbarrier::BYTES)};
  }

  // By one thread. Each of the `consumer_warps` that read a stage releases it, in every block of the cluster.
  static DEVICE void init(u32 consumer_warps) {
    pipeline().init((THREADS_PRODUCE ? 128 : 0) + (TMA_BYTES > 0 && !SPLITS), consumer_warps * CLUSTER);
    if constexpr (SPLITS)
#pragma unroll
      for (u32 stage = 0; stage < STAGES; ++stage) loaded(stage).init(1);
    fence_mbarrier_init();
  }

  // ---- The producer

  template <class Scheduler, class LoaderA, class LoaderB>
  static DEVICE void produce(Scheduler scheduler, KRange k, LoaderA& loader_a, LoaderB& loader_b) {
    const bool is_first_warp = warp_index() == 0;
    if constexpr (!THREADS_PRODUCE)
      if (!is_first_warp || !elect_one()) return;
    const auto issues_tma = [&] { return TMA_BYTES > 0 && (!THREADS_PRODUCE || (is_first_warp && elect_one())); };
    const u32 rank = CLUSTER > 1 ? cluster_rank() : 0;
    const auto start_b = [&](TileOrigin tile) {
      loader_b.start(tile.batch, tile.column + rank * TileB::LINES, scheduler.N);
    };
    // A stage's B comes first, with the count of all its bytes.
    const auto load_b = [&](u32 stage, Index k_tile) {
      if (issues_tma()) {
        loaded(stage).arrive_and_expect(TMA_BYTES);
        if constexpr (CLUSTER == 1) loader_b.issue_tma(tile_b(stage), k_tile, loaded(stage).address);
        else loader_b.issue_multicast(tile_b(stage) + rank * TileB::BYTES, k_tile, loaded(stage).address, (1 << CLUSTER) - 1);
      }
      loader_b.fill(tile_b(stage), k_tile);
    };

    Index prefetched = 0;
    if constexpr (PREFETCHES_B) {
      start_b(scheduler.origin());
#pragma unroll 1
      for (; prefetched < at_most(k.end - k.first, STAGES); ++prefetched) load_b(prefetched, k.first + prefetched);
    }
    grid_dependency_wait();
    launch_dependents();

    State state, oldest;
    int uncommitted = 0;
#pragma unroll 1
    for (; scheduler.is_valid(); scheduler.advance(), prefetched = 0) {
      const TileOrigin tile = scheduler.origin();
      loader_a.start(tile.batch, tile.row, scheduler.M);
      start_b(tile);
#pragma unroll 1
      for (Index k_tile = k.first; k_tile < k.end; ++k_tile, state.advance()) {
        if (!PREFETCHES_B || k_tile >= k.first + prefetched) pipeline().producer_acquire(state), load_b(state.stage, k_tile);
        if (issues_tma()) loader_a.issue_tma(tile_a(state.stage), k_tile, loaded(state.stage).address);
        loader_a.fill(tile_a(state.stage), k_tile);
        if constexpr (THREADS_COPY) cp_async_commit();
        if constexpr (THREADS_PRODUCE) {
          if (uncommitted == LAG) commit<LAG, LoaderB>(oldest);
          else ++uncommitted;
        }
      }
    }
    if constexpr (THREADS_PRODUCE)
#pragma unroll 1
      for (; uncommitted > 0; --uncommitted) commit<0, LoaderB>(oldest);
    // The block must outlive the other blocks' last arrivals at its mbarriers.
    if constexpr (CLUSTER > 1)
#pragma unroll 1
      for (int i = 0; i < STAGES; ++i, state.advance()) pipeline().producer_acquire(state);
  }

  // Hands a stage to the consumers, while this thread's copies to PENDING later ones may still run.
  template <int PENDING, class LoaderB> static DEVICE void commit(State& state) {
    if constexpr (THREADS_COPY) asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
    if constexpr (SPLITS) {
      if constexpr (TMA_BYTES > 0) loaded(state.stage).wait(state.parity);
      if constexpr (LoaderB::TMA_BYTES == 0) NamedBarrier<128>{PRODUCER_BARRIER}.sync();
      split_b(tile_b(state.stage));
    }
    fence_proxy_async();
    pipeline().full(state.stage).arrive();
    state.advance();
  }

  // An element's corrections take 4 bytes too, so both tiles have the same swizzle, and any order will do.
  static DEVICE void split_b(u32 tile) {
    constexpr int VECTORS = TileB::BYTES / 16 / 128;
    using Words = Pack<u32, 4>;
    Words* const vectors = &shared_at<Words>(tile) + threadIdx.x;
    Words whole[VECTORS];
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) whole[i] = vectors[i * 128];
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      OperandFragment<MATH, false> b = {{whole[i][0], whole[i][1], whole[i][2], whole[i][3]}};
      b.split();
      vectors[i * 128] = {b.words[0], b.words[1], b.words[2], b.words[3]};
      vectors[(VECTORS + i) * 128] = {b.corrections[0], b.corrections[1], b.corrections[2], b.corrections[3]};
    }
  }

  // ---- A consumer

  // The first stage's addresses, for the warpgroup's rows from `row` on. They pass through shuffles, or ptxas would
  // save their registers by computing them again for each k-tile.
  struct Reader {
    u32 row, a, b, full, empty;  // `empty` is 0 in the lanes that do not release, and lane i releases in block i

    DEVICE Reader(u32 first_row) : row(first_row) {
      a = __shfl_sync(~0u, Descriptor<TileA>(tile_a(0), row).start, 0);
      b = __shfl_sync(~0u, Descriptor<TileB>(tile_b(0)).start, 0);
      full = __shfl_sync(~0u, pipeline().full(0).address, 0);
      const Mbarrier released = CLUSTER > 1 ? pipeline().empty(0).in_block(lane_id() % CLUSTER) : pipeline().empty(0);
      empty = __shfl_sync(~0u, lane_id() < CLUSTER ? released.address : 0, lane_id());
    }

    // Of the tile that is `bytes` after the one whose descriptor starts at `first`.
    template <class Tile> static DEVICE auto descriptor(u32 first, u32 stage, u32 bytes = 0) {
      Descriptor<Tile, false> result(0);
      result.start = first + stage * (STAGE_BYTES / 16) + bytes / 16;
      return result;
    }

    DEVICE void wait(State state) const { Mbarrier{full + state.stage * Mbarrier::BYTES}.wait(state.parity); }

    DEVICE void release(u32 stage) const {
      if constexpr (A_IN_REGISTERS) __syncwarp();
      const Mbarrier released = {empty + stage * Mbarrier::BYTES};
      if (empty) CLUSTER > 1 ? released.arrive_remotely() : released.arrive();
    }
  };

  // Sets acc[i] to the product of the next `k_tiles` stages, for the warpgroup's 64 rows from `reader.row + 64 i` on.
  // Calls `issued` once the last wgmma has been issued.
  template <class Acc, int MMAS_M, int MMAS_N, class Issued>
  static DEVICE void multiply(Pack<Acc, 4> (&acc)[MMAS_M][MMAS_N], State& state, Reader reader, Index k_tiles, Issued issued) {
    if constexpr (IS_PROMOTED || A_IN_REGISTERS) {
      // Each k-tile needs the registers of the one before. The other consumer's wgmma fills the gap.
      clear(acc);
      Pack<Acc, 4> partial[MMAS_M][MMAS_N];
#pragma unroll 1
      for (Index left = k_tiles; left > 0; --left, state.advance()) {
        auto& target = IS_PROMOTED ? partial : acc;
        issue(target, state, reader, !IS_PROMOTED);
        wait_for_all(target);
        reader.release(state.stage);
        if constexpr (IS_PROMOTED) promote(acc, partial);
      }
      issued();
    } else {
      issue(acc, state, reader, false);
#pragma unroll 1
      for (Index left = k_tiles - 1; left > 0; --left) {
        const u32 previous = state.stage;
        state.advance();
        issue(acc, state, reader, true);
        wgmma_wait<1>(acc[0]);
        reader.release(previous);
      }
      issued();
      wait_for_all(acc);
      reader.release(state.stage);
      state.advance();
    }
  }

  template <class Acc, int MMAS_M, int MMAS_N> static DEVICE void wait_for_all(Pack<Acc, 4> (&acc)[MMAS_M][MMAS_N]) {
    wgmma_wait<0>(acc[0]);
#pragma unroll
    for (int i = 1; i < MMAS_M; ++i) fence_operands(acc[i]);
  }

  // Waits for a stage, and issues its wgmma as one group.
  template <class Acc, int MMAS_M, int MMAS_N>
  static DEVICE void issue(Pack<Acc, 4> (&acc)[MMAS_M][MMAS_N], State state, Reader reader, bool accumulates) {
    constexpr int STEPS = TileA::STEPS;
    reader.wait(state);
    const auto b = Reader::template descriptor<TileB>(reader.b, state.stage);
    if constexpr (A_IN_REGISTERS) {
      static_assert(MMAS_M == 1);
      OperandFragment<MATH, true> a[STEPS];
#pragma unroll
      for (int step = 0; step < STEPS; ++step)
        a[step].template load<TileA>(tile_a(state.stage), reader.row + threadIdx.x / 32 % 4 * 16, 0, step);
#pragma unroll
      for (int step = 0; step < STEPS; ++step) a[step].template prepare<TileA>();
      wgmma_fence(acc[0]);
      if constexpr (SPLITS) {
        // The corrections go first, so that their sums are truncated while they are still small.
        const auto corrections = Reader::template descriptor<TileB>(reader.b, state.stage, TileB::BYTES);
#pragma unroll
        for (int step = 0; step < STEPS; ++step)
          Corrections::run(acc[0], a[step].corrections, corrections.at(step), accumulates || step > 0);
      }
#pragma unroll
      for (int step = 0; step < STEPS; ++step)
        Instruction::run(acc[0], a[step].words, b.at(step), SPLITS || accumulates || step > 0);
    } else {
#pragma unroll
      for (int i = 1; i < MMAS_M; ++i) fence_operands(acc[i]);
      wgmma_fence(acc[0]);
#pragma unroll
      for (int step = 0; step < STEPS; ++step)
#pragma unroll
        for (int i = 0; i < MMAS_M; ++i) {
          const auto a = Reader::template descriptor<TileA>(reader.a, state.stage, TileA::offset(i * 64, 0, 0));
          Instruction::run(acc[i], a.at(step), b.at(step), accumulates || step > 0);
        }
    }
    wgmma_commit();
  }
};
