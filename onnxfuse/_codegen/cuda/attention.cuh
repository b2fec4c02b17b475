// Attention with an online softmax: the scores never leave the registers.
//
// Each warp takes ROWS queries through the keys, KEYS at a time, keeping the largest score so far,
// the sum of exponentials and the weighted values. The next keys and values arrive meanwhile.
//
//   copy_query, copy_key and copy_value(to, batch, row, column) fill the tiles.
//   score(batch, query, key, product) is the softmax's input.
//   weight(batch, query, key, probability) multiplies the value; it scales with the probability.
//   weight_of_nan(batch, query, key) is that weight where the whole softmax row is NaN.
//   epilogue(batch, query, column, results) takes WIDTH results along a row.

template <Math MATH, class Query, class Key, class Value, int WARPS, int ROWS, int KEYS, int COLUMNS, int WIDTH,
          bool SHIFTED>
struct Attention {
  using T = typename Query::Element;
  using Scoring = WarpProduct<MATH, Query, Key, ROWS, KEYS>;
  static constexpr int THREADS = 32 * WARPS, DOWN = ROWS / 16, STAGE_BYTES = Key::BYTES + Value::BYTES;
  using Scores = typename Scoring::Sums;
  using Results = Pack<float, 4>[DOWN][COLUMNS / 8];

  static DEVICE float exponential(float x) {
    x *= 1.4426950408889634f;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  // The four lanes of a row share it.
  template <class Combine> static DEVICE float over_row(float x, Combine combined) {
    x = combined(x, __shfl_xor_sync(~0u, x, 1));
    return combined(x, __shfl_xor_sync(~0u, x, 2));
  }

  // Calls visit(score, key, whether there is such a key) for this lane's part of one row.
  template <class Visit>
  static DEVICE void each_score(Scores& scores, int row, Index first_key, Index keys, bool is_full, Visit visit) {
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) {
      const Index key = first_key + i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
      visit(scores[row / 2][i / 2][row % 2 * 2 + i % 2], key, is_full || key < keys);
    }
  }

  template <class CopyQuery, class CopyKey, class CopyValue, class Score, class Weight, class WeightOfNan,
            class Epilogue>
  static DEVICE void run(Index queries, Index keys, Index columns, CopyQuery copy_query, CopyKey copy_key,
                         CopyValue copy_value, Score score, Weight weight, WeightOfNan weight_of_nan,
                         Epilogue epilogue) {
    const float infinity = __int_as_float(0x7f800000);
    const Index tiles = ceil_quotient(queries, WARPS * ROWS), batch = quotient(blockIdx.x, tiles);
    const Index first_query = (blockIdx.x - batch * tiles) * WARPS * ROWS, warp_row = threadIdx.x / 32 * ROWS;
    const auto query_of = [&](int row) { return first_query + warp_row + row * 8 + Index(lane_id() / 4); };
    const auto fill = [&](u32 stage, Index first_key) {
      Key::template each_piece<THREADS>(stage, [&](u32, u32 to, Index key, Index term) {
        copy_key(to, batch, first_key + key, term);
      });
      Value::template each_piece<THREADS>(stage + Key::BYTES, [&](u32, u32 to, Index column, Index key) {
        copy_value(to, batch, first_key + key, column);
      });
      commit_copies();
    };
    Query::template each_piece<THREADS>(0, [&](u32, u32 to, Index row, Index term) {
      copy_query(to, batch, first_query + row, term);
    });
    u32 stage = Query::BYTES;
    fill(stage, 0);

    Results results = {};
    float largest[DOWN * 2], total[DOWN * 2], if_nan[DOWN * 2];
#pragma unroll
    for (int row = 0; row < DOWN * 2; ++row) largest[row] = -infinity, total[row] = 0, if_nan[row] = 0;

    const auto take_keys = [&](Index first_key, bool is_full) __attribute__((always_inline)) {
      Scores scores = {};
      Scoring::multiply_tiles(scores, 0, warp_row, stage, 0);
#pragma unroll
      for (int row = 0; row < DOWN * 2; ++row) {
        const Index query = at_most(query_of(row), queries - 1);
        float top = largest[row];
        each_score(scores, row, first_key, keys, is_full, [&](float& x, Index key, bool is_key) {
          x = is_key ? score(batch, query, key, x) : -infinity;
          top = fmaxf(top, x);
        });
        top = over_row(top, [](float a, float b) { return fmaxf(a, b); });
        // While every key so far is hidden, subtracting -infinity would make NaN.
        const float shift = top == -infinity ? 0 : top, shrink = exponential(largest[row] - shift);
        largest[row] = top;
        total[row] *= shrink;
        each_score(scores, row, first_key, keys, is_full, [&](float& x, Index key, bool is_key) {
          x = exponential(x - shift);
          total[row] += x;
          if (!is_key) return;
          x = weight(batch, query, key, x);
          if (const float unruly = weight_of_nan(batch, query, key); unruly != unruly) if_nan[row] = unruly;
        });
#pragma unroll
        for (int i = 0; i < COLUMNS / 4; ++i) results[row / 2][i / 2][row % 2 * 2 + i % 2] *= shrink;
      }
      add_values(results, scores, stage + Key::BYTES);
    };

#pragma unroll 1
    for (Index first_key = 0; first_key < keys; first_key += KEYS) {
      const u32 next = 2 * Query::BYTES + STAGE_BYTES - stage;
      await_copies<0>();
      if (first_key + KEYS < keys) fill(next, first_key + KEYS);
      if (first_key + KEYS <= keys) take_keys(first_key, true);
      else take_keys(first_key, false);
      stage = next;
    }

#pragma unroll
    for (int row = 0; row < DOWN * 2; ++row) {
      const auto sum = [](float a, float b) { return a + b; };
      const float whole = over_row(total[row], sum), unruly = over_row(if_nan[row], sum), scale = 1 / whole;
      // A model that does not subtract the largest score divides 0 by 0, or infinity by infinity.
      const float unshifted = SHIFTED ? 1 : expf(largest[row]);
      const bool is_number = whole > 0 && unshifted > 0 && unshifted < infinity;
      if (query_of(row) >= queries) continue;
#pragma unroll
      for (int i = 0; i < COLUMNS / 4; i += WIDTH) {
        Pack<float, WIDTH> piece;
#pragma unroll
        for (int k = 0; k < WIDTH; ++k)
          piece[k] = is_number ? results[row / 2][i / 2][row % 2 * 2 + i % 2 + k] * scale : unruly;
        const Index column = i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
        if (column < columns) epilogue(batch, query_of(row), column, piece);
      }
    }
  }

