// Attention with an online softmax. A task takes a block of one head's queries through the keys, BLOCK_KEYS at a time.
//
// A tile's scores are written where they are the left operand of the second product, and never leave the cache.
//
//   fill_query(call, batch, query, to) writes one row.
//   fill_keys(call, batch, first, end, panel, spare) writes up to PANEL keys as a panel.
//   fill_values(call, batch, first, end, column, panel, spare) writes up to PANEL columns of those keys' values.
//   fill_per_key(call, batch, first, end, to) writes the PER_KEY values that all queries' scores share.
//   reach(call, batch, query) counts the keys that a causal mask leaves to a query.
//   score(call, batch, query, first, end, row, per_key) turns products into scores, and gives each lane's largest.
//   weigh(call, batch, query, first, end, row) turns the exponentials of those into weights.
//   result_of_nan(call, batch, query) is the result where the whole softmax row is NaN.
//   epilogue(call, batch, query, results) takes one row.
//
// SHIFTED says that the model subtracts the largest score. Hidden keys still count in a row whose largest score
// is no more than DROWNED.

INLINE vf32 plus(vf32 a, vf32 b) { return a + b; }

#define COLUMNS ((WIDTH + PANEL - 1) / PANEL * PANEL)
#define QUERY_PITCH ((DEPTH + LANES - 1) / LANES * LANES)
#define KEY_PANEL ((DEPTH + LANES) * PANEL)

// `totals` and `results` are relative to exp(largest).
typedef struct {
  vf32 totals;
  f32 results[COLUMNS], largest;
} Row;

typedef struct {
  f32 scores[TILE_ROWS * BLOCK_KEYS], spare[PANEL * PITCH], keys[BLOCK_KEYS / PANEL * KEY_PANEL], values[BLOCK_KEYS * COLUMNS];
  f32 per_key[PER_KEY * BLOCK_KEYS];
} Tiles;

// Gives each lane's sum. A weight so small that its products could be subnormal, which is slow, becomes zero.
INLINE vf32 exponentiate(vf32* scores, Index count, vf32 shift) {
#define WEIGHT(score) ({ const vf32 x = (score - shift) * 1.442695f; (vf32)((vi32)power_of_two(x) & ~(x < -100.0f)); })
  vf32 total = {0};
  // Each is a long chain of steps, so several go side by side.
  for (; count >= 4; count -= 4, scores += 4) {
    const vf32 a = WEIGHT(scores[0]), b = WEIGHT(scores[1]), c = WEIGHT(scores[2]), d = WEIGHT(scores[3]);
    scores[0] = a, scores[1] = b, scores[2] = c, scores[3] = d;
    total += (a + b) + (c + d);
  }
  for (; count; --count, ++scores) total += *scores = WEIGHT(*scores);
  return total;
}

// The keys from `first` to `end` of the block that begins at `start`.
static void take_keys(const Call* call, Tiles* tiles, const f32* queries, Row* rows, Index batch, Index query, int height,
                      Index start, Index first, Index end) {
  void (*const multiply)(const Tile*) = ROUTINES->multiply[FLOATS][height];
  for (Index key = first; key < end; key += PANEL) {
    const f32* panel = tiles->keys + (key - start) / PANEL * KEY_PANEL;
    multiply(&(Tile){queries, panel, tiles->scores + (key - first), DEPTH, QUERY_PITCH, BLOCK_KEYS, 0, (const char*)(panel + KEY_PANEL), 0});
  }
  // Each step is taken for all the rows, so that they wait for their results together.
  vf32 tops[TILE_ROWS];
  for (int i = 0; i < height; ++i) {
    vf32 top = score(call, batch, query + i, first, end, tiles->scores + i * BLOCK_KEYS, tiles->per_key + (first - start));
    ACROSS(top, larger);
    tops[i] = larger(top, splat_f32(rows[i].largest));
  }
  for (int i = 0; i < height; ++i) {
    Row* const row = rows + i;
    // While every key so far is hidden, subtracting -infinity would make NaN.
    const vf32 shift = select_f32(tops[i] == -INFINITE, (vf32){0}, tops[i]);
    if (first > 0) {
      const vf32 shrink = decay(row->largest - shift);
      row->totals *= shrink;
      for (int column = 0; column < COLUMNS; column += LANES) *(vf32*)(row->results + column) *= shrink;
    }
    row->largest = tops[i][0];
    row->totals += exponentiate((vf32*)(tiles->scores + i * BLOCK_KEYS), ceil_quotient(end - first, LANES), shift);
    weigh(call, batch, query + i, first, end, tiles->scores + i * BLOCK_KEYS);
  }
  for (int column = 0; column < COLUMNS; column += PANEL) {
    const f32* panel = tiles->values + column * BLOCK_KEYS + (first - start) * PANEL;
    multiply(&(Tile){tiles->scores, panel, rows->results + column, end - first, BLOCK_KEYS, sizeof(Row) / sizeof(f32), first > 0, (const char*)panel, 0});
  }
}

