// GEMM microkernels. The accumulators of an m x NR micro-tile stay in registers for the whole k loop.

#define VECTORS (NR / LANES)
// Up to SMALL_M rows the loop is memory-bound, and gains by prefetching B this many elements ahead.
#define SMALL_M 3
#define PREFETCH_DISTANCE 512
#define EACH_ACCUMULATOR UNROLLED for (int row = 0; row < m; ++row) UNROLLED for (int vector = 0; vector < VECTORS; ++vector)

// Left to itself, Clang loads all of a step's operands first, and then spills accumulators.
#ifdef __clang__
#define IN_ORDER volatile
#else
#define IN_ORDER
#endif

#if LANES >= 8
#define PAIRWISE(instruction, a, b) ({ vi32 y; __asm__(instruction " %2, %1, %0" : "=v"(y) : "v"(a), "v"(b)); y; })
#endif

// Inline assembly, because GCC otherwise picks FMA forms that move the accumulators between registers.
INLINE vf32 madd_f32(vf32 a, vf32 b, vf32 acc) {
#if LANES >= 8
  __asm__ IN_ORDER("vfmadd231ps %2, %1, %0" : "+v"(acc) : "v"(a), "v"(b));
  return acc;
#else
  return multiply_add(a, b, acc);
#endif
}

// Adds to each lane the dot product of four unsigned bytes of `a` and four signed bytes of `b`.
INLINE vi32 madd_u8s8(vi32 a, vi32 b, vi32 acc, int reduce_range) {
#if LANES == 16 && defined(__AVX512VNNI__)
  __asm__ IN_ORDER("vpdpbusd %2, %1, %0" : "+v"(acc) : "v"(a), "v"(b));
  return acc;
#elif LANES == 8 && defined(__AVXVNNI__)
  __asm__ IN_ORDER("%{vex%} vpdpbusd %2, %1, %0" : "+x"(acc) : "x"(a), "x"(b));
  return acc;
#elif LANES >= 8
  typedef i16 Shorts __attribute__((vector_size(sizeof(vi32))));
  // vpmaddubsw saturates at 16 bits, which cannot happen if b is in [-64, 64].
  if (reduce_range) acc += PAIRWISE("vpmaddwd", PAIRWISE("vpmaddubsw", a, b), splat_i32(0x10001));
  else acc += PAIRWISE("vpmaddwd", a & 0xff00ff, (Shorts)b << 8 >> 8) + PAIRWISE("vpmaddwd", a >> 8 & 0xff00ff, (Shorts)b >> 8);
  __asm__ IN_ORDER("" : "+v"(acc));  // or the compiler reassociates the additions, and spills registers
  return acc;
#else
  UNROLLED for (int byte = 0; byte < 4; ++byte) acc += (a >> 8 * byte & 255) * (b << (24 - 8 * byte) >> 24);
  return acc;
#endif
}

