// Flash attention. A task runs a block of one head's queries over the keys, BLOCK_KEYS at a time, with an online softmax.
//
// A micro-tile's scores are computed in the buffer that is the A operand of P * V, so they never leave the cache.
// The generated functors:
//
//   pack_query(call, batch, query, to) packs one row of Q.
//   pack_keys(call, batch, first, end, packed, staging) packs up to NR keys as a B panel.
//   pack_values(call, batch, first, end, column, packed, staging) packs up to NR columns of those keys' values.
//   load_keys(call, batch, first, end, to) and load_values copy plain rows. They replace those two if there are
//     FEW_QUERIES, as in decoding, where making panels would cost more than the products.
//   compute_per_key(call, batch, first, end, to) computes the PER_KEY subexpressions of the score that no query affects.
//   causal_bound(call, batch, query) returns how many keys a causal mask leaves visible to the query.
//   score_mod(call, batch, query, first, end, row, per_key) turns Q * K^T into scores, and returns each lane's maximum.
//   weight_mod(call, batch, query, first, end, row) turns their exponentials into unnormalized weights.
//   nan_row_result(call, batch, query) returns the result of a query whose whole softmax row is NaN.
//   epilogue(call, batch, query, output) consumes one row.
//
// If K_PACK is 2, Q, K, V and the weights are packed as pairs of bfloat16, and the scores stay float32.
//
// SUBTRACTS_MAX says that the model's softmax subtracts the row maximum. Masked keys are skipped, except in a row whose
// maximum is at most MASK_THRESHOLD, where they still carry weight.

INLINE vf32 add_f32(vf32 a, vf32 b) { return a + b; }

#define PADDED_V_DIM ((V_HEAD_DIM + NR - 1) / NR * NR)
#define HEAD_WORDS ((HEAD_DIM + K_PACK - 1) / K_PACK)
#define QUERY_LD ((HEAD_WORDS + LANES - 1) / LANES * LANES)
#define KEY_PANEL_SIZE ((HEAD_WORDS + LANES) * NR)
#define BLOCK_WORDS (BLOCK_KEYS / K_PACK)

// The online softmax of one query. `sum` and `output` are scaled by exp(-max).
typedef struct {
  vf32 sum;
  f32 output[PADDED_V_DIM], max;
} RowState;

typedef struct {
  f32 scores[MR * BLOCK_KEYS], staging[NR * PACK_LD], keys[BLOCK_KEYS / NR * KEY_PANEL_SIZE], values[BLOCK_WORDS * PADDED_V_DIM];
  f32 pairs[MR * BLOCK_WORDS], per_key[PER_KEY * BLOCK_KEYS];
} Scratch;

// In place. Returns each lane's sum. A weight small enough to make subnormal products, which are slow, flushes to zero.
INLINE vf32 exponentiate(vf32* scores, Index count, vf32 shift) {
#define WEIGHT(score) ({ const vf32 x = (score - shift) * 1.442695f; (vf32)((vi32)exp2_nonpositive(x) & ~(x < -100.0f)); })
  vf32 total = {0};
  // Unrolled by four, to hide the latency of the polynomial.
  for (; count >= 4; count -= 4, scores += 4) {
    const vf32 a = WEIGHT(scores[0]), b = WEIGHT(scores[1]), c = WEIGHT(scores[2]), d = WEIGHT(scores[3]);
    scores[0] = a, scores[1] = b, scores[2] = c, scores[3] = d;
    total += (a + b) + (c + d);
  }
  for (; count; --count, ++scores) total += *scores = WEIGHT(*scores);
  return total;
}

#if K_PACK == 2
INLINE vf32 as_pairs(vf32 low, vf32 high) { vf32 y; __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(y) : "v"(low), "v"(high)); return y; }

