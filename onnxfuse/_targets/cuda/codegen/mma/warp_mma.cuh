// A warp's product of two tiles.
//
// Its sums are laid out as mma.sync has them, in 16 x 8 pieces of four values per lane:
// rows lane / 4 and 8 below it, columns lane % 4 * 2 and the next.

// Exact uses no tensor core. Split is float32 on tensor cores, with each operand as a high and a low part.
enum class Math { Exact, Split, Tf32, Half, Codes };

#if __CUDA_ARCH__ >= 800
#define MMA(SHAPE, SUM, REGISTER, LEFT, RIGHT)                                                \
  asm volatile("mma.sync.aligned." SHAPE ".row.col." SUM "." LEFT "." RIGHT "." SUM           \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
               : REGISTER(sums[0]), REGISTER(sums[1]), REGISTER(sums[2]), REGISTER(sums[3])   \
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right0), "r"(right1))
#define MMA_OF_CODES(SUM, REGISTER, LEFT, RIGHT) MMA("m16n8k32", SUM, REGISTER, LEFT, RIGHT)
#else
// Turing's instructions take half the depth, and for integers half the rows too.
#define MMA(SHAPE, SUM, REGISTER, LEFT, RIGHT)                                                \
  _Pragma("unroll") for (int i = 0; i < 2; ++i)                                               \
  asm volatile("mma.sync.aligned.m16n8k8.row.col." SUM "." LEFT "." RIGHT "." SUM             \
               " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"                         \
               : REGISTER(sums[0]), REGISTER(sums[1]), REGISTER(sums[2]), REGISTER(sums[3])   \
               : "r"(left[2 * i]), "r"(left[2 * i + 1]), "r"(i ? right1 : right0))
#define MMA_OF_CODES(SUM, REGISTER, LEFT, RIGHT)                                              \
  _Pragma("unroll") for (int i = 0; i < 4; ++i)                                               \
  asm volatile("mma.sync.aligned.m8n8k16.row.col." SUM "." LEFT "." RIGHT "." SUM             \
               " {%0, %1}, {%2}, {%3}, {%0, %1};"                                             \
               : REGISTER(sums[i % 2 * 2]), REGISTER(sums[i % 2 * 2 + 1])                     \
               : "r"(left[i]), "r"(i / 2 ? right1 : right0))
#endif
#define MMA_OF_EITHER(SUM, REGISTER, TYPE, FIRST, SECOND)                                          \
  if constexpr (is_same<A, TYPE> && is_same<B, TYPE>) { MMA_OF_CODES(SUM, REGISTER, FIRST, FIRST); } \
  else if constexpr (is_same<A, TYPE>) { MMA_OF_CODES(SUM, REGISTER, FIRST, SECOND); }             \
  else if constexpr (is_same<B, TYPE>) { MMA_OF_CODES(SUM, REGISTER, SECOND, FIRST); }             \
  else { MMA_OF_CODES(SUM, REGISTER, SECOND, SECOND); }

template <class A, class B = A> DEVICE void mma(Pack<SumOf<A>, 4>& sums, const u32 (&left)[4], u32 right0, u32 right1) {
  if constexpr (is_same<A, f16>) { MMA("m16n8k16", "f32", "+f", "f16", "f16"); }
  else if constexpr (is_same<A, bf16>) { MMA("m16n8k16", "f32", "+f", "bf16", "bf16"); }
  else if constexpr (is_same<A, float>) { MMA("m16n8k8", "f32", "+f", "tf32", "tf32"); }
  else if constexpr (is_same<SumOf<A>, i32>) { MMA_OF_EITHER("s32", "+r", i8, "s8", "u8") }
  else { MMA_OF_EITHER("f32", "+f", e4m3, "e4m3", "e5m2") }
}

// Tensor cores truncate their running sums, and those for fp8 keep only 13 bits of them. Where that would
// show, they sum a few steps at a time, and each such partial sum is promoted: added in float32, to nearest.
template <Math MATH, class T> constexpr bool PROMOTES = MATH == Math::Split || is_same<T, e4m3> || is_same<T, e5m2>;

template <class Sum, int N> DEVICE void promote(Pack<Sum, N>& sums, const Pack<Sum, N>& partial) {
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] += partial[i];
}
template <class Piece, int N> DEVICE void promote(Piece (&sums)[N], const Piece (&partial)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) promote(sums[i], partial[i]);
}

template <int DOWN, int ACROSS, class Sum> DEVICE void clear(Pack<Sum, 4> (&sums)[DOWN][ACROSS]) {
#pragma unroll
  for (int i = 0; i < DOWN * ACROSS; ++i) sums[i / ACROSS][i % ACROSS] = {};
}

