// GEMV and small-M GEMM, whose time is that of reading B once.
//
// B goes from global memory straight to registers. Four lanes share a column, and each takes LANE_K adjacent
// elements of a k-tile. Any order of k will do, as long as A and B agree. Tensor cores compute the
// transpose, with B's columns as their 16 rows. K is split among a block's warps, and among the blocks along
// blockIdx.y.
//
//   load_a(batch, row, k_tile, k, is_full) gives A_WIDTH elements, and load_b LANE_K of a column.
//   Where the k-tile `is_full` they need no bounds check on K.
//   prefetch_b(batch, column, k_tile, k) brings a constant B's vector to L2, while the previous kernel runs.

template <Math MATH, class T, class ElementB, class Output, int TILE_M, int TILE_N, int WARPS, int LANE_K, int A_WIDTH>
struct Gemv {
  using Acc = AccumulatorOf<T>;
  static constexpr int THREADS = 32 * WARPS, MMAS_N = TILE_N / 8, TILE_K = 4 * LANE_K;
  // The k-tiles that a warp takes at once, to keep eight loads per lane in flight.
  static constexpr int UNROLL = MMAS_N < 8 ? 8 / MMAS_N : 1;
  static constexpr int PREFETCHED = 2;  // trips of the loop, which are 32 or 64 KiB for a block
  static constexpr bool IS_SIMT = MATH == Math::Simt;
  using Accumulators = Conditional<IS_SIMT, Pack<Acc, TILE_M>[MMAS_N], Pack<Acc, 4>[MMAS_N / 2]>;

  // The warps' partials lie after the OutputTile, in rows that start in different banks.
  static DEVICE Acc& warp_partial(u32 warp, u32 row, u32 column) {
    return (&shared_at<Acc>(0))[Output::SIZE + (warp * TILE_M + row) * (TILE_N + 4) + column];
  }

  template <class LoadA, class LoadB, class PrefetchB, class Finish>
  static DEVICE void run(Index M, Index N, Index K, Acc* partials, u32* counters, LoadA load_a,
                         LoadB load_b, PrefetchB prefetch_b, Finish finish) {
    const Index tiles = ceil_quotient(N, TILE_N), batch = quotient(blockIdx.x, tiles);
    const Index column = (blockIdx.x - batch * tiles) * TILE_N, warp = threadIdx.x / 32;
    const Index quad = lane_id() / 4, lane_k = lane_id() % 4 * LANE_K;
    Accumulators acc = {};
    const auto multiply_k_tile = [&](Index k_tile, bool is_full) __attribute__((always_inline)) {
      Pack<ElementB, LANE_K> b[MMAS_N];
#pragma unroll
      for (int j = 0; j < MMAS_N; ++j)
        b[j] = load_b(batch, at_most(column + j * 8 + quad, N - 1), k_tile, lane_k, is_full);
#pragma unroll
      for (int i = 0; i < (IS_SIMT ? TILE_M : 1); ++i) {
        Pack<Pack<T, A_WIDTH>, LANE_K / A_WIDTH> a_vectors;
#pragma unroll
        for (int k = 0; k < LANE_K / A_WIDTH; ++k)
          a_vectors[k] = load_a(batch, at_most(IS_SIMT ? i : quad, M - 1), k_tile, lane_k + k * A_WIDTH, is_full);
        multiply(acc, i, bit_cast<Pack<T, LANE_K>>(a_vectors), b);
      }
    };
    Index k_tile = (blockIdx.y * WARPS + warp) * UNROLL;
#pragma unroll
    for (int i = 0; i < PREFETCHED * UNROLL; ++i)
      if (const Index ahead = k_tile + i / UNROLL * gridDim.y * WARPS * UNROLL + i % UNROLL; ahead < quotient(K, TILE_K))
#pragma unroll
        for (int j = 0; j < MMAS_N; ++j) prefetch_b(batch, at_most(column + j * 8 + quad, N - 1), ahead, lane_k);
    grid_dependency_wait();
    launch_dependents();
#pragma unroll 1
    for (; k_tile + UNROLL <= quotient(K, TILE_K); k_tile += gridDim.y * WARPS * UNROLL)
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) multiply_k_tile(k_tile + i, true);
    if (modulo(K, TILE_K * UNROLL) != 0)
#pragma unroll 1
      for (; k_tile * TILE_K < K; ++k_tile) multiply_k_tile(k_tile, false);

