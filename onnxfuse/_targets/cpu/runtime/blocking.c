// The block sizes that a built library chooses as it runs, since only then does it know its threads and its cache.
// A session makes the same choices in Python, in gemm/blocking.py and attention/blocking.py. A test compares the two.

static Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
static Index smaller(Index a, Index b) { return a < b ? a : b; }
static double larger(double a, double b) { return a > b ? a : b; }

#define MOST_BLOCK_SIZES 320

// In descending order, each once.
static int block_sizes(Index count, Index limit, Index unit, Index threads, Index sizes[MOST_BLOCK_SIZES]) {
  const Index fewest = ceil_div(count, limit);
  int length = 0;
  for (int bit = -1; bit < 64 - __builtin_clzll(threads) + 5; ++bit)
    for (int form = 0; form < 4; ++form) {
      const Index parts = bit < 0 ? fewest + 1 : fewest << bit, step = form & 1 ? unit : 1;
      const Index size = smaller(ceil_div(count, (form & 2 ? ceil_div(parts, threads) * threads : parts) * step) * step, count);
      int place = 0;
      while (place < length && sizes[place] > size) ++place;
      if (place < length && sizes[place] == size) continue;
      for (int i = length++; i > place; --i) sizes[i] = sizes[i - 1];
      sizes[place] = size;
    }
  return length;
}

// NC in panels, times MC_LIMIT, plus MC.
Index gemm_blocking(Index batch, Index m, Index n_panels, Index operands, Index k, Index is_b_packed, Index is_a_in_place,
                    Index a_cost, Index budget, Index kc, Index mr, Index nr, Index lanes, Index threads) {
  if (m < 1 || n_panels < 1 || batch < 1) return MC_LIMIT + 1;
  const double vectors = (double)(nr * operands) / lanes;
  Index mcs[MOST_BLOCK_SIZES], ncs[MOST_BLOCK_SIZES], best = 0;
  double least = 0;
  const int mc_count = block_sizes(m, smaller(larger(budget / kc, mr), MAX_MC), mr, threads, mcs);
  for (const Index* mc = mcs; mc < mcs + mc_count; ++mc) {
    const Index max_panels = kc >= k ? n_panels : larger(budget / 2 / (*mc * nr * operands), 1);
    const int nc_count = block_sizes(n_panels, max_panels, 1, threads, ncs);
    for (const Index* nc = ncs; nc < ncs + nc_count; ++nc) {
      const Index tasks = batch * ceil_div(m, *mc) * ceil_div(n_panels, *nc);
      const double per_b_vector = larger(*mc + (is_b_packed ? FETCH_COST : PACK_COST), STREAM_COST);
      double fetching_a = (double)(*mc * a_cost) / lanes;
      if (is_a_in_place && kc >= k) fetching_a *= larger((double)*nc / n_panels, (double)threads / tasks);
      const double task = (*nc * vectors * per_b_vector + fetching_a) * k + TASK_COST;
      const double cost = task * (ceil_div(tasks, threads) + (threads > 1) * IMBALANCE);
      if (!best || cost < least) least = cost, best = *nc * MC_LIMIT + *mc;
    }
  }
  return best;
}

Index attention_block_queries(Index batch, Index queries, Index most, Index packing_cost, Index mr, Index threads) {
  if (queries < 1) return mr;
  Index best = 0, least = 0;
  for (Index fewest = ceil_div(queries, most), count = fewest; count < fewest + threads; ++count) {
    const Index block = ceil_div(ceil_div(queries, count), mr) * mr;
    const Index time = ceil_div(batch * ceil_div(queries, block), threads) * (smaller(block, queries) + packing_cost);
    if (!best || time < least) least = time, best = block;
  }
  return best;
}
