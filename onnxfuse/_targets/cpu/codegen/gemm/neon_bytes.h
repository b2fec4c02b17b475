// The 8-bit microkernel on Arm processors with dot products, or with i8mm's 2 x 2 matrix products too.

#if defined(__ARM_FEATURE_MATMUL_INT8) && !defined(HAS_I8MM)
#define HAS_I8MM 1
#endif
#if (defined(__ARM_FEATURE_DOTPROD) || defined(HAS_I8MM)) && !defined(HAS_DOT_PRODUCTS)
#define HAS_DOT_PRODUCTS 1
#endif

#ifdef HAS_DOT_PRODUCTS
#define ADD_PRODUCTS(extension, instruction, acc, a, b) \
  __asm__ IN_ORDER(".arch_extension " extension "\n" instruction " %0.4s, %1.16b, %2.16b" : "+w"(acc) : "w"(a), "w"(b))

#ifdef HAS_I8MM
// Takes two words of k at a time, and returns how many it took. Each product is of two rows and two columns.
INLINE Index start_sums(vi32 accs[][VECTORS], const MicrokernelArgs* args, int m) {
  typedef i64 Rows __attribute__((vector_size(16)));
  typedef i64 TwoWords __attribute__((aligned(4)));
  if (m == 1) return 0;
  const int pairs = (m + 1) / 2;
  const Index lda = args->lda, step = args->prefetch_step, count = args->k & -2;
  const i32 *a_ptr = args->a, *b_ptr = args->b;
  const char* prefetch = args->prefetch;
  vi32 squares[(MR + 1) / 2][VECTORS][2] = {0};
  for (const i32* end = a_ptr + count; a_ptr != end; a_ptr += 2, b_ptr += 2 * NR, prefetch += step) {
    __builtin_prefetch(prefetch, 0, 2);
    Rows a[(MR + 1) / 2];
    UNROLLED for (int pair = 0; pair < pairs; ++pair)
      a[pair] = (Rows){*(const TwoWords*)(a_ptr + 2 * pair * lda), *(const TwoWords*)(a_ptr + index_min(2 * pair + 1, m - 1) * lda)};
    UNROLLED for (int vector = 0; vector < VECTORS; ++vector) {
      const vi32 first = load_i32(b_ptr + vector * LANES, LANES), second = load_i32(b_ptr + NR + vector * LANES, LANES);
      const vi32 b[2] = {SHUFFLE(first, second, 0, 4, 1, 5), SHUFFLE(first, second, 2, 6, 3, 7)};
      UNROLLED for (int half = 0; half < 2; ++half)
        UNROLLED for (int pair = 0; pair < pairs; ++pair) ADD_PRODUCTS("i8mm", "usmmla", squares[pair][vector][half], a[pair], b[half]);
    }
  }
  EACH_ACCUMULATOR {
    const vi32* const both = squares[row / 2][vector];
    accs[row][vector] = row % 2 ? SHUFFLE(both[0], both[1], 2, 3, 6, 7) : SHUFFLE(both[0], both[1], 0, 1, 4, 5);
  }
  return count;
}
#define ADD_WORD(acc, a, b) ADD_PRODUCTS("i8mm", "usdot", acc, a, b)
#else
// udot takes no signed bytes, so B has 128 added. The sums start from minus what that adds.
INLINE Index start_sums(vi32 accs[][VECTORS], const MicrokernelArgs* args, int m) {
  vi32 sums[MR] = {0};
  const i32* const a = args->a;
  const vi32 ones = splat_i32(0x01010101);
  Index i = 0;
  for (; i + LANES <= args->k; i += LANES)
    UNROLLED for (int row = 0; row < m; ++row) ADD_PRODUCTS("dotprod", "udot", sums[row], load_i32(a + row * args->lda + i, LANES), ones);
  for (; i < args->k; ++i)
    UNROLLED for (int row = 0; row < m; ++row) ADD_PRODUCTS("dotprod", "udot", sums[row], ((vi32){a[row * args->lda + i]}), ones);
  EACH_ACCUMULATOR accs[row][vector] = splat_i32(-128 * (sums[row][0] + sums[row][1] + sums[row][2] + sums[row][3]));
  return 0;
}
#define ADD_WORD(acc, a, b) ADD_PRODUCTS("dotprod", "udot", acc, a, b ^ (i32)0x80808080)
#endif

INLINE void gemm_neon_bytes(const MicrokernelArgs* args, int m) {
  vi32 accs[MR][VECTORS] = {0};
  const i32 *const a = args->a, *const panel = args->b;
  const Index k = args->k, lda = args->lda, ldc = args->ldc;
  for (Index i = start_sums(accs, args, m); i < k; ++i) {
    __builtin_prefetch(args->prefetch + i / 2 * args->prefetch_step, 0, 2);
    vi32 b[VECTORS];
    UNROLLED for (int vector = 0; vector < VECTORS; ++vector) b[vector] = load_i32(panel + i * NR + vector * LANES, LANES);
    UNROLLED for (int row = 0; row < m; ++row) {
      const vi32 word = splat_i32(a[row * lda + i]);
      UNROLLED for (int vector = 0; vector < VECTORS; ++vector) ADD_WORD(accs[row][vector], word, b[vector]);
    }
  }
  i32* const to = args->c;
  if (args->accumulate) EACH_ACCUMULATOR accs[row][vector] += load_i32(to + row * ldc + vector * LANES, LANES);
  EACH_ACCUMULATOR store_i32(to + row * ldc + vector * LANES, accs[row][vector], LANES);
}
#endif
