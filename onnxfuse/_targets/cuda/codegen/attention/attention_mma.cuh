// Attention's two GEMMs, Q K^T and P V. Each implementation has:
//
//   start(), called once the copy of the queries is issued;
//   gemm_qk(scores, tile, first_key) for a warp's queries times the keys in `tile`;
//   gemm_pv(results, weights, tile) for results += weights x values.

// Repacks the accumulators of Q K^T as an A fragment of P V. Floats are not yet rounded to tf32.
template <class T, int MMAS_N>
DEVICE void weights_as_fragment(u32 (&fragment)[4], const Pack<float, 4> (&weights)[MMAS_N], int step) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    if constexpr (is_same<T, float>) fragment[k] = __float_as_uint(weights[step][k % 2 * 2 + k / 2]);
    else fragment[k] = pack_pair<T>(weights[step * 2 + k / 2][k % 2 * 2], weights[step * 2 + k / 2][k % 2 * 2 + 1]);
  }
}

template <class T> DEVICE float rounded_weight(float x) {
  if constexpr (is_same<T, float>) return to_tf32(x);
  else return widen(narrow<T>(x));
}

// The mma.sync version, in which each warp starts at `row` and `column` of the tiles.
template <Math MATH, class Query, class Key, class Value, int WARP_QUERIES, int WARP_KEYS, int WARP_COLUMNS,
          bool Q_IN_REGISTERS>
struct AttentionSm80 {
  using T = typename Query::Element;
  using GemmQK = WarpMma<MATH, Query, Key, WARP_QUERIES, WARP_KEYS>;
  using Scores = typename GemmQK::Accumulators;
  static constexpr int MMAS_M = WARP_QUERIES / 16, PANEL_STEPS = 4, PROMOTED_COLUMNS = WARP_COLUMNS > 64 ? 32 : 64;
  static constexpr bool IS_WGMMA = false;
  using Results = Pack<float, 4>[MMAS_M][WARP_COLUMNS / 8];
  using FragmentsA = OperandFragment<MATH, true>[MMAS_M];
  u32 row, column;
  FragmentsA queries[Q_IN_REGISTERS ? Query::STEPS : 1];

  DEVICE void start() {
    if constexpr (Q_IN_REGISTERS) {
      cp_async_wait<0>();
#pragma unroll
      for (int i = 0; i < Query::STEPS * MMAS_M; ++i) {
        queries[i / MMAS_M][i % MMAS_M].template load<Query>(0, row, i % MMAS_M * 16, i / MMAS_M);
        queries[i / MMAS_M][i % MMAS_M].template prepare<Query>();
      }
    }
  }

  DEVICE void gemm_qk(Scores& scores, u32 tile, u32 first_key) const {
    clear(scores);
    if constexpr (MATH == Math::Simt) {
      GemmQK::template multiply_simt<2>(scores, 0, row, tile, first_key);
    } else if constexpr (MATH == Math::SplitTf32) {
      // One panel of the tiles at a time, starting with the last, which may be short.
      constexpr int PANELS = (Query::STEPS - 1) / PANEL_STEPS;
      GemmQK::multiply_steps(scores, 0, row, tile, first_key, PANELS * PANEL_STEPS, Query::STEPS);
#pragma unroll 1
      for (int panel = 0; panel < PANELS; ++panel) {
        Scores partial = {};
        GemmQK::multiply_steps(partial, panel * Query::PANEL_BYTES, row, tile + panel * Key::PANEL_BYTES, first_key, 0,
                               PANEL_STEPS);
        promote(scores, partial);
      }
      if (__any_sync(~0u, !are_finite(scores))) {
        clear(scores);
        GemmQK::template multiply_simt<1>(scores, 0, row, tile, first_key);
      }
    } else if constexpr (Q_IN_REGISTERS) {
#pragma unroll
      for (int step = 0; step < Query::STEPS; ++step) multiply_step<Key>(scores, queries[step], tile, first_key, step);
    } else {
      GemmQK::multiply_steps(scores, 0, row, tile, first_key, 0, Query::STEPS);
    }
  }

