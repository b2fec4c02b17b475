// The state of an online softmax over some of the keys, and the merging of such states.
//
// A group of GROUP_THREADS threads takes the same keys. Each thread holds 2 * MMAS_M rows, in the
// accumulator layout.

DEVICE float infinity() { return __int_as_float(0x7f800000); }

constexpr float LN_2 = 0.6931471805599453f;
DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

// While every key so far is masked, subtracting -infinity would give NaN.
DEVICE float shift_for(float running_max) { return running_max == -infinity() ? 0 : running_max; }

// Each row is spread over four lanes.
DEVICE float row_maximum(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}
DEVICE float row_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

template <int MMAS_M, int WARP_COLUMNS, int GROUP_THREADS, int GROUPS> struct PartialSoftmax {
  using Fragment = Pack<float, 4>;
  static constexpr int ROWS = MMAS_M * 2, MMAS_N = WARP_COLUMNS / 8, FRAGMENTS = ROWS + MMAS_M * MMAS_N;

  // `total` and `results` are relative to exp(running_max). `if_nan` is the result of a row whose softmax is
  // NaN.
  Fragment results[MMAS_M][MMAS_N];
  float running_max[ROWS], total[ROWS], if_nan[ROWS];

  static DEVICE u32 key_group() { return GROUPS > 1 ? threadIdx.x / GROUP_THREADS : 0; }
  static DEVICE u32 thread_rank() { return GROUPS > 1 ? threadIdx.x % GROUP_THREADS : threadIdx.x; }

  DEVICE float& result(int row, int i) { return results[row / 2][i / 2][row % 2 * 2 + i % 2]; }

  DEVICE void clear() {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) running_max[row] = -infinity(), total[row] = 0, if_nan[row] = 0;
#pragma unroll
    for (int i = 0; i < MMAS_M * MMAS_N; ++i) results[i / MMAS_N][i % MMAS_N] = {};
  }

  DEVICE void scale_results(int row, float factor) {
#pragma unroll
    for (int i = 0; i < WARP_COLUMNS / 4; ++i) result(row, i) *= factor;
  }

  // Merges all groups' states into the first group's. It overwrites the tiles.
  DEVICE void merge_groups() {
    if constexpr (GROUPS > 1) {
      Fragment* slots = &shared_at<Fragment>(0);
      __syncthreads();
      if (key_group() > 0) save(slot(slots, key_group() - 1));
      __syncthreads();
      if (key_group() == 0)
#pragma unroll 1
        for (u32 other = 0; other < GROUPS - 1; ++other) merge<false>(slot(slots, other));
    }
  }

  // The split-KV fix-up. True in the last block, which has the merged state. That block reads even its own
  // partial back, so that the order of the sums does not depend on which block came last.
  DEVICE bool split_kv_fixup(bool has_a_query, float* partials, u32* counters) {
    Fragment* slots = reinterpret_cast<Fragment*>(partials);
    const u32 first = blockIdx.x * gridDim.y;
    if (key_group() == 0 && has_a_query) save(slot(slots, first + blockIdx.y));
    if (!is_last_block(counters + blockIdx.x, gridDim.y)) return false;
    clear();
    if (has_a_query)
#pragma unroll 1
      for (u32 split = key_group(); split < gridDim.y; split += GROUPS) merge<true>(slot(slots, first + split));
    merge_groups();
    return true;
  }

 private:
  // A group's fragments are interleaved, so that a warp's accesses are coalesced.
  static DEVICE Fragment* slot(Fragment* slots, u32 number) {
    return slots + number * FRAGMENTS * GROUP_THREADS + thread_rank();
  }

  DEVICE void save(Fragment* to) const {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) to[row * GROUP_THREADS] = {running_max[row], total[row], if_nan[row], 0};
#pragma unroll
    for (int i = 0; i < MMAS_M * MMAS_N; ++i) to[(ROWS + i) * GROUP_THREADS] = results[i / MMAS_N][i % MMAS_N];
  }

  // Merges in a state that `save` wrote. A NaN there stays NaN, even times zero.
  template <bool FROM_ANOTHER_BLOCK> DEVICE void merge(const Fragment* from) {
    const auto fragment = [&](int i) { return FROM_ANOTHER_BLOCK ? load_l2(from + i * GROUP_THREADS) : from[i * GROUP_THREADS]; };
    float own_scale[ROWS], other_scale[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const Fragment other = fragment(row);
      const float new_max = fmaxf(running_max[row], other[0]), shift = shift_for(new_max);
      own_scale[row] = fast_exp(running_max[row] - shift), other_scale[row] = fast_exp(other[0] - shift);
      running_max[row] = new_max;
      total[row] = fmaf(other[1], other_scale[row], total[row] * own_scale[row]);
      if_nan[row] += other[2];
    }
#pragma unroll
    for (int i = 0; i < MMAS_M * MMAS_N; ++i) {
      const Fragment other = fragment(ROWS + i);
      Fragment& own = results[i / MMAS_N][i % MMAS_N];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const int row = i / MMAS_N * 2 + k / 2;
        own[k] = fmaf(other[k], other_scale[row], own[k] * own_scale[row]);
      }
    }
  }
};
