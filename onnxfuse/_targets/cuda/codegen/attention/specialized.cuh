// Warp-specialized, persistent attention for sm_90a, after FlashAttention-3 (Shah et al., 2024).
//
// The first warpgroup is the producer. It picks the block's tiles, and fills three pipelines: Q, K and V. Each
// other warpgroup is a consumer of 64 queries. In a step it issues Q K^T for these keys and P V for the previous
// ones, and runs the softmax while P V is in flight. The consumers take turns to issue (ping-pong), so that one's
// softmax also overlaps another's GEMMs.
//
// Steps go from the last keys to the first, so the masked ones come first. Two shortcuts hold only for ordinary
// data: stopping at the causal bound, and the fused scale. The producer is ahead and cannot wait to hear of
// that, so a consumer that finds otherwise marks the tile, and the producer later issues it again without them.

// A loader fills a tile with one batch's rows from `first_row` on. It arrives at the stage's full mbarrier if it
// is a TmaRows, and otherwise leaves that to its caller.
template <class Tile, int RANK, class Coordinates> struct TmaRows {
  static constexpr bool IS_TMA = true, IS_COMPUTED = false;
  const TensorMap& map;
  Coordinates coordinates;  // of (batch, row), with 0 for the innermost axis

  DEVICE void prefetch() const { prefetch_tensor_map(map); }
  DEVICE void fill(u32 tile, Index batch, Index first_row, Mbarrier full) const {
    if (threadIdx.x > 0) return;
    Pack<int, 8> box = coordinates(batch, first_row);
    full.arrive_and_expect(Tile::BYTES);
#pragma unroll
    for (int panel = 0; panel < Tile::BYTES / Tile::PANEL_BYTES; ++panel)
      tma_load<RANK>(tile + panel * Tile::PANEL_BYTES, map, {panel * 8 * Tile::CHUNK, box[1], box[2], box[3], box[4]}, full);
  }
};
template <class Tile, int RANK, class Coordinates> DEVICE auto tma_rows(const TensorMap& map, Coordinates coordinates) {
  return TmaRows<Tile, RANK, Coordinates>{map, coordinates};
}