  DEVICE void gemm_pv(Results& results, const Scores& weights, u32 tile) const {
    if constexpr (MATH == Math::Simt) {
      gemm_pv_simt(results, weights, tile, column);
    } else if constexpr (MATH == Math::SplitTf32) {
      gemm_pv_split<0>(results, weights, tile);
    } else {
      gemm_pv_mma(results, weights, tile, column);
    }
  }

  // From the warp's column FIRST on, a few at a time, since the partial accumulators take registers too.
  template <int FIRST> DEVICE void gemm_pv_split(Results& results, const Scores& weights, u32 tile) const {
    constexpr int END = FIRST + PROMOTED_COLUMNS < WARP_COLUMNS ? FIRST + PROMOTED_COLUMNS : WARP_COLUMNS,
        MMAS_N = (END - FIRST) / 8;
    Pack<float, 4> partial[MMAS_M][MMAS_N] = {};
    gemm_pv_mma(partial, weights, tile, column + FIRST);
    if (__any_sync(~0u, !are_finite(partial))) {
      clear(partial);
      gemm_pv_simt(partial, weights, tile, column + FIRST);
    }
#pragma unroll
    for (int i = 0; i < MMAS_M * MMAS_N; ++i)
      promote(results[i / MMAS_N][FIRST / 8 + i % MMAS_N], partial[i / MMAS_N][i % MMAS_N]);
    if constexpr (END < WARP_COLUMNS) gemm_pv_split<END>(results, weights, tile);
  }

  template <class TileB, int MMAS_N>
  static DEVICE void multiply_step(Pack<float, 4> (&acc)[MMAS_M][MMAS_N], const FragmentsA& a, u32 tile, u32 first,
                                   int step) {
#pragma unroll
    for (int j = 0; j < MMAS_N / 2; ++j) {
      OperandFragment<MATH, false> b;
      b.template load<TileB>(tile, first, j * 16, step);
      b.template prepare<TileB>();
#pragma unroll
      for (int i = 0; i < MMAS_M * 2; ++i) mma<T, T>(acc[i / 2][j * 2 + i % 2], a[i / 2], b, i % 2);
    }
  }

  template <int MMAS_N>
  static DEVICE void gemm_pv_mma(Pack<float, 4> (&results)[MMAS_M][MMAS_N], const Scores& weights, u32 tile,
                                 u32 column) {
#pragma unroll
    for (int step = 0; step < WARP_KEYS / Value::STEP; ++step) {
      FragmentsA a;
#pragma unroll
      for (int i = 0; i < MMAS_M; ++i) {
        weights_as_fragment<T>(a[i].words, weights[i], step);
        a[i].template prepare<Value>();
      }
      multiply_step<Value>(results, a, tile, column, step);
    }
  }

  template <int MMAS_N>
  static DEVICE void gemm_pv_simt(Pack<float, 4> (&results)[MMAS_M][MMAS_N], const Scores& weights, u32 tile,
                                  u32 column) {
#pragma unroll
    for (int fragment = 0; fragment < WARP_KEYS / 8; ++fragment)
#pragma unroll 1
      for (u32 source_lane = 0; source_lane < 4; ++source_lane)
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
          float weight[MMAS_M * 2];
#pragma unroll
          for (int i = 0; i < MMAS_M * 2; ++i)
            weight[i] = __shfl_sync(~0u, weights[i / 2][fragment][i % 2 * 2 + odd], source_lane, 4);
#pragma unroll
          for (int j = 0; j < MMAS_N; ++j) {
            const u32 offset = Value::offset(fragment * 8, source_lane * 2 + odd, column + j * 8 + lane_id() % 4 * 2);
            const Pack<float, 2> values = shared_at<Pack<float, 2>>(tile + offset);
#pragma unroll
            for (int i = 0; i < MMAS_M * 4; ++i)
              results[i / 4][j][i % 4] = fmaf(weight[i / 2], values[i % 2], results[i / 4][j][i % 4]);
          }
        }
  }
};