INLINE void finish(const Call* call, Index batch, Index query, Row* row) {
  ACROSS(row->totals, plus);
  // A model that does not subtract the largest score divides 0 by 0, or anything by infinity.
  const f32 total = row->totals[0], unshifted = SHIFTED ? 1 : __builtin_expf(row->largest);
  const int is_number = total > 0 && unshifted > 0 && unshifted < INFINITE;
  const f32 factor = !is_number ? result_of_nan(call, batch, query) : SHIFTED || total * unshifted < INFINITE ? 1 / total : 0;
  for (int column = 0; column < COLUMNS; column += LANES) {
    vf32* const results = (vf32*)(row->results + column);
    *results = is_number ? *results * factor : splat_f32(factor);
  }
  epilogue(call, batch, query, row->results);
}

INLINE void run_attention(const Call* call, Index task, Index all_queries, Index keys, Index block_queries) {
  const Index blocks = ceil_quotient(all_queries, block_queries), batch = quotient(task, blocks);
  const Index top = (task - batch * blocks) * block_queries, count = at_most(all_queries - top, block_queries);
  Tiles* const tiles = (Tiles*)call->scratch;
  f32* const queries = (f32*)(tiles + 1);
  Row* const rows = (Row*)(queries + block_queries * QUERY_PITCH);
  for (Index i = 0; i < count; ++i) {
    fill_query(call, batch, top + i, queries + i * QUERY_PITCH);
    rows[i].totals = (vf32){0}, rows[i].largest = -INFINITE;
  }
  for (Index start = 0; start < keys; start += BLOCK_KEYS) {
    const Index end = at_most(start + BLOCK_KEYS, keys);
    Index filled = start;
    for (Index i = 0; i < count; i += TILE_ROWS) {
      const int height = at_most(count - i, TILE_ROWS);
      const Index seen = ceil_quotient(at_least(reach(call, batch, top + i + height - 1), 1), PANEL) * PANEL;
      for (Index first = start; first < end;) {
        int is_needed = first < seen;
        for (int row = 0; row < height; ++row) is_needed |= rows[i + row].largest <= DROWNED;
        if (!is_needed) break;
        const Index stop = first < seen ? at_most(seen, end) : end;
        for (; filled < stop; filled += PANEL) {
          const Index last = at_most(filled + PANEL, end);
          fill_keys(call, batch, filled, last, tiles->keys + (filled - start) / PANEL * KEY_PANEL, tiles->spare);
          fill_per_key(call, batch, filled, last, tiles->per_key + (filled - start));
          for (int column = 0; column < WIDTH; column += PANEL)
            fill_values(call, batch, filled, last, column, tiles->values + column * BLOCK_KEYS + (filled - start) * PANEL, tiles->spare);
        }
        take_keys(call, tiles, queries + i * QUERY_PITCH, rows + i, batch, top + i, height, start, first, stop);
        first = stop;
      }
      if (end == keys)
        for (int row = 0; row < height; ++row) finish(call, batch, top + i + row, rows + i + row);
    }
  }
}
