// Attention's two products on sm_90a, where four warps take 64 queries together.

template <class Scoring, class Mixing, class Query, class Key, class Value, int KEYS, int COLUMNS>
struct GroupAttention {
  using Scores = Pack<float, 4>[1][KEYS / 8];
  static constexpr bool IS_WGMMA = true;
  u32 row, column;

  DEVICE void start() { row = group_row(); }

  DEVICE void multiply(Scores& scores, u32 tile, u32) const {
    const Descriptor<Query> queries(0, row);
    const Descriptor<Key> keys(tile);
    begin_products(scores[0]);
#pragma unroll
    for (int step = 0; step < Query::STEPS; ++step) Scoring::run(scores[0], queries.at(step), keys.at(step), step > 0);
    commit_products();
    await_products<0>(scores[0]);
  }

  DEVICE void add_values(Pack<float, 4> (&results)[1][COLUMNS / 8], const Scores& weights, u32 tile) const {
    const Descriptor<Value> values(tile);
    u32 left[Value::STEPS][4];
#pragma unroll
    for (int step = 0; step < Value::STEPS; ++step) weights_as_fragment<typename Value::Element>(left[step], weights[0], step);
    begin_products(results[0]);
#pragma unroll
    for (int step = 0; step < Value::STEPS; ++step) Mixing::run(results[0], left[step], values.at(step), true);
    commit_products();
    await_products<0>(results[0]);
  }
};
