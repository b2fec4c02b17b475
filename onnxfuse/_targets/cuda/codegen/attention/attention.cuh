// Attention with an online softmax: the scores never leave the registers.
//
// Each warp takes ROWS queries through the keys, KEYS at a time, keeping the largest score so far,
// the sum of exponentials and COLUMNS of the weighted values. With two STAGES the next keys and values arrive
// meanwhile. The keys are shared out among KEY_WARPS teams of warps and, with SPLITS, among the blocks that
// differ in blockIdx.y. What they found is joined in a fixed order, by the last of those blocks to finish.
//
// A first loop takes the plain steps, whose keys all exist and are all visible. A second takes the rest, up to
// the last key that a query of the tile can see.
//
//   copy_query(to, batch, query, term), copy_key and copy_value(to, batch, step, key, place) fill the tiles.
//   reach(batch, query) counts the keys that a causal mask leaves to a query.
//   score(batch, query, key, product) is the softmax's input, and plain_score the same for a visible key.
//   weight(batch, query, key, probability) multiplies the value; it scales with the probability.
//   weight_of_nan(batch, query, key) is that weight where the whole softmax row is NaN.
//   epilogue(batch, query, column, results) takes WIDTH results along a row.
//
// SHIFTED says that the model subtracts the largest score, and RESCALED that a weight may not fit a tile's type.
// With SUMS_ROUNDED the weights sum to 1 as they are multiplied, so their rounding does not scale the results.

struct Scoring {
  float slope;    // if positive, plain_score is the product times this
  bool is_causal;
  float drowned;  // hidden keys still count in a row whose largest score is no more than this
};

template <class Products, class Query, class Key, class Value, int QUERY_WARPS, int KEY_WARPS, int COLUMN_WARPS, int ROWS,
          int KEYS, int COLUMNS, int STAGES, int WIDTH, bool SPLITS, bool SHIFTED, bool RESCALED, bool SUMS_ROUNDED>
struct Attention {
  static constexpr int TEAM = 32 * QUERY_WARPS * COLUMN_WARPS, THREADS = TEAM * KEY_WARPS, DOWN = ROWS / 16;
  static constexpr int QUERIES = QUERY_WARPS * ROWS, STEP_KEYS = KEY_WARPS * KEYS, STAGE_BYTES = Key::BYTES + Value::BYTES;
  // A slope goes into one fused multiply-add with the shift, which then misses the largest score by its own
  // rounding. Past this many powers of two that could matter, and the second loop starts over.
  static constexpr float MOST_FUSED = 65536;
  using Scores = typename Products::Scores;
  using Partial = PartialSoftmax<DOWN, COLUMNS, TEAM, KEY_WARPS>;

  static DEVICE u32 team() { return Partial::team(); }
  static DEVICE u32 warp_row() { return Partial::member() / 32 / COLUMN_WARPS * ROWS; }
  static DEVICE u32 warp_column() { return Partial::member() / 32 % COLUMN_WARPS * COLUMNS; }

