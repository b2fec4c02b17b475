// The tiled product. Convolution is the same loop with another hook for the left operand.
//
// Each block computes ROWS x COLUMNS results, a slab of the depth at a time, with later slabs on their way
// from global memory. Blocks that differ in blockIdx.y share a tile's depth, and the last of them to finish
// adds their sums in order.
//
//   A Loop multiplies the tiles that the `left` and `right` loaders fill.
//   zeros corrects the sums of codes that have zero points.
//   finish(results) takes the block's ResultTile.

// Fills one operand's tiles, slab after slab, with every thread.
//   locate(batch, row or column, term) gives the parts of a piece's address that no slab changes.
//   copy(to, located, batch, row or column, slab, term) fills that piece.
template <class Tile, int THREADS, class Locate, class Copy> struct Loader {
  static constexpr u32 BOX_BYTES = 0;
  static constexpr bool KEEPS_PLACES = Tile::template UNROLLED<THREADS>;
  Locate locate;
  Copy copy;
  Index batch, first, count;
  decltype(locate(0, 0, 0)) places[KEEPS_PLACES ? Tile::template TURNS<THREADS> : 1];

  // Past a ragged edge the last piece is read again; those results are never stored.
  DEVICE Index clamped(Index place) const { return at_most(first + place, count - Tile::PIECE_EXTENT); }

  DEVICE void start(Index own_batch, Index first_line, Index lines) {
    batch = own_batch, first = first_line, count = lines;
    if constexpr (KEEPS_PLACES)
      Tile::template each_piece<THREADS>(0, [&](u32 turn, u32, Index place, Index term) {
        places[turn] = locate(batch, clamped(place), term);
#pragma unroll
        for (Index& part : places[turn].lanes) keep(part);
      });
  }

  // Hides how a value was made, or the compiler would make it again for every slab.
  static DEVICE void keep(int& x) { asm volatile("" : "+r"(x)); }
  static DEVICE void keep(i64& x) { asm volatile("" : "+l"(x)); }

  DEVICE void fill(u32 tile, Index slab) const {
    Tile::template each_piece<THREADS>(tile, [&](u32 turn, u32 to, Index place, Index term) {
      if constexpr (KEEPS_PLACES) copy(to, places[turn], batch, clamped(place), slab, term);
      else copy(to, locate(batch, clamped(place), term), batch, clamped(place), slab, term);
    });
  }
  DEVICE void request(u32, Index, u32) const {}
};

template <class Tile, int THREADS, class Locate, class Copy> DEVICE auto loader(Locate locate, Copy copy) {
  return Loader<Tile, THREADS, Locate, Copy>{locate, copy};
}

struct NoZeroPoints {
  template <class Fragments> DEVICE void include(const Fragments&) {}
  template <class Sums> DEVICE void correct(Sums&, Index, Index, Index, Index, Index) const {}
};

// The main loop in which each warp loads its own fragments, with STAGES - 1 slabs on their way.
// No slab has more than TERMS terms.
template <Math MATH, class Left, class Right, class Warp, int STAGES, int TERMS> struct WarpLoop {
  static constexpr u32 STAGE_BYTES = Left::BYTES + Right::BYTES;

  template <class Zeros, class LeftLoader, class RightLoader>
  static DEVICE void accumulate(typename Warp::Sums& sums, Zeros& zeros, u32 row, u32 column, Index first, Index end,
                                const LeftLoader& left, const RightLoader& right) {
    u32 reading = 0, writing = 0;
    const auto advance = [](u32& stage) { stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES; };
    const auto prefetch = [&](Index slab) {
      if (slab < end) left.fill(writing, slab), right.fill(writing + Left::BYTES, slab);
      commit_copies();
      advance(writing);
    };
#pragma unroll 1
    for (int ahead = 0; ahead < STAGES - 1; ++ahead) prefetch(first + ahead);

    if constexpr (MATH == Math::Exact) {
      for (Index slab = first; slab < end; ++slab, advance(reading)) {
        await_copies<STAGES - 2>();
        prefetch(slab + STAGES - 1);
        Warp::template multiply_exactly<2>(sums, reading, row, reading + Left::BYTES, column, TERMS);
      }
    } else if constexpr (PROMOTES<MATH, typename Warp::T>) {
      // The partial sums leave no registers for a second set of fragments.
#pragma unroll 1
      for (Index slab = first; slab < end; ++slab, advance(reading)) {
        await_copies<STAGES - 2>();
        typename Warp::Sums partial = {};
        Warp::multiply_steps(partial, reading, row, reading + Left::BYTES, column, 0, 1);
        prefetch(slab + STAGES - 1);
        Warp::multiply_steps(partial, reading, row, reading + Left::BYTES, column, 1, Left::STEPS);
        promote(sums, partial);
      }
    } else {
      // Each step's fragments are loaded during the step before it, across the barrier too.
      typename Warp::Fragments fragments[2];
      const auto load_step = [&](int step) { fragments[step % 2].load(reading, row, reading + Left::BYTES, column, step); };
      const auto multiply_step = [&](int step) {
        fragments[step % 2].multiply_into(sums);
        zeros.include(fragments[step % 2]);
      };
      await_copies<STAGES - 2>();
      load_step(0);
#pragma unroll 1
      for (Index slab = first;; ++slab) {
#pragma unroll
        for (int step = 0; step + 1 < Left::STEPS; ++step) {
          load_step(step + 1);
          multiply_step(step);
          if (step == 0) prefetch(slab + STAGES - 1);
        }
        if (slab + 1 >= end) break;
        await_copies<STAGES - 2>();
        advance(reading);
        load_step(0);
        multiply_step(Left::STEPS - 1);
      }
      multiply_step(Left::STEPS - 1);
    }

    // Infinities and NaN are rare, so this loop is short rather than fast.
    if constexpr (MATH == Math::Split)
      if (__syncthreads_or(!are_finite(sums))) {
        clear(sums);
#pragma unroll 1
        for (Index slab = first; slab < end; ++slab) {
          left.fill(0, slab), right.fill(Left::BYTES, slab);
          commit_copies();
          await_copies<0>();
          Warp::template multiply_exactly<1>(sums, 0, row, Left::BYTES, column, TERMS);
          __syncthreads();
        }
      }
  }
};

