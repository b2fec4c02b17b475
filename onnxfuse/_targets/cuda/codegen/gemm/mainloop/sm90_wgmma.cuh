// The matmul's main loop on sm_90a. One slab's products run while the next are issued and a third is fetched.

struct alignas(64) TensorMap { char opaque[128]; };

// Fills one operand's tiles by TMA: one thread asks for each, and zeros come for all that is outside.
// corner(batch) gives the coordinates after the term and the row or column.
template <class Tile, int RANK, class Corner> struct BoxLoader {
  static constexpr u32 BOX_BYTES = Tile::BYTES;
  const TensorMap& map;
  Corner corner;
  Index first;
  Pack<int, 4> outer;

  DEVICE void start(Index batch, Index first_line, Index) { first = first_line, outer = corner(batch); }
  DEVICE void fill(u32, Index) const {}

#define TMA(RANK, COORDINATES)                                                                          \
  asm volatile("cp.async.bulk.tensor." RANK ".shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, " \
               COORDINATES "], [%2];" ::"r"(shared_address(tile)), "l"(&map), "r"(mbarrier),            \
               "r"(slab * Tile::LENGTH), "r"(first), "r"(outer[0]), "r"(outer[1]), "r"(outer[2]) : "memory")
  DEVICE void request(u32 tile, Index slab, u32 mbarrier) const {
    if constexpr (RANK == 2) TMA("2d", "{%3, %4}");
    else if constexpr (RANK == 3) TMA("3d", "{%3, %4, %5}");
    else if constexpr (RANK == 4) TMA("4d", "{%3, %4, %5, %6}");
    else TMA("5d", "{%3, %4, %5, %6, %7}");
  }
};

template <class Tile, int RANK, class Corner> DEVICE auto box_loader(const TensorMap& map, Corner corner) {
  return BoxLoader<Tile, RANK, Corner>{map, corner};
}

// Each stage has an mbarrier, from byte MBARRIERS on, whose phase ends when the stage's boxes have come.
template <class Instruction, class Left, class Right, int STAGES, bool LEFT_IN_REGISTERS, u32 MBARRIERS>
struct GroupLoop {
  static constexpr u32 STAGE_BYTES = Left::BYTES + Right::BYTES;

  static DEVICE u32 mbarrier(u32 stage) { return shared_address(MBARRIERS + 8 * stage); }

  // Unlike a test of the thread's number, this lets the compiler keep a copy's operands in uniform registers.
  static DEVICE bool is_elected() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
  }

  template <class Sums, class Zeros, class LeftLoader, class RightLoader>
  static DEVICE void accumulate(Sums& all_sums, Zeros&, u32 warp_row, u32, Index first, Index end,
                                const LeftLoader& left, const RightLoader& right) {
    constexpr u32 BOX_BYTES = LeftLoader::BOX_BYTES + RightLoader::BOX_BYTES;
    constexpr bool THREADS_COPY = BOX_BYTES < STAGE_BYTES;
    constexpr bool IS_PROMOTED = PROMOTES<Math::Codes, typename Left::Element>;
    Sums partial = {};
    auto& sums = IS_PROMOTED ? partial[0] : all_sums[0];
    const bool is_first_warp = __shfl_sync(~0u, threadIdx.x / 32, 0) == 0;
    const auto prefetch = [&](u32 stage, Index slab) {
      const u32 tile = stage * STAGE_BYTES;
      if constexpr (BOX_BYTES > 0)
        if (is_first_warp && slab < end && is_elected()) {
          asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(mbarrier(stage)), "n"(BOX_BYTES) : "memory");
          left.request(tile, slab, mbarrier(stage));
          right.request(tile + Left::BYTES, slab, mbarrier(stage));
        }
      if constexpr (THREADS_COPY) {
        if (slab < end) left.fill(tile, slab), right.fill(tile + Left::BYTES, slab);
        commit_copies();
      }
    };
    if constexpr (BOX_BYTES > 0) {
      if (threadIdx.x < STAGES) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(mbarrier(threadIdx.x)) : "memory");
      publish_tiles();
      __syncthreads();
    }
#pragma unroll 1
    for (int ahead = 0; ahead < STAGES - 1; ++ahead) prefetch(ahead, first + ahead);
    if constexpr (THREADS_COPY) await_copies<STAGES - 2, true>();

    const u32 row = group_row();
    u32 stage = 0, earlier = STAGES - 1, parity = 0;
    u32 fragments[2][2][4];
    // Once every warp is done with the slab before this one, its stage is free.
    const auto refill = [&](Index slab) {
      if constexpr (THREADS_COPY) await_copies<STAGES - 3, true>();
      else __syncthreads();
      prefetch(earlier, slab + STAGES - 1);
    };
#pragma unroll 1
    for (Index slab = first; slab < end; ++slab) {
      if constexpr (BOX_BYTES > 0)
        asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
                     ::"r"(mbarrier(stage)), "r"(parity) : "memory");
      const u32 tile = stage * STAGE_BYTES;
      const Descriptor<Right> rights(tile + Left::BYTES);
      if constexpr (LEFT_IN_REGISTERS) {
        // Half a slab at a time, so that no running product's fragments are overwritten.
#pragma unroll
        for (int half = 0; half < 2; ++half) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            Left::template load_fragment<true>(fragments[half][i], tile, warp_row, 0, half * 2 + i);
            Left::round_fragment(fragments[half][i]);
          }
          begin_products(sums);
#pragma unroll
          for (int i = 0; i < 2; ++i) Instruction::run(sums, fragments[half][i], rights.at(half * 2 + i), !IS_PROMOTED || half + i > 0);
          commit_products();
          await_products<1>(sums);
          if (half == 0) refill(slab);
        }
      } else {
        const Descriptor<Left> lefts(tile, row);
        begin_products(sums);
#pragma unroll
        for (int step = 0; step < Left::STEPS; ++step) Instruction::run(sums, lefts.at(step), rights.at(step), !IS_PROMOTED || step > 0);
        commit_products();
        await_products<1>(sums);
        refill(slab);
      }
      if constexpr (IS_PROMOTED) await_products<0>(sums), promote(all_sums, partial);
      earlier = stage;
      if (++stage == STAGES) stage = 0, parity ^= 1;
    }
    await_products<0>(sums);
  }
};
