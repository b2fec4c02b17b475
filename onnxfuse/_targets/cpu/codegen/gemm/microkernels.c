// GEMM microkernels. The accumulators of an m x NR micro-tile stay in registers for the whole k loop.

#if (LANES == 16 && defined(__AVX512VNNI__)) || (LANES == 8 && defined(__AVXVNNI__))
#define HAS_VNNI 1
#else
#define HAS_VNNI 0
#endif

#if LANES >= 8
#define PAIRWISE(instruction, a, b) ({ vi32 y; __asm__(instruction " %2, %1, %0" : "=v"(y) : "v"(a), "v"(b)); y; })
#endif

INLINE void prefetch_row(const void* row, Index distance, int element_bytes, int is_busy) {
  UNROLLED for (int at = 0; at < NR * element_bytes; at += 64) prefetch_stream_at((const char*)row + at, distance, is_busy);
}

// Inline assembly, because GCC otherwise picks FMA forms that move the accumulators between registers.
INLINE vf32 madd_f32(vf32 a, vf32 b, vf32 acc) {
#if LANES >= 8
  __asm__ IN_ORDER("vfmadd231ps %2, %1, %0" : "+v"(acc) : "v"(a), "v"(b));
  return acc;
#else
  return multiply_add(a, b, acc);
#endif
}

// Adds to each lane the dot product of two pairs of bfloat16. Subnormal operands and sums count as zero.
INLINE vf32 madd_pairs(vf32 a, vf32 b, vf32 acc) {
#ifdef __AVX512BF16__
  __asm__ IN_ORDER("vdpbf16ps %2, %1, %0" : "+v"(acc) : "v"(a), "v"(b));
#else
  __builtin_trap();
#endif
  return acc;
}

// Adds to each lane the dot product of four unsigned bytes of `a` and four signed bytes of `b`.
INLINE vi32 madd_u8s8(vi32 a, vi32 b, vi32 acc, int reduce_range) {
#if HAS_VNNI && LANES == 16
  __asm__ IN_ORDER("vpdpbusd %2, %1, %0" : "+v"(acc) : "v"(a), "v"(b));
  return acc;
#elif HAS_VNNI
  __asm__ IN_ORDER("%{vex%} vpdpbusd %2, %1, %0" : "+x"(acc) : "x"(a), "x"(b));
  return acc;
#elif LANES >= 8
  typedef i16 Shorts __attribute__((vector_size(sizeof(vi32))));
  // vpmaddubsw saturates at 16 bits, which cannot happen if each pair of b sums to at most 128 in magnitude.
  if (reduce_range) {
    // AVX2 has no register to spare for the ones.
    static const vi32 ones = {ALL_LANES(SAME_VALUE, 0x10001)};
    vi32 sums;
    __asm__ volatile("vpmaddubsw %3, %2, %1\nvpmaddwd %4, %1, %1\nvpaddd %1, %0, %0" : "+v"(acc), "=&v"(sums) : "v"(a), "v"(b), "m"(ones));
    return acc;
  }
  acc += PAIRWISE("vpmaddwd", a & 0xff00ff, (Shorts)b << 8 >> 8) + PAIRWISE("vpmaddwd", a >> 8 & 0xff00ff, (Shorts)b >> 8);
  __asm__ IN_ORDER("" : "+v"(acc));  // or the compiler reassociates the additions, and spills registers
  return acc;
#else
  UNROLLED for (int byte = 0; byte < 4; ++byte) acc += (a >> 8 * byte & 255) * (b << (24 - 8 * byte) >> 24);
  return acc;
#endif
}

INLINE void add_excess(vi32 accs[][VECTORS], const MicrokernelArgs* args, int m) {
  if (!args->excess) return;
  UNROLLED for (int vector = 0; vector < VECTORS; ++vector) {
    const Excess excess = args->excess[vector];
    for (Index i = 0; i < excess.count; ++i) {
      const vi32 b = load_i32(excess.words + i * LANES, LANES);
      const i32* const a_ptr = (const i32*)args->a + excess.places[i];
      UNROLLED for (int row = 0; row < m; ++row) accs[row][vector] = madd_u8s8(splat_i32(a_ptr[row * args->lda]), b, accs[row][vector], 1);
    }
  }
}