    store_to_shared(acc, warp, quad);
    if (split_k_fixup(M, partials, counters)) finish(Output{batch, 0, column, M});
  }

  static DEVICE void multiply(Accumulators& acc, int row, const Pack<T, LANE_K>& a,
                              const Pack<ElementB, LANE_K> (&b)[MMAS_N]) {
    if constexpr (IS_SIMT) {
#pragma unroll
      for (int k = 0; k < LANE_K; ++k)
#pragma unroll
        for (int j = 0; j < MMAS_N; ++j) acc[j][row] = multiply_add(a[k], b[j][k], acc[j][row]);
    } else {
      using Words = Pack<u32, sizeof(a) / 4>;
      const Words words = bit_cast<Words>(a);
#pragma unroll
      for (int j = 0; j < MMAS_N / 2; ++j) {
        const Words low = bit_cast<Words>(b[2 * j]), high = bit_cast<Words>(b[2 * j + 1]);
        Pack<Acc, 4> partial = {};
#pragma unroll
        for (int k = 0; k < sizeof(a) / 4; k += 2) {
          const u32 fragment[4] = {low[k], high[k], low[k + 1], high[k + 1]};
          mma<ElementB, T>(PROMOTES<MATH, T> ? partial : acc[j], fragment, words[k], words[k + 1]);
        }
        if constexpr (PROMOTES<MATH, T>) promote(acc[j], partial);
      }
    }
  }

  static DEVICE void store_to_shared(const Accumulators& acc, u32 warp, u32 quad) {
    if constexpr (IS_SIMT) {
#pragma unroll
      for (int i = 0; i < MMAS_N * TILE_M; ++i) {
        Acc sum = acc[i / TILE_M][i % TILE_M];
        sum = add(sum, __shfl_xor_sync(~0u, sum, 1));
        sum = add(sum, __shfl_xor_sync(~0u, sum, 2));
        if (lane_id() % 4 == 0) warp_partial(warp, i % TILE_M, i / TILE_M * 8 + quad) = sum;
      }
    } else {
#pragma unroll
      for (int i = 0; i < MMAS_N * 2; ++i)
        warp_partial(warp, lane_id() % 4 * 2 + i % 2, i / 2 * 8 + quad) = acc[i / 4][i % 4];
    }
    __syncthreads();
  }

  // Sums over the warps, then does the split-K fix-up. True in the last block, whose OutputTile has the
  // totals.
  static DEVICE bool split_k_fixup(Index M, Acc* partials, u32* counters) {
    const u32 count = M * TILE_N;
    partials += blockIdx.x * gridDim.y * count;
    for (u32 element = threadIdx.x; element < count; element += THREADS) {
      Acc sum = warp_partial(0, element / TILE_N, element % TILE_N);
#pragma unroll
      for (int warp = 1; warp < WARPS; ++warp) sum = add(sum, warp_partial(warp, element / TILE_N, element % TILE_N));
      *(gridDim.y > 1 ? partials + blockIdx.y * count + element : Output::at(element / TILE_N, element % TILE_N)) = sum;
    }
    if (gridDim.y > 1) {
      if (!is_last_block(counters + blockIdx.x, gridDim.y)) return false;
      for (u32 element = threadIdx.x; element < count; element += THREADS) {
        Acc sum = 0;
#pragma unroll 8
        for (u32 split = 0; split < gridDim.y; ++split) sum = add(sum, load_l2(partials + split * count + element));
        *Output::at(element / TILE_N, element % TILE_N) = sum;
      }
    }
    __syncthreads();
    return true;
  }
};
