// Attention's two products. Each kind has:
//
//   start() once the queries are in their tile;
//   multiply(scores, tile, first_key) for a warp's queries times the keys in `tile`;
//   add_values(results, weights, tile) for results += weights x values.

// The sums of one product are nearly the next one's left operand.
template <class T, int ACROSS>
DEVICE void weights_as_fragment(u32 (&fragment)[4], const Pack<float, 4> (&weights)[ACROSS], int step) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    if constexpr (is_same<T, float>) fragment[k] = round_to_tf32(__float_as_uint(weights[step][k % 2 * 2 + k / 2]));
    else fragment[k] = pair_of<T>(weights[step * 2 + k / 2][k % 2 * 2], weights[step * 2 + k / 2][k % 2 * 2 + 1]);
  }
}

template <class T> DEVICE float rounded_weight(float x) {
  if constexpr (is_same<T, float>) return to_tf32(x);
  else return widen(narrow<T>(x));
}

// Each warp by itself, from `row` and `column` of the tiles on. With HOLDS, its queries stay in registers.
template <Math MATH, class Query, class Key, class Value, int ROWS, int KEYS, int COLUMNS, bool HOLDS>
struct WarpAttention {
  using T = typename Query::Element;
  using Scoring = WarpProduct<MATH, Query, Key, ROWS, KEYS>;
  using Scores = typename Scoring::Sums;
  static constexpr int DOWN = ROWS / 16;
  static constexpr bool IS_WGMMA = false, HAS_TENSOR_CORES = MATH != Math::Exact;
  u32 row, column;
  u32 queries[HOLDS ? Query::STEPS : 1][DOWN][4];

  DEVICE void start() {
    if constexpr (HOLDS) {
      await_copies<0>();
#pragma unroll
      for (int i = 0; i < Query::STEPS * DOWN; ++i) {
        Query::template load_fragment<true>(queries[i / DOWN][i % DOWN], 0, row, i % DOWN * 16, i / DOWN);
        Query::round_fragment(queries[i / DOWN][i % DOWN]);
      }
    }
  }

  DEVICE void multiply(Scores& scores, u32 tile, u32 first_key) const {
#pragma unroll
    for (int i = 0; i < DOWN * KEYS / 8; ++i) scores[i % DOWN][i / DOWN] = {};
    if constexpr (HOLDS) {
#pragma unroll
      for (int step = 0; step < Query::STEPS; ++step) multiply_step<Key>(scores, queries[step], tile, first_key, step);
    } else {
      Scoring::multiply_tiles(scores, 0, row, tile, first_key);
    }
  }

  template <class Right, int ACROSS>
  static DEVICE void multiply_step(Pack<float, 4> (&sums)[DOWN][ACROSS], const u32 (&left)[DOWN][4], u32 tile, u32 first, int step) {
#pragma unroll
    for (int j = 0; j < ACROSS / 2; ++j) {
      u32 right[4];
      Right::template load_fragment<false>(right, tile, first, j * 16, step);
      Right::round_fragment(right);
#pragma unroll
      for (int i = 0; i < DOWN; ++i) {
        mma<T>(sums[i][j * 2], left[i], right[0], right[1]);
        mma<T>(sums[i][j * 2 + 1], left[i], right[2], right[3]);
      }
    }
  }

  DEVICE void add_values(Pack<float, 4> (&results)[DOWN][COLUMNS / 8], const Scores& weights, u32 tile) const {
    if constexpr (HAS_TENSOR_CORES) {
#pragma unroll
      for (int step = 0; step < KEYS / Value::STEP; ++step) {
        u32 left[DOWN][4];
#pragma unroll
        for (int i = 0; i < DOWN; ++i) weights_as_fragment<T>(left[i], weights[i], step);
        multiply_step<Value>(results, left, tile, column, step);
      }
    } else {
#pragma unroll
      for (int piece = 0; piece < KEYS / 8; ++piece)
#pragma unroll 1
        for (u32 holder = 0; holder < 4; ++holder)
#pragma unroll
          for (int odd = 0; odd < 2; ++odd) {
            float weight[DOWN * 2];
#pragma unroll
            for (int i = 0; i < DOWN * 2; ++i)
              weight[i] = __shfl_sync(~0u, weights[i / 2][piece][i % 2 * 2 + odd], holder, 4);
#pragma unroll
            for (int j = 0; j < COLUMNS / 8; ++j) {
              const u32 place = Value::offset(piece * 8, holder * 2 + odd, column + j * 8 + lane_id() % 4 * 2);
              const Pack<float, 2> values = shared_at<Pack<float, 2>>(tile + place);
#pragma unroll
              for (int i = 0; i < DOWN * 4; ++i)
                results[i / 4][j][i % 4] = fmaf(weight[i / 2], values[i % 2], results[i / 4][j][i % 4]);
            }
          }
    }
  }
};