// As exponentiate, into `pairs`. The relative error of 1.1e-4 is far below that of the rounding.
INLINE vf32 exponentiate_to_pairs(const vf32* scores, Index count, vf32 shift, vf32* pairs) {
#define ROUGH_WEIGHT(score) ({                                                                                \
  const vf32 x = max_f32(splat_f32(-127 / 1.442695f), score - shift), log2e = splat_f32(1.442695f);           \
  const vf32 rounded = multiply_add(x, log2e, splat_f32(ROUND_MAGIC + 127));                                  \
  const vf32 r = multiply_add(x, log2e, (ROUND_MAGIC + 127) - rounded);                                       \
  POLYNOMIAL(r, 0.05500893f, 0.24221097f, 0.69328293f, 1) * (vf32)((vi32)rounded << 23); })
  vf32 total = {0};
  for (; count >= 4; count -= 4, scores += 4) {
    const vf32 a = ROUGH_WEIGHT(scores[0]), b = ROUGH_WEIGHT(scores[1]), c = ROUGH_WEIGHT(scores[2]), d = ROUGH_WEIGHT(scores[3]);
    *pairs++ = as_pairs(a, b), *pairs++ = as_pairs(c, d);
    total += (a + b) + (c + d);
  }
  for (u16* to = (u16*)pairs; count; --count, ++scores, to += LANES) {
    const vf32 weights = ROUGH_WEIGHT(*scores);
    store_bfloat16(to, weights, LANES), total += weights;
  }
  return total;
}
#endif

// Leaves row i's weights where multiply_values reads them. Returns each lane's sum of exponentials.
INLINE vf32 make_weights(const Call* call, Scratch* scratch, Index batch, Index query, int i, Index first, Index end, vf32 shift) {
  f32* const scores = scratch->scores + i * BLOCK_KEYS;
  const Index vectors = ceil_div(end - first, LANES);
#if K_PACK == 2
  f32* const pairs = scratch->pairs + i * BLOCK_WORDS;
  if (!HAS_WEIGHT_MOD) return exponentiate_to_pairs((vf32*)scores, vectors, shift, (vf32*)pairs);
#endif
  const vf32 total = exponentiate((vf32*)scores, vectors, shift);
  weight_mod(call, batch, query + i, first, end, scores);
#if K_PACK == 2
  for (Index key = 0; key < end - first; key += LANES)
    store_bfloat16((u16*)pairs + key, load_f32(scores + key, index_min(end - first - key, LANES)), LANES);
#endif
  return total;
}

#if FEW_QUERIES
#define EACH_QUERY UNROLLED for (int i = 0; i < FEW_QUERIES; ++i)
#define EACH_VECTOR(length) UNROLLED for (int at = 0; at < length; at += LANES)
#define pack_block(...) (void)0

// Lane n of the result is the sum of the lanes of x[n].
#define UNZIP_LANE(odd, n) (2 * n + odd)
INLINE vf32 sum_each(vf32 x[LANES]) {
  UNROLLED for (int count = LANES / 2; count; count /= 2)
    UNROLLED for (int n = 0; n < count; ++n)
      x[n] = SHUFFLE(x[2 * n], x[2 * n + 1], ALL_LANES(UNZIP_LANE, 0)) + SHUFFLE(x[2 * n], x[2 * n + 1], ALL_LANES(UNZIP_LANE, 1));
  return x[0];
}

INLINE void multiply_keys(const Call* call, Scratch* scratch, const f32* queries, Index batch, int height, Index start,
                          Index first, Index end) {
  for (Index key = first; key < end; key += LANES) {
    vf32 sums[FEW_QUERIES][LANES];
    load_keys(call, batch, key, index_min(key + LANES, end), scratch->staging);
    for (int lane = 0; lane < LANES; ++lane) {
      const f32* const row = scratch->staging + index_min(lane, end - 1 - key) * HEAD_DIM;
      EACH_QUERY {
        vf32 sum = {0};
        EACH_VECTOR(HEAD_DIM) {
          const int count = index_min(HEAD_DIM - at, LANES);
          sum = multiply_add(load_f32(row + at, count), load_f32(queries + index_min(i, height - 1) * QUERY_LD + at, count), sum);
        }
        sums[i][lane] = sum;
      }
    }
    for (int i = 0; i < FEW_QUERIES; ++i) store_f32(scratch->scores + i * BLOCK_KEYS + (key - first), sum_each(sums[i]), LANES);
  }
}

