// A block's output tile. Accumulators are staged in shared memory, so that the epilogue's accesses are
// coalesced.

// The tile is row-major, or COLUMN_MAJOR.
template <class Acc, int TILE_M, int TILE_N, int THREADS, bool COLUMN_MAJOR> struct OutputTile {
  static constexpr int PITCH = COLUMN_MAJOR ? TILE_M + 4 : TILE_N + 8, SIZE = PITCH * (COLUMN_MAJOR ? TILE_N : TILE_M);
  // GEMMs that one epilogue combines are interleaved in runs of this many columns.
  static constexpr int RUN = 8;
  Index batch, row, column, M;

  static DEVICE Acc* at(u32 tile_row, u32 tile_column) {
    return &shared_at<Acc>(0) + (COLUMN_MAJOR ? tile_column * PITCH + tile_row : tile_row * PITCH + tile_column);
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
  // epilogue leaves in acc[0] goes back into the tile.
  template <int INTERLEAVE, int WIDTH, int UNROLL, bool WRITES_BACK, class Epilogue>
  DEVICE void for_each_vector(Index start, Index N, Epilogue epilogue) const {
    constexpr int PART_N = TILE_N / INTERLEAVE, PER_LINE = (COLUMN_MAJOR ? TILE_M : PART_N) / WIDTH,
        VECTORS = TILE_M * PART_N / WIDTH;
    const Index first = (column - start) / INTERLEAVE;
    const auto finish_vector = [&](u32 vector, bool is_inside) {
      const Index line = vector / PER_LINE, position = vector % PER_LINE * WIDTH;
      const Index tile_row = COLUMN_MAJOR ? position : line, tile_column = COLUMN_MAJOR ? line : position;
      if (!is_inside && (row + tile_row >= M || Unsigned(first + tile_column) >= Unsigned(N))) return;
      Pack<Acc, WIDTH> acc[INTERLEAVE];
#pragma unroll
      for (int gemm = 0; gemm < INTERLEAVE; ++gemm)
        acc[gemm] = load<WIDTH>(at<INTERLEAVE>(tile_row, tile_column, gemm));
      epilogue(batch, row + tile_row, first + tile_column, acc);
      if constexpr (WRITES_BACK) store(at<INTERLEAVE>(tile_row, tile_column, 0), acc[0]);
    };
    if (VECTORS % THREADS == 0 && row + TILE_M <= M && first >= 0 && first + PART_N <= N) {
      // With no bounds check between them, the loads of UNROLL vectors are in flight together.
#pragma unroll UNROLL
      for (u32 i = 0; i < VECTORS / THREADS; ++i) finish_vector(i * THREADS + threadIdx.x, true);
    } else if (first + PART_N > 0 && first < N) {
#pragma unroll 1
      for (u32 vector = threadIdx.x; vector < VECTORS; vector += THREADS) finish_vector(vector, false);
    }
  }
};