#define IS_BUSY(T) (!HAS_VNNI && __builtin_types_compatible_p(T, i32))  // with bytes
#define WIDENED(ahead) (widened ? widened + (b_ptr + ahead - (typeof(b_ptr))args->b) : 0)
#define MICROKERNEL(name, T, B, load_b, update, ...)                                                                           \
  INLINE void name##_rank1(v##T accs[][VECTORS], const T* a_ptr, Index lda, const B* b_ptr, f32* widened, int m) {             \
    v##T b_row[VECTORS];                                                                                                       \
    UNROLLED for (int vector = 0; vector < VECTORS; ++vector) b_row[vector] = load_b(b_ptr + vector * LANES);                  \
    if (sizeof(B) == 2 && widened)                                                                                             \
      UNROLLED for (int vector = 0; vector < VECTORS; ++vector) store_##T((T*)widened + vector * LANES, b_row[vector], LANES); \
    if (m <= SMALL_M) prefetch_row(b_ptr, STREAM_DISTANCE, sizeof(B), sizeof(B) == 2 || IS_BUSY(T));                                            \
    UNROLLED for (int row = 0; row < m; ++row) {                                                                               \
      const v##T a = splat_##T(a_ptr[row * lda]);                                                                              \
      UNROLLED for (int vector = 0; vector < VECTORS; ++vector) {                                                              \
        const v##T b = b_row[vector], acc = accs[row][vector];                                                                 \
        accs[row][vector] = update;                                                                                            \
      }                                                                                                                        \
    }                                                                                                                          \
  }                                                                                                                            \
  INLINE void name(const MicrokernelArgs* args, int m) {                                                                       \
    const B* b_ptr = args->b;                                                                                                  \
    f32* const widened = sizeof(B) == 2 ? args->widened : 0;                                                                   \
    const char* prefetch = args->prefetch;                                                                                     \
    const Index step = args->prefetch_step, lda = args->lda, ldc = args->ldc;                                                  \
    v##T accs[MR][VECTORS];                                                                                                    \
    EACH_ACCUMULATOR accs[row][vector] = (v##T){0};                                                                            \
    Index segment = 0;                                                                                                         \
    do {                                                                                                                       \
      const T *a_ptr = (const T*)args->a + (args->segments ? args->segments[segment] : 0);                                     \
      for (const T* end = a_ptr + (args->k & -2); a_ptr != end; a_ptr += 2, b_ptr += 2 * NR, prefetch += step) {               \
        if (m > SMALL_M) __builtin_prefetch(prefetch, 0, 2);                                                                   \
        name##_rank1(accs, a_ptr, lda, b_ptr, WIDENED(0), m);                                                                  \
        name##_rank1(accs, a_ptr + 1, lda, b_ptr + NR, WIDENED(NR), m);                                                        \
      }                                                                                                                        \
      if (args->k & 1) name##_rank1(accs, a_ptr, lda, b_ptr, WIDENED(0), m), b_ptr += NR;                                      \
    } while (++segment < args->segment_count);                                                                                 \
    __VA_ARGS__;                                                                                                               \
    T* const to = args->c;                                                                                                     \
    if (args->accumulate) EACH_ACCUMULATOR accs[row][vector] += load_##T(to + row * ldc + vector * LANES, LANES);              \
    EACH_ACCUMULATOR store_##T(to + row * ldc + vector * LANES, accs[row][vector], LANES);                                     \
  }
#define LOAD_F32(from) load_f32(from, LANES)
#define LOAD_I32(from) load_i32(from, LANES)
#define LOAD_F16(from) widen_float16(load_u16(from, LANES))
#define LOAD_BF16(from) widen_bfloat16(load_u16(from, LANES))
MICROKERNEL(gemm_f32_m, f32, f32, LOAD_F32, madd_f32(a, b, acc))
MICROKERNEL(gemm_f16_m, f32, u16, LOAD_F16, madd_f32(a, b, acc))
MICROKERNEL(gemm_bf16_m, f32, u16, LOAD_BF16, madd_f32(a, b, acc))
MICROKERNEL(gemm_pairs_m, f32, f32, LOAD_F32, madd_pairs(a, b, acc))
#ifdef HAS_DOT_PRODUCTS
#define gemm_u8s8_m(args, m) gemm_neon_bytes(args, m)
#define gemm_u8s7_m(args, m) gemm_neon_bytes(args, m)
#else
MICROKERNEL(gemm_u8s8_m, i32, i32, LOAD_I32, madd_u8s8(a, b, acc, 0))
MICROKERNEL(gemm_u8s7_m, i32, i32, LOAD_I32, madd_u8s8(a, b, acc, 1), add_excess(accs, args, m))
#endif

// Adds to each lane the dot product of four unsigned codes, each less CODE_OFFSET, and four signed bytes of `a`.
#ifdef __aarch64__
#define CODE_OFFSET(bits) (bits == 8 ? 128 : 0)  // NEON multiplies only bytes of the same kind
INLINE vi32 madd_codes(vi32 codes, vi32 a, vi32 acc, int bits) {
  if (bits == 8) codes ^= (i32)0x80808080;
#ifdef HAS_DOT_PRODUCTS
  __asm__(".arch_extension dotprod\nsdot %0.4s, %1.16b, %2.16b" : "+w"(acc) : "w"(codes), "w"(a));
  return acc;
#else
  vi32 low, high;
  __asm__("smull %0.8h, %2.8b, %3.8b\nsmull2 %1.8h, %2.16b, %3.16b\n"
          "saddlp %0.4s, %0.8h\nsaddlp %1.4s, %1.8h\naddp %0.4s, %0.4s, %1.4s"
          : "=&w"(low), "=&w"(high) : "w"(codes), "w"(a));
  return acc + low;
#endif
}
#else
#define CODE_OFFSET(bits) 0
INLINE vi32 madd_codes(vi32 codes, vi32 a, vi32 acc, int bits) { return madd_u8s8(codes, a, acc, bits == 4); }
#endif

// Without VNNI, the products of 4-bit codes are summed in 16 bits, which hold those of 32 k: 16 * 15 * 127 in a lane.
#if LANES >= 8 && !HAS_VNNI
#define SUMS_IN_16_BITS(bits) (bits == 4)
INLINE vi32 madd_in_16_bits(vi32 codes, vi32 a, vi32 acc, int is_first) {
  vi32 pairs;
  if (is_first) __asm__ volatile("vpmaddubsw %2, %1, %0" : "=v"(acc) : "v"(codes), "v"(a));
  else __asm__ volatile("vpmaddubsw %3, %2, %1\nvpaddw %1, %0, %0" : "+v"(acc), "=&v"(pairs) : "v"(codes), "v"(a));
  return acc;
}
#define widen_pairs(x) PAIRWISE("vpmaddwd", x, splat_i32(0x10001))
#else
#define SUMS_IN_16_BITS(bits) 0
#define madd_in_16_bits(codes, a, acc, is_first) acc
#define widen_pairs(x) x
#endif

// Adds the products of `length` k, which is 16 or 32. A few rows prefetch `step` bytes ahead, and more advance `prefetch` by it.
INLINE void add_codes(vi32 accs[][VECTORS], const i32* a_ptr, const i32* b_ptr, const char** prefetch, Index step, int length, int m,
                      int bits) {
  vi32 shorts[MR][VECTORS];
  UNROLLED for (int word = 0; word < length * bits / 32; ++word, b_ptr += NR) {
    if (m <= SMALL_M) prefetch_row(b_ptr, step, 4, 1);
    else __builtin_prefetch(*prefetch += step, 0, 2);
    UNROLLED for (int half = 0; half < 8 / bits; ++half, ++a_ptr) {
      vi32 codes[VECTORS];
      UNROLLED for (int vector = 0; vector < VECTORS; ++vector) {
        const vi32 both = load_i32(b_ptr + vector * LANES, LANES);
        codes[vector] = bits == 8 ? both : both >> 4 * half & 0x0f0f0f0f;
      }
      EACH_ACCUMULATOR {
        const vi32 a = splat_i32(a_ptr[row * PACK_LD]);
        if (SUMS_IN_16_BITS(bits)) shorts[row][vector] = madd_in_16_bits(codes[vector], a, shorts[row][vector], !word && !half);
        else accs[row][vector] = madd_codes(codes[vector], a, accs[row][vector], bits);
      }
    }
  }
  if (SUMS_IN_16_BITS(bits)) EACH_ACCUMULATOR accs[row][vector] += widen_pairs(shorts[row][vector]);
}

INLINE void load_scales(vf32 to[VECTORS], const void* from, ScaleType type) {
  if (type == SCALES_F32) UNROLLED for (int i = 0; i < VECTORS; ++i) to[i] = LOAD_F32((const f32*)from + i * LANES);
  else if (type == SCALES_F16) UNROLLED for (int i = 0; i < VECTORS; ++i) to[i] = LOAD_F16((const u16*)from + i * LANES);
  else UNROLLED for (int i = 0; i < VECTORS; ++i) to[i] = LOAD_BF16((const u16*)from + i * LANES);
}

// A block's integer sums stay in registers, and are then scaled and added to C. It has `pieces` times `length` k.
INLINE void gemm_blocks_of(const MicrokernelArgs* args, Index pieces, int length, int m, int bits) {
  const i32 *a_ptr = args->a, *b_ptr = args->b;
  const f32* zeros = args->zeros;
  const char *scales = args->scales, *prefetch = args->prefetch;
  const ScaleType scale_type = args->scale_type;
  const Index zeros_ld = args->zeros_ld, scale_bytes = NR * (scale_type == SCALES_F32 ? 4 : 2);
  // A few rows prefetch the same place in the next panel, which need not follow this one if K has several blocks.
  const Index to_next_panel = prefetch - (const char*)b_ptr, step = m > SMALL_M ? args->prefetch_step : to_next_panel;
  const Index to_next_scales = to_next_panel / (pieces * length * bits / 8 * NR) * scale_bytes;
  f32* const to = args->c;
  vf32 sums[MR][VECTORS];
  EACH_ACCUMULATOR sums[row][vector] = args->accumulate ? load_f32(to + row * NR + vector * LANES, LANES) : (vf32){0};
  for (Index blocks = args->k; blocks; --blocks, a_ptr += 2, scales += scale_bytes, zeros += zeros_ld) {
    vi32 accs[MR][VECTORS];
    EACH_ACCUMULATOR accs[row][vector] = (vi32){0};
    for (Index piece = 0; piece < pieces; ++piece, a_ptr += length / 4, b_ptr += length * bits / 32 * NR)
      add_codes(accs, a_ptr, b_ptr, &prefetch, step, length, m, bits);
    if (m <= SMALL_M) UNROLLED for (int at = 0; at < NR * 4; at += 64) __builtin_prefetch(scales + to_next_scales + at);
    vf32 b_scales[VECTORS];
    load_scales(b_scales, scales, scale_type);
    EACH_ACCUMULATOR {
      const f32* const scale_and_sum = (const f32*)a_ptr + row * PACK_LD;
      const vf32 minus_zero = (f32)CODE_OFFSET(bits) - load_f32(zeros + vector * LANES, LANES);
      const vf32 centered = multiply_add(minus_zero, splat_f32(scale_and_sum[1]), CONVERT(f32, accs[row][vector]));
      sums[row][vector] = multiply_add(centered, b_scales[vector] * scale_and_sum[0], sums[row][vector]);
    }
  }
  EACH_ACCUMULATOR store_f32(to + row * NR + vector * LANES, sums[row][vector], LANES);
}

INLINE void gemm_blocks(const MicrokernelArgs* args, int m, int bits) {
  if (args->block_length == 32 && (SUMS_IN_16_BITS(bits) || m == 1)) gemm_blocks_of(args, 1, 32, m, bits);
  else gemm_blocks_of(args, args->block_length / 16, 16, m, bits);
}
#define gemm_blocks4_m(args, m) gemm_blocks(args, m, 4)
#define gemm_blocks8_m(args, m) gemm_blocks(args, m, 8)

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
SPECIALIZE_ALL(gemm_i64_m) SPECIALIZE_ALL(gemm_u8s8_m) SPECIALIZE_ALL(gemm_u8s7_m) SPECIALIZE_ALL(gemm_pairs_m)
SPECIALIZE_ALL(gemm_f16_m) SPECIALIZE_ALL(gemm_bf16_m) SPECIALIZE_ALL(gemm_blocks4_m) SPECIALIZE_ALL(gemm_blocks8_m)
#define TRANSPOSE GEMM_TYPES
#define ENTRY(choice, m) choice##m : 0,
#define ENTRIES(type, name) [type] = {0, FOR_EACH_M(ENTRY, WANTED(type) ? name)}
const Microkernels TABLE_NAME = {
    {ENTRIES(GEMM_F32, gemm_f32_m), ENTRIES(GEMM_F64, gemm_f64_m), ENTRIES(GEMM_I32, gemm_i32_m),
     ENTRIES(GEMM_I64, gemm_i64_m), ENTRIES(GEMM_U8S8, gemm_u8s8_m), ENTRIES(GEMM_U8S7, gemm_u8s7_m),
     ENTRIES(GEMM_F16, gemm_f16_m), ENTRIES(GEMM_BF16, gemm_bf16_m), ENTRIES(GEMM_PAIRS, gemm_pairs_m),
     ENTRIES(GEMM_BLOCKS4, gemm_blocks4_m), ENTRIES(GEMM_BLOCKS8, gemm_blocks8_m)},
    WANTED(TRANSPOSE) ? transpose : 0, HAS_VNNI};
