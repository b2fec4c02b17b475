// Attention's two products. Each kind has:
//
//   start() once the queries are in their tile;
//   multiply(scores, tile, first_key) for a warp's queries times the keys in `tile`;
//   add_values(results, weights, tile) for results += weights x values.

// The sums of one product are nearly the next one's left operand. Floats are not yet rounded.
template <class T, int ACROSS>
DEVICE void weights_as_fragment(u32 (&fragment)[4], const Pack<float, 4> (&weights)[ACROSS], int step) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    if constexpr (is_same<T, float>) fragment[k] = __float_as_uint(weights[step][k % 2 * 2 + k / 2]);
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
  static constexpr int DOWN = ROWS / 16, PANEL_STEPS = 4, PROMOTED_COLUMNS = COLUMNS > 64 ? 32 : 64;
  static constexpr bool IS_WGMMA = false;
  using Results = Pack<float, 4>[DOWN][COLUMNS / 8];
  using Lefts = Operand<MATH, true>[DOWN];
  u32 row, column;
  Lefts queries[HOLDS ? Query::STEPS : 1];

  DEVICE void start() {
    if constexpr (HOLDS) {
      await_copies<0>();
#pragma unroll
      for (int i = 0; i < Query::STEPS * DOWN; ++i) {
        queries[i / DOWN][i % DOWN].template load<Query>(0, row, i % DOWN * 16, i / DOWN);
        queries[i / DOWN][i % DOWN].template prepare<Query>();
      }
    }
  }

  DEVICE void multiply(Scores& scores, u32 tile, u32 first_key) const {
    clear(scores);
    if constexpr (MATH == Math::Exact) {
      Scoring::template multiply_exactly<2>(scores, 0, row, tile, first_key);
    } else if constexpr (MATH == Math::Split) {
      // One panel of the tiles at a time, starting with the last, which may be short.
      constexpr int PANELS = (Query::STEPS - 1) / PANEL_STEPS;
      Scoring::multiply_steps(scores, 0, row, tile, first_key, PANELS * PANEL_STEPS, Query::STEPS);
#pragma unroll 1
      for (int panel = 0; panel < PANELS; ++panel) {
        Scores partial = {};
        Scoring::multiply_steps(partial, panel * Query::PANEL_BYTES, row, tile + panel * Key::PANEL_BYTES, first_key, 0, PANEL_STEPS);
        promote(scores, partial);
      }
      if (__any_sync(~0u, !are_finite(scores))) {
        clear(scores);
        Scoring::template multiply_exactly<1>(scores, 0, row, tile, first_key);
      }
    } else if constexpr (HOLDS) {
#pragma unroll
      for (int step = 0; step < Query::STEPS; ++step) multiply_step<Key>(scores, queries[step], tile, first_key, step);
    } else {
      Scoring::multiply_steps(scores, 0, row, tile, first_key, 0, Query::STEPS);
    }
  }

  DEVICE void add_values(Results& results, const Scores& weights, u32 tile) const {
    if constexpr (MATH == Math::Exact) {
      add_values_exactly(results, weights, tile, column);
    } else if constexpr (MATH == Math::Split) {
      add_split_values<0>(results, weights, tile);
    } else {
      add_values_in_steps(results, weights, tile, column);
    }
  }

  // From the warp's column FIRST on, a few at a time, since their partial sums take registers too.
  template <int FIRST> DEVICE void add_split_values(Results& results, const Scores& weights, u32 tile) const {
    constexpr int END = FIRST + PROMOTED_COLUMNS < COLUMNS ? FIRST + PROMOTED_COLUMNS : COLUMNS, ACROSS = (END - FIRST) / 8;
    Pack<float, 4> partial[DOWN][ACROSS] = {};
    add_values_in_steps(partial, weights, tile, column + FIRST);
    if (__any_sync(~0u, !are_finite(partial))) {
      clear(partial);
      add_values_exactly(partial, weights, tile, column + FIRST);
    }
#pragma unroll
    for (int i = 0; i < DOWN * ACROSS; ++i) promote(results[i / ACROSS][FIRST / 8 + i % ACROSS], partial[i / ACROSS][i % ACROSS]);
    if constexpr (END < COLUMNS) add_split_values<END>(results, weights, tile);
  }

  template <class Right, int ACROSS>
  static DEVICE void multiply_step(Pack<float, 4> (&sums)[DOWN][ACROSS], const Lefts& left, u32 tile, u32 first, int step) {
#pragma unroll
    for (int j = 0; j < ACROSS / 2; ++j) {
      Operand<MATH, false> right;
      right.template load<Right>(tile, first, j * 16, step);
      right.template prepare<Right>();
#pragma unroll
      for (int i = 0; i < DOWN * 2; ++i) mma<T, T>(sums[i / 2][j * 2 + i % 2], left[i / 2], right, i % 2);
    }
  }

  template <int ACROSS>
  static DEVICE void add_values_in_steps(Pack<float, 4> (&results)[DOWN][ACROSS], const Scores& weights, u32 tile, u32 column) {
#pragma unroll
    for (int step = 0; step < KEYS / Value::STEP; ++step) {
      Lefts left;
#pragma unroll
      for (int i = 0; i < DOWN; ++i) {
        weights_as_fragment<T>(left[i].words, weights[i], step);
        left[i].template prepare<Value>();
      }
      multiply_step<Value>(results, left, tile, column, step);
    }
  }

  template <int ACROSS>
  static DEVICE void add_values_exactly(Pack<float, 4> (&results)[DOWN][ACROSS], const Scores& weights, u32 tile, u32 column) {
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
          for (int j = 0; j < ACROSS; ++j) {
            const u32 place = Value::offset(piece * 8, holder * 2 + odd, column + j * 8 + lane_id() % 4 * 2);
            const Pack<float, 2> values = shared_at<Pack<float, 2>>(tile + place);
#pragma unroll
            for (int i = 0; i < DOWN * 4; ++i)
              results[i / 4][j][i % 4] = fmaf(weight[i / 2], values[i % 2], results[i / 4][j][i % 4]);
          }
        }
  }
};
