// The wgmma mainloop of sm_90a. One k-tile's MMAs run while the next's are issued and later k-tiles load.

// Each stage has an mbarrier, from byte MBARRIERS on, whose phase completes when the stage's TMA copies
// have.
template <class Instruction, class TileA, class TileB, int STAGES, bool A_IN_REGISTERS, u32 MBARRIERS, bool PREFETCHES_B>
struct MainloopSm90 {
  static constexpr u32 STAGE_BYTES = TileA::BYTES + TileB::BYTES;

  static DEVICE Mbarrier full(u32 stage) { return {shared_address(MBARRIERS + Mbarrier::BYTES * stage)}; }

  template <class Accumulators, class Zeros, class LoaderA, class LoaderB>
  static DEVICE void run(Accumulators& total_acc, Zeros&, u32 warp_row, u32, Index first, Index end,
                                const LoaderA& loader_a, const LoaderB& loader_b) {
    constexpr u32 TMA_BYTES = LoaderA::TMA_BYTES + LoaderB::TMA_BYTES;
    constexpr bool THREADS_COPY = TMA_BYTES < STAGE_BYTES;
    constexpr bool IS_PROMOTED = PROMOTES<Math::Byte, typename TileA::Element>;
    Accumulators partial = {};
    auto& acc = IS_PROMOTED ? partial[0] : total_acc[0];
    const bool is_first_warp = warp_index() == 0;
    // A stage's B comes first, with the count of all its bytes.
    const auto load = [&](u32 stage, Index k_tile, bool loads_a, bool loads_b) {
      const u32 tile = stage * STAGE_BYTES;
      if constexpr (TMA_BYTES > 0)
        if (is_first_warp && k_tile < end && elect_one()) {
          if (loads_b) full(stage).arrive_and_expect(TMA_BYTES), loader_b.issue_tma(tile + TileA::BYTES, k_tile, full(stage).address);
          if (loads_a) loader_a.issue_tma(tile, k_tile, full(stage).address);
        }
      if constexpr (THREADS_COPY) {
        if (loads_a && k_tile < end) loader_a.fill(tile, k_tile);
        if (loads_b && k_tile < end) loader_b.fill(tile + TileA::BYTES, k_tile);
        if (loads_a) cp_async_commit();
      }
    };
    if constexpr (TMA_BYTES > 0) {
      if (threadIdx.x == 0) prefetch_tensor_maps(loader_a, loader_b);
      if (threadIdx.x < STAGES) full(threadIdx.x).init(1);
      fence_proxy_async();
      __syncthreads();
    }
    if constexpr (PREFETCHES_B)
#pragma unroll 1
      for (int ahead = 0; ahead < STAGES - 1; ++ahead) load(ahead, first + ahead, false, true);
    grid_dependency_wait();
    launch_dependents();
#pragma unroll 1
    for (int ahead = 0; ahead < STAGES - 1; ++ahead) load(ahead, first + ahead, true, !PREFETCHES_B);
    if constexpr (THREADS_COPY) cp_async_wait<STAGES - 2, true>();

    const u32 row = warpgroup_row();
    u32 stage = 0, previous_stage = STAGES - 1, parity = 0;
    u32 fragments[2][2][4];
    // Once every warp is done with the previous k-tile, its stage is free.
    const auto refill = [&](Index k_tile) {
      if constexpr (THREADS_COPY) cp_async_wait<STAGES - 3, true>();
      else __syncthreads();
      load(previous_stage, k_tile + STAGES - 1, true, true);
    };
#pragma unroll 1
    for (Index k_tile = first; k_tile < end; ++k_tile) {
      if constexpr (TMA_BYTES > 0) full(stage).wait(parity);
      const u32 tile = stage * STAGE_BYTES;
      const Descriptor<TileB, false> descriptor_b(tile + TileA::BYTES);
      if constexpr (A_IN_REGISTERS) {
        // Half a k-tile at a time, so that the fragments of a wgmma in flight are not overwritten.
#pragma unroll
        for (int half = 0; half < 2; ++half) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            TileA::template load_fragment<true>(fragments[half][i], tile, warp_row, 0, half * 2 + i);
            TileA::round_fragment(fragments[half][i]);
          }
          wgmma_fence(acc);
#pragma unroll
          for (int i = 0; i < 2; ++i)
            Instruction::run(acc, fragments[half][i], descriptor_b.at(half * 2 + i), !IS_PROMOTED || half + i > 0);
          wgmma_commit();
          wgmma_wait<1>(acc);
          if (half == 0) refill(k_tile);
        }
      } else {
        const Descriptor<TileA, false> descriptor_a(tile, row);
        wgmma_fence(acc);
#pragma unroll
        for (int step = 0; step < TileA::STEPS; ++step)
          Instruction::run(acc, descriptor_a.at(step), descriptor_b.at(step), !IS_PROMOTED || step > 0);
        wgmma_commit();
        wgmma_wait<1>(acc);
        refill(k_tile);
      }
      if constexpr (IS_PROMOTED) wgmma_wait<0>(acc), promote(total_acc, partial);
      previous_stage = stage;
      if (++stage == STAGES) stage = 0, parity ^= 1;
    }
    wgmma_wait<0>(acc);
  }
};
