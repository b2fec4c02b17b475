// Attention's two GEMMs on sm_90a, where a warpgroup takes 64 queries.

template <class GemmQK, class GemmPV, class Query, class Key, class Value, int WARP_KEYS, int WARP_COLUMNS>
struct AttentionSm90 {
  using Scores = Pack<float, 4>[1][WARP_KEYS / 8];
  static constexpr bool IS_WGMMA = true;
  u32 row, column;

  DEVICE void start() { row = warpgroup_row(); }

  DEVICE void gemm_qk(Scores& scores, u32 tile, u32) const {
    const Descriptor<Query> queries(0, row);
    const Descriptor<Key> keys(tile);
    wgmma_fence(scores[0]);
#pragma unroll
    for (int step = 0; step < Query::STEPS; ++step) GemmQK::run(scores[0], queries.at(step), keys.at(step), step > 0);
    wgmma_commit();
    wgmma_wait<0>(scores[0]);
  }

  DEVICE void gemm_pv(Pack<float, 4> (&results)[1][WARP_COLUMNS / 8], const Scores& weights, u32 tile) const {
    const Descriptor<Value> values(tile);
    u32 a[Value::STEPS][4];
#pragma unroll
    for (int step = 0; step < Value::STEPS; ++step)
      weights_as_fragment<typename Value::Element>(a[step], weights[0], step);
    wgmma_fence(results[0]);
#pragma unroll
    for (int step = 0; step < Value::STEPS; ++step) GemmPV::run(results[0], a[step], values.at(step), true);
    wgmma_commit();
    wgmma_wait<0>(results[0]);
  }
};
