// Teams of threads that each reduce one row.

struct Sum { template <class T> DEVICE T operator()(T a, T b) const { return add(a, b); } };
struct Product { template <class T> DEVICE T operator()(T a, T b) const { return multiply(a, b); } };
struct Largest { template <class T> DEVICE T operator()(T a, T b) const { return maximum(a, b); } };
struct Smallest { template <class T> DEVICE T operator()(T a, T b) const { return minimum(a, b); } };

// Welford's running sum of squared deviations, for rows too long to read twice from registers.
template <class T> struct Moments {
  T count, mean, squares;
  DEVICE void include(T x) {
    count += 1;
    const T deviation = x - mean;
    mean += deviation / count;
    squares += deviation * (x - mean);
  }
};

struct Pooled {
  template <class T> DEVICE Moments<T> operator()(Moments<T> a, Moments<T> b) const {
    if (a.count == 0 || b.count == 0) return a.count == 0 ? b : a;
    const T count = a.count + b.count, gap = b.mean - a.mean, share = b.count / count;
    return {count, a.mean + gap * share, a.squares + b.squares + gap * gap * a.count * share};
  }
};

template <class T> DEVICE T from_lane_xor(T x, int mask) {
  if constexpr (sizeof(T) < 4) {
    return T(__shfl_xor_sync(~0u, i32(x), mask));
  } else {
    union { T value; u32 words[sizeof(T) / 4]; } copy = {x};
#pragma unroll
    for (int i = 0; i < sizeof(T) / 4; ++i) copy.words[i] = __shfl_xor_sync(~0u, copy.words[i], mask);
    return copy.value;
  }
}

// A block holds ROWS teams of SIZE threads. Neighbouring threads take neighbouring columns or,
// if ACROSS, neighbouring rows: whichever lie side by side in memory.
template <int SIZE, int ROWS, bool ACROSS> struct Teams {
  static DEVICE int row() { return ACROSS ? threadIdx.x % ROWS : threadIdx.x / SIZE; }
  static DEVICE int member() { return ACROSS ? threadIdx.x / ROWS : threadIdx.x % SIZE; }

  // Every member gets the result. The order of combining is fixed.
  template <class T, class Combine> static DEVICE T combine(T x, Combine combined) {
    constexpr int FIRST_MASK = ACROSS ? ROWS : 1, END_MASK = ACROSS || SIZE > 32 ? 32 : SIZE;
    constexpr int IN_WARP = END_MASK / FIRST_MASK, WARPS = SIZE / IN_WARP;
#pragma unroll
    for (int mask = FIRST_MASK; mask < END_MASK; mask *= 2) x = combined(x, from_lane_xor(x, mask));
    if constexpr (WARPS > 1) {
      __shared__ T partials[WARPS][ROWS];
      __syncthreads();  // the last call's readers are done
      if (member() % IN_WARP == 0) partials[member() / IN_WARP][row()] = x;
      __syncthreads();
      x = partials[0][row()];
#pragma unroll
      for (int warp = 1; warp < WARPS; ++warp) x = combined(x, partials[warp][row()]);
    }
    return x;
  }

  // Combines what `count` blocks left in `partials`.
  template <class T, class Combine> static DEVICE T gather(const T* partials, u32 count, T x, Combine combined) {
    for (u32 block = member(); block < count; block += SIZE) x = combined(x, load_fresh(partials + block));
    return combine(x, combined);
  }
};