template <class Warp, class Loop, class Results, int ROWS, int COLUMNS, int WARPS_DOWN, int WARPS_ACROSS>
struct Matmul {
  static constexpr int THREADS = 32 * WARPS_DOWN * WARPS_ACROSS;
  using Sum = SumOf<typename Warp::T>;
  using Sums = typename Warp::Sums;

  static DEVICE u32 warp_row() { return threadIdx.x / 32 / WARPS_ACROSS * (ROWS / WARPS_DOWN); }
  static DEVICE u32 warp_column() { return threadIdx.x / 32 % WARPS_ACROSS * (COLUMNS / WARPS_ACROSS); }

  template <class LeftLoader, class RightLoader, class Zeros, class Finish>
  static DEVICE void run(Index rows, Index columns, Index slabs, Sum* partials, u32* counters, LeftLoader left,
                         RightLoader right, Zeros zeros, Finish finish) {
    // Blocks walk down bands of 8 tiles, so that those running together share operands in L2.
    const Index tiles_down = ceil_quotient(rows, ROWS), tiles_across = ceil_quotient(columns, COLUMNS);
    const Index batch = quotient(blockIdx.x, tiles_down * tiles_across);
    const Index tile = blockIdx.x - batch * tiles_down * tiles_across;
    const Index band = quotient(tile, 8 * tiles_across), in_band = tile - band * 8 * tiles_across;
    const Index band_height = at_most(tiles_down - band * 8, 8);
    // The shuffles show the compiler that a warp agrees on these, so they need no register of each lane's.
    const Index row = __shfl_sync(~0u, (band * 8 + modulo(in_band, band_height)) * ROWS, 0);
    const Index column = __shfl_sync(~0u, quotient(in_band, band_height) * COLUMNS, 0);

    const Index share = ceil_quotient(slabs, gridDim.y), first = blockIdx.y * share;
    left.start(batch, row, rows);
    right.start(batch, column, columns);
    Sums sums = {};
    Loop::accumulate(sums, zeros, warp_row(), warp_column(), first, at_most(first + share, slabs), left, right);
    zeros.correct(sums, batch, row + warp_row(), column + warp_column(), rows, columns);
    if (gridDim.y > 1 && !join_splits(sums, rows - row - warp_row() - lane_id() / 4, partials, counters)) return;
    share_sums(sums);
    finish(Results{batch, row, column, rows});
  }

  // True in the one block that ends up with the whole sums. `rows` are left from this lane's first on.
  static DEVICE bool join_splits(Sums& sums, Index rows, Sum* partials, u32* counters) {
    constexpr int PIECES = Warp::DOWN * Warp::ACROSS;
    auto* pieces = reinterpret_cast<Pack<Sum, 4>*>(partials) + blockIdx.x * gridDim.y * PIECES * THREADS + threadIdx.x;
#pragma unroll
    for (int i = 0; i < PIECES; ++i)
      if (i / Warp::ACROSS * 16 < rows) pieces[(blockIdx.y * PIECES + i) * THREADS] = sums[i / Warp::ACROSS][i % Warp::ACROSS];
    if (!arrives_last(counters + blockIdx.x, gridDim.y)) return false;
    clear(sums);
#pragma unroll(PIECES <= 8 ? 16 / PIECES : 1)
    for (u32 split = 0; split < gridDim.y; ++split)
#pragma unroll
      for (int i = 0; i < PIECES; ++i) {
        Pack<Sum, 4> piece = {};
        if (i / Warp::ACROSS * 16 < rows) piece = load_fresh(pieces + (split * PIECES + i) * THREADS);
        Pack<Sum, 4>& sum = sums[i / Warp::ACROSS][i % Warp::ACROSS];
#pragma unroll
        for (int k = 0; k < 4; ++k) sum[k] = add(sum[k], piece[k]);
      }
    return true;
  }

  static DEVICE void share_sums(const Sums& sums) {
    await_copies<0>();
#pragma unroll
    for (int i = 0; i < Warp::DOWN * 2; ++i)
#pragma unroll
      for (int j = 0; j < Warp::ACROSS; ++j)
        Results::put(warp_row() + i * 8 + lane_id() / 4, warp_column() + j * 8 + lane_id() % 4 * 2,
                     {sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]});
    __syncthreads();
  }
};
