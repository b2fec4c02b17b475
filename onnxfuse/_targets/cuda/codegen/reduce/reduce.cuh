// Reductions by thread groups, one group per row.

struct Sum { template <class T> DEVICE T operator()(T a, T b) const { return add(a, b); } };
struct Product { template <class T> DEVICE T operator()(T a, T b) const { return multiply(a, b); } };
struct Max { template <class T> DEVICE T operator()(T a, T b) const { return maximum(a, b); } };
struct Min { template <class T> DEVICE T operator()(T a, T b) const { return minimum(a, b); } };

// Welford's running variance, for rows too long to keep in registers for a second pass.
template <class T> struct Welford {
  T count, mean, m2;
  DEVICE void accumulate(T x) {
    count += 1;
    const T deviation = x - mean;
    mean += deviation / count;
    m2 += deviation * (x - mean);
  }
};

struct WelfordCombine {
  template <class T> DEVICE Welford<T> operator()(Welford<T> a, Welford<T> b) const {
    if (a.count == 0 || b.count == 0) return a.count == 0 ? b : a;
    const T count = a.count + b.count, delta = b.mean - a.mean, b_weight = b.count / count;
    return {count, a.mean + delta * b_weight, a.m2 + b.m2 + delta * delta * a.count * b_weight};
  }
};

template <class T> DEVICE T shuffle_xor(T x, int mask) {
  if constexpr (sizeof(T) < 4) {
    return T(__shfl_xor_sync(~0u, i32(x), mask));
  } else {
    union { T value; u32 words[sizeof(T) / 4]; } copy = {x};
#pragma unroll
    for (int i = 0; i < sizeof(T) / 4; ++i) copy.words[i] = __shfl_xor_sync(~0u, copy.words[i], mask);
    return copy.value;
  }
}

// A block has ROWS groups of SIZE threads. Adjacent threads take adjacent columns or, with ACROSS_ROWS,
// adjacent rows: whichever are contiguous in memory.
template <int SIZE, int ROWS, bool ACROSS_ROWS> struct ThreadGroup {
  static DEVICE int row() { return ACROSS_ROWS ? threadIdx.x % ROWS : threadIdx.x / SIZE; }
  static DEVICE int thread_rank() { return ACROSS_ROWS ? threadIdx.x / ROWS : threadIdx.x % SIZE; }

  // An all-reduce over the group, in a fixed order.
  template <class T, class Combine> static DEVICE T all_reduce(T x, Combine combine_op) {
    constexpr int FIRST_MASK = ACROSS_ROWS ? ROWS : 1, END_MASK = ACROSS_ROWS || SIZE > 32 ? 32 : SIZE;
    constexpr int IN_WARP = END_MASK / FIRST_MASK, WARPS = SIZE / IN_WARP;
#pragma unroll
    for (int mask = FIRST_MASK; mask < END_MASK; mask *= 2) x = combine_op(x, shuffle_xor(x, mask));
    if constexpr (WARPS > 1) {
      __shared__ T partials[WARPS][ROWS];
      __syncthreads();  // the last call's readers are done
      if (thread_rank() % IN_WARP == 0) partials[thread_rank() / IN_WARP][row()] = x;
      __syncthreads();
      x = partials[0][row()];
#pragma unroll
      for (int warp = 1; warp < WARPS; ++warp) x = combine_op(x, partials[warp][row()]);
    }
    return x;
  }

  // Reduces the partials that `count` blocks wrote.
  template <class T, class Combine>
  static DEVICE T reduce_partials(const T* partials, u32 count, T x, Combine combine_op) {
    for (u32 block = thread_rank(); block < count; block += SIZE) x = combine_op(x, load_l2(partials + block));
    return all_reduce(x, combine_op);
  }
};
