// The multistage cp.async and mma.sync mainloop. A convolution is the same loop with an im2col loader for A.

// Fills one operand's k-tiles, using all threads.
//   locate(batch, row or column, k) gives the terms of a vector's address that are the same in every k-tile.
//   copy(to, located, batch, row or column, k_tile, k) copies that vector.
template <class Tile, int THREADS, class Locate, class Copy> struct Loader {
  static constexpr u32 TMA_BYTES = 0;
  static constexpr bool CACHES_OFFSETS = Tile::template UNROLLED<THREADS>;
  Locate locate;
  Copy copy;
  Index batch, first, count;
  decltype(locate(0, 0, 0)) offsets[CACHES_OFFSETS ? Tile::template ITERATIONS<THREADS> : 1];

  // Past the edge of M or N the last vector is read again. Those results are never stored.
  DEVICE Index clamped(Index position) const { return at_most(first + position, count - Tile::VECTOR_MN); }

  DEVICE void start(Index batch_index, Index first_line, Index lines) {
    batch = batch_index, first = first_line, count = lines;
    if constexpr (CACHES_OFFSETS)
      Tile::template for_each_vector<THREADS>(0, [&](u32 iteration, u32, Index position, Index k) {
        offsets[iteration] = locate(batch, clamped(position), k);
#pragma unroll
        for (Index& part : offsets[iteration].lanes) make_opaque(part);
      });
  }

  // Makes the value opaque, or the compiler would recompute it for every k-tile.
  static DEVICE void make_opaque(int& x) { asm volatile("" : "+r"(x)); }
  static DEVICE void make_opaque(i64& x) { asm volatile("" : "+l"(x)); }

  DEVICE void fill(u32 tile, Index k_tile) const {
    Tile::template for_each_vector<THREADS>(tile, [&](u32 iteration, u32 to, Index position, Index k) {
      if constexpr (CACHES_OFFSETS) copy(to, offsets[iteration], batch, clamped(position), k_tile, k);
      else copy(to, locate(batch, clamped(position), k), batch, clamped(position), k_tile, k);
    });
  }
  DEVICE void issue_tma(u32, Index, u32) const {}
};

template <class Tile, int THREADS, class Locate, class Copy> DEVICE auto loader(Locate locate, Copy copy) {
  return Loader<Tile, THREADS, Locate, Copy>{locate, copy};
}

struct NoZeroPoints {
  template <class Fragments> DEVICE void accumulate(const Fragments&) {}
  template <class Accumulators> DEVICE void correct(Accumulators&, Index, Index, Index, Index, Index) const {}
};

// Each warp loads its own fragments, with STAGES - 1 k-tiles in flight. A k-tile has at most USED_K elements
// that are not padding.
template <Math MATH, class TileA, class TileB, class Warp, int STAGES, int USED_K, bool PREFETCHES_B>
struct MainloopSm80 {
  static constexpr u32 STAGE_BYTES = TileA::BYTES + TileB::BYTES;

  template <class Zeros, class LoaderA, class LoaderB>
  static DEVICE void run(typename Warp::Accumulators& acc, Zeros& zeros, u32 row, u32 column, Index first, Index end,
                                const LoaderA& loader_a, const LoaderB& loader_b) {
    u32 read_stage = 0, write_stage = 0;
    const auto advance = [](u32& stage) { stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES; };
    const auto prefetch = [&](Index k_tile, bool has_b = false) {
      if (k_tile < end) {
        loader_a.fill(write_stage, k_tile);
        if (!has_b) loader_b.fill(write_stage + TileA::BYTES, k_tile);
      }
      cp_async_commit();
      advance(write_stage);
    };
    if constexpr (PREFETCHES_B)
#pragma unroll 1
      for (int ahead = 0; ahead < at_most(end - first, STAGES - 1); ++ahead)
        loader_b.fill(ahead * STAGE_BYTES + TileA::BYTES, first + ahead);
    grid_dependency_wait();
    launch_dependents();
#pragma unroll 1
    for (int ahead = 0; ahead < STAGES - 1; ++ahead) prefetch(first + ahead, PREFETCHES_B);

    if constexpr (MATH == Math::Simt) {
      for (Index k_tile = first; k_tile < end; ++k_tile, advance(read_stage)) {
        cp_async_wait<STAGES - 2>();
        prefetch(k_tile + STAGES - 1);
        Warp::template multiply_simt<2>(acc, read_stage, row, read_stage + TileA::BYTES, column, USED_K);
      }
    } else if constexpr (PROMOTES<MATH, typename Warp::T>) {
      // The partial accumulators leave no registers for double-buffered fragments.
#pragma unroll 1
      for (Index k_tile = first; k_tile < end; ++k_tile, advance(read_stage)) {
        cp_async_wait<STAGES - 2>();
        typename Warp::Accumulators partial = {};
        Warp::multiply_steps(partial, read_stage, row, read_stage + TileA::BYTES, column, 0, 1);
        prefetch(k_tile + STAGES - 1);
        Warp::multiply_steps(partial, read_stage, row, read_stage + TileA::BYTES, column, 1, TileA::STEPS);
        promote(acc, partial);
      }
    } else {
      // Fragments are double-buffered: each step's are loaded during the step before, across the barrier
      // too.
      typename Warp::Fragments fragments[2];
      const auto load_step = [&](int step) {
        fragments[step % 2].load(read_stage, row, read_stage + TileA::BYTES, column, step);
      };
      const auto multiply_step = [&](int step) {
        fragments[step % 2].multiply_into(acc);
        zeros.accumulate(fragments[step % 2]);
      };
      cp_async_wait<STAGES - 2>();
      load_step(0);
#pragma unroll 1
      for (Index k_tile = first;; ++k_tile) {
#pragma unroll
        for (int step = 0; step + 1 < TileA::STEPS; ++step) {
          load_step(step + 1);
          multiply_step(step);
          if (step == 0) prefetch(k_tile + STAGES - 1);
        }
        if (k_tile + 1 >= end) break;
        cp_async_wait<STAGES - 2>();
        advance(read_stage);
        load_step(0);
        multiply_step(TileA::STEPS - 1);
      }
      multiply_step(TileA::STEPS - 1);
    }

    // Infinities and NaN are rare, so this loop is short rather than fast.
    if constexpr (MATH == Math::SplitTf32)
      if (__syncthreads_or(!are_finite(acc))) {
        clear(acc);
#pragma unroll 1
        for (Index k_tile = first; k_tile < end; ++k_tile) {
          loader_a.fill(0, k_tile), loader_b.fill(TileA::BYTES, k_tile);
          cp_async_commit();
          cp_async_wait<0>();
          Warp::template multiply_simt<1>(acc, 0, row, TileA::BYTES, column, USED_K);
          __syncthreads();
        }
      }
  }
};
