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
// copy_query, copy_key and copy_value(to, batch, step, row, position) fill the tiles.

template <class Gemms, class Softmax, class Query, class Key, class Value, int QUERY_WARPS, int KEY_WARPS,
          int COLUMN_WARPS, int WARP_QUERIES, int WARP_KEYS, int WARP_COLUMNS, int STAGES, bool SPLIT_KV>
struct Attention {
  static constexpr int THREADS = 32 * QUERY_WARPS * COLUMN_WARPS * KEY_WARPS, QUERIES = QUERY_WARPS * WARP_QUERIES,
      STEP_KEYS = KEY_WARPS * WARP_KEYS, STAGE_BYTES = Key::BYTES + Value::BYTES;

  static DEVICE u32 key_group() { return Softmax::key_group(); }
  static DEVICE u32 warp_row() { return Softmax::thread_rank() / 32 / COLUMN_WARPS * WARP_QUERIES; }
  static DEVICE u32 warp_column() { return Softmax::thread_rank() / 32 % COLUMN_WARPS * WARP_COLUMNS; }

  template <class Params, class CopyQuery, class CopyKey, class CopyValue>
  static DEVICE void run(const Params& params, float* partials, u32* counters, CopyQuery copy_query, CopyKey copy_key,
                         CopyValue copy_value) {
    // A head's last tiles go first, since a causal mask leaves them the most work.
    const Index tiles = ceil_quotient(params.queries, QUERIES), batch = quotient(blockIdx.x, tiles);
    const Index query_tile = (batch + 1) * tiles - 1 - blockIdx.x, first_query = query_tile * QUERIES;

    const Index steps = ceil_quotient(params.keys, STEP_KEYS), steps_per_split = ceil_quotient(steps, gridDim.y);
    const Index start = SPLIT_KV ? blockIdx.y * steps_per_split : 0,
        end = SPLIT_KV ? at_most(start + steps_per_split, steps) : steps;
    Index stop = end, unmasked_end = at_most(quotient(params.keys, STEP_KEYS), end);
    if (params.is_causal) {
      stop = at_most(max(ceil_quotient(params.visible_keys(batch, first_query + QUERIES - 1), STEP_KEYS), start + 1), end);
      // Whether to stop early is decided in the second loop, so that must then have a step.
      unmasked_end = at_most(quotient(params.visible_keys(batch, first_query), STEP_KEYS), stop - (stop < end));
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
      copy_query(to, batch, query_tile, row, dim);
    });
    cp_async_commit();
    Gemms gemms = {warp_row(), warp_column()};
    gemms.start();

    Softmax softmax;
    softmax.batch = batch, softmax.first_query = first_query + Index(warp_row());
    softmax.restart();

    const auto run_step = [&](Index step, Step kind) __attribute__((always_inline)) {
      const u32 next = STAGES == 1 ? stage : 2 * Query::BYTES + STAGE_BYTES - stage;
      cp_async_wait<0, Gemms::IS_WGMMA>();
      if (STAGES > 1 && step + 1 < stop) fill(next, step + 1);
      const Index first_key = step * STEP_KEYS + key_group() * WARP_KEYS;
      typename Softmax::Scores scores;
      gemms.gemm_qk(scores, stage, key_group() * WARP_KEYS);
#pragma unroll
      for (int row = 0; row < Softmax::ROWS; ++row)
        softmax.scale_results(row, softmax.step(params, scores, row, first_key, kind));
      gemms.gemm_pv(softmax.results, scores, stage + Key::BYTES + Value::offset(key_group() * WARP_KEYS, 0, 0));
      if (STAGES == 1 && step + 1 < stop) __syncthreads(), fill(next, step + 1);
      stage = next;
    };

    Index step = start;
    if (start < unmasked_end) {
      if (params.qk_scale > 0) softmax.begin_fused_steps();
#pragma unroll 1
      for (; step < unmasked_end; ++step) run_step(step, Step::Unmasked);
      if (params.qk_scale > 0) {
        const bool is_huge = softmax.end_fused_steps();
        cp_async_wait<0>();
        if (__syncthreads_or(is_huge)) softmax.restart(), fill(stage, step = start);
      }
    }
#pragma unroll 1
    for (; step < stop; ++step) {
      run_step(step, Step::Ragged);
      if (params.is_causal && step + 1 == stop && stop < end && __syncthreads_or(softmax.has_fully_masked_row(params)))
        fill(stage, step + 1), stop = end;
    }

    softmax.apply_units();
    softmax.merge_groups();
    if constexpr (SPLIT_KV)
      if (gridDim.y > 1 && !softmax.split_kv_fixup(softmax.query_of(0) < params.queries, partials, counters)) return;
    if (key_group() == 0) softmax.finish(params, warp_column());
  }
};
