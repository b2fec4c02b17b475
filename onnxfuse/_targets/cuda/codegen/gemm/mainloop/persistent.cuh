// The persistent, warp-specialized GEMM: each block loops over output tiles, with one producer warpgroup and two
// consumers. The producer loads the next tile's first stages during an epilogue.
//
// Cooperative consumers share each tile. Ping-pong consumers take alternate tiles and turns at the tensor cores, so
// that one's epilogue runs during the other's mainloop. The blocks of a cluster take tiles that are adjacent along M.
// Split-K, `zeros` and `finish` are as in tiled.cuh, but `finish` runs once for each subtile that an Output holds.
// `repair` is the FmaFallback of split operands. prefetch(batch, row, column) brings to L2 what the epilogue reads
// for 32 columns of a row, such as a residual.

// The named barriers. All but the first kind have one for each consumer.
enum : u32 { PRODUCER_BARRIER = 1, TURN_BARRIER = 2, OUTPUT_BARRIER = 4, TILE_BARRIER = 6 };

// One consumer, or with 256 THREADS both, in the place of BlockThreads.
template <int THREADS, u32 BARRIER = OUTPUT_BARRIER> struct Consumers {
  static DEVICE u32 index() { return THREADS == 128 && threadIdx.x >= 256; }
  static DEVICE u32 rank() { return threadIdx.x % THREADS; }
  static DEVICE void sync() { NamedBarrier<THREADS>{BARRIER + index()}.sync(); }
  // The vote tells the compiler that this is warp-uniform, or the mainloop would lose its uniform registers.
  static DEVICE bool sync_or(bool x) { return __any_sync(~0u, NamedBarrier<THREADS>{BARRIER + index()}.sync_or(x)); }
  static DEVICE bool is_last(u32* counter, u32 arrivals) {
    __threadfence();
    sync();
    bool is_last = false;
    if (rank() == 0) {
      is_last = atomicInc(counter, arrivals - 1) == arrivals - 1;
      __threadfence();
    }
    return sync_or(is_last);
  }
};

// Deals out tiles to the clusters in turn. The last tile of a cluster may lie past M.
template <int TILE_M, int TILE_N, int CLUSTER> struct TileScheduler {
  Index batches, M, N, index = blockIdx.x / CLUSTER;

  DEVICE bool is_valid(int ahead = 0) const {
    return index + ahead * Index(gridDim.x / CLUSTER) < batches * ceil_quotient(M, TILE_M * CLUSTER) * ceil_quotient(N, TILE_N);
  }
  DEVICE void advance(int tiles = 1) { index += tiles * Index(gridDim.x / CLUSTER); }
  DEVICE TileOrigin origin() const {
    // A wave of about 128 tiles reads least where it is square, which takes this many rows.
    constexpr int GROUP_ROWS = TILE_M * TILE_N > 128 * 128 ? 2048 : 1536;
    TileOrigin tile = rasterize<TILE_M * CLUSTER, TILE_N, GROUP_ROWS / (TILE_M * CLUSTER)>(index, M, N);
    if constexpr (CLUSTER > 1) tile.row += cluster_rank() * TILE_M;
    return tile;
  }
};

// Copies run number `index` of COUNT fragments. Registers cannot be indexed, so each run is tried.
template <class Fragment, int COUNT, int MMAS_M, int MMAS_N>
DEVICE void copy_fragments(Fragment (&to)[COUNT], const Fragment (&acc)[MMAS_M][MMAS_N], int index) {
#pragma unroll
  for (int run = 0; run < MMAS_M * MMAS_N / COUNT; ++run)
    if (run == 0 || run == index)
#pragma unroll
      for (int i = 0; i < COUNT; ++i) to[i] = acc[run * COUNT / MMAS_N][run * COUNT % MMAS_N + i];
}

struct NoRepair {
  template <class Accumulators> DEVICE void operator()(Accumulators&, TileOrigin, KRange, Index, Index) const {}
};

