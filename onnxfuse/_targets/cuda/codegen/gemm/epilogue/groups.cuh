// Reductions over height x width groups of a GEMM's output, where a group may span several tiles.
//
// Each block writes a partial state for each group that its tile overlaps. When all have, each group's
// partials are reduced in a fixed order. Along each axis, the tile index plus the group index gives a unique
// slot.
//
//   accumulate(state, row, column, tile_row, tile_column) adds one element of the tile.
//   store(batch, row, column, state) takes a finished group, which starts at (row, column).

// The THREADS threads that share a tile, in groups of SIZE. They need not be the block's first.
template <int SIZE, int THREADS> struct EpilogueGroup : ThreadGroup<SIZE, THREADS / SIZE, false> {
  static DEVICE int row() { return threadIdx.x % THREADS / SIZE; }
};

template <int TILE_M, int TILE_N, int THREADS> struct SpanningGroups {
  Index batches, M, N, height, width;

  DEVICE Index slot(Index batch, Index group_m, Index group_n) const {
    const Index slots_m = ceil_quotient(M, TILE_M) + quotient(M, height);
    return (batch * slots_m + group_m) * (ceil_quotient(N, TILE_N) + quotient(N, width)) + group_n;
  }

  template <int GROUP_THREADS, class State, class Combine, class Accumulate>
  DEVICE void write_partials(Index batch, Index row, Index column, State* partials, State identity, Combine combine_op,
                             Accumulate accumulate) const {
    using Group = EpilogueGroup<GROUP_THREADS, THREADS>;
    const Index end_row = at_most(row + TILE_M, M), end_column = at_most(column + TILE_N, N);
    const Index first_group_m = quotient(row, height), first_group_n = quotient(column, width);
    const Index overlapped_n = ceil_quotient(end_column, width) - first_group_n;
    const Index overlapped = column < N ? (ceil_quotient(end_row, height) - first_group_m) * overlapped_n : 0;
#pragma unroll 1
    for (Index first = 0; first < overlapped; first += THREADS / GROUP_THREADS) {
      const Index group = first + Group::row();
      const Index group_m = first_group_m + quotient(group, overlapped_n),
          group_n = first_group_n + modulo(group, overlapped_n);
      const Index top = max(group_m * height, row), left = max(group_n * width, column);
      const Index span_n = at_most((group_n + 1) * width, end_column) - left;
      const Index count = group < overlapped ? (at_most((group_m + 1) * height, end_row) - top) * span_n : 0;
      State state = identity;
#pragma unroll 4
      for (Index element = Group::thread_rank(); element < count; element += GROUP_THREADS) {
        const Index element_row = top + (width == 1 ? element : quotient(element, span_n));
        const Index element_column = left + (width == 1 ? 0 : modulo(element, span_n));
        accumulate(state, element_row, element_column, element_row - row, element_column - column);
      }
      state = Group::all_reduce(state, combine_op);
      if (group < overlapped && Group::thread_rank() == 0)
        partials[slot(batch, quotient(row, TILE_M) + group_m, quotient(column, TILE_N) + group_n)] = state;
    }
  }

  // Reduces and stores the groups, which are divided among `blocks` blocks.
  template <int GROUP_THREADS, class State, class Combine, class Store>
  DEVICE void reduce_and_store(Index block, Index blocks, const State* partials, State identity, Combine combine_op,
                               Store store) const {
    using Group = EpilogueGroup<GROUP_THREADS, THREADS>;
    const Index per_row = quotient(N, width), per_batch = quotient(M, height) * per_row;
#pragma unroll 1
    for (Index first = block * (THREADS / GROUP_THREADS); first < batches * per_batch; first += blocks * (THREADS / GROUP_THREADS)) {
      const Index group = first + Group::row(), batch = quotient(group, per_batch);
      const Index group_m = quotient(modulo(group, per_batch), per_row), group_n = modulo(group, per_row);
      const Index top = quotient(group_m * height, TILE_M), left = quotient(group_n * width, TILE_N);
      const Index span_n = ceil_quotient((group_n + 1) * width, TILE_N) - left;
      const Index count = batch < batches ? (ceil_quotient((group_m + 1) * height, TILE_M) - top) * span_n : 0;
      State state = identity;
#pragma unroll 4
      for (Index tile = Group::thread_rank(); tile < count; tile += GROUP_THREADS) {
        const Index at = slot(batch, top + quotient(tile, span_n) + group_m, left + modulo(tile, span_n) + group_n);
        state = combine_op(state, load_l2(partials + at));
      }
      state = Group::all_reduce(state, combine_op);
      if (batch < batches && Group::thread_rank() == 0) store(batch, group_m * height, group_n * width, state);
    }
  }
};
