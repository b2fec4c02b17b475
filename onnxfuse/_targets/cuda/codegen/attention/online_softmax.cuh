// The online softmax of both attention kernels: one step over a warp's scores, and the final division.
//
// The model's own arithmetic comes as functors:
//   causal_bound(batch, query) counts the keys that a causal mask leaves to a query.
//   score_mod(batch, query, key, qk, ahead) is the softmax's input, and unmasked_score_mod the same for a visible key.
//   weight(batch, query, key, probability, ahead) multiplies the value; it is linear in the probability.
//   weight_of_nan(batch, query, key, ahead) is that weight where the whole softmax row is NaN.
//   epilogue(batch, query, column, results) takes WIDTH results along a row.

template <class CausalBound, class UnmaskedScoreMod, class ScoreMod, class Weight, class WeightOfNan, class Epilogue>
struct AttentionParams {
  Index queries, keys, columns;
  float qk_scale;  // if positive, unmasked_score_mod is qk times this
  bool is_causal;
  float mask_threshold;  // masked keys still count in a row whose maximum is no more than this
  CausalBound causal_bound;
  UnmaskedScoreMod unmasked_score_mod;
  ScoreMod score_mod;
  Weight weight;
  WeightOfNan weight_of_nan;
  Epilogue epilogue;

  DEVICE Index visible_keys(Index batch, Index query) const {
    return max(at_most(causal_bound(batch, at_most(query, queries - 1)), keys), Index(0));
  }
};
template <class... Functors> AttentionParams(Index, Index, Index, float, bool, float, Functors...) -> AttentionParams<Functors...>;

// What a kernel has fetched ahead for one score. The functors use it only in a kernel that does so.
struct Prefetched {
  float score_term, weight_term;  // the parts that all queries share, such as a padding mask
  float bias;                     // an element of a tensor that has one for each score
};
struct NoPrefetch {
  DEVICE Prefetched operator()(int) const { return {}; }
};

// In an unmasked step all keys exist and all are visible. In a masked one they all exist.
enum class Step { Unmasked, Masked, Ragged };

// SHIFTED says that the model subtracts the row maximum, and RESCALED that a weight may overflow T. With
// SUMS_ROUNDED the denominator sums the rounded weights, so that their rounding does not scale the output.
template <class Partial, class T, int WARP_KEYS, int WIDTH, bool SHIFTED, bool RESCALED, bool SUMS_ROUNDED>
struct OnlineSoftmax : Partial {
  using Partial::ROWS, Partial::running_max, Partial::total, Partial::if_nan;
  using Scores = Pack<float, 4>[ROWS / 2][WARP_KEYS / 8];
  // The scale and the shift fuse into one FMA, whose shift misses the row maximum by its own rounding. Past
  // this magnitude that could matter, so the kernel starts over without the fusion.
  static constexpr float MAX_FUSED_SCORE = 65536;

  Index batch, first_query;  // the warp's
  float unit[ROWS];          // with RESCALED, the largest weight so far, which is the results' unit

  DEVICE Index query_of(int row) const { return first_query + Index(row * 8 + lane_id() / 4); }
  // Rows past the end repeat the last, so that the functors' loads stay in bounds.
  template <class Params> DEVICE Index clamped_query(const Params& params, int row) const {
    return at_most(query_of(row), params.queries - 1);
  }

  DEVICE void restart() {
    Partial::clear();
#pragma unroll
    for (float& x : unit) x = 0;
  }

  // Unmasked steps with a fused scale keep the maximum in base-2 units, and finite.
  DEVICE void begin_fused_steps() {
#pragma unroll
    for (float& x : running_max) x = fmaxf(x * LOG2_E, -2 * MAX_FUSED_SCORE);
  }
  // True if a score was too large for them.
  DEVICE bool end_fused_steps() {
    bool is_huge = false;
#pragma unroll
    for (float& x : running_max) is_huge |= fabsf(x) > MAX_FUSED_SCORE, x *= LN_2;
    return is_huge;
  }

  // Whether the keys past the causal bound count after all, in one of this lane's rows.
  template <class Params> DEVICE bool has_fully_masked_row(const Params& params) const {
    bool found = false;
#pragma unroll
    for (int row = 0; row < ROWS; ++row) found |= query_of(row) < params.queries && running_max[row] <= params.mask_threshold;
    return found;
  }