  // Calls visit(score, key, whether there is such a key) for this lane's part of one row.
  template <class Visit>
  static DEVICE void each_score(Scores& scores, int row, Index first_key, Index keys, bool is_full, Visit visit) {
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) {
      const Index key = first_key + Index(lane_id() % 4 * 2) + (i / 2 * 8 + i % 2);
      visit(scores[row / 2][i / 2][row % 2 * 2 + i % 2], key, is_full || key < keys);
    }
  }

  template <class CopyQuery, class CopyKey, class CopyValue, class Reach, class PlainScore, class Score, class Weight,
            class WeightOfNan, class Epilogue>
  static DEVICE void run(Index queries, Index keys, Index columns, float* partials, u32* counters, Scoring scoring,
                         CopyQuery copy_query, CopyKey copy_key, CopyValue copy_value, Reach reach,
                         PlainScore plain_score, Score score, Weight weight, WeightOfNan weight_of_nan, Epilogue epilogue) {
    // A head's last tiles go first, since a causal mask leaves them the most work.
    const Index tiles = ceil_quotient(queries, QUERIES), batch = quotient(blockIdx.x, tiles);
    const Index first_query = ((batch + 1) * tiles - 1 - blockIdx.x) * QUERIES;
    const auto query_of = [&](int row) { return first_query + Index(warp_row() + row * 8 + lane_id() / 4); };
    const auto seen_by = [&](Index query) { return max(at_most(reach(batch, at_most(query, queries - 1)), keys), Index(0)); };

    const Index steps = ceil_quotient(keys, STEP_KEYS), share = ceil_quotient(steps, gridDim.y);
    const Index start = SPLITS ? blockIdx.y * share : 0, end = SPLITS ? at_most(start + share, steps) : steps;
    Index stop = end, plain_end = at_most(quotient(keys, STEP_KEYS), end);
    if (scoring.is_causal) {
      stop = at_most(max(ceil_quotient(seen_by(first_query + QUERIES - 1), STEP_KEYS), start + 1), end);
      // Whether to stop early is decided in the second loop, so that must then have a step.
      plain_end = at_most(quotient(seen_by(first_query), STEP_KEYS), stop - (stop < end));
    }

    u32 stage = Query::BYTES;
    const auto fill = [&](u32 tile, Index step) {
      Key::template each_piece<THREADS>(tile, [&](u32, u32 to, Index key, Index term) {
        copy_key(to, batch, step, key, term);
      });
      Value::template each_piece<THREADS>(tile + Key::BYTES, [&](u32, u32 to, Index column, Index key) {
        copy_value(to, batch, step, key, column);
      });
      commit_copies();
    };
    // The keys set out first, since computed queries wait for their loads.
    fill(stage, start);
    Query::template each_piece<THREADS>(0, [&](u32, u32 to, Index row, Index term) {
      copy_query(to, batch, first_query + row, term);
    });
    commit_copies();
    Products products = {warp_row(), warp_column()};
    products.start();

    Partial partial;
    partial.clear();
    float unit[DOWN * 2] = {};  // with RESCALED, the largest weight so far, in which the results are counted
    const bool has_slope = scoring.slope > 0;

    const auto take_step = [&](Index step, bool is_plain) __attribute__((always_inline)) {
      const u32 next = STAGES == 1 ? stage : 2 * Query::BYTES + STAGE_BYTES - stage;
      await_copies<0, Products::IS_WGMMA>();
      if (STAGES > 1 && step + 1 < stop) fill(next, step + 1);
      const Index first_key = step * STEP_KEYS + team() * KEYS;
      const bool is_fused = is_plain && has_slope;
      const float slope = scoring.slope * LOG2_E;
      Scores scores;
      products.multiply(scores, stage, team() * KEYS);
#pragma unroll
      for (int row = 0; row < DOWN * 2; ++row) {
        const Index query = at_most(query_of(row), queries - 1);
        float top = __int_as_float(0x7fffffff), heaviest = 0;  // fmaxf ignores NaN, and the compiler knows it
        each_score(scores, row, first_key, keys, is_plain, [&](float& x, Index key, bool is_key) {
          if (!is_fused) x = is_plain ? plain_score(batch, query, key, x) : is_key ? score(batch, query, key, x) : -infinity();
          top = fmaxf(top, x);
        });
        top = fmaxf(row_maximum(top) * (is_fused ? slope : 1), partial.largest[row]);
        const float shift = is_fused ? top : shift_for(top);
        float shrink = is_fused ? power_of_two(partial.largest[row] - shift) : exponential(partial.largest[row] - shift);
        partial.largest[row] = top;
        partial.total[row] *= shrink;
        each_score(scores, row, first_key, keys, is_plain, [&](float& x, Index key, bool is_key) {
          x = is_fused ? power_of_two(fmaf(x, slope, -shift)) : exponential(x - shift);
          partial.total[row] += SUMS_ROUNDED ? rounded_weight<typename Value::Element>(x) : x;
          if (!is_key) return;
          x = weight(batch, query, key, x);
          heaviest = fmaxf(heaviest, fabsf(x));
          if (const float unruly = weight_of_nan(batch, query, key); unruly != unruly) partial.if_nan[row] = unruly;
        });
        if constexpr (RESCALED) {
          const float earlier = unit[row] * shrink;
          unit[row] = power_of_two_below(fmaxf(row_maximum(heaviest), earlier));
          const float inverse = 1 / unit[row];
          each_score(scores, row, first_key, keys, true, [&](float& x, Index, bool) { x *= inverse; });
          shrink = earlier * inverse;
        }
        partial.scale_results(row, shrink);
      }
      products.add_values(partial.results, scores, stage + Key::BYTES + Value::offset(team() * KEYS, 0, 0));
      if (STAGES == 1 && step + 1 < stop) __syncthreads(), fill(next, step + 1);
      stage = next;
    };

    Index step = start;
    if (start < plain_end) {
      // With a slope this loop counts the largest score in powers of two, from a finite start.
      if (has_slope)
#pragma unroll
        for (float& largest : partial.largest) largest = -2 * MOST_FUSED;
#pragma unroll 1
      for (; step < plain_end; ++step) take_step(step, true);
      if (has_slope) {
        bool is_huge = false;
#pragma unroll
        for (float& largest : partial.largest) is_huge |= fabsf(largest) > MOST_FUSED, largest *= LN_2;
        await_copies<0>();
        if (__syncthreads_or(is_huge)) {
          partial.clear();
#pragma unroll
          for (float& x : unit) x = 0;
          fill(stage, step = start);
        }
      }
    }
#pragma unroll 1
    for (; step < stop; ++step) {
      take_step(step, false);
      if (scoring.is_causal && step + 1 == stop && stop < end) {
        bool is_drowned = false;
#pragma unroll
        for (int row = 0; row < DOWN * 2; ++row) is_drowned |= query_of(row) < queries && partial.largest[row] <= scoring.drowned;
        if (__syncthreads_or(is_drowned)) fill(stage, step + 1), stop = end;
      }
    }
    if constexpr (RESCALED)
#pragma unroll
      for (int row = 0; row < DOWN * 2; ++row) partial.scale_results(row, unit[row]);

    partial.join_teams();
    if constexpr (SPLITS)
      if (gridDim.y > 1 && !partial.join_splits(query_of(0) < queries, partials, counters)) return;
    if (team() > 0) return;
    finish(partial, [&](int row, Index column, const Pack<float, WIDTH>& results) {
      if (query_of(row) < queries && column < columns) epilogue(batch, query_of(row), column, results);
    });
  }

  // Kept where its inverse is a normal number too, so that scaling by either is exact.
  static DEVICE float power_of_two_below(float x) {
    return __uint_as_float(__float_as_uint(fminf(fmaxf(x, 0x1p-126f), 0x1p126f)) & 0x7f800000);
  }

  // The four lanes of a row exchange their pairs, until each has WIDTH neighbouring results.
  static DEVICE Pack<float, WIDTH> gathered(Pack<float, WIDTH> own) {
#pragma unroll
    for (int distance = 1; distance < WIDTH / 2; distance *= 2) {
      const bool is_upper = lane_id() & distance;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        if (i / 2 & distance) continue;
        float &low = own[i], &high = own[i + 2 * distance];
        const float theirs = __shfl_xor_sync(~0u, is_upper ? low : high, distance);
        low = is_upper ? theirs : low, high = is_upper ? high : theirs;
      }
    }
    return own;
  }

  template <class Epilogue> static DEVICE void finish(Partial& partial, Epilogue epilogue) {
    constexpr int SHARERS = WIDTH > 2 ? WIDTH / 2 : 1;
    const u32 member = lane_id() % 4, first = member % SHARERS * 8 + member / SHARERS * SHARERS * 2;
#pragma unroll
    for (int row = 0; row < DOWN * 2; ++row) {
      const float whole = row_sum(partial.total[row]), unruly = row_sum(partial.if_nan[row]);
      // A model that does not subtract the largest score divides 0 by 0, or anything by infinity.
      const float unshifted = SHIFTED ? 1 : expf(partial.largest[row]);
      const bool is_number = whole > 0 && unshifted > 0 && unshifted < infinity();
      const float scale = SHIFTED || whole * unshifted < infinity() ? 1 / whole : 0;
#pragma unroll
      for (int i = 0; i < COLUMNS / 4; i += WIDTH) {
        Pack<float, WIDTH> piece;
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) piece[k] = is_number ? partial.result(row, i + k) * scale : unruly;
        epilogue(row, warp_column() + i / 2 * 8 + first + i % 2, gathered(piece));
      }
    }
  }
};
