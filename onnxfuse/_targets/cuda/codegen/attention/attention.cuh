// Flash attention: with an online softmax, the scores never leave the registers.
//
// Each warp takes WARP_QUERIES queries through the keys, WARP_KEYS at a time. It keeps the running maximum,
// the sum of exponentials and WARP_COLUMNS of the output. With two STAGES the next keys and values load
// meanwhile. The keys are split among KEY_WARPS groups of warps and, with SPLIT_KV, among the blocks along
// blockIdx.y. The last of those blocks to finish merges the partials in a fixed order.
//
// A first loop takes the unmasked steps, whose keys all exist and are all visible. A second takes the rest,
// up to the causal bound of the tile's last query.
//
//   copy_query(to, batch, query, dim), copy_key and copy_value(to, batch, step, key, dim) fill the tiles.
//   causal_bound(batch, query) counts the keys that a causal mask leaves to a query.
//   score_mod(batch, query, key, qk) is the softmax's input, and unmasked_score_mod the same for a visible key.
//   weight(batch, query, key, probability) multiplies the value; it is linear in the probability.
//   weight_of_nan(batch, query, key) is that weight where the whole softmax row is NaN.
//   epilogue(batch, query, column, results) takes WIDTH results along a row.
//
// SHIFTED says that the model subtracts the row maximum, and RESCALED that a weight may overflow the tile's
// type. With SUMS_ROUNDED the denominator sums the rounded weights, so that their rounding does not scale
// the output.

struct ScoreParams {
  float qk_scale;    // if positive, unmasked_score_mod is qk times this
  bool is_causal;
  float mask_threshold;  // masked keys still count in a row whose maximum is no more than this
};

template <class Gemms, class Query, class Key, class Value, int QUERY_WARPS, int KEY_WARPS, int COLUMN_WARPS,
          int WARP_QUERIES, int WARP_KEYS, int WARP_COLUMNS, int STAGES, int WIDTH, bool SPLIT_KV, bool SHIFTED,
          bool RESCALED, bool SUMS_ROUNDED>
struct Attention {
  static constexpr int GROUP_THREADS = 32 * QUERY_WARPS * COLUMN_WARPS, THREADS = GROUP_THREADS * KEY_WARPS,
      MMAS_M = WARP_QUERIES / 16;
  static constexpr int QUERIES = QUERY_WARPS * WARP_QUERIES, STEP_KEYS = KEY_WARPS * WARP_KEYS,
      STAGE_BYTES = Key::BYTES + Value::BYTES;
  // The scale and the shift fuse into one FMA, whose shift misses the row maximum by its own rounding. Past
  // this magnitude that could matter, so the second loop starts over without the fusion.
  static constexpr float MAX_FUSED_SCORE = 65536;
  using Scores = typename Gemms::Scores;
  using Partial = PartialSoftmax<MMAS_M, WARP_COLUMNS, GROUP_THREADS, KEY_WARPS>;

  static DEVICE u32 key_group() { return Partial::key_group(); }
  static DEVICE u32 warp_row() { return Partial::thread_rank() / 32 / COLUMN_WARPS * WARP_QUERIES; }
  static DEVICE u32 warp_column() { return Partial::thread_rank() / 32 % COLUMN_WARPS * WARP_COLUMNS; }

  // Calls visit(score, key, whether the key exists) for this lane's part of one row.
  template <class Visit>
  static DEVICE void for_each_score(Scores& scores, int row, Index first_key, Index keys, bool is_full, Visit visit) {
#pragma unroll
    for (int i = 0; i < WARP_KEYS / 4; ++i) {
      const Index key = first_key + Index(lane_id() % 4 * 2) + (i / 2 * 8 + i % 2);
      visit(scores[row / 2][i / 2][row % 2 * 2 + i % 2], key, is_full || key < keys);
    }
  }