  // Turns one row of Q K^T into weights, and returns the factor by which the row's earlier results must be
  // scaled. `prefetched(i)` is for this lane's key i.
  template <class Params, class Prefetch = NoPrefetch>
  DEVICE float step(const Params& params, Scores& scores, int row, Index first_key, Step kind, Prefetch prefetched = {}) {
    const bool is_unmasked = kind == Step::Unmasked, is_full = kind != Step::Ragged, is_fused = is_unmasked && params.qk_scale > 0;
    const float qk_scale = params.qk_scale * LOG2_E;
    const Index query = clamped_query(params, row), keys = params.keys;
    float new_max, max_weight = 0;
    for_each_score(scores, row, first_key, keys, is_full, [&](float& x, Index key, bool is_key, int i) {
      const Prefetched ahead = prefetched(i);
      if (!is_fused)
        x = is_unmasked ? params.unmasked_score_mod(batch, query, key, x, ahead)
                        : is_key ? params.score_mod(batch, query, key, x, ahead) : -infinity();
      new_max = i == 0 ? x : fmaxf(new_max, x);
    });
    new_max = fmaxf(row_maximum(new_max) * (is_fused ? qk_scale : 1), running_max[row]);
    const float shift = is_fused ? new_max : shift_for(new_max);
    const float correction = is_fused ? fast_exp2(running_max[row] - shift) : fast_exp(running_max[row] - shift);
    running_max[row] = new_max;
    for_each_score(scores, row, first_key, keys, is_full, [&](float& x, Index key, bool is_key, int i) {
      x = is_fused ? fast_exp2(fmaf(x, qk_scale, -shift)) : fast_exp(x - shift);
      const float summand = SUMS_ROUNDED ? rounded_weight<T>(x) : x;
      total[row] = i == 0 ? fmaf(total[row], correction, summand) : total[row] + summand;
      const Prefetched ahead = prefetched(i);
      if (!is_key) return;
      x = params.weight(batch, query, key, x, ahead);
      max_weight = fmaxf(max_weight, fabsf(x));
      if (const float nan_result = params.weight_of_nan(batch, query, key, ahead); nan_result != nan_result) if_nan[row] = nan_result;
    });
    if constexpr (!RESCALED) return correction;
    const float earlier = unit[row] * correction;
    unit[row] = power_of_two_below(fmaxf(row_maximum(max_weight), earlier));
    const float inverse = 1 / unit[row];
    for_each_score(scores, row, first_key, keys, true, [&](float& x, Index, bool, int) { x *= inverse; });
    return earlier * inverse;
  }

  // After the last step, and before partials are merged.
  DEVICE void apply_units() {
    if constexpr (RESCALED)
#pragma unroll
      for (int row = 0; row < ROWS; ++row) Partial::scale_results(row, unit[row]);
  }

  // Divides by the row sums, and runs the epilogue on the warp's columns.
  template <class Params> DEVICE void finish(const Params& params, u32 first_column) {
    constexpr int LANES_PER_VECTOR = WIDTH > 2 ? WIDTH / 2 : 1;
    const u32 thread_rank = lane_id() % 4,
        first = thread_rank % LANES_PER_VECTOR * 8 + thread_rank / LANES_PER_VECTOR * LANES_PER_VECTOR * 2;
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const float denominator = row_sum(total[row]), nan_result = row_sum(if_nan[row]);
      // A model that does not subtract the row maximum divides 0 by 0, or anything by infinity.
      const float unshifted = SHIFTED ? 1 : expf(running_max[row]);
      const bool is_number = denominator > 0 && unshifted > 0 && unshifted < infinity();
      const float scale = SHIFTED || denominator * unshifted < infinity() ? 1 / denominator : 0;
#pragma unroll
      for (int i = 0; i < Partial::MMAS_N * 2; i += WIDTH) {
        Pack<float, WIDTH> vector;
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) vector[k] = is_number ? Partial::result(row, i + k) * scale : nan_result;
        vector = transposed(vector);
        const Index column = first_column + i / 2 * 8 + first + i % 2;
        if (query_of(row) < params.queries && column < params.columns) params.epilogue(batch, query_of(row), column, vector);
      }
    }
  }

 private:
  // Calls visit(score, key, whether the key exists, its number in this lane) for this lane's part of one row.
  template <class Visit>
  static DEVICE void for_each_score(Scores& scores, int row, Index first_key, Index keys, bool is_full, Visit visit) {
#pragma unroll
    for (int i = 0; i < WARP_KEYS / 4; ++i) {
      const Index key = first_key + Index(lane_id() % 4 * 2) + (i / 2 * 8 + i % 2);
      visit(scores[row / 2][i / 2][row % 2 * 2 + i % 2], key, is_full || key < keys, i);
    }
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
};
