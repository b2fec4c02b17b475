// Warp-level matrix multiplication of two shared-memory tiles.
//
// Accumulators have the mma.sync layout: 16 x 8 fragments of four values per lane, at rows lane / 4 and lane
// / 4 + 8, and columns lane % 4 * 2 and the next.

// Simt is fused multiply-adds, with no tensor core. SplitTf32 is float32 on tensor cores, with each operand
// split into a high and a low part. Byte is int8 or fp8.
enum class Math { Simt, SplitTf32, Tf32, Half, Byte };

#if __CUDA_ARCH__ >= 800
#define MMA(SHAPE, ACC, REGISTER, A_TYPE, B_TYPE)                                                       \
  asm volatile("mma.sync.aligned." SHAPE ".row.col." ACC "." A_TYPE "." B_TYPE "." ACC                  \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
               : REGISTER(acc[0]), REGISTER(acc[1]), REGISTER(acc[2]), REGISTER(acc[3])                 \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#define MMA_8BIT(ACC, REGISTER, A_TYPE, B_TYPE) MMA("m16n8k32", ACC, REGISTER, A_TYPE, B_TYPE)
#else
// Turing's instructions have half the K, and for integers half the M too.
#define MMA(SHAPE, ACC, REGISTER, A_TYPE, B_TYPE)                                                       \
  _Pragma("unroll") for (int i = 0; i < 2; ++i)                                                         \
  asm volatile("mma.sync.aligned.m16n8k8.row.col." ACC "." A_TYPE "." B_TYPE "." ACC                    \
               " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"                                   \
               : REGISTER(acc[0]), REGISTER(acc[1]), REGISTER(acc[2]), REGISTER(acc[3])                 \
               : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i ? b1 : b0))
#define MMA_8BIT(ACC, REGISTER, A_TYPE, B_TYPE)                                                         \
  _Pragma("unroll") for (int i = 0; i < 4; ++i)                                                         \
  asm volatile("mma.sync.aligned.m8n8k16.row.col." ACC "." A_TYPE "." B_TYPE "." ACC                    \
               " {%0, %1}, {%2}, {%3}, {%0, %1};"                                                       \
               : REGISTER(acc[i % 2 * 2]), REGISTER(acc[i % 2 * 2 + 1])                                 \
               : "r"(a[i]), "r"(i / 2 ? b1 : b0))
#endif
#define MMA_MIXED_8BIT(ACC, REGISTER, TYPE, FIRST, SECOND)                                              \
  if constexpr (is_same<A, TYPE> && is_same<B, TYPE>) { MMA_8BIT(ACC, REGISTER, FIRST, FIRST); }        \
  else if constexpr (is_same<A, TYPE>) { MMA_8BIT(ACC, REGISTER, FIRST, SECOND); }                      \
  else if constexpr (is_same<B, TYPE>) { MMA_8BIT(ACC, REGISTER, SECOND, FIRST); }                      \
  else { MMA_8BIT(ACC, REGISTER, SECOND, SECOND); }

template <class A, class B = A> DEVICE void mma(Pack<AccumulatorOf<A>, 4>& acc, const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (is_same<A, f16>) { MMA("m16n8k16", "f32", "+f", "f16", "f16"); }
  else if constexpr (is_same<A, bf16>) { MMA("m16n8k16", "f32", "+f", "bf16", "bf16"); }
  else if constexpr (is_same<A, float>) { MMA("m16n8k8", "f32", "+f", "tf32", "tf32"); }
  else if constexpr (is_same<AccumulatorOf<A>, i32>) { MMA_MIXED_8BIT("s32", "+r", i8, "s8", "u8") }
  else { MMA_MIXED_8BIT("f32", "+f", e4m3, "e4m3", "e5m2") }
}

// Tensor cores truncate their accumulators, to only 13 bits for fp8. Where that would show, a few steps go
// into a partial accumulator, which is then promoted: added in float32, rounding to nearest.
template <Math MATH, class T> constexpr bool PROMOTES = MATH == Math::SplitTf32 || is_same<T, e4m3> || is_same<T, e5m2>;

template <class Acc, int N> DEVICE void promote(Pack<Acc, N>& acc, const Pack<Acc, N>& partial) {
#pragma unroll
  for (int i = 0; i < N; ++i) acc[i] += partial[i];
}
template <class Fragment, int N> DEVICE void promote(Fragment (&acc)[N], const Fragment (&partial)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) promote(acc[i], partial[i]);
}

template <int MMAS_M, int MMAS_N, class Acc> DEVICE void clear(Pack<Acc, 4> (&acc)[MMAS_M][MMAS_N]) {
#pragma unroll
  for (int i = 0; i < MMAS_M * MMAS_N; ++i) acc[i / MMAS_N][i % MMAS_N] = {};
}

template <int MMAS_M, int MMAS_N> DEVICE bool are_finite(const Pack<float, 4> (&acc)[MMAS_M][MMAS_N]) {
  float zeros[4] = {};
#pragma unroll
  for (int i = 0; i < MMAS_M * MMAS_N * 4; ++i)
    zeros[i % 4] = fmaf(acc[i / 4 / MMAS_N][i / 4 % MMAS_N][i % 4], 0, zeros[i % 4]);
  return zeros[0] + zeros[1] + zeros[2] + zeros[3] == 0;
}