INLINE void multiply_values(const Call* call, Scratch* scratch, RowState* rows, Index batch, int height, Index start,
                            Index first, Index end) {
  vf32 sums[FEW_QUERIES][PADDED_V_DIM / LANES];
  EACH_QUERY EACH_VECTOR(PADDED_V_DIM) sums[i][at / LANES] = (vf32){0};
  for (Index key = first; key < end;) {
    const Index last = index_min(key + LANES, end);
    load_values(call, batch, key, last, scratch->staging);
    for (const f32* row = scratch->staging; key < last; ++key, row += V_HEAD_DIM)
      EACH_QUERY EACH_VECTOR(V_HEAD_DIM)
        sums[i][at / LANES] = multiply_add(splat_f32(scratch->scores[i * BLOCK_KEYS + (key - first)]),
                                           load_f32(row + at, index_min(V_HEAD_DIM - at, LANES)), sums[i][at / LANES]);
  }
  EACH_QUERY if (i < height) EACH_VECTOR(PADDED_V_DIM) {
    vf32* const output = (vf32*)(rows[i].output + at);
    *output = first > 0 ? *output + sums[i][at / LANES] : sums[i][at / LANES];
  }
}
#else
INLINE void pack_block(const Call* call, Scratch* scratch, Index batch, Index start, Index first, Index end) {
  pack_keys(call, batch, first, end, scratch->keys + (first - start) / NR * KEY_PANEL_SIZE, scratch->staging);
  for (int column = 0; column < V_HEAD_DIM; column += NR)
    pack_values(call, batch, first, end, column, scratch->values + column * BLOCK_WORDS + (first - start) / K_PACK * NR, scratch->staging);
}

INLINE void multiply_keys(const Call* call, Scratch* scratch, const f32* queries, Index batch, int height, Index start,
                          Index first, Index end) {
  for (Index key = first; key < end; key += NR) {
    const f32* panel = scratch->keys + (key - start) / NR * KEY_PANEL_SIZE;
    MICROKERNELS->gemm[GEMM_TYPE][height](&(MicrokernelArgs){queries, panel, scratch->scores + (key - first), HEAD_WORDS, QUERY_LD,
                                                             BLOCK_KEYS, 0, (const char*)(panel + KEY_PANEL_SIZE), 0});
  }
}

INLINE void multiply_values(const Call* call, Scratch* scratch, RowState* rows, Index batch, int height, Index start,
                            Index first, Index end) {
  for (int column = 0; column < PADDED_V_DIM; column += NR) {
    const f32* panel = scratch->values + column * BLOCK_WORDS + (first - start) / K_PACK * NR;
    MICROKERNELS->gemm[GEMM_TYPE][height](&(MicrokernelArgs){K_PACK == 2 ? scratch->pairs : scratch->scores, panel,
                                                             rows->output + column, ceil_div(end - first, K_PACK), BLOCK_WORDS,
                                                             sizeof(RowState) / sizeof(f32), first > 0, (const char*)panel, 0});
  }
}
#endif

// Updates `height` rows with the keys [first, end) of the block that begins at `start`.
static void attend_keys(const Call* call, Scratch* scratch, const f32* queries, RowState* rows, Index batch, Index query,
                        int height, Index start, Index first, Index end) {
  multiply_keys(call, scratch, queries, batch, height, start, first, end);
  // One loop over the rows for each step, so that their latencies overlap.
  vf32 new_max[MR];
  for (int i = 0; i < height; ++i) {
    vf32 row_max = score_mod(call, batch, query + i, first, end, scratch->scores + i * BLOCK_KEYS, scratch->per_key + (first - start));
    ALL_REDUCE_LANES(row_max, max_f32);
    new_max[i] = max_f32(row_max, splat_f32(rows[i].max));
  }
  for (int i = 0; i < height; ++i) {
    RowState* const row = rows + i;
    // While every key so far is masked, subtracting -infinity would give NaN.
    const vf32 shift = select_f32(new_max[i] == -INFINITE, (vf32){0}, new_max[i]);
    if (first > 0) {
      const vf32 rescale = exp_nonpositive(row->max - shift);
      row->sum *= rescale;
      for (int column = 0; column < PADDED_V_DIM; column += LANES) *(vf32*)(row->output + column) *= rescale;
    }
    row->max = new_max[i][0];
    row->sum += make_weights(call, scratch, batch, query, i, first, end, shift);
  }
  multiply_values(call, scratch, rows, batch, height, start, first, end);
}

