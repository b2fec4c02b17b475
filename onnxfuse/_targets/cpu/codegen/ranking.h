// Selects a row's least keys with a heap, whose root is the worst entry that is kept. An entry is a key and then
// its column, so no two are equal and the earlier of equal keys wins.

#if KEY_BITS == 32
typedef u32 Key;
typedef vu32 Keys;
typedef u64 Entry;
#else
typedef u64 Key;
typedef vu64 Keys;
typedef unsigned __int128 Entry;
#endif
#define TOP_BIT ((Key)1 << (KEY_BITS - 1))

// Keys that are ordered as their values are. Both zeros are equal, and NaN is the largest.
#define UNSIGNED_KEYS(x) ((Keys)(x))
#define SIGNED_KEYS(x) ((Keys)(x) ^ TOP_BIT)
#define FLOAT_KEYS(x) (((Keys)((x) + 0) ^ ((Keys)((x) < 0) | TOP_BIT)) | (Keys)((x) != (x)))

INLINE void sift_down(Entry* heap, Index size, Index hole, Entry entry) {
  for (Index child; (child = 2 * hole + 1) < size; hole = child) {
    child += heap[child + (child + 1 < size)] > heap[child];
    if (heap[child] < entry) break;
    heap[hole] = heap[child];
  }
  heap[hole] = entry;
}

// Takes the `count` keys from `column` on. The first `size` columns fill the heap.
INLINE void offer(Entry* heap, Index size, Keys keys, Index column, int count) {
  int lane = 0;
  if (column < size) {
    for (; lane < count && column + lane < size; ++lane) heap[column + lane] = (Entry)keys[lane] << 32 | (column + lane);
    if (column + lane < size) return;
    for (Index i = size / 2; i-- > 0;) sift_down(heap, size, i, heap[i]);
  }
  const u32 better = lane_bits(CONVERT(i32, keys < (Key)(heap[0] >> 32)));
  for (u32 rest = better & ((1 << count) - (1 << lane)); rest; rest &= rest - 1) {
    lane = __builtin_ctz(rest);
    const Entry entry = (Entry)keys[lane] << 32 | (column + lane);
    if (entry < heap[0]) sift_down(heap, size, 0, entry);
  }
}

INLINE void sort_heap(Entry* heap, Index size) {
  while (--size) {
    const Entry last = heap[size];
    heap[size] = heap[0];
    sift_down(heap, size, 0, last);
  }
}

INLINE vi64 columns_of(const Entry* entries, int count) {
  vi64 columns = {0};
  EACH_LANE(count) columns[lane] = (u32)entries[lane];
  return columns;
}
