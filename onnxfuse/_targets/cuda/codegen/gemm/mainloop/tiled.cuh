// The tiled GEMM around a mainloop: rasterization, split-K and the hand-over to the epilogue.
//
// Each block computes a TILE_M x TILE_N output tile. Blocks along blockIdx.y split K, and the last of them to
// finish adds their partials in a fixed order.
//
//   Mainloop::run multiplies the k-tiles that `loader_a` and `loader_b` fill. It waits for the previous kernel,
//   after its first loads of B if PREFETCHES_B, which says that B is constant.
//   zeros corrects the accumulators of a quantized GEMM for its zero points.
//   finish(output) is the epilogue, and takes the block's OutputTile.

struct TileOrigin { Index batch, row, column; };

// Grouped rasterization over GROUP tiles of M, so that concurrent blocks share operands in L2.
template <int TILE_M, int TILE_N, int GROUP> DEVICE TileOrigin rasterize(Index index, Index M, Index N) {
  const Index tiles_m = ceil_quotient(M, TILE_M), tiles_n = ceil_quotient(N, TILE_N);
  const Index batch = quotient(index, tiles_m * tiles_n), tile = index - batch * tiles_m * tiles_n;
  const Index group = quotient(tile, GROUP * tiles_n), in_group = tile - group * GROUP * tiles_n;
  const Index group_m = at_most(tiles_m - group * GROUP, GROUP);
  return {batch, (group * GROUP + modulo(in_group, group_m)) * TILE_M, quotient(in_group, group_m) * TILE_N};
}

// The k-tiles of this block's split.
struct KRange { Index first, end; };
DEVICE KRange k_range(Index k_tiles) {
  const Index per_split = ceil_quotient(k_tiles, gridDim.y), first = blockIdx.y * per_split;
  return {first, at_most(first + per_split, k_tiles)};
}

// The split-K fix-up of tile number `tile`. True in the last block, which has the totals. `M` counts the rows from
// this lane's first on, and its fragments are ROW_STEP rows apart.
template <class Threads, int THREADS, int ROW_STEP, class Acc, int MMAS_M, int MMAS_N>
DEVICE bool split_k_fixup(Pack<Acc, 4> (&acc)[MMAS_M][MMAS_N], u32 tile, Index M, Acc* partials, u32* counters) {
  constexpr int FRAGMENTS = MMAS_M * MMAS_N;
  auto* slots = reinterpret_cast<Pack<Acc, 4>*>(partials) + tile * gridDim.y * FRAGMENTS * THREADS + Threads::rank();
#pragma unroll
  for (int i = 0; i < FRAGMENTS; ++i)
    if (i / MMAS_N * ROW_STEP < M) slots[(blockIdx.y * FRAGMENTS + i) * THREADS] = acc[i / MMAS_N][i % MMAS_N];
  if (!Threads::is_last(counters + tile, gridDim.y)) return false;
  clear(acc);
#pragma unroll(FRAGMENTS <= 8 ? 16 / FRAGMENTS : 1)
  for (u32 split = 0; split < gridDim.y; ++split)
#pragma unroll
    for (int i = 0; i < FRAGMENTS; ++i) {
      Pack<Acc, 4> partial = {};
      if (i / MMAS_N * ROW_STEP < M) partial = load_l2(slots + (split * FRAGMENTS + i) * THREADS);
      Pack<Acc, 4>& sum = acc[i / MMAS_N][i % MMAS_N];
#pragma unroll
      for (int k = 0; k < 4; ++k) sum[k] = add(sum[k], partial[k]);
    }
  return true;
}

// Stages a warp's 16 rows of fragments, from (row, column) of the OutputTile on.
template <class Output, class Acc, int MMAS_N> DEVICE void stage_fragments(const Pack<Acc, 4> (&acc)[MMAS_N], u32 row, u32 column) {
#pragma unroll
  for (int i = 0; i < 2; ++i)
#pragma unroll
    for (int j = 0; j < MMAS_N; ++j)
      Output::put(row + i * 8 + lane_id() / 4, column + j * 8 + lane_id() % 4 * 2, {acc[j][i * 2], acc[j][i * 2 + 1]});
}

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
    const TileOrigin origin = rasterize<TILE_M, TILE_N, 8>(blockIdx.x, M, N);
    // The shuffles tell the compiler that these are warp-uniform, so they can live in uniform registers.
    const Index batch = origin.batch, row = __shfl_sync(~0u, origin.row, 0), column = __shfl_sync(~0u, origin.column, 0);
    const KRange k = k_range(k_tiles);
    loader_a.start(batch, row, M);
    loader_b.start(batch, column, N);
    Accumulators acc = {};
    Mainloop::run(acc, zeros, warp_row(), warp_column(), k.first, k.end, loader_a, loader_b);
    zeros.correct(acc, batch, row + warp_row(), column + warp_column(), M, N);
    const Index rows = M - row - warp_row() - lane_id() / 4;
    if (gridDim.y > 1 && !split_k_fixup<BlockThreads, THREADS, 16>(acc, blockIdx.x, rows, partials, counters)) return;
    cp_async_wait<0>();
#pragma unroll
    for (int i = 0; i < Warp::MMAS_M; ++i) stage_fragments<Output>(acc[i], warp_row() + i * 16, warp_column());
    __syncthreads();
    finish(Output{batch, row, column, M});
  }
};
