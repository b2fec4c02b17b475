// A softmax and its weighted values over some of the keys, and how such parts are joined.
//
// A team of TEAM threads takes the same keys. Each thread holds 2 * DOWN rows, laid out as a warp's sums are.

DEVICE float infinity() { return __int_as_float(0x7f800000); }

constexpr float LN_2 = 0.6931471805599453f;
DEVICE float exponential(float x) { return power_of_two(x * LOG2_E); }

// While every key so far is hidden, subtracting -infinity would make NaN.
DEVICE float shift_for(float largest) { return largest == -infinity() ? 0 : largest; }

// The four lanes of a row share it.
DEVICE float row_maximum(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}
DEVICE float row_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

template <int DOWN, int COLUMNS, int TEAM, int TEAMS> struct PartialSoftmax {
  using Piece = Pack<float, 4>;
  static constexpr int ROWS = DOWN * 2, ACROSS = COLUMNS / 8, PIECES = ROWS + DOWN * ACROSS;

  // `total` and `results` are relative to exp(largest). `if_nan` is the result of a row whose softmax is NaN.
  Piece results[DOWN][ACROSS];
  float largest[ROWS], total[ROWS], if_nan[ROWS];

  static DEVICE u32 team() { return TEAMS > 1 ? threadIdx.x / TEAM : 0; }
  static DEVICE u32 member() { return TEAMS > 1 ? threadIdx.x % TEAM : threadIdx.x; }

  DEVICE float& result(int row, int i) { return results[row / 2][i / 2][row % 2 * 2 + i % 2]; }

  DEVICE void clear() {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) largest[row] = -infinity(), total[row] = 0, if_nan[row] = 0;
#pragma unroll
    for (int i = 0; i < DOWN * ACROSS; ++i) results[i / ACROSS][i % ACROSS] = {};
  }

  DEVICE void scale_results(int row, float factor) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; ++i) result(row, i) *= factor;
  }

  // Leaves in the first team what all the teams found. It overwrites the tiles.
  DEVICE void join_teams() {
    if constexpr (TEAMS > 1) {
      Piece* slots = &shared_at<Piece>(0);
      __syncthreads();
      if (team() > 0) save(slot(slots, team() - 1));
      __syncthreads();
      if (team() == 0)
#pragma unroll 1
        for (u32 other = 0; other < TEAMS - 1; ++other) absorb<false>(slot(slots, other));
    }
  }

  // True in the one block that ends up with all the keys. It reads even its own part back, so that the
  // order of the sums does not depend on which block came last.
  DEVICE bool join_splits(bool has_a_query, float* partials, u32* counters) {
    Piece* slots = reinterpret_cast<Piece*>(partials);
    const u32 first = blockIdx.x * gridDim.y;
    if (team() == 0 && has_a_query) save(slot(slots, first + blockIdx.y));
    if (!arrives_last(counters + blockIdx.x, gridDim.y)) return false;
    clear();
    if (has_a_query)
#pragma unroll 1
      for (u32 split = team(); split < gridDim.y; split += TEAMS) absorb<true>(slot(slots, first + split));
    join_teams();
    return true;
  }

 private:
  // A team's pieces are interleaved, so that each access of a warp is one stretch of memory.
  static DEVICE Piece* slot(Piece* slots, u32 number) { return slots + number * PIECES * TEAM + member(); }

  DEVICE void save(Piece* to) const {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) to[row * TEAM] = {largest[row], total[row], if_nan[row], 0};
#pragma unroll
    for (int i = 0; i < DOWN * ACROSS; ++i) to[(ROWS + i) * TEAM] = results[i / ACROSS][i % ACROSS];
  }

  // Takes in what `save` wrote for other keys. A NaN there stays NaN, even times zero.
  template <bool FROM_ANOTHER_BLOCK> DEVICE void absorb(const Piece* from) {
    const auto piece = [&](int i) { return FROM_ANOTHER_BLOCK ? load_fresh(from + i * TEAM) : from[i * TEAM]; };
    float ours[ROWS], theirs[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const Piece other = piece(row);
      const float top = fmaxf(largest[row], other[0]), shift = shift_for(top);
      ours[row] = exponential(largest[row] - shift), theirs[row] = exponential(other[0] - shift);
      largest[row] = top;
      total[row] = fmaf(other[1], theirs[row], total[row] * ours[row]);
      if_nan[row] += other[2];
    }
#pragma unroll
    for (int i = 0; i < DOWN * ACROSS; ++i) {
      const Piece other = piece(ROWS + i);
      Piece& own = results[i / ACROSS][i % ACROSS];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const int row = i / ACROSS * 2 + k / 2;
        own[k] = fmaf(other[k], theirs[row], own[k] * ours[row]);
      }
    }
  }
};