#define MICROKERNEL(name, T, update)                                                                                   \
  INLINE void name##_rank1(v##T accs[][VECTORS], const T* a_ptr, Index lda, const T* b_ptr, int m) {                   \
    v##T b_row[VECTORS];                                                                                               \
    UNROLLED for (int vector = 0; vector < VECTORS; ++vector) b_row[vector] = load_##T(b_ptr + vector * LANES, LANES); \
    if (m <= SMALL_M)                                                                                                  \
      UNROLLED for (int vector = 0; vector < VECTORS; ++vector) __builtin_prefetch(b_ptr + PREFETCH_DISTANCE + vector * LANES); \
    UNROLLED for (int row = 0; row < m; ++row) {                                                                       \
      const v##T a = splat_##T(a_ptr[row * lda]);                                                                      \
      UNROLLED for (int vector = 0; vector < VECTORS; ++vector) {                                                      \
        const v##T b = b_row[vector], acc = accs[row][vector];                                                         \
        accs[row][vector] = update;                                                                                    \
      }                                                                                                                \
    }                                                                                                                  \
  }                                                                                                                    \
  INLINE void name(const MicrokernelArgs* args, int m) {                                                               \
    const T *a_ptr = args->a, *b_ptr = args->b, *const end = a_ptr + (args->k & -2);                                   \
    const char* prefetch = args->prefetch;                                                                             \
    const Index step = args->prefetch_step, lda = args->lda, ldc = args->ldc;                                          \
    v##T accs[MR][VECTORS];                                                                                            \
    EACH_ACCUMULATOR accs[row][vector] = (v##T){0};                                                                    \
    for (; a_ptr != end; a_ptr += 2, b_ptr += 2 * NR, prefetch += step) {                                              \
      __builtin_prefetch(prefetch, 0, 2);                                                                              \
      name##_rank1(accs, a_ptr, lda, b_ptr, m);                                                                        \
      name##_rank1(accs, a_ptr + 1, lda, b_ptr + NR, m);                                                               \
    }                                                                                                                  \
    if (args->k & 1) name##_rank1(accs, a_ptr, lda, b_ptr, m);                                                         \
    T* const to = args->c;                                                                                             \
    if (args->accumulate) EACH_ACCUMULATOR accs[row][vector] += load_##T(to + row * ldc + vector * LANES, LANES);      \
    EACH_ACCUMULATOR store_##T(to + row * ldc + vector * LANES, accs[row][vector], LANES);                             \
  }
MICROKERNEL(gemm_f32_m, f32, madd_f32(a, b, acc))
MICROKERNEL(gemm_u8s8_m, i32, madd_u8s8(a, b, acc, 0))
MICROKERNEL(gemm_u8s7_m, i32, madd_u8s8(a, b, acc, 1))

// Rare types go one row at a time, and rely on auto-vectorization.
#define GENERIC_MICROKERNEL(name, T)                                                            \
  static __attribute__((noinline)) void name(const MicrokernelArgs* args, int m) {              \
    const T *a_ptr = args->a, *b_ptr = args->b;                                                 \
    for (int row = 0; row < m; ++row) {                                                         \
      T accs[NR] = {0}, *const to = (T*)args->c + row * args->ldc;                              \
      for (Index k = 0; k < args->k; ++k)                                                       \
        for (int i = 0; i < NR; ++i) accs[i] += a_ptr[row * args->lda + k] * b_ptr[k * NR + i]; \
      for (int i = 0; i < NR; ++i) to[i] = args->accumulate ? to[i] + accs[i] : accs[i];        \
    }                                                                                           \
  }
GENERIC_MICROKERNEL(gemm_f64_m, f64) GENERIC_MICROKERNEL(gemm_i32_m, i32) GENERIC_MICROKERNEL(gemm_i64_m, i64)

#define ZIP_LANE(half, n) (half * LANES / 2 + n / 2 + n % 2 * LANES)
static void transpose(const void* from, Index rows, Index length, void* to, Index to_ld) {
  for (Index column = 0; column < length; column += LANES)
    for (Index first = 0; first < rows; first += LANES) {
      vf32 square[LANES], next[LANES];
      UNROLLED for (int i = 0; i < LANES; ++i) square[i] = load_f32((const f32*)from + (first + i) * PACK_LD + column, LANES);
      // log2(LANES) rounds of interleaving the upper half with the lower transpose the square.
      UNROLLED for (int bit = 1; bit < LANES; bit *= 2) {
        UNROLLED for (int i = 0; i < LANES / 2; ++i) {
          next[2 * i] = SHUFFLE(square[i], square[i + LANES / 2], ALL_LANES(ZIP_LANE, 0));
          next[2 * i + 1] = SHUFFLE(square[i], square[i + LANES / 2], ALL_LANES(ZIP_LANE, 1));
        }
        UNROLLED for (int i = 0; i < LANES; ++i) square[i] = next[i];
      }
      UNROLLED for (int i = 0; i < LANES; ++i) store_f32((f32*)to + (column + i) * to_ld + first, square[i], LANES);
    }
}

#define SPECIALIZE(name, m) static void name##m(const MicrokernelArgs* args) { name(args, m); }
#define SPECIALIZE_ALL(name) FOR_EACH_M(SPECIALIZE, name)
SPECIALIZE_ALL(gemm_f32_m) SPECIALIZE_ALL(gemm_f64_m) SPECIALIZE_ALL(gemm_i32_m)
SPECIALIZE_ALL(gemm_i64_m) SPECIALIZE_ALL(gemm_u8s8_m) SPECIALIZE_ALL(gemm_u8s7_m)
// A session compiles only the entries that its kernels call: those of ONLY, where GEMM_TYPES means the transpose.
#ifdef ONLY
#define WANTED(type) (type == ONLY)
#else
#define WANTED(type) 1
#endif
#define ENTRY(choice, m) choice##m : 0,
#define ENTRIES(type, name) [type] = {0, FOR_EACH_M(ENTRY, WANTED(type) ? name)}
const Microkernels TABLE_NAME = {
    {ENTRIES(GEMM_F32, gemm_f32_m), ENTRIES(GEMM_F64, gemm_f64_m), ENTRIES(GEMM_I32, gemm_i32_m),
     ENTRIES(GEMM_I64, gemm_i64_m), ENTRIES(GEMM_U8S8, gemm_u8s8_m), ENTRIES(GEMM_U8S7, gemm_u8s7_m)},
    WANTED(GEMM_TYPES) ? transpose : 0};
