// A block's finished sums. They pass through shared memory, so that epilogues read and write whole lines.

// Lines run along the rows of the product or, if DOWNWARD, down its columns.
template <class Sum, int ROWS, int COLUMNS, int THREADS, bool DOWNWARD> struct ResultTile {
  static constexpr int PITCH = DOWNWARD ? ROWS + 4 : COLUMNS + 8, SIZE = PITCH * (DOWNWARD ? COLUMNS : ROWS);
  // Products that one epilogue combines take turns in runs of this many columns.
  static constexpr int RUN = 8;
  Index batch, row, column, rows;

  static DEVICE Sum* at(u32 down, u32 across) {
    return &shared_at<Sum>(0) + (DOWNWARD ? across * PITCH + down : down * PITCH + across);
  }

  // Where one of TURNS products has its own column `across`.
  template <int TURNS> static DEVICE Sum* at(u32 down, u32 across, int turn) {
    return at(down, TURNS == 1 ? across : (across / RUN * TURNS + turn) * RUN + across % RUN);
  }

  static DEVICE void put(u32 down, u32 across, const Pack<Sum, 2>& neighbours) {
    if constexpr (DOWNWARD) *at(down, across) = neighbours[0], *at(down, across + 1) = neighbours[1];
    else store(at(down, across), neighbours);
  }

  // Calls epilogue(batch, row, column, sums) for the part that has `columns` columns of each of its TURNS
  // products, from `start` on. sums[turn] holds WIDTH results along a line. With KEEPS, what the
  // epilogue leaves in sums[0] goes back into the tile.
  template <int TURNS, int WIDTH, int TOGETHER, bool KEEPS, class Epilogue>
  DEVICE void each(Index start, Index columns, Epilogue epilogue) const {
    constexpr int OWN = COLUMNS / TURNS, PER_LINE = (DOWNWARD ? ROWS : OWN) / WIDTH, PIECES = ROWS * OWN / WIDTH;
    const Index first = (column - start) / TURNS;
    const auto finish_piece = [&](u32 piece, bool is_inside) {
      const Index line = piece / PER_LINE, place = piece % PER_LINE * WIDTH;
      const Index down = DOWNWARD ? place : line, across = DOWNWARD ? line : place;
      if (!is_inside && (row + down >= rows || Unsigned(first + across) >= Unsigned(columns))) return;
      Pack<Sum, WIDTH> sums[TURNS];
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) sums[turn] = load<WIDTH>(at<TURNS>(down, across, turn));
      epilogue(batch, row + down, first + across, sums);
      if constexpr (KEEPS) store(at<TURNS>(down, across, 0), sums[0]);
    };
    if (PIECES % THREADS == 0 && row + ROWS <= rows && first >= 0 && first + OWN <= columns) {
      // With no test between them, the loads of several pieces are in flight TOGETHER.
#pragma unroll TOGETHER
      for (u32 turn = 0; turn < PIECES / THREADS; ++turn) finish_piece(turn * THREADS + threadIdx.x, true);
    } else if (first + OWN > 0 && first < columns) {
#pragma unroll 1
      for (u32 piece = threadIdx.x; piece < PIECES; piece += THREADS) finish_piece(piece, false);
    }
  }
};