  static DEVICE u32 pair_of(float low, float high) {
    u32 pair;
    if constexpr (is_same<T, f16>) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    else asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
  }

  // results += weights x values. The sums of one product are nearly the next one's left operand.
  static DEVICE void add_values(Results& results, const Scores& weights, u32 tile) {
    if constexpr (MATH == Math::Exact) {
#pragma unroll
      for (int piece = 0; piece < KEYS / 8; ++piece)
#pragma unroll 1
        for (u32 holder = 0; holder < 4; ++holder)
#pragma unroll
          for (int odd = 0; odd < 2; ++odd) {
            float weight[DOWN * 2];
#pragma unroll
            for (int row = 0; row < DOWN * 2; ++row)
              weight[row] = __shfl_sync(~0u, weights[row / 2][piece][row % 2 * 2 + odd], holder, 4);
#pragma unroll
            for (int j = 0; j < COLUMNS / 8; ++j) {
              const u32 place = Value::offset(piece * 8, holder * 2 + odd, j * 8 + lane_id() % 4 * 2);
              const Pack<float, 2> values = shared_at<Pack<float, 2>>(tile + place);
#pragma unroll
              for (int i = 0; i < DOWN * 4; ++i)
                results[i / 4][j][i % 4] = fmaf(weight[i / 2], values[i % 2], results[i / 4][j][i % 4]);
            }
          }
    } else {
#pragma unroll
      for (int step = 0; step < Value::STEPS; ++step) {
        u32 left[DOWN][4];
#pragma unroll
        for (int i = 0; i < DOWN; ++i)
#pragma unroll
          for (int k = 0; k < 4; ++k) {
            if constexpr (MATH == Math::Tf32) {
              left[i][k] = round_to_tf32(__float_as_uint(weights[i][step][k % 2 * 2 + k / 2]));
            } else {
              const Pack<float, 4>& piece = weights[i][step * 2 + k / 2];
              left[i][k] = pair_of(piece[k % 2 * 2], piece[k % 2 * 2 + 1]);
            }
          }
#pragma unroll
        for (int j = 0; j < COLUMNS / 16; ++j) {
          u32 right[4];
          Value::template load_fragment<false>(right, tile, 0, j * 16, step);
          Value::round_fragment(right);
#pragma unroll
          for (int i = 0; i < DOWN; ++i) {
            mma<T>(results[i][j * 2], left[i], right[0], right[1]);
            mma<T>(results[i][j * 2 + 1], left[i], right[2], right[3]);
          }
        }
      }
    }
  }
};
