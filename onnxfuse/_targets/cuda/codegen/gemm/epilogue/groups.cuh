// Reductions over groups of a product's results, where a group may lie in several tiles.
//
// Each block leaves a partial state for each group that its tile meets. When all have, each group's states
// are combined in a fixed order. A tile's number plus a group's, along each side, is a slot of their own.
//
//   include(state, row, column, down, across) takes in the result at (down, across) of the tile.
//   store(batch, row, column, state) takes a finished group, which starts at (row, column).

template <int ROWS, int COLUMNS, int THREADS> struct SpanningGroups {
  Index batches, rows, columns, height, width;

  DEVICE Index slot(Index batch, Index down, Index across) const {
    const Index slots_down = ceil_quotient(rows, ROWS) + quotient(rows, height);
    return (batch * slots_down + down) * (ceil_quotient(columns, COLUMNS) + quotient(columns, width)) + across;
  }

  template <int TEAM, class State, class Combine, class Include>
  DEVICE void leave(Index batch, Index row, Index column, State* partials, State start, Combine combined,
                    Include include) const {
    using Team = Teams<TEAM, THREADS / TEAM, false>;
    const Index end_row = at_most(row + ROWS, rows), end_column = at_most(column + COLUMNS, columns);
    const Index first_down = quotient(row, height), first_across = quotient(column, width);
    const Index met_across = ceil_quotient(end_column, width) - first_across;
    const Index met = column < columns ? (ceil_quotient(end_row, height) - first_down) * met_across : 0;
#pragma unroll 1
    for (Index first = 0; first < met; first += THREADS / TEAM) {
      const Index own = first + Team::row();
      const Index down = first_down + quotient(own, met_across), across = first_across + modulo(own, met_across);
      const Index top = max(down * height, row), left = max(across * width, column);
      const Index wide = at_most((across + 1) * width, end_column) - left;
      const Index count = own < met ? (at_most((down + 1) * height, end_row) - top) * wide : 0;
      State state = start;
#pragma unroll 4
      for (Index place = Team::member(); place < count; place += TEAM) {
        const Index line = top + (width == 1 ? place : quotient(place, wide));
        const Index along = left + (width == 1 ? 0 : modulo(place, wide));
        include(state, line, along, line - row, along - column);
      }
      state = Team::combine(state, combined);
      if (own < met && Team::member() == 0)
        partials[slot(batch, quotient(row, ROWS) + down, quotient(column, COLUMNS) + across)] = state;
    }
  }

  // The groups are shared out among `blocks` blocks.
  template <int TEAM, class State, class Combine, class Store>
  DEVICE void finish(Index block, Index blocks, const State* partials, State start, Combine combined, Store store) const {
    using Team = Teams<TEAM, THREADS / TEAM, false>;
    const Index per_row = quotient(columns, width), per_batch = quotient(rows, height) * per_row;
#pragma unroll 1
    for (Index first = block * (THREADS / TEAM); first < batches * per_batch; first += blocks * (THREADS / TEAM)) {
      const Index own = first + Team::row(), batch = quotient(own, per_batch);
      const Index down = quotient(modulo(own, per_batch), per_row), across = modulo(own, per_row);
      const Index top = quotient(down * height, ROWS), left = quotient(across * width, COLUMNS);
      const Index wide = ceil_quotient((across + 1) * width, COLUMNS) - left;
      const Index count = batch < batches ? (ceil_quotient((down + 1) * height, ROWS) - top) * wide : 0;
      State state = start;
#pragma unroll 4
      for (Index tile = Team::member(); tile < count; tile += TEAM) {
        const Index at = slot(batch, top + quotient(tile, wide) + down, left + modulo(tile, wide) + across);
        state = combined(state, load_fresh(partials + at));
      }
      state = Team::combine(state, combined);
      if (batch < batches && Team::member() == 0) store(batch, down * height, across * width, state);
    }
  }
};