// Recomputes a warp's fragments that are not finite, with FMA instructions and straight from global memory, since
// the producer has moved on. Infinities and NaN are rare, so this is short rather than fast. The functors are a
// GEMV's, and give A_WIDTH and B_WIDTH elements along K.
template <int TILE_K, int A_WIDTH, int B_WIDTH, class LoadA, class LoadB> struct FmaFallback {
  LoadA load_a;
  LoadB load_b;

  template <int MMAS_N> DEVICE void operator()(Pack<float, 4> (&acc)[1][MMAS_N], TileOrigin warp, KRange k, Index M, Index N) const {
    if (__any_sync(~0u, !are_finite(acc)))
#pragma unroll 1
      for (int fragment = 0; fragment < MMAS_N; ++fragment) {
        Pack<float, 4> sums[1][1];
        copy_fragments(sums[0], acc, fragment);
        if (__all_sync(~0u, are_finite(sums))) continue;
        sums[0][0] = product(warp.batch, warp.row + lane_id() / 4, warp.column + fragment * 8 + lane_id() % 4 * 2, k, M, N);
#pragma unroll
        for (int j = 0; j < MMAS_N; ++j)
          if (j == fragment) acc[0][j] = sums[0][0];
      }
  }

  DEVICE Pack<float, 4> product(Index batch, Index row, Index column, KRange range, Index M, Index N) const {
    constexpr int WIDTH = A_WIDTH > B_WIDTH ? A_WIDTH : B_WIDTH;
    Pack<float, 4> sums = {};
#pragma unroll 1
    for (Index step = range.first * (TILE_K / WIDTH); step < range.end * (TILE_K / WIDTH); ++step) {
      const Index k_tile = quotient(step, TILE_K / WIDTH), k = modulo(step, TILE_K / WIDTH) * WIDTH;
      Pack<float, A_WIDTH> a[2][WIDTH / A_WIDTH];
      Pack<float, B_WIDTH> b[2][WIDTH / B_WIDTH];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (int j = 0; j < WIDTH / A_WIDTH; ++j) a[i][j] = load_a(batch, at_most(row + i * 8, M - 1), k_tile, k + j * A_WIDTH, false);
#pragma unroll
        for (int j = 0; j < WIDTH / B_WIDTH; ++j) b[i][j] = load_b(batch, at_most(column + i, N - 1), k_tile, k + j * B_WIDTH, false);
      }
#pragma unroll
      for (int j = 0; j < WIDTH; ++j)
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] = fmaf(a[i / 2][j / A_WIDTH][j % A_WIDTH], b[i % 2][j / B_WIDTH][j % B_WIDTH], sums[i]);
    }
    return sums;
  }
};

template <int TILE_K, int A_WIDTH, int B_WIDTH, class LoadA, class LoadB> DEVICE auto fma_fallback(LoadA load_a, LoadB load_b) {
  return FmaFallback<TILE_K, A_WIDTH, B_WIDTH, LoadA, LoadB>{load_a, load_b};
}

// TILE_THREADS hold a tile's accumulators: 256 if the consumers cooperate, and 128 for ping-pong.
template <class Warp, class Mainloop, class Output, int TILE_M, int TILE_N, int TILE_THREADS, bool UNROLLS_EPILOGUE>
struct PersistentGemm {
  static constexpr bool IS_PING_PONG = TILE_THREADS == 128;
  static constexpr int MMAS_M = TILE_M / (TILE_THREADS / 2), MMAS_N = TILE_N / 8;
  // The block is launched with 168 registers for each of its 384 threads.
  static constexpr int CONSUMER_REGISTERS = (3 * 168 - Mainloop::PRODUCER_REGISTERS) / 2;
  using Acc = AccumulatorOf<typename Warp::T>;
  using Accumulators = Pack<Acc, 4>[MMAS_M][MMAS_N];
  using Scheduler = TileScheduler<TILE_M, TILE_N, Mainloop::BLOCKS>;

