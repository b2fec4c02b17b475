// A product of one to a few rows, whose time is that of reading the right operand once.
//
// That operand goes from global memory straight to registers. Four lanes share a column and each takes TERMS
// neighbouring terms of a slab; any order of the terms will do, as long as both operands have it. Tensor
// cores take the columns as their 16 rows. The warps of a block share out the depth, and so do the blocks
// that differ in blockIdx.y.
//
//   load_left(batch, row, slab, term, is_whole) gives LEFT_WIDTH terms, and load_right TERMS of a column.
//   Where the slab `is_whole` they need not test for the end of the depth.

template <Math MATH, class T, class RightT, class Results, int ROWS, int COLUMNS, int WARPS, int TERMS, int LEFT_WIDTH>
struct ThinMatmul {
  using Sum = SumOf<T>;
  static constexpr int THREADS = 32 * WARPS, ACROSS = COLUMNS / 8, SLAB = 4 * TERMS;
  // Slabs that a warp takes at once, for eight loads of each lane to be in flight.
  static constexpr int TOGETHER = ACROSS < 8 ? 8 / ACROSS : 1;
  static constexpr bool IS_EXACT = MATH == Math::Exact;
  using Sums = Choose<IS_EXACT, Pack<Sum, ROWS>[ACROSS], Pack<Sum, 4>[ACROSS / 2]>;

  // Each warp's sums lie behind the ResultTile, in rows that start in different banks.
  static DEVICE Sum& warp_sum(u32 warp, u32 row, u32 column) {
    return (&shared_at<Sum>(0))[Results::SIZE + (warp * ROWS + row) * (COLUMNS + 4) + column];
  }

  template <class LoadLeft, class LoadRight, class Finish>
  static DEVICE void run(Index rows, Index columns, Index depth, Sum* partials, u32* counters, LoadLeft load_left,
                         LoadRight load_right, Finish finish) {
    const Index tiles = ceil_quotient(columns, COLUMNS), batch = quotient(blockIdx.x, tiles);
    const Index column = (blockIdx.x - batch * tiles) * COLUMNS, warp = threadIdx.x / 32;
    const Index group = lane_id() / 4, term = lane_id() % 4 * TERMS;
    Sums sums = {};
    const auto take_slab = [&](Index slab, bool is_whole) __attribute__((always_inline)) {
      Pack<RightT, TERMS> rights[ACROSS];
#pragma unroll
      for (int j = 0; j < ACROSS; ++j)
        rights[j] = load_right(batch, at_most(column + j * 8 + group, columns - 1), slab, term, is_whole);
#pragma unroll
      for (int i = 0; i < (IS_EXACT ? ROWS : 1); ++i) {
        Pack<Pack<T, LEFT_WIDTH>, TERMS / LEFT_WIDTH> lefts;
#pragma unroll
        for (int k = 0; k < TERMS / LEFT_WIDTH; ++k)
          lefts[k] = load_left(batch, at_most(IS_EXACT ? i : group, rows - 1), slab, term + k * LEFT_WIDTH, is_whole);
        multiply(sums, i, reinterpreted<Pack<T, TERMS>>(lefts), rights);
      }
    };
    Index slab = (blockIdx.y * WARPS + warp) * TOGETHER;
#pragma unroll 1
    for (; slab + TOGETHER <= quotient(depth, SLAB); slab += gridDim.y * WARPS * TOGETHER)
#pragma unroll
      for (int i = 0; i < TOGETHER; ++i) take_slab(slab + i, true);
    if (modulo(depth, SLAB * TOGETHER) != 0)
#pragma unroll 1
      for (; slab * SLAB < depth; ++slab) take_slab(slab, false);

    share_sums(sums, warp, group);
    if (join(rows, partials, counters)) finish(Results{batch, 0, column, rows});
  }

  static DEVICE void multiply(Sums& sums, int row, const Pack<T, TERMS>& left, const Pack<RightT, TERMS> (&rights)[ACROSS]) {
    if constexpr (IS_EXACT) {
#pragma unroll
      for (int k = 0; k < TERMS; ++k)
#pragma unroll
        for (int j = 0; j < ACROSS; ++j) sums[j][row] = multiply_add(left[k], rights[j][k], sums[j][row]);
    } else {
      using Words = Pack<u32, sizeof(left) / 4>;
      const Words words = reinterpreted<Words>(left);
#pragma unroll
      for (int j = 0; j < ACROSS / 2; ++j) {
        const Words near = reinterpreted<Words>(rights[2 * j]), far = reinterpreted<Words>(rights[2 * j + 1]);
        Pack<Sum, 4> partial = {};
#pragma unroll
        for (int k = 0; k < sizeof(left) / 4; k += 2) {
          const u32 fragment[4] = {near[k], far[k], near[k + 1], far[k + 1]};
          mma<RightT, T>(PROMOTES<MATH, T> ? partial : sums[j], fragment, words[k], words[k + 1]);
        }
        if constexpr (PROMOTES<MATH, T>) promote(sums[j], partial);
      }
    }
  }

  static DEVICE void share_sums(const Sums& sums, u32 warp, u32 group) {
    if constexpr (IS_EXACT) {
#pragma unroll
      for (int i = 0; i < ACROSS * ROWS; ++i) {
        Sum sum = sums[i / ROWS][i % ROWS];
        sum = add(sum, __shfl_xor_sync(~0u, sum, 1));
        sum = add(sum, __shfl_xor_sync(~0u, sum, 2));
        if (lane_id() % 4 == 0) warp_sum(warp, i % ROWS, i / ROWS * 8 + group) = sum;
      }
    } else {
#pragma unroll
      for (int i = 0; i < ACROSS * 2; ++i)
        warp_sum(warp, lane_id() % 4 * 2 + i % 2, i / 2 * 8 + group) = sums[i / 4][i % 4];
    }
    __syncthreads();
  }

  // True in the one block that ends up with the whole sums, which it leaves in the ResultTile.
  static DEVICE bool join(Index rows, Sum* partials, u32* counters) {
    const u32 count = rows * COLUMNS;
    partials += blockIdx.x * gridDim.y * count;
    for (u32 place = threadIdx.x; place < count; place += THREADS) {
      Sum sum = warp_sum(0, place / COLUMNS, place % COLUMNS);
#pragma unroll
      for (int warp = 1; warp < WARPS; ++warp) sum = add(sum, warp_sum(warp, place / COLUMNS, place % COLUMNS));
      *(gridDim.y > 1 ? partials + blockIdx.y * count + place : Results::at(place / COLUMNS, place % COLUMNS)) = sum;
    }
    if (gridDim.y > 1) {
      if (!arrives_last(counters + blockIdx.x, gridDim.y)) return false;
      for (u32 place = threadIdx.x; place < count; place += THREADS) {
        Sum sum = 0;
#pragma unroll 8
        for (u32 split = 0; split < gridDim.y; ++split) sum = add(sum, load_fresh(partials + split * count + place));
        *Results::at(place / COLUMNS, place % COLUMNS) = sum;
      }
    }
    __syncthreads();
    return true;
  }
};