template <class Tile, int WIDTH, bool COMPUTED, class Copy> struct CopiedRows {
  static constexpr bool IS_TMA = false, IS_COMPUTED = COMPUTED;  // through registers, and not by cp.async
  Copy copy;  // (to, batch, step, row in the step, position in the row)

  DEVICE void prefetch() const {}
  DEVICE void fill(u32 tile, Index batch, Index first_row, Mbarrier) const {
    const Index step = quotient(first_row, Tile::LINES);
    constexpr u32 PER_ROW = Tile::LENGTH / WIDTH;
    // Tile::for_each_vector unrolls further than a producer has registers for.
#pragma unroll(COMPUTED ? 2 : 1)
    for (u32 vector = threadIdx.x; vector < Tile::LINES * PER_ROW; vector += 128) {
      const u32 row = vector / PER_ROW, position = vector % PER_ROW * WIDTH;
      copy(tile + Tile::offset(0, row, position), batch, step, row, position);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    fence_proxy_async();
  }
};
template <class Tile, int WIDTH, bool COMPUTED, class Copy> DEVICE auto copied_rows(Copy copy) {
  return CopiedRows<Tile, WIDTH, COMPUTED, Copy>{copy};
}

// One tile's work, which travels in Q's pipeline. It has no steps once the tiles have run out.
struct AttentionWork {
  Index batch, first_query, steps, unmasked_steps;
  u32 is_to_be_redone;  // set by the consumers
};

// One step's key terms in shared memory, ordered so that a lane reads four of its own at a time.
struct StagedKeyTerms {
  u32 offset;

  DEVICE float& of_key(u32 key) const {
    return shared_at<float>(offset + (key / 16 * 16 + key % 8 / 2 * 4 + key / 8 % 2 * 2 + key % 2) * 4);
  }
  DEVICE float of_lane(int i) const {
    return bit_cast<Pack<float, 4>>(shared_at<uint4>(offset + i / 4 * 64 + lane_id() % 4 * 16))[i % 4];
  }
};

// With KEY_TERMS, the producer evaluates key_terms(batch, key, is_unmasked), which are the score's and the
// weight's, and passes them on with K. bias(batch, query, key) loads Prefetched::bias, and bias_pair two of them.
template <class GemmQK, class GemmPV, class Softmax, class Query, class Key, class Value, int QUERY_STAGES, int STAGES,
          u32 SECTION_BYTES, bool Q_IN_REGISTERS, bool KEY_TERMS>
struct SpecializedAttention {
  static constexpr int QUERIES = Query::LINES, KEYS = Key::LINES, CONSUMERS = QUERIES / 64;
  static constexpr u32 PRODUCER_BARRIER = 1, TURN_BARRIERS = 2;

  // Shared memory, which AttentionProblem.shared_bytes mirrors.
  static constexpr u32 KEY_TILES = QUERY_STAGES * Query::BYTES, VALUE_TILES = KEY_TILES + STAGES * Key::BYTES,
      TERMS = VALUE_TILES + STAGES * Value::BYTES, WORKS = TERMS + STAGES * KEYS * 8,
      MBARRIERS = WORKS + (QUERY_STAGES * sizeof(AttentionWork) + 7) / 8 * 8;
  static DEVICE Pipeline<QUERY_STAGES> queries() { return {MBARRIERS}; }
  static DEVICE Pipeline<STAGES> keys() { return {MBARRIERS + Pipeline<QUERY_STAGES>::BYTES}; }
  static DEVICE Pipeline<STAGES> values() { return {keys().offset + Pipeline<STAGES>::BYTES}; }
  static DEVICE AttentionWork& work_in(u32 stage) { return shared_at<AttentionWork>(WORKS + stage * sizeof(AttentionWork)); }
  static DEVICE StagedKeyTerms terms_in(u32 stage, int which) { return {TERMS + (stage * 2 + which) * KEYS * 4}; }

  template <class Params, class LoadQuery, class LoadKey, class LoadValue, class KeyTerms, class Bias, class BiasPair>
  static DEVICE void run(const Params& params, Index batches, u32* counter, const LoadQuery& load_query,
                         const LoadKey& load_key, const LoadValue& load_value, KeyTerms key_terms, Bias bias,
                         BiasPair bias_pair) {
    constexpr bool THREADS_FILL = KEY_TERMS || !LoadQuery::IS_TMA || !LoadKey::IS_TMA || !LoadValue::IS_TMA;
    constexpr bool COMPUTES = LoadQuery::IS_COMPUTED || LoadKey::IS_COMPUTED || LoadValue::IS_COMPUTED;
    // They add up to what the block is launched with: 168 for each of 384 threads, or 128 for each of 512.
    constexpr int PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : COMPUTES ? 56 : 40,
        CONSUMER_REGISTERS = CONSUMERS == 3 ? 160 : (3 * 168 - PRODUCER_REGISTERS) / 2;
    if (threadIdx.x == 0) {
      load_query.prefetch(), load_key.prefetch(), load_value.prefetch();
      queries().init(LoadQuery::IS_TMA ? 1 : 128, 128 * CONSUMERS);
      keys().init(LoadKey::IS_TMA + (KEY_TERMS || !LoadKey::IS_TMA) * 128, 4 * CONSUMERS);
      values().init(LoadValue::IS_TMA ? 1 : 128, 4 * CONSUMERS);
      fence_mbarrier_init();
#pragma unroll
      for (u32 stage = 0; stage < QUERY_STAGES; ++stage) work_in(stage).is_to_be_redone = false;
    }
    __syncthreads();
    grid_dependency_wait();
    launch_dependents();
    if (const u32 warpgroup = warp_index() / 4; warpgroup == 0) {
      decrease_registers<PRODUCER_REGISTERS>();
      if (THREADS_FILL || threadIdx.x == 0)
        produce<THREADS_FILL>(params, batches, counter, load_query, load_key, load_value, key_terms);
    } else {
      increase_registers<CONSUMER_REGISTERS>();
      consume(params, warpgroup - 1, bias, bias_pair);
    }
  }

 private:
  // Tiles go head by head. Under a causal mask they go longest first, within sections of heads whose K and
  // V take at most SECTION_BYTES.
  template <class Params> static DEVICE AttentionWork work_of(const Params& params, Index batches, Index tile) {
    const Index tiles = ceil_quotient(params.queries, QUERIES), steps = ceil_quotient(params.keys, KEYS);
    // The first step always takes the masked path.
    if (!params.is_causal) return {quotient(tile, tiles), modulo(tile, tiles) * QUERIES, steps, steps - 1};
    const Index fitting = max(quotient(SECTION_BYTES / (Key::BYTES + Value::BYTES), steps), Index(1)),
        section_heads = ceil_quotient(batches, ceil_quotient(batches, fitting)),
        first_head = quotient(tile, section_heads * tiles) * section_heads,
        heads = at_most(section_heads, batches - first_head), place = tile - first_head * tiles,
        batch = first_head + modulo(place, heads), first_query = (tiles - 1 - quotient(place, heads)) * QUERIES;
    const Index stop = max(ceil_quotient(params.visible_keys(batch, first_query + QUERIES - 1), KEYS), Index(1));
    return {batch, first_query, stop, at_most(quotient(params.visible_keys(batch, first_query), KEYS), stop - 1)};
  }

  template <bool THREADS_FILL, class Params, class LoadQuery, class LoadKey, class LoadValue, class KeyTerms>
  static DEVICE void produce(const Params& params, Index batches, u32* counter, const LoadQuery& load_query,
                             const LoadKey& load_key, const LoadValue& load_value, KeyTerms key_terms) {
    const Index tiles = batches * ceil_quotient(params.queries, QUERIES);
    PipelineState<QUERY_STAGES> query_state;
    PipelineState<STAGES> key_state, value_state;
    Index tile = blockIdx.x;
    // Only a stage that has come back can say whether its tile is to be redone, so each is sent once more, idle.
    for (int idle = 0; idle < QUERY_STAGES; query_state.advance()) {
      AttentionWork& work = work_in(query_state.stage);
      bool is_new = false;
      if (threadIdx.x == 0) {
        queries().producer_acquire(query_state);
        is_new = !work.is_to_be_redone && tile < tiles;
        if (work.is_to_be_redone) work = {work.batch, work.first_query, ceil_quotient(params.keys, KEYS), 0};
        else work = is_new ? work_of(params, batches, tile) : AttentionWork{};
      }
      if constexpr (THREADS_FILL) __syncwarp(), NamedBarrier<128>{PRODUCER_BARRIER}.sync();
      const Index batch = work.batch, steps = work.steps, unmasked_steps = work.unmasked_steps;
      const Mbarrier query_full = queries().full(query_state.stage);
      if (steps > 0) load_query.fill(query_state.stage * Query::BYTES, batch, work.first_query, query_full);
      if (!LoadQuery::IS_TMA || (steps == 0 && threadIdx.x == 0)) query_full.arrive();
      idle = steps > 0 ? 0 : idle + 1;

      // V lags one step behind K, as it does in the consumers. A thread waits only for a stage that it helps to
      // fill, since it could otherwise fall a whole phase behind.
#pragma unroll 1
      for (Index step = steps - 1; steps > 0 && step >= -1; --step) {
        if (step >= 0) {
          const Index key = step * KEYS + threadIdx.x;
          const bool has_term = KEY_TERMS && threadIdx.x < KEYS;
          const auto terms = has_term && key < params.keys ? key_terms(batch, key, step < unmasked_steps) : Pack<float, 2>{};
          if (KEY_TERMS || !LoadKey::IS_TMA || threadIdx.x == 0) keys().producer_acquire(key_state);
          load_key.fill(KEY_TILES + key_state.stage * Key::BYTES, batch, step * KEYS, keys().full(key_state.stage));
          if (has_term)
#pragma unroll
            for (int which = 0; which < 2; ++which) terms_in(key_state.stage, which).of_key(threadIdx.x) = terms[which];
          if (KEY_TERMS || !LoadKey::IS_TMA) keys().full(key_state.stage).arrive();
          key_state.advance();
        }
        if (step + 1 < steps) {
          if (!LoadValue::IS_TMA || threadIdx.x == 0) values().producer_acquire(value_state);
          load_value.fill(VALUE_TILES + value_state.stage * Value::BYTES, batch, (step + 1) * KEYS, values().full(value_state.stage));
          if (!LoadValue::IS_TMA) values().full(value_state.stage).arrive();
          value_state.advance();
        }
      }
      // Causal tiles differ in length, so blocks claim them as they go. Each tile is followed by one claim, so the
      // counter wraps to zero at the last, ready for the next launch.
      if (is_new) tile = gridDim.x + (params.is_causal ? Index(atomicInc(counter, tiles - 1)) : tile);
    }
  }

  static DEVICE u32 warp_row() { return (threadIdx.x / 32 - 4) * 16; }
  // The shuffle tells the compiler that the value is warp-uniform.
  static DEVICE Index uniform(Index x) { return __shfl_sync(~0u, x, 0); }

  template <class Params, class Bias, class BiasPair>
  static DEVICE void consume(const Params& params, u32 consumer, Bias bias, BiasPair bias_pair) {
    const NamedBarrier<256> turn = {TURN_BARRIERS + consumer},
        next_turn = {TURN_BARRIERS + (consumer + 1 == CONSUMERS ? 0 : consumer + 1)};
    if (consumer + 1 == CONSUMERS) next_turn.arrive();
    PipelineState<QUERY_STAGES> query_state;
    PipelineState<STAGES> state, latest;  // of the next K, and of the V that goes with the latest weights
    for (int idle = 0; idle < QUERY_STAGES; query_state.advance()) {
      queries().consumer_wait(query_state);
      AttentionWork& work = work_in(query_state.stage);
      const Index steps = uniform(work.steps), unmasked_steps = uniform(work.unmasked_steps);
      idle = steps > 0 ? 0 : idle + 1;
      if (steps == 0) {
        queries().consumer_release(query_state);
        continue;
      }
      Softmax softmax;
      softmax.batch = uniform(work.batch), softmax.first_query = work.first_query + Index(warp_row());
      softmax.restart();
      typename Softmax::Scores scores;
      u32 weights[Value::STEPS][4];
      float corrections[2];
      Pack<float, 2> biases[2][KEYS / 8];
      const Descriptor<Query, false> query_tile(query_state.stage * Query::BYTES, consumer * 64);
      u32 query_fragments[Query::STEPS][4];
      if constexpr (Q_IN_REGISTERS)
#pragma unroll
        for (int k = 0; k < Query::STEPS; ++k)
          Query::template load_fragment<true>(query_fragments[k], query_state.stage * Query::BYTES, warp_row(), 0, k);

      // These loads are in flight during Q K^T. Any earlier, and widening them would hold up the next turn.
      const auto load_biases = [&](Index step, Step kind) __attribute__((always_inline)) {
#pragma unroll
        for (int i = 0; i < KEYS / 4; ++i) {
          const Index query = softmax.clamped_query(params, i % 2), key = step * KEYS + Index(lane_id() % 4 * 2) + i / 2 * 8;
          const auto if_key = [&](Index key) { return key < params.keys ? bias(softmax.batch, query, key)[0] : 0; };
          biases[i % 2][i / 2] = kind == Step::Ragged ? Pack<float, 2>{if_key(key), if_key(key + 1)} : bias_pair(softmax.batch, query, key);
        }
      };
      const auto issue_qk = [&] {
        const Descriptor<Key> key_tile(KEY_TILES + state.stage * Key::BYTES);
        wgmma_fence(scores[0]);
#pragma unroll
        for (int k = 0; k < Query::STEPS; ++k) {
          if constexpr (Q_IN_REGISTERS) GemmQK::run(scores[0], query_fragments[k], key_tile.at(k), k > 0);
          else GemmQK::run(scores[0], query_tile.at(k), key_tile.at(k), k > 0);
        }
        wgmma_commit();
      };
      const auto issue_pv = [&](PipelineState<STAGES> of) {
        const Descriptor<Value> value_tile(VALUE_TILES + of.stage * Value::BYTES);
        wgmma_fence(softmax.results[0]);
#pragma unroll
        for (int k = 0; k < Value::STEPS; ++k) GemmPV::run(softmax.results[0], weights[k], value_tile.at(k), true);
        wgmma_commit();
      };
      const auto release = [&](Pipeline<STAGES> pipeline, PipelineState<STAGES> of) {
        if (lane_id() == 0) pipeline.consumer_release(of);
      };
      const auto run_softmax = [&](Index step, Step kind) __attribute__((always_inline)) {
        fence_operands(scores[0]);
        if constexpr (!KEY_TERMS) release(keys(), state);
#pragma unroll
        for (int row = 0; row < 2; ++row)
          corrections[row] = softmax.step(params, scores, row, step * KEYS, kind, [&](int i) {
            return Prefetched{terms_in(state.stage, 0).of_lane(i), terms_in(state.stage, 1).of_lane(i), biases[row][i / 2][i % 2]};
          });
        if constexpr (KEY_TERMS) __syncwarp(), release(keys(), state);
        fence_operands(scores[0]);
        latest = state;
        state.advance();
        // This branch also keeps ptxas from moving the wait for P V above the softmax.
        if (step > 0) keys().consumer_wait(state);
      };
      const auto pack_weights = [&] {
#pragma unroll
        for (int k = 0; k < Value::STEPS; ++k) weights_as_fragment<typename Value::Element>(weights[k], scores[0], k);
      };
      const auto run_step = [&](Index step, Step kind) __attribute__((always_inline)) {
        const auto previous = latest;
        turn.sync();
        issue_qk();
        values().consumer_wait(previous);
        issue_pv(previous);
        next_turn.arrive();
        load_biases(step, kind);
        wgmma_wait<1>(scores[0]);
        run_softmax(step, kind);
        wgmma_wait<0>(softmax.results[0]);
        release(values(), previous);
        pack_weights();
#pragma unroll
        for (int row = 0; row < 2; ++row) softmax.scale_results(row, corrections[row]);
      };
      const auto run_first_step = [&](Index step, Step kind) __attribute__((always_inline)) {
        load_biases(step, kind);
        keys().consumer_wait(state);
        issue_qk();
        wgmma_wait<0>(scores[0]);
        run_softmax(step, kind);
      };

      Index step = steps - 1;
      if (steps * KEYS > params.keys) run_first_step(step--, Step::Ragged);
      else run_first_step(step--, Step::Masked);
      pack_weights();
      if (params.is_causal || params.qk_scale > 0)
#pragma unroll 1
        for (; step >= unmasked_steps; --step) run_step(step, Step::Masked);
      bool is_to_be_redone = false;
      if (step >= 0) {
        if (params.qk_scale > 0) softmax.begin_fused_steps();
#pragma unroll 1
        for (; step >= 0; --step) run_step(step, Step::Unmasked);
        if (params.qk_scale > 0) is_to_be_redone = softmax.end_fused_steps();
      }
      values().consumer_wait(latest);
      issue_pv(latest);

      if (params.is_causal && steps * KEYS < params.keys) is_to_be_redone |= softmax.has_fully_masked_row(params);
      if (is_to_be_redone) work.is_to_be_redone = true;
      queries().consumer_release(query_state);
      wgmma_wait<0>(softmax.results[0]);
      release(values(), latest);
      softmax.apply_units();
      if (!__any_sync(~0u, is_to_be_redone)) softmax.finish(params, 0);
      __syncwarp();  // without this, ptxas no longer keeps the descriptors in uniform registers
    }
    // Takes the last turn, so that no arrival is left pending.
    if (consumer == 0) turn.sync();
  }
};