  template <class CopyQuery, class CopyKey, class CopyValue, class CausalBound, class UnmaskedScoreMod, class ScoreMod,
            class Weight, class WeightOfNan, class Epilogue>
  static DEVICE void run(Index queries, Index keys, Index columns, float* partials, u32* counters, ScoreParams params,
                         CopyQuery copy_query, CopyKey copy_key, CopyValue copy_value, CausalBound causal_bound,
                         UnmaskedScoreMod unmasked_score_mod, ScoreMod score_mod, Weight weight,
                         WeightOfNan weight_of_nan, Epilogue epilogue) {
    // A head's last tiles go first, since a causal mask leaves them the most work.
    const Index tiles = ceil_quotient(queries, QUERIES), batch = quotient(blockIdx.x, tiles);
    const Index first_query = ((batch + 1) * tiles - 1 - blockIdx.x) * QUERIES;
    const auto query_of = [&](int row) { return first_query + Index(warp_row() + row * 8 + lane_id() / 4); };
    const auto visible_keys = [&](Index query) {
      return max(at_most(causal_bound(batch, at_most(query, queries - 1)), keys), Index(0));
    };

    const Index steps = ceil_quotient(keys, STEP_KEYS), steps_per_split = ceil_quotient(steps, gridDim.y);
    const Index start = SPLIT_KV ? blockIdx.y * steps_per_split : 0,
        end = SPLIT_KV ? at_most(start + steps_per_split, steps) : steps;
    Index stop = end, unmasked_end = at_most(quotient(keys, STEP_KEYS), end);
    if (params.is_causal) {
      stop = at_most(max(ceil_quotient(visible_keys(first_query + QUERIES - 1), STEP_KEYS), start + 1), end);
      // Whether to stop early is decided in the second loop, so that must then have a step.
      unmasked_end = at_most(quotient(visible_keys(first_query), STEP_KEYS), stop - (stop < end));
    }

    u32 stage = Query::BYTES;
    const auto fill = [&](u32 tile, Index step) {
      Key::template for_each_vector<THREADS>(tile, [&](u32, u32 to, Index key, Index dim) {
        copy_key(to, batch, step, key, dim);
      });
      Value::template for_each_vector<THREADS>(tile + Key::BYTES, [&](u32, u32 to, Index column, Index key) {
        copy_value(to, batch, step, key, column);
      });
      cp_async_commit();
    };
    // Keys and values are requested first, since computed queries stall on their loads.
    fill(stage, start);
    Query::template for_each_vector<THREADS>(0, [&](u32, u32 to, Index row, Index dim) {
      copy_query(to, batch, first_query + row, dim);
    });
    cp_async_commit();
    Gemms gemms = {warp_row(), warp_column()};
    gemms.start();

    Partial partial;
    partial.clear();
    float unit[MMAS_M * 2] = {};  // with RESCALED, the largest weight so far, which is the results' unit
    const bool has_qk_scale = params.qk_scale > 0;

    const auto run_step = [&](Index step, bool is_unmasked) __attribute__((always_inline)) {
      const u32 next = STAGES == 1 ? stage : 2 * Query::BYTES + STAGE_BYTES - stage;
      cp_async_wait<0, Gemms::IS_WGMMA>();
      if (STAGES > 1 && step + 1 < stop) fill(next, step + 1);
      const Index first_key = step * STEP_KEYS + key_group() * WARP_KEYS;
      const bool is_fused = is_unmasked && has_qk_scale;
      const float qk_scale = params.qk_scale * LOG2_E;
      Scores scores;
      gemms.gemm_qk(scores, stage, key_group() * WARP_KEYS);
#pragma unroll
      for (int row = 0; row < MMAS_M * 2; ++row) {
        const Index query = at_most(query_of(row), queries - 1);
        float new_max = __int_as_float(0x7fffffff), max_weight = 0;  // fmaxf ignores NaN, and the compiler knows it
        for_each_score(scores, row, first_key, keys, is_unmasked, [&](float& x, Index key, bool is_key) {
          if (!is_fused)
            x = is_unmasked ? unmasked_score_mod(batch, query, key, x)
                            : is_key ? score_mod(batch, query, key, x) : -infinity();
          new_max = fmaxf(new_max, x);
        });
        new_max = fmaxf(row_maximum(new_max) * (is_fused ? qk_scale : 1), partial.running_max[row]);
        const float shift = is_fused ? new_max : shift_for(new_max);
        float correction = is_fused ? fast_exp2(partial.running_max[row] - shift) : fast_exp(partial.running_max[row] - shift);
        partial.running_max[row] = new_max;
        partial.total[row] *= correction;
        for_each_score(scores, row, first_key, keys, is_unmasked, [&](float& x, Index key, bool is_key) {
          x = is_fused ? fast_exp2(fmaf(x, qk_scale, -shift)) : fast_exp(x - shift);
          partial.total[row] += SUMS_ROUNDED ? rounded_weight<typename Value::Element>(x) : x;
          if (!is_key) return;
          x = weight(batch, query, key, x);
          max_weight = fmaxf(max_weight, fabsf(x));
          if (const float nan_result = weight_of_nan(batch, query, key); nan_result != nan_result)
            partial.if_nan[row] = nan_result;
        });
        if constexpr (RESCALED) {
          const float earlier = unit[row] * correction;
          unit[row] = power_of_two_below(fmaxf(row_maximum(max_weight), earlier));
          const float inverse = 1 / unit[row];
          for_each_score(scores, row, first_key, keys, true, [&](float& x, Index, bool) { x *= inverse; });
          correction = earlier * inverse;
        }
        partial.scale_results(row, correction);
      }
      gemms.gemm_pv(partial.results, scores, stage + Key::BYTES + Value::offset(key_group() * WARP_KEYS, 0, 0));
      if (STAGES == 1 && step + 1 < stop) __syncthreads(), fill(next, step + 1);
      stage = next;
    };

    Index step = start;
    if (start < unmasked_end) {
      // With a fused scale this loop keeps the maximum in base-2 units, from a finite start.
      if (has_qk_scale)
#pragma unroll
        for (float& running_max : partial.running_max) running_max = -2 * MAX_FUSED_SCORE;
#pragma unroll 1
      for (; step < unmasked_end; ++step) run_step(step, true);
      if (has_qk_scale) {
        bool is_huge = false;
#pragma unroll
        for (float& running_max : partial.running_max)
          is_huge |= fabsf(running_max) > MAX_FUSED_SCORE, running_max *= LN_2;
        cp_async_wait<0>();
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
      run_step(step, false);
      if (params.is_causal && step + 1 == stop && stop < end) {
        bool is_fully_masked = false;
#pragma unroll
        for (int row = 0; row < MMAS_M * 2; ++row)
          is_fully_masked |= query_of(row) < queries && partial.running_max[row] <= params.mask_threshold;
        if (__syncthreads_or(is_fully_masked)) fill(stage, step + 1), stop = end;
      }
    }
    if constexpr (RESCALED)
#pragma unroll
      for (int row = 0; row < MMAS_M * 2; ++row) partial.scale_results(row, unit[row]);

    partial.merge_groups();
    if constexpr (SPLIT_KV)
      if (gridDim.y > 1 && !partial.split_kv_fixup(query_of(0) < queries, partials, counters)) return;
    if (key_group() > 0) return;
    finish(partial, [&](int row, Index column, const Pack<float, WIDTH>& results) {
      if (query_of(row) < queries && column < columns) epilogue(batch, query_of(row), column, results);
    });
  }

  // Clamped so that its inverse is a normal number too, which makes scaling by either exact.
  static DEVICE float power_of_two_below(float x) {
    return __uint_as_float(__float_as_uint(fminf(fmaxf(x, 0x1p-126f), 0x1p126f)) & 0x7f800000);
  }

  // A transpose among the four lanes of a row, after which each has WIDTH adjacent results.
  static DEVICE Pack<float, WIDTH> transposed(Pack<float, WIDTH> own) {
#pragma unroll
    for (int distance = 1; distance < WIDTH / 2; distance *= 2) {
      const bool is_upper = lane_id() & distance;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        if (i / 2 & distance) continue;
        float &low = own[i], &high = own[i + 2 * distance];
        const float other_value = __shfl_xor_sync(~0u, is_upper ? low : high, distance);
        low = is_upper ? other_value : low, high = is_upper ? high : other_value;
      }
    }
    return own;
  }