INLINE void finish_row(const Call* call, Index batch, Index query, RowState* row) {
  ALL_REDUCE_LANES(row->sum, add_f32);
  // A softmax that does not subtract the maximum may divide 0 by 0, or by infinity. Reproduce that.
  const f32 total = row->sum[0], exp_max = SUBTRACTS_MAX ? 1 : __builtin_expf(row->max);
  const int is_number = total > 0 && exp_max > 0 && exp_max < INFINITE;
  const f32 scale = !is_number ? nan_row_result(call, batch, query) : SUBTRACTS_MAX || total * exp_max < INFINITE ? 1 / total : 0;
  for (int column = 0; column < PADDED_V_DIM; column += LANES) {
    vf32* const output = (vf32*)(row->output + column);
    *output = is_number ? *output * scale : splat_f32(scale);
  }
  epilogue(call, batch, query, row->output);
}

INLINE void merge_row(RowState* row, const RowState* other) {
  const vf32 max = max_f32(splat_f32(other->max), splat_f32(row->max)), shift = select_f32(max == -INFINITE, (vf32){0}, max);
  const vf32 own = exp_nonpositive(row->max - shift), theirs = exp_nonpositive(other->max - shift);
  row->sum = row->sum * own + other->sum * theirs, row->max = max[0];
  for (int column = 0; column < PADDED_V_DIM; column += LANES) {
    vf32* const output = (vf32*)(row->output + column);
    *output = *output * own + *(const vf32*)(other->output + column) * theirs;
  }
}

// The keys that a causal mask leaves visible to `query`, in whole panels.
INLINE Index visible_keys(const Call* call, Index batch, Index query) {
  return ceil_div(index_max(causal_bound(call, batch, query), 1), NR) * NR;
}

// Split-KV takes two launches. A task of the first `is_split`: it takes the visible keys of one block, and leaves its rows
// in `partials`. A task of the second merges a head's `splits` of them, and goes on with any masked keys that carry weight.
INLINE void run_attention(const Call* call, Index task, Index query_count, Index keys, Index block_queries, int is_split, Index splits,
                          RowState* partials) {
  const Index blocks = is_split ? splits : ceil_div(query_count, block_queries), batch = quotient(task, blocks), block = task - batch * blocks;
  const Index q0 = is_split ? 0 : block * block_queries, count = index_min(query_count - q0, block_queries);
  Scratch* const scratch = (Scratch*)call->scratch;
  f32* const queries = (f32*)(scratch + 1);
  RowState* const rows = (RowState*)(queries + block_queries * QUERY_LD);
  for (Index i = 0; i < count; ++i) {
    if (HEAD_DIM % K_PACK) queries[i * QUERY_LD + HEAD_WORDS - 1] = 0;
    pack_query(call, batch, q0 + i, queries + i * QUERY_LD);
    rows[i].sum = (vf32){0}, rows[i].max = -INFINITE;
    if (splits) __builtin_memset(rows[i].output, 0, sizeof rows->output);
    for (Index split = 0; split < splits && !is_split; ++split) merge_row(rows + i, partials + (batch * splits + split) * count + i);
  }
  const Index first_key = is_split ? block * BLOCK_KEYS : splits ? visible_keys(call, batch, count - 1) : 0;
  const Index end_key = is_split ? index_min(first_key + BLOCK_KEYS, keys) : keys;
  for (Index start = first_key; start < end_key; start += BLOCK_KEYS) {
    const Index end = index_min(start + BLOCK_KEYS, keys);
    Index packed_end = start;
    for (Index i = 0; i < count; i += MR) {
      const int height = index_min(count - i, MR);
      const Index visible = visible_keys(call, batch, q0 + i + height - 1);
      for (Index first = start; first < end;) {
        int is_needed = first < visible;
        for (int row = 0; row < height && !is_split; ++row) is_needed |= rows[i + row].max <= MASK_THRESHOLD;
        if (!is_needed) break;
        const Index stop = first < visible ? index_min(visible, end) : end;
        for (; packed_end < stop; packed_end += NR) {
          const Index last = index_min(packed_end + NR, end);
          pack_block(call, scratch, batch, start, packed_end, last);
          compute_per_key(call, batch, packed_end, last, scratch->per_key + (packed_end - start));
        }
        attend_keys(call, scratch, queries + i * QUERY_LD, rows + i, batch, q0 + i, height, start, first, stop);
        first = stop;
      }
      if (end == keys && !FEW_QUERIES)
        for (int row = 0; row < height; ++row) finish_row(call, batch, q0 + i + row, rows + i + row);
    }
  }
  for (Index i = 0; i < count && FEW_QUERIES; ++i)
    if (is_split) partials[task * count + i] = rows[i];
    else finish_row(call, batch, i, rows + i);
}
