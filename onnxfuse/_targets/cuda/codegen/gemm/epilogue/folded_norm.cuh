// The start of the epilogue in a GEMM whose A is the input of a norm, times its gain. It finishes each row's
// statistics, and the epilogue proper then applies the row's factors to the accumulators.
//
//   reduce_row(row) gives the row's state, and is called by all the threads of a Group.
//   load_inputs(row, k) loads what normalize(row, k, inputs, state) needs for 4 elements of the norm's result.
//   store_y(row, k, values) stores those.
//   load_pivot(row, chunk) gives what was subtracted from a chunk of A before the gain.
//   load_chunk_sums(chunk, column) gives that chunk's part of gain B, for 4 columns.
//   load_b(batch, column, chunk, k, is_full) gives up to 4 elements of a column of B.

// It lies in the padding after a row of the OutputTile, which must be row-major.
struct alignas(16) RowState {
  float factors[3];  // the scale, the shift and the weight of the bias
  u32 has_pivots;
  float statistics[3];
  u32 is_in_range;
};

template <class Output, int THREADS, int K, int CHUNK> struct FoldedNorm {
  static constexpr int TILE_M = Output::ROWS, TILE_N = Output::COLUMNS;
  static_assert((Output::PITCH - TILE_N) * sizeof(float) == sizeof(RowState) && THREADS >= TILE_M);
  using Vector = Pack<float, 4>;
  using Threads = typename Output::Owners;

  static DEVICE RowState& state_of(Index row) {
    return *reinterpret_cast<RowState*>(Output::at(Unsigned(row) % TILE_M, TILE_N));
  }

  // Writes each row's state, and this tile's SHARE of the norm's result, which may be none. True in all
  // threads if some row needs `correct_rows`.
  template <class Group, int SHARE, class ReduceRow, class LoadInputs, class Normalize, class Store>
  static DEVICE bool reduce_rows(const Output& output, ReduceRow reduce_row, LoadInputs load_inputs, Normalize normalize,
                                 Store store_y) {
    constexpr int STEP = 4 * (THREADS / TILE_M < 32 ? THREADS / TILE_M : 32), ITEMS = (SHARE + STEP - 1) / STEP;
    constexpr int PREFETCHED = ITEMS < 4 ? ITEMS : 4;
    // An idle group repeats the last row, so that all lanes meet the shuffles.
    const Index end_row = at_most(output.row + TILE_M, output.M), row = at_most(output.row + Group::row(), end_row - 1);
    const bool is_active = output.row + Group::row() < end_row;
    const Index share = quotient(output.column, TILE_N) * SHARE, first = share + Group::thread_rank() * 4;
    const Index end = is_active ? at_most(share + SHARE, K) : 0;

    // These loads are in flight together with those of the partials.
    decltype(load_inputs(0, 0)) inputs[PREFETCHED + 1];
#pragma unroll
    for (int i = 0; i < PREFETCHED; ++i) inputs[i] = load_inputs(row, at_most(first + i * STEP, K - 4));
    const RowState state = reduce_row(row);
    if (is_active && Group::thread_rank() == 0) state_of(row) = state;
#pragma unroll
    for (int i = 0; i < PREFETCHED; ++i)
      if (const Index k = first + i * STEP; k < end) store_y(row, k, normalize(row, k, inputs[i], state));
    if constexpr (ITEMS > PREFETCHED)
#pragma unroll 1
      for (Index k = first + PREFETCHED * STEP; k < end; k += STEP) store_y(row, k, normalize(row, k, load_inputs(row, k), state));
    return Threads::sync_or(state.has_pivots || !state.is_in_range);
  }

  // Corrects the accumulators of the unusual rows, and leaves in their factors only what remains to be done.
  template <class LoadPivot, class LoadSums, class LoadInputs, class Normalize, class LoadB>
  static DEVICE void correct_rows(const Output& output, Index N, LoadPivot load_pivot, LoadSums load_chunk_sums,
                                  LoadInputs load_inputs, Normalize normalize, LoadB load_b) {
    const u32 rows = at_most(output.M - output.row, TILE_M);
#pragma unroll 1
    for (u32 element = Threads::rank() * 4; element < rows * TILE_N; element += THREADS * 4) {
      const u32 tile_row = element / TILE_N, tile_column = element % TILE_N;
      const RowState state = state_of(tile_row);
      if (state.has_pivots && state.is_in_range && output.column + tile_column < N)
        add_pivots(Output::at(tile_row, tile_column), output.row + tile_row, output.column + tile_column, state.factors[1],
                   load_pivot, load_chunk_sums);
    }
#pragma unroll 1
    for (u32 tile_row = 0; tile_row < rows; ++tile_row)
      if (!state_of(tile_row).is_in_range) recompute(output, N, output.row + tile_row, load_inputs, normalize, load_b);
    Threads::sync();
    if (Threads::rank() < rows) {
      RowState& state = state_of(Threads::rank());
      if (state.has_pivots || !state.is_in_range) state.factors[1] = 0;
      if (!state.is_in_range) state.factors[0] = 1, state.factors[2] = 0;
    }
    Threads::sync();
  }

  // Each pivot meets the shift before it meets B, so a large mean cancels as exactly as it does in the norm.
  template <class LoadPivot, class LoadSums>
  static DEVICE void add_pivots(float* acc, Index row, Index column, float shift, LoadPivot load_pivot,
                                LoadSums load_chunk_sums) {
    Vector totals = load<4>(acc);
#pragma unroll 8
    for (int chunk = 0; chunk < K / CHUNK; ++chunk) {
      const float offset = load_pivot(row, chunk) + shift;
      const Vector sums = load_chunk_sums(chunk, column);
#pragma unroll
      for (int j = 0; j < 4; ++j) totals[j] = fmaf(offset, sums[j], totals[j]);
    }
    store(acc, totals);
  }

  // Multiplies one row again, normalized first. Each warp takes 4 columns at a time, and its lanes split K.
  template <class LoadInputs, class Normalize, class LoadB>
  static DEVICE void recompute(const Output& output, Index N, Index row, LoadInputs load_inputs, Normalize normalize,
                               LoadB load_b) {
    using Warp = EpilogueGroup<32, THREADS>;
    using VectorB = decltype(load_b(0, 0, 0, 0, true));
    constexpr int WIDTH = sizeof(VectorB) / sizeof(VectorB{}[0]);
    const RowState state = state_of(row);
#pragma unroll 1
    for (u32 tile_column = Warp::row() * 4; tile_column < TILE_N; tile_column += THREADS / 32 * 4) {
      Vector sums = {};
#pragma unroll 1
      for (u32 k = Warp::thread_rank() * 4; k < K; k += 32 * 4) {
        const Vector a = normalize(row, k, load_inputs(row, k), state);
#pragma unroll
        for (int j = 0; j < 4; ++j)
#pragma unroll
          for (int i = 0; i < 4; i += WIDTH) {
            const Index column = at_most(output.column + tile_column + j, N - 1);
            const VectorB b = load_b(output.batch, column, k / CHUNK, k % CHUNK + i, true);
#pragma unroll
            for (int lane = 0; lane < WIDTH; ++lane) sums[j] = fmaf(a[i + lane], widen(b[lane]), sums[j]);
          }
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[j] = Warp::all_reduce(sums[j], Sum());
      if (Warp::thread_rank() == 0) store(Output::at(row - output.row, tile_column), sums);
    }
  }
};