  template <class LoaderA, class LoaderB, class Zeros, class Repair, class Prefetch, class Finish>
  static DEVICE void run(Index batches, Index M, Index N, Index k_tiles, Acc* partials, u32* counters, LoaderA loader_a,
                         LoaderB loader_b, Zeros zeros, Repair repair, Prefetch prefetch, Finish finish) {
    if (threadIdx.x == 0) prefetch_tensor_maps(loader_a, loader_b), Mainloop::init(TILE_THREADS / 32);
    if constexpr (Mainloop::BLOCKS > 1) cluster_sync();
    else __syncthreads();

    // Each role computes its own values, since ptxas may spill one that is live across setmaxnreg.
    const u32 warp = warp_index();
    if (warp < 4) {
      if constexpr (Mainloop::GIVES_UP_REGISTERS) decrease_registers<Mainloop::PRODUCER_REGISTERS>();
      Mainloop::produce(Scheduler{batches, M, N}, k_range(k_tiles), loader_a, loader_b);
    } else {
      if constexpr (Mainloop::GIVES_UP_REGISTERS) increase_registers<CONSUMER_REGISTERS>();
      Scheduler scheduler = {batches, M, N};
      const KRange k = k_range(k_tiles);
      grid_dependency_wait();
      const u32 consumer = warp / 4 - 1, row = IS_PING_PONG ? 0 : consumer * 64 * MMAS_M, warp_row = row + warp % 4 * 16;
      typename Mainloop::State state;
      const typename Mainloop::Reader reader(row);
      const auto skip_tile = [&] { scheduler.advance(), state.advance(k.end - k.first); };
      if (IS_PING_PONG && consumer == 1) skip_tile();
#pragma unroll 1
      for (bool has_turn = consumer == 0; scheduler.is_valid(); scheduler.advance(), has_turn = false) {
        const TileOrigin tile = scheduler.origin();
        const u32 number = scheduler.index;
        // The consumers are too few to hide the memory's latency in the epilogue.
#pragma unroll
        for (int i = 0; i < MMAS_M * TILE_N / 64; ++i)
          prefetch(tile.batch, at_most(tile.row + warp_row + i % MMAS_M * 64 + lane_id() % 16, M - 1),
                   at_most(tile.column + i / MMAS_M * 64 + lane_id() / 16 * 32, N - 1));
        // The turns also keep a consumer from waiting for a stage a whole lap early, which its parity would not show.
        if (IS_PING_PONG && !has_turn) NamedBarrier<256>{TURN_BARRIER + consumer}.sync();
        Accumulators acc;
        Mainloop::multiply(acc, state, reader, k.end - k.first, [&] {
          if (IS_PING_PONG && scheduler.is_valid(1)) NamedBarrier<256>{TURN_BARRIER + 1 - consumer}.arrive();
        });
        if constexpr (IS_PING_PONG) skip_tile();

        repair(acc, {tile.batch, tile.row + Index(warp_row), tile.column}, k, M, N);
#pragma unroll
        for (int i = 0; i < MMAS_M; ++i)
          zeros.correct(reinterpret_cast<typename Warp::Accumulators&>(acc[i]), tile.batch, tile.row + warp_row + i * 64,
                        tile.column, M, N);
        using Threads = Consumers<TILE_THREADS, TILE_BARRIER>;
        const Index rows = M - tile.row - warp_row - lane_id() / 4;
        if (gridDim.y == 1 || split_k_fixup<Threads, TILE_THREADS, 64>(acc, number, rows, partials, counters))
          finish_subtiles(acc, tile, warp_row, M, N, finish);
      }
      if constexpr (STORES_BY_TMA<Output>) tma_store_wait<0>();  // the shared memory must outlive the stores' reads
    }
  }

  template <class Finish>
  static DEVICE void finish_subtiles(const Accumulators& acc, TileOrigin tile, u32 warp_row, Index M, Index N, Finish finish) {
    constexpr int PER_ROW = TILE_N / Output::COLUMNS;
#pragma unroll(UNROLLS_EPILOGUE ? MMAS_M * PER_ROW : 1)
    for (int subtile = 0; subtile < MMAS_M * PER_ROW; ++subtile) {
      const Index row = tile.row + subtile / PER_ROW * 64 + warp_row / Output::ROWS * Output::ROWS;
      const Index column = tile.column + subtile % PER_ROW * Output::COLUMNS;
      if (row >= M || column >= N) continue;
      Pack<Acc, 4> fragments[Output::COLUMNS / 8];
      copy_fragments(fragments, acc, subtile);
      if constexpr (STORES_BY_TMA<Output>) {
        finish(Output{tile.batch, row, column, M, fragments});
      } else {
        Output::Owners::sync();  // the last subtile's readers are done
        stage_fragments<Output>(fragments, warp_row % Output::ROWS, 0);
        Output::Owners::sync();
        finish(Output{tile.batch, row, column, M});
      }
    }
  }
};