  template <class Epilogue> static DEVICE void finish(Partial& partial, Epilogue epilogue) {
    constexpr int LANES_PER_VECTOR = WIDTH > 2 ? WIDTH / 2 : 1;
    const u32 thread_rank = lane_id() % 4,
        first = thread_rank % LANES_PER_VECTOR * 8 + thread_rank / LANES_PER_VECTOR * LANES_PER_VECTOR * 2;
#pragma unroll
    for (int row = 0; row < MMAS_M * 2; ++row) {
      const float denominator = row_sum(partial.total[row]), nan_result = row_sum(partial.if_nan[row]);
      // A model that does not subtract the row maximum divides 0 by 0, or anything by infinity.
      const float unshifted = SHIFTED ? 1 : expf(partial.running_max[row]);
      const bool is_number = denominator > 0 && unshifted > 0 && unshifted < infinity();
      const float scale = SHIFTED || denominator * unshifted < infinity() ? 1 / denominator : 0;
#pragma unroll
      for (int i = 0; i < WARP_COLUMNS / 4; i += WIDTH) {
        Pack<float, WIDTH> vector;
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) vector[k] = is_number ? partial.result(row, i + k) * scale : nan_result;
        epilogue(row, warp_column() + i / 2 * 8 + first + i % 2, transposed(vector));
      }
    }
  }
};
