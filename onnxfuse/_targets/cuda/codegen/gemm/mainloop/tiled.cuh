// The tiled GEMM around a mainloop: rasterization, split-K and the hand-over to the epilogue.
//
// Each block computes a TILE_M x TILE_N output tile. Blocks along blockIdx.y split K, and the last of them to
// finish adds their partials in a fixed order.
//
//   Mainloop::run multiplies the k-tiles that `loader_a` and `loader_b` fill.
//   zeros corrects the accumulators of a quantized GEMM for its zero points.
//   finish(output) is the epilogue, and takes the block's OutputTile.

template <class Warp, class Mainloop, class Output, int TILE_M, int TILE_N, int WARPS_M, int WARPS_N>
struct TiledGemm {
  static constexpr int THREADS = 32 * WARPS_M * WARPS_N;
  using Acc = AccumulatorOf<typename Warp::T>;
  using Accumulators = typename Warp::Accumulators;

  static DEVICE u32 warp_row() { return threadIdx.x / 32 / WARPS_N * (TILE_M / WARPS_M); }
  static DEVICE u32 warp_column() { return threadIdx.x / 32 % WARPS_N * (TILE_N / WARPS_N); }

  template <class LoaderA, class LoaderB, class Zeros, class Finish>
  static DEVICE void run(Index M, Index N, Index k_tiles, Acc* partials, u32* counters, LoaderA loader_a,
                         LoaderB loader_b, Zeros zeros, Finish finish) {
    // Grouped rasterization over 8 tiles of M, so that concurrent blocks share operands in L2.
    const Index tiles_m = ceil_quotient(M, TILE_M), tiles_n = ceil_quotient(N, TILE_N);
    const Index batch = quotient(blockIdx.x, tiles_m * tiles_n);
    const Index tile = blockIdx.x - batch * tiles_m * tiles_n;
    const Index group = quotient(tile, 8 * tiles_n), in_group = tile - group * 8 * tiles_n;
    const Index group_m = at_most(tiles_m - group * 8, 8);
    // The shuffles tell the compiler that these are warp-uniform, so they can live in uniform registers.
    const Index row = __shfl_sync(~0u, (group * 8 + modulo(in_group, group_m)) * TILE_M, 0);
    const Index column = __shfl_sync(~0u, quotient(in_group, group_m) * TILE_N, 0);

    const Index k_tiles_per_split = ceil_quotient(k_tiles, gridDim.y), first = blockIdx.y * k_tiles_per_split;
    loader_a.start(batch, row, M);
    loader_b.start(batch, column, N);
    Accumulators acc = {};
    Mainloop::run(acc, zeros, warp_row(), warp_column(), first, at_most(first + k_tiles_per_split, k_tiles), loader_a,
                  loader_b);
    zeros.correct(acc, batch, row + warp_row(), column + warp_column(), M, N);
    if (gridDim.y > 1 && !split_k_fixup(acc, M - row - warp_row() - lane_id() / 4, partials, counters)) return;
    store_to_shared(acc);
    finish(Output{batch, row, column, M});
  }

  // The split-K fix-up. True in the last block, which has the totals. `M` counts the rows from this lane's
  // first on.
  static DEVICE bool split_k_fixup(Accumulators& acc, Index M, Acc* partials, u32* counters) {
    constexpr int FRAGMENTS = Warp::MMAS_M * Warp::MMAS_N;
    auto* slots = reinterpret_cast<Pack<Acc, 4>*>(partials) + blockIdx.x * gridDim.y * FRAGMENTS * THREADS + threadIdx.x;
#pragma unroll
    for (int i = 0; i < FRAGMENTS; ++i)
      if (i / Warp::MMAS_N * 16 < M)
        slots[(blockIdx.y * FRAGMENTS + i) * THREADS] = acc[i / Warp::MMAS_N][i % Warp::MMAS_N];
    if (!is_last_block(counters + blockIdx.x, gridDim.y)) return false;
    clear(acc);
#pragma unroll(FRAGMENTS <= 8 ? 16 / FRAGMENTS : 1)
    for (u32 split = 0; split < gridDim.y; ++split)
#pragma unroll
      for (int i = 0; i < FRAGMENTS; ++i) {
        Pack<Acc, 4> partial = {};
        if (i / Warp::MMAS_N * 16 < M) partial = load_l2(slots + (split * FRAGMENTS + i) * THREADS);
        Pack<Acc, 4>& sum = acc[i / Warp::MMAS_N][i % Warp::MMAS_N];
#pragma unroll
        for (int k = 0; k < 4; ++k) sum[k] = add(sum[k], partial[k]);
      }
    return true;
  }

  static DEVICE void store_to_shared(const Accumulators& acc) {
    cp_async_wait<0>();
#pragma unroll
    for (int i = 0; i < Warp::MMAS_M * 2; ++i)
#pragma unroll
      for (int j = 0; j < Warp::MMAS_N; ++j)
        Output::put(warp_row() + i * 8 + lane_id() / 4, warp_column() + j * 8 + lane_id() % 4 * 2,
                    {acc[i / 2][j][i % 2 * 2], acc[i / 2][j][i % 2 * 2 + 1]});
    __syncthreads();
  }
};