template <int DOWN, int ACROSS> DEVICE bool are_finite(const Pack<float, 4> (&sums)[DOWN][ACROSS]) {
  float zeros[4] = {};
#pragma unroll
  for (int i = 0; i < DOWN * ACROSS * 4; ++i) zeros[i % 4] = fmaf(sums[i / 4 / ACROSS][i / 4 % ACROSS][i % 4], 0, zeros[i % 4]);
  return zeros[0] + zeros[1] + zeros[2] + zeros[3] == 0;
}

// One step of a left operand, or of two right ones, as the tensor cores take it.
//
// Split has x = high + low, with `high` rounded to tf32, and x y = high high' + (low high' + high low'). The
// corrections are 2^-11 of the whole, so bfloat16 is exact enough for them, and one instruction takes both.
// An infinity, or a number that rounds to one, has no low part, and makes every sum that it enters NaN. So
// whoever splits must compute sums that are not finite again, with Math::Exact.
template <Math MATH, bool IS_LEFT> struct Operand {
  u32 words[4];
  u32 corrections[MATH == Math::Split ? 4 : 1];

  template <class Tile> DEVICE void load(u32 tile, u32 first, u32 ahead, u32 step) {
    Tile::template load_fragment<IS_LEFT>(words, tile, first, ahead, step);
  }

  template <class Tile> DEVICE void prepare() {
    if constexpr (MATH == Math::Split) split();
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
      corrections[i] = IS_LEFT ? pair_of<bf16>(low, high) : pair_of<bf16>(high, low);
    }
  }
};

// sums += left x the first or the second of `right`.
template <class A, class B, Math MATH>
DEVICE void mma(Pack<SumOf<A>, 4>& sums, const Operand<MATH, true>& left, const Operand<MATH, false>& right, int which) {
  if constexpr (MATH == Math::Split)
    mma<bf16>(sums, left.corrections, right.corrections[which * 2], right.corrections[which * 2 + 1]);
  mma<A, B>(sums, left.words, right.words[which * 2], right.words[which * 2 + 1]);
}

// A warp's ROWS x COLUMNS part of Left times Right, from `row` and `column` of the tiles on.
template <Math MATH, class Left, class Right, int ROWS, int COLUMNS> struct WarpProduct {
  using T = typename Left::Element;
  using RightT = typename Right::Element;
  static constexpr int DOWN = ROWS / 16, ACROSS = COLUMNS / 8, TERMS = Left::STEPS * Left::STEP;
  using Sums = Pack<SumOf<T>, 4>[DOWN][ACROSS];

  struct Fragments {
    Operand<MATH, true> left[DOWN];
    Operand<MATH, false> right[ACROSS / 2];

    DEVICE void load(u32 left_tile, u32 row, u32 right_tile, u32 column, int step) {
#pragma unroll
      for (int i = 0; i < DOWN; ++i) left[i].template load<Left>(left_tile, row, i * 16, step);
#pragma unroll
      for (int j = 0; j < ACROSS / 2; ++j) right[j].template load<Right>(right_tile, column, j * 16, step);
    }

    DEVICE void multiply_into(Sums& sums) {
#pragma unroll
      for (int j = 0; j < ACROSS / 2; ++j) right[j].template prepare<Right>();
#pragma unroll
      for (int i = 0; i < DOWN; ++i) {
        left[i].template prepare<Left>();
#pragma unroll
        for (int j = 0; j < ACROSS; ++j) mma<T, RightT>(sums[i][j], left[i], right[j / 2], j % 2);
      }
    }
  };

  static DEVICE void multiply_steps(Sums& sums, u32 left_tile, u32 row, u32 right_tile, u32 column, int first, int end) {
#pragma unroll
    for (int step = first; step < end; ++step) {
      Fragments fragments;
      fragments.load(left_tile, row, right_tile, column, step);
      fragments.multiply_into(sums);
    }
  }

  // The tiles' first `terms`, with fused multiply-adds.
  template <int UNROLLED> static DEVICE void multiply_exactly(Sums& sums, u32 left_tile, u32 row, u32 right_tile, u32 column, u32 terms = TERMS) {
#pragma unroll(UNROLLED)
    for (u32 depth = 0; depth < terms; depth += Left::CHUNK) {
      Pack<T, Left::CHUNK> left[DOWN * 2];
#pragma unroll
      for (int i = 0; i < DOWN * 2; ++i) left[i] = Left::load_terms(left_tile, row + i * 8, lane_id() / 4, depth);
#pragma unroll
      for (int j = 0; j < ACROSS * 2; ++j) {
        const auto right = Right::load_terms(right_tile, column + j / 2 * 8, lane_id() % 4 * 2 + j % 2, depth);
#pragma unroll
        for (int k = 0; k < Left::CHUNK; ++k)
#pragma unroll
          for (int i = 0; i < DOWN * 2; ++i) {
            T& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
            sum = multiply_add(left[i][k], right[k], sum);
          }
      }
    }
  }
};