// One MMA step's A fragment, or two B fragments.
//
// SplitTf32 has x = high + low, with `high` rounded to tf32, and x y = high high' + (low high' + high low').
// The corrections are 2^-11 of the whole, so bfloat16 is exact enough for them, and one instruction takes
// both. An infinity, or a number that rounds to one, has no low part and turns its accumulators into NaN. So
// the caller must recompute non-finite accumulators with Math::Simt.
template <Math MATH, bool IS_A> struct OperandFragment {
  u32 words[4];
  u32 corrections[MATH == Math::SplitTf32 ? 4 : 1];

  template <class Tile> DEVICE void load(u32 tile, u32 first, u32 ahead, u32 step) {
    Tile::template load_fragment<IS_A>(words, tile, first, ahead, step);
  }

  template <class Tile> DEVICE void prepare() {
    if constexpr (MATH == Math::SplitTf32) split();
    else Tile::round_fragment(words);
  }

  DEVICE void split() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float whole = __uint_as_float(words[i]);
#if __CUDA_ARCH__ >= 900
      words[i] = round_to_tf32(words[i]);
#else  // cvt also tests for NaN here, which `low` keeps anyway
      words[i] = (words[i] + 0x1000) & 0xffffe000;
#endif
      const float high = __uint_as_float(words[i]), low = whole - high;
      corrections[i] = IS_A ? pack_pair<bf16>(low, high) : pack_pair<bf16>(high, low);
    }
  }
};

// acc += a x the first or the second fragment of `b`.
template <class A, class B, Math MATH>
DEVICE void mma(Pack<AccumulatorOf<A>, 4>& acc, const OperandFragment<MATH, true>& a,
                const OperandFragment<MATH, false>& b, int which) {
  if constexpr (MATH == Math::SplitTf32)
    mma<bf16>(acc, a.corrections, b.corrections[which * 2], b.corrections[which * 2 + 1]);
  mma<A, B>(acc, a.words, b.words[which * 2], b.words[which * 2 + 1]);
}

// A warp's WARP_M x WARP_N part of TileA x TileB, starting at `row` and `column` of the tiles.
template <Math MATH, class TileA, class TileB, int WARP_M, int WARP_N> struct WarpMma {
  using T = typename TileA::Element;
  using ElementB = typename TileB::Element;
  static constexpr int MMAS_M = WARP_M / 16, MMAS_N = WARP_N / 8, TILE_K = TileA::STEPS * TileA::STEP;
  using Accumulators = Pack<AccumulatorOf<T>, 4>[MMAS_M][MMAS_N];

  struct Fragments {
    OperandFragment<MATH, true> a[MMAS_M];
    OperandFragment<MATH, false> b[MMAS_N / 2];

    DEVICE void load(u32 tile_a, u32 row, u32 tile_b, u32 column, int step) {
#pragma unroll
      for (int i = 0; i < MMAS_M; ++i) a[i].template load<TileA>(tile_a, row, i * 16, step);
#pragma unroll
      for (int j = 0; j < MMAS_N / 2; ++j) b[j].template load<TileB>(tile_b, column, j * 16, step);
    }

    DEVICE void multiply_into(Accumulators& acc) {
#pragma unroll
      for (int j = 0; j < MMAS_N / 2; ++j) b[j].template prepare<TileB>();
#pragma unroll
      for (int i = 0; i < MMAS_M; ++i) {
        a[i].template prepare<TileA>();
#pragma unroll
        for (int j = 0; j < MMAS_N; ++j) mma<T, ElementB>(acc[i][j], a[i], b[j / 2], j % 2);
      }
    }
  };

  static DEVICE void multiply_steps(Accumulators& acc, u32 tile_a, u32 row, u32 tile_b, u32 column, int first,
                                    int end) {
#pragma unroll
    for (int step = first; step < end; ++step) {
      Fragments fragments;
      fragments.load(tile_a, row, tile_b, column, step);
      fragments.multiply_into(acc);
    }
  }

  // The SIMT path, over k in [0, k_end).
  template <int UNROLLED>
  static DEVICE void multiply_simt(Accumulators& acc, u32 tile_a, u32 row, u32 tile_b, u32 column, u32 k_end = TILE_K) {
#pragma unroll(UNROLLED)
    for (u32 k_start = 0; k_start < k_end; k_start += TileA::CHUNK) {
      Pack<T, TileA::CHUNK> a[MMAS_M * 2];
#pragma unroll
      for (int i = 0; i < MMAS_M * 2; ++i) a[i] = TileA::load_k_chunk(tile_a, row + i * 8, lane_id() / 4, k_start);
#pragma unroll
      for (int j = 0; j < MMAS_N * 2; ++j) {
        const auto b = TileB::load_k_chunk(tile_b, column + j / 2 * 8, lane_id() % 4 * 2 + j % 2, k_start);
#pragma unroll
        for (int k = 0; k < TileA::CHUNK; ++k)
#pragma unroll
          for (int i = 0; i < MMAS_M * 2; ++i) {
            T& sum = acc[i / 2][j / 2][i % 2 * 2 + j % 2];
            sum = multiply_add(a[i][k], b[k], sum);
          }
      }
    }
  }
};
