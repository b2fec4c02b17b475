// A task multiplies a block of rows with a block of panels, a block of terms at a time.
//
// Its rows of the left operand, in place or copied, stay in the second-level cache while each panel
// passes by once. Meanwhile the next panel is fetched. A tile's epilogue follows at once on its last terms.
//
//   fill_left(call, batch, top, bottom, first, end, room, spare) writes those terms of those rows, PITCH apart.
//   find_left(call, batch, row, pitch) finds a row in place, and says how far apart the rows are.
//   turns_of(panel) counts the right operands whose results one epilogue combines.
//   right_panel(call, batch, panel, turn, first, end, room, spare) gives those terms of one of them. It finds a
//     packed one in place, even without `room`. Any other it writes there, perhaps by way of `spare`.
//   multiply_thin(call, batch, panel, turn, first, end, tile, rows) takes its place for up to THIN rows.
//   epilogue(call, batch, panel, row, rows, sums, totals) takes a tile's sums, those of each turn `totals.turn` apart.
//
// Bytes may have zero points. With LEFT_ZERO `totals` has the sums of the columns, and with RIGHT_ZERO those of the rows.

#if THIN
#define right_panel(...) (const void*)0
#else
#define multiply_thin(...) (void)0
#endif

INLINE i32 sum_of_bytes(const Element* words, Index count) {
  vi32 sums = {0};
  for (Index i = 0; i < count; i += LANES) {
    const vi32 x = load_i32((const i32*)words + i, at_most(count - i, LANES)), pairs = (x & 0xff00ff) + (x >> 8 & 0xff00ff);
    sums += (pairs & 0xffff) + (pairs >> 16);
  }
  i32 sum = 0;
  EACH_LANE(LANES) sum += sums[lane];
  return sum;
}

INLINE void run_product(const Call* call, Index task, Index all_rows, Index all_panels, Index depth, Index block_rows,
                        Index block_panels, Index block_terms) {
  const Index across = ceil_quotient(all_panels, block_panels), down = ceil_quotient(all_rows, block_rows);
  const Index batch = quotient(task, across * down), top = modulo(quotient(task, across), down) * block_rows;
  const Index start = modulo(task, across) * block_panels, stop = at_most(start + block_panels, all_panels);
  const Index rows = at_most(all_rows - top, block_rows), tiles = ceil_quotient(rows, TILE_ROWS);
  const Index short_height = quotient(rows, tiles), tall_tiles = rows - tiles * short_height;
  void (*const *multiply)(const Tile*) = ROUTINES->multiply[ARITHMETIC];

  // The sums of a panel's turn are a line for each row and one for the columns' totals. Those of a depth in
  // one block are finished at once, so every tile can use the same lines.
  const int is_whole = depth <= block_terms;
  const Index turn_pitch = ((is_whole ? TILE_ROWS : block_rows) + 1) * PANEL;
  Element* const copies = (Element*)call->scratch;
  Element* const ones = copies + (block_rows + LANES - 1) * PITCH;
  Element* const spare = ones + PITCH;
  Element* const room = spare + PANEL * PITCH;
  Element* const row_totals = room + MOST_TURNS * PANEL * PITCH;
  Element* const all_sums = row_totals + ceil_quotient(block_rows, PANEL) * PANEL;
  if (LEFT_ZERO) __builtin_memset(ones, 1, PITCH * sizeof(Element));

  Index first = 0;
  do {
    const Index end = at_most(first + block_terms, depth), terms = (end - first + TERMS_PER_ELEMENT - 1) / TERMS_PER_ELEMENT;
    Index pitch = PITCH;
    const Element* left = IS_IN_PLACE ? find_left(call, batch, top, &pitch) + first / TERMS_PER_ELEMENT : copies;
    for (Index row = 0; row < rows && !IS_IN_PLACE && TERMS_PER_ELEMENT > 1 && terms; ++row) copies[row * PITCH + terms - 1] = 0;
    if (!IS_IN_PLACE) fill_left(call, batch, top, top + rows, first, end, copies, spare);
    for (Index row = 0; row < rows && RIGHT_ZERO; ++row)
      row_totals[row] = (first ? row_totals[row] : 0) + sum_of_bytes(left + row * pitch, terms);
    for (Index panel = start; panel < stop; ++panel) {
      // After the last comes the first of the next task, which this thread most likely takes.
      const int turns = turns_of(panel), is_last = panel + 1 == stop, goes_deeper = is_last && end < depth;
      const Index next = goes_deeper ? start : panel + 1 < all_panels ? panel + 1 : 0;
      const Index next_first = goes_deeper ? end : is_last ? 0 : first;
      Element* const sums = all_sums + (is_whole ? 0 : (panel - start) * MOST_TURNS * turn_pitch);
      Tile each[MOST_TURNS];
      for (int turn = 0; turn < turns; ++turn) {
        const void* right = right_panel(call, batch, panel, turn, first, end, room + turn * PANEL * PITCH, spare);
        const void* ahead = turn < turns_of(next) ? right_panel(call, batch, next, turn, next_first, 0, 0, 0) : 0;
        const Index step = ahead ? at_most(ceil_quotient(2 * PANEL * sizeof(Element), tiles), 64) : 0;
        each[turn] = (Tile){ones, right, sums + turn * turn_pitch, terms, pitch, PANEL, first > 0, ahead ? ahead : right, 0};
        if (LEFT_ZERO) multiply[1](each + turn);
        each[turn].ahead_step = step;
      }
      for (Index tile = 0, row = 0; tile < tiles; ++tile) {
        const Index height = short_height + (tile < tall_tiles);
        Element* const own = sums + (is_whole ? 1 : 1 + row) * PANEL;
        for (int turn = 0; turn < turns; ++turn) {
          each[turn].left = left + row * pitch, each[turn].sums = own + turn * turn_pitch;
          if (THIN) multiply_thin(call, batch, panel, turn, first, end, each + turn, height);
          else multiply[height](each + turn);
          each[turn].ahead += terms / 2 * each[turn].ahead_step;
        }
        if (end == depth) epilogue(call, batch, panel, top + row, height, own, (Totals){turn_pitch, row_totals + row, sums});
        row += height;
      }
    }
    first = end;
  } while (first < depth);
}
