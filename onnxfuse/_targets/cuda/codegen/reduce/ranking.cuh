// A block selects a row's least keys. It collects those that beat the worst one kept so far, and sorts them
// whenever its buffer may overflow. Equal keys go by their columns, so the order of collecting does not matter.

// Keys that are ordered as their values are. Both zeros are equal, and NaN is the largest.
template <class T> using KeyOf = Conditional<sizeof(T) == 8, u64, u32>;
template <class T> DEVICE KeyOf<T> key_of(T x) {
  using Key = KeyOf<T>;
  constexpr Key TOP_BIT = Key(1) << (8 * sizeof(Key) - 1);
  if constexpr (is_floating<T>) return x != x ? ~Key(0) : x < 0 ? ~bit_cast<Key>(x) : bit_cast<Key>(x) | TOP_BIT;
  else if constexpr (T(-1) < T(0)) return Key(x) ^ TOP_BIT;
  else return x;
}

template <class Key, int THREADS, int LOADS, int CAPACITY> struct Ranking {
  Key keys[CAPACITY];
  u32 columns[CAPACITY], count;

  // Afterwards the first `ranks` of `columns` are the result. The row, or `ranks` and one chunk, must fit.
  template <class Load> DEVICE void select(Index length, u32 ranks, Load load_key) {
    constexpr int CHUNK = THREADS * LOADS;
    if (threadIdx.x == 0) count = 0;
    bool has_limit = false;
    Key limit = 0;
    for (Index first = 0; first < length; first += CHUNK) {
      Key loaded[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) loaded[i] = load_key(at_most(first + i * THREADS + threadIdx.x, length - 1));
      __syncthreads();
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        const Index column = first + i * THREADS + threadIdx.x;
        if (column < length && (!has_limit || loaded[i] < limit)) {
          const u32 slot = atomicAdd(&count, 1);
          keys[slot] = loaded[i], columns[slot] = column;
        }
      }
      __syncthreads();
      if (const u32 held = count; held + CHUNK > CAPACITY || length - first <= CHUNK) {
        sort(held);
        has_limit = true, limit = keys[ranks - 1];
        if (threadIdx.x == 0) count = ranks;
      }
    }
  }

  // A bitonic sort in which every comparison puts the lesser first, so entries past `held` need not exist.
  DEVICE void sort(u32 held) {
    for (u32 run = 1; run < held; run *= 2)
      for (u32 distance = run; distance > 0; distance /= 2) {
        for (u32 pair = threadIdx.x;; pair += THREADS) {
          const u32 low = 2 * pair - (pair & (distance - 1)), high = low ^ (distance == run ? 2 * run - 1 : distance);
          if (low >= held) break;
          if (high >= held) continue;
          const Key a = keys[low], b = keys[high];
          const u32 a_column = columns[low], b_column = columns[high];
          if (b < a || (b == a && b_column < a_column))
            keys[low] = b, keys[high] = a, columns[low] = b_column, columns[high] = a_column;
        }
        __syncthreads();
      }
    if (held == 1) __syncthreads();  // all have read the count
  }
};
