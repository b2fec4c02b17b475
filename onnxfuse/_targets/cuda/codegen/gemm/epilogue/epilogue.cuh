// A block's output tile. Accumulators are staged in shared memory, so that the epilogue's accesses are
// coalesced.

// The threads that share an output tile. In a warp-specialized kernel they are not the whole block, which then
// has a tile for each `index`.
struct BlockThreads {
  static DEVICE u32 index() { return 0; }
  static DEVICE u32 rank() { return threadIdx.x; }
  static DEVICE void sync() { __syncthreads(); }
  static DEVICE bool sync_or(bool x) { return __syncthreads_or(x); }
  static DEVICE bool is_last(u32* counter, u32 arrivals) { return is_last_block(counter, arrivals); }
};

// Runs an epilogue, and returns a functor for the global stores that it left undone, if any.
template <class Epilogue> DEVICE auto deferred_stores(Epilogue epilogue) {
  if constexpr (is_same<decltype(epilogue()), void>) return epilogue(), [] {};
  else return epilogue();
}

// Computes COUNT vectors, and only then stores them. Without __restrict__, no load moves above a store.
template <int COUNT, int STRIDE, class Compute> DEVICE void compute_then_store(u32 vector, const Compute& compute) {
  const auto stores = compute(vector);
  if constexpr (COUNT > 1) compute_then_store<COUNT - 1, STRIDE>(vector + STRIDE, compute);
  stores();
}

// The tile is row-major, or COLUMN_MAJOR.
template <class Acc, int TILE_M, int TILE_N, int THREADS, bool COLUMN_MAJOR, class Threads = BlockThreads>
struct OutputTile {
  using Owners = Threads;
  static constexpr int ROWS = TILE_M, COLUMNS = TILE_N;
  static constexpr int PITCH = COLUMN_MAJOR ? TILE_M + 4 : TILE_N + 8, SIZE = PITCH * (COLUMN_MAJOR ? TILE_N : TILE_M);
  // GEMMs that one epilogue combines are interleaved in runs of this many columns.
  static constexpr int RUN = 8;
  Index batch, row, column, M;

  static DEVICE Acc* at(u32 tile_row, u32 tile_column) {
    return &shared_at<Acc>(0) + Threads::index() * SIZE +
           (COLUMN_MAJOR ? tile_column * PITCH + tile_row : tile_row * PITCH + tile_column);
  }

  // The element at `tile_column` of one of INTERLEAVE interleaved GEMMs.
  template <int INTERLEAVE> static DEVICE Acc* at(u32 tile_row, u32 tile_column, int gemm) {
    return at(tile_row, INTERLEAVE == 1 ? tile_column : (tile_column / RUN * INTERLEAVE + gemm) * RUN + tile_column % RUN);
  }

  static DEVICE void put(u32 tile_row, u32 tile_column, const Pack<Acc, 2>& pair) {
    if constexpr (COLUMN_MAJOR) *at(tile_row, tile_column) = pair[0], *at(tile_row, tile_column + 1) = pair[1];
    else store(at(tile_row, tile_column), pair);
  }

  // Calls epilogue(batch, row, column, acc) for the part that starts at column `start` and has N columns in
  // each of its INTERLEAVE GEMMs. acc[gemm] is a vector of WIDTH results. With WRITES_BACK, what the
  // epilogue leaves in acc[0] goes back into the tile. It may return a functor that does its stores.
  template <int INTERLEAVE, int WIDTH, int UNROLL, bool WRITES_BACK, class Epilogue>
  DEVICE void for_each_vector(Index start, Index N, Epilogue epilogue) const {
    constexpr int PART_N = TILE_N / INTERLEAVE, PER_LINE = (COLUMN_MAJOR ? TILE_M : PART_N) / WIDTH,
        VECTORS = TILE_M * PART_N / WIDTH;
    const Index first = (column - start) / INTERLEAVE;
    const auto row_of = [](u32 vector) -> Index { return COLUMN_MAJOR ? vector % PER_LINE * WIDTH : vector / PER_LINE; };
    const auto column_of = [](u32 vector) -> Index { return COLUMN_MAJOR ? vector / PER_LINE : vector % PER_LINE * WIDTH; };
    const auto compute = [&](u32 vector) {
      const Index tile_row = row_of(vector), tile_column = column_of(vector);
      Pack<Acc, WIDTH> acc[INTERLEAVE];
#pragma unroll
      for (int gemm = 0; gemm < INTERLEAVE; ++gemm)
        acc[gemm] = load<WIDTH>(at<INTERLEAVE>(tile_row, tile_column, gemm));
      const auto stores = deferred_stores([&] { return epilogue(batch, row + tile_row, first + tile_column, acc); });
      if constexpr (WRITES_BACK) store(at<INTERLEAVE>(tile_row, tile_column, 0), acc[0]);
      return stores;
    };
    if (VECTORS % THREADS == 0 && row + TILE_M <= M && first >= 0 && first + PART_N <= N) {
      // With no bounds check between them, the loads of a batch of vectors are in flight together.
      constexpr int COUNT = (VECTORS + THREADS - 1) / THREADS;
      constexpr int BATCH = COUNT <= UNROLL ? COUNT : COUNT % UNROLL ? COUNT & -COUNT : UNROLL;
#pragma unroll 1
      for (u32 i = 0; i < COUNT; i += BATCH) compute_then_store<BATCH, THREADS>(i * THREADS + Threads::rank(), compute);
    } else if (first + PART_N > 0 && first < N) {
#pragma unroll 1
      for (u32 vector = Threads::rank(); vector < VECTORS; vector += THREADS)
        if (row + row_of(vector) < M && Unsigned(first + column_of(vector)) < Unsigned(N)) compute(vector)();
    }
  }
};
