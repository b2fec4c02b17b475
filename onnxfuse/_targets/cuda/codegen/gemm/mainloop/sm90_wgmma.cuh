// The wgmma mainloop of sm_90a. One k-tile's MMAs run while the next's are issued and later k-tiles load.

struct alignas(64) TensorMap { char opaque[128]; };

// Fills one operand's k-tiles by TMA. One thread issues each copy, and what is out of bounds is zero-filled.
// batch_coordinates(batch) gives the tensor map's coordinates after K and M or N.
template <class Tile, int RANK, class BatchCoordinates> struct TmaLoader {
  static constexpr u32 TMA_BYTES = Tile::BYTES;
  const TensorMap& map;
  BatchCoordinates batch_coordinates;
  Index first;
  Pack<int, 4> outer;

  DEVICE void start(Index batch, Index first_line, Index) { first = first_line, outer = batch_coordinates(batch); }
  DEVICE void fill(u32, Index) const {}

#define TMA(RANK, COORDINATES)                                                                          \
  asm volatile("cp.async.bulk.tensor." RANK ".shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, " \
               COORDINATES "], [%2];" ::"r"(shared_address(tile)), "l"(&map), "r"(mbarrier),            \
               "r"(k_tile * Tile::LENGTH), "r"(first), "r"(outer[0]), "r"(outer[1]), "r"(outer[2]) : "memory")
  DEVICE void issue_tma(u32 tile, Index k_tile, u32 mbarrier) const {
    if constexpr (RANK == 2) TMA("2d", "{%3, %4}");
    else if constexpr (RANK == 3) TMA("3d", "{%3, %4, %5}");
    else if constexpr (RANK == 4) TMA("4d", "{%3, %4, %5, %6}");
    else TMA("5d", "{%3, %4, %5, %6, %7}");
  }
};

template <class Tile, int RANK, class BatchCoordinates>
DEVICE auto tma_loader(const TensorMap& map, BatchCoordinates batch_coordinates) {
  return TmaLoader<Tile, RANK, BatchCoordinates>{map, batch_coordinates};
}

// Each stage has an mbarrier, from byte MBARRIERS on, whose phase completes when the stage's TMA copies
// have.
template <class Instruction, class TileA, class TileB, int STAGES, bool A_IN_REGISTERS, u32 MBARRIERS>
struct MainloopSm90 {
  static constexpr u32 STAGE_BYTES = TileA::BYTES + TileB::BYTES;

  static DEVICE u32 mbarrier(u32 stage) { return shared_address(MBARRIERS + 8 * stage); }

  // Unlike a test of threadIdx, this lets the compiler keep a copy's operands in uniform registers.
  static DEVICE bool is_elected() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
  }

  template <class Accumulators, class Zeros, class LoaderA, class LoaderB>
  static DEVICE void run(Accumulators& total_acc, Zeros&, u32 warp_row, u32, Index first, Index end,
                                const LoaderA& loader_a, const LoaderB& loader_b) {
    constexpr u32 TMA_BYTES = LoaderA::TMA_BYTES + LoaderB::TMA_BYTES;
    constexpr bool THREADS_COPY = TMA_BYTES < STAGE_BYTES;
    constexpr bool IS_PROMOTED = PROMOTES<Math::Byte, typename TileA::Element>;
    Accumulators partial = {};
    auto& acc = IS_PROMOTED ? partial[0] : total_acc[0];
    const bool is_first_warp = __shfl_sync(~0u, threadIdx.x / 32, 0) == 0;
    const auto prefetch = [&](u32 stage, Index k_tile) {
      const u32 tile = stage * STAGE_BYTES;
      if constexpr (TMA_BYTES > 0)
        if (is_first_warp && k_tile < end && is_elected()) {
          asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(mbarrier(stage)), "n"(TMA_BYTES) : "memory");
          loader_a.issue_tma(tile, k_tile, mbarrier(stage));
          loader_b.issue_tma(tile + TileA::BYTES, k_tile, mbarrier(stage));
        }
      if constexpr (THREADS_COPY) {
        if (k_tile < end) loader_a.fill(tile, k_tile), loader_b.fill(tile + TileA::BYTES, k_tile);
        cp_async_commit();
      }
    };
    if constexpr (TMA_BYTES > 0) {
      if (threadIdx.x < STAGES) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(mbarrier(threadIdx.x)) : "memory");
      fence_proxy_async();
      __syncthreads();
    }
#pragma unroll 1
    for (int ahead = 0; ahead < STAGES - 1; ++ahead) prefetch(ahead, first + ahead);
    if constexpr (THREADS_COPY) cp_async_wait<STAGES - 2, true>();

    const u32 row = warpgroup_row();
    u32 stage = 0, previous_stage = STAGES - 1, parity = 0;
    u32 fragments[2][2][4];
    // Once every warp is done with the previous k-tile, its stage is free.
    const auto refill = [&](Index k_tile) {
      if constexpr (THREADS_COPY) cp_async_wait<STAGES - 3, true>();
      else __syncthreads();
      prefetch(previous_stage, k_tile + STAGES - 1);
    };
#pragma unroll 1
    for (Index k_tile = first; k_tile < end; ++k_tile) {
      if constexpr (TMA_BYTES > 0)
        asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
                     ::"r"(mbarrier(stage)), "r"(parity) : "memory");
      const u32 tile = stage * STAGE_BYTES;
      const Descriptor<TileB> descriptor_b(tile + TileA::BYTES);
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
        const Descriptor<TileA> descriptor_a(tile, row);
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
