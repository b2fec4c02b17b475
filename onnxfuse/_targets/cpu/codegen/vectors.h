// SIMD vectors of LANES elements. Integers of up to 32 bits, and booleans (0 or -1), all use 32-bit lanes.

#define VECTOR(T) typedef T v##T __attribute__((vector_size(LANES * sizeof(T))));
VECTOR(i8) VECTOR(i16) VECTOR(i32) VECTOR(i64) VECTOR(u8) VECTOR(u16) VECTOR(u32) VECTOR(u64) VECTOR(f32) VECTOR(f64)

#define FOUR(F, x, n) F(x, n), F(x, (n + 1)), F(x, (n + 2)), F(x, (n + 3))
#if LANES == 16
#define ALL_LANES(F, x) FOUR(F, x, 0), FOUR(F, x, 4), FOUR(F, x, 8), FOUR(F, x, 12)
#elif LANES == 8
#define ALL_LANES(F, x) FOUR(F, x, 0), FOUR(F, x, 4)
#else
#define ALL_LANES(F, x) FOUR(F, x, 0)
#endif
#define SAME_VALUE(x, n) x
#define XOR_LANE(x, n) (x ^ n)
#define LANE_IDS ((vi32){ALL_LANES(XOR_LANE, 0)})

#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a < a)){__VA_ARGS__})
#endif
#define SHUFFLE_XOR(x, distance) SHUFFLE(x, x, ALL_LANES(XOR_LANE, distance))
#define CONVERT(T, x) __builtin_convertvector(x, v##T)
#define EACH_LANE(count) for (int lane = 0; lane < (count); ++lane)

#define DEFINE_SPLAT_SELECT(T, Bits)                                      \
  INLINE v##T splat_##T(T x) { return (v##T){ALL_LANES(SAME_VALUE, x)}; } \
  INLINE v##T select_##T(vi32 condition, v##T a, v##T b) {                \
    const v##Bits mask = CONVERT(Bits, condition);                        \
    return (v##T)(((v##Bits)a & mask) | ((v##Bits)b & ~mask));            \
  }
DEFINE_SPLAT_SELECT(i32, i32) DEFINE_SPLAT_SELECT(u32, i32) DEFINE_SPLAT_SELECT(f32, i32) DEFINE_SPLAT_SELECT(i64, i64) DEFINE_SPLAT_SELECT(u64, i64) DEFINE_SPLAT_SELECT(f64, i64)

#define MASK_TAIL(T, x, count, fill) (__builtin_expect(count == LANES, 1) ? x : select_##T(LANE_IDS < count, x, fill))

// ---- Indices

#define true 1
#define Unsigned(x) ((u64)(x))
// For non-negative operands. On many processors a 64-bit division takes three times as long as a 32-bit one.
INLINE Index quotient(Index x, Index divisor) {
  if (!__builtin_constant_p(divisor) && !((x | divisor) >> 32)) return (u32)x / (u32)divisor;
  return (u64)x / (u64)divisor;
}
INLINE Index modulo(Index x, Index divisor) { return x - quotient(x, divisor) * divisor; }
INLINE Index floor_quotient(Index x, Index divisor) { return x / divisor - (x % divisor < 0); }
INLINE Index floor_modulo(Index x, Index divisor) { return x - floor_quotient(x, divisor) * divisor; }
INLINE Index ceil_div(Index x, Index divisor) { return quotient(x + divisor - 1, divisor); }
INLINE Index index_min(Index x, Index y) { return x < y ? x : y; }
INLINE Index index_max(Index x, Index y) { return x > y ? x : y; }

// Bounds-checks an index that was loaded from a tensor. A bad one sets `error_bit` in `status` and becomes 0.
INLINE Index checked_index(i64 index, Index extent, int is_used, u32* status, u32 error_bit) {
  if (index < 0) index += extent;
  if ((u64)index < (u64)extent) return index;
  if (is_used) __atomic_fetch_or(status, error_bit, __ATOMIC_RELAXED);
  return 0;
}

// A mask of the lanes in which first + lane * step >= 0. Requires |step| < 2^24.
INLINE vi32 nonnegative_mask(Index first, int step) {
  return (i32)index_min(index_max(first, -(1 << 30)), 1 << 30) + LANE_IDS * step >= 0;
}

// ---- Loads and stores. Only the first `count` lanes touch memory, and the others load as zero.

#if LANES == 16 && !defined(__SANITIZE_ADDRESS__)
#define HAS_MASKED_LOAD(T) (sizeof(T) <= 4)
#define HAS_MASKED_STORE(T) (sizeof(T) <= 4)
typedef char Chars __attribute__((vector_size(LANES)));
INLINE void masked_load(void* to, const void* from, int count, int bytes) {
  if (bytes == 1) *(Chars*)to = __builtin_ia32_loaddquqi128_mask(from, (Chars){0}, (1 << count) - 1);
  else if (bytes == 2) *(vi16*)to = __builtin_ia32_loaddquhi256_mask(from, (vi16){0}, (1 << count) - 1);
  else *(vf32*)to = __builtin_ia32_loadups512_mask(from, (vf32){0}, (1 << count) - 1);
}
INLINE void masked_store(void* to, const void* from, int count, int bytes) {
  if (bytes == 1) __builtin_ia32_storedquqi128_mask(to, *(const Chars*)from, (1 << count) - 1);
  else if (bytes == 2) __builtin_ia32_storedquhi256_mask(to, *(const vi16*)from, (1 << count) - 1);
  else __builtin_ia32_storeups512_mask(to, *(const vf32*)from, (1 << count) - 1);
}
#else
// AVX2's masked store is no quicker than memcpy on AMD. A load after memcpy would wait for its narrower stores.
#define HAS_MASKED_STORE(T) 0
#define masked_store(...) (void)0
#if LANES == 8 && !defined(__SANITIZE_ADDRESS__)
#define HAS_MASKED_LOAD(T) (sizeof(T) == 4)
INLINE void masked_load(void* to, const void* from, int count, int bytes) {
  *(vf32*)to = __builtin_ia32_maskloadps256(from, LANE_IDS < count);
}
#else
#define HAS_MASKED_LOAD(T) 0
#define masked_load(...) (void)0
#endif
#endif

#define DEFINE_LOAD_STORE(T, Lane)                                                 \
  INLINE v##Lane load_##T(const T* from, int count) {                              \
    v##T x;                                                                        \
    if (__builtin_expect(count == LANES, 1)) __builtin_memcpy(&x, from, sizeof x); \
    else if (HAS_MASKED_LOAD(T)) masked_load(&x, from, count, sizeof(T));          \
    else {                                                                         \
      v##T tail = {0};                                                             \
      __builtin_memcpy(&tail, from, count * sizeof(T));                            \
      x = tail;                                                                    \
    }                                                                              \
    return widened_##T(x);                                                         \
  }                                                                                \
  INLINE void store_##T(T* to, v##Lane values, int count) {                        \
    const v##T x = narrowed_##T(values);                                           \
    if (__builtin_expect(count == LANES, 1)) __builtin_memcpy(to, &x, sizeof x);   \
    else if (HAS_MASKED_STORE(T)) masked_store(to, &x, count, sizeof(T));          \
    else {                                                                         \
      const v##T tail = x;                                                         \
      __builtin_memcpy(to, &tail, count * sizeof(T));                              \
    }                                                                              \
  }
#define DEFINE_WIDE(T)                           \
  INLINE v##T widened_##T(v##T x) { return x; }  \
  INLINE v##T narrowed_##T(v##T x) { return x; } \
  DEFINE_LOAD_STORE(T, T)
DEFINE_WIDE(i32) DEFINE_WIDE(u32) DEFINE_WIDE(f32) DEFINE_WIDE(i64) DEFINE_WIDE(u64) DEFINE_WIDE(f64)

// GCC scalarizes conversions between 8 and 32 bits, unless it is given the instruction or goes through 16 bits.
#if LANES >= 8 && !defined(__clang__)
#if LANES == 16
#define NARROWED(T, x) ({ v##T y; if (sizeof(T) == 1) __asm__("vpmovdb %1, %0" : "=v"(y) : "v"(x)); else y = CONVERT(T, x); y; })
#else
INLINE u64 low_bytes(vi32 x) {
  __asm__("vpshufb %1, %0, %0\nvpermd %0, %2, %0" : "+&x"(x) : "x"(splat_i32(0x0c080400)), "x"((vi32){0, 4}));
  return ((u64 __attribute__((vector_size(32))))x)[0];
}
#define NARROWED(T, x) ({ v##T y; if (sizeof(T) == 1) *(u64*)&y = low_bytes(x); else y = CONVERT(T, x); y; })
#endif
#define DEFINE_NARROW(T, extension)                                        \
  INLINE vi32 widened_##T(v##T x) {                                        \
    vi32 wide;                                                             \
    __asm__(extension " %1, %0" : "=v"(wide) : "vm"(x));                   \
    return wide;                                                           \
  }                                                                        \
  INLINE v##T narrowed_##T(vi32 x) { return NARROWED(T, x); }              \
  DEFINE_LOAD_STORE(T, i32)
#else
#define DEFINE_NARROW(T, extension)                           \
  INLINE vi32 widened_##T(v##T x) { return CONVERT(i32, x); } \
  INLINE v##T narrowed_##T(vi32 x) { return CONVERT(T, x); }  \
  DEFINE_LOAD_STORE(T, i32)
#endif
DEFINE_NARROW(i8, "vpmovsxbd") DEFINE_NARROW(u8, "vpmovzxbd") DEFINE_NARROW(i16, "vpmovsxwd") DEFINE_NARROW(u16, "vpmovzxwd")

// Where a word packs several lines' values, adds one line's `bits`. The first line clears the rest of the word.
INLINE void store_in_words(void* words, vi32 bits, Index line, int width, int count) {
  const int shift = line * width & 31;
  bits = (bits & ((1 << width) - 1)) << shift;
  store_i32(words, shift ? bits | load_i32(words, count) : bits, count);
}

// Copies `count` bytes, or writes the low byte of `fill` if `from` is null.
INLINE void copy_bytes(void* to, const void* from, int fill, Index count) {
#if LANES == 16 && !defined(__SANITIZE_ADDRESS__)
  typedef char Line __attribute__((vector_size(64), aligned(1)));
  const Line fills = (Line){0} + (char)fill;
  for (; count >= 64; count -= 64, to += 64, from += from ? 64 : 0) *(Line*)to = from ? *(const Line*)from : fills;
  const u64 mask = (1ull << count) - 1;
  if (count) __builtin_ia32_storedquqi512_mask(to, from ? __builtin_ia32_loaddquqi512_mask(from, fills, mask) : fills, mask);
#else
  if (from) __builtin_memcpy(to, from, count);
  else __builtin_memset(to, fill, count);
#endif
}

// Only the lanes of `mask` touch memory.
INLINE vf32 load_where(const f32* from, vi32 mask) {
#if LANES == 16 && !defined(__SANITIZE_ADDRESS__)
  // A masked-off lane on an unmapped page is slow, and a vector that is wholly outside may lie anywhere.
  const u16 bits = __builtin_ia32_cvtd2mask512(mask);
  return bits ? __builtin_ia32_loadups512_mask(from, (vf32){0}, bits) : (vf32){0};
#elif LANES == 8 && !defined(__SANITIZE_ADDRESS__)
  return __builtin_ia32_movmskps256((vf32)mask) ? __builtin_ia32_maskloadps256((const vf32*)from, mask) : (vf32){0};
#else
  vf32 x = {0};
  EACH_LANE(LANES) if (mask[lane]) x[lane] = from[lane];
  return x;
#endif
}

// Loads every other element. The second load overlaps the first, so that it reads nothing past the last one.
#define STRIDE2_LANE(x, n) (2 * n + (2 * n >= LANES))
INLINE vf32 load_stride2(const f32* from, int count) {
  const vf32 low = load_f32(from, index_min(2 * count - 1, LANES));
  const vf32 high = 2 * count > LANES ? load_f32(from + LANES - 1, 2 * count - LANES) : low;
  return SHUFFLE(low, high, ALL_LANES(STRIDE2_LANE, 0));
}

#if defined(IS_PORTABLE)
extern int is_intel;
#elif defined(__x86_64__) && !defined(__SSE4A__)
#define is_intel 1
#else
#define is_intel 0
#endif

// For a loop that reads memory in order. An Intel core gets more bandwidth from several streams than from one, so it
// prefetches the next 8 pages in turns. That halves an AMD core's, which needs help only if the loop `is_busy` too.
INLINE void prefetch_stream_at(const void* position, Index distance, int is_busy) {
  const u64 at = (u64)position, piece = at / 256 % 128;
  if (is_intel) __builtin_prefetch((const char*)((at | 32767) + 1 + piece % 8 * 4096 + piece / 8 * 256 + (at & 192)));
  else if (is_busy) __builtin_prefetch((const char*)position + distance, 0, 2);
}
#define STREAM_DISTANCE 8192
#define prefetch_stream(position, is_busy) prefetch_stream_at(position, STREAM_DISTANCE, is_busy)

// ---- Instructions that the vector extensions cannot express

#if LANES >= 8
#define X86(instruction, x) ({ vf32 y; __asm__(instruction " %1, %0" : "=v"(y) : "v"(x)); y; })
#define ROUND(x, mode, arm, name) X86(ROUND_INSTRUCTION " $" #mode ",", x)
#if LANES == 16
#define ROUND_INSTRUCTION "vrndscaleps"
#else
#define ROUND_INSTRUCTION "vroundps"
#endif
#elif defined(__aarch64__)
#define ARM(instruction, x) ({ vf32 y; __asm__(instruction " %0.4s, %1.4s" : "=w"(y) : "w"(x)); y; })
#define ROUND(x, mode, arm, name) ARM(arm, x)
#else
#define ROUND(x, mode, arm, name) ({ vf32 y; EACH_LANE(LANES) y[lane] = name(x[lane]); y; })
#endif
INLINE vf32 rint_f32(vf32 x) { return ROUND(x, 8, "frintn", __builtin_rintf); }
INLINE vf32 floor_f32(vf32 x) { return ROUND(x, 9, "frintm", __builtin_floorf); }
INLINE vf32 ceil_f32(vf32 x) { return ROUND(x, 10, "frintp", __builtin_ceilf); }
#if LANES >= 8
INLINE vf32 sqrt_f32(vf32 x) { return X86("vsqrtps", x); }
#else
INLINE vf32 sqrt_f32(vf32 x) { return ROUND(x, 0, "fsqrt", __builtin_sqrtf); }
#endif

#ifndef __has_builtin
#define __has_builtin(name) 0
#endif
#if LANES >= 8 || defined(__aarch64__)
#define HAS_FMA 1
#else
#define HAS_FMA 0
#endif
// Fused, where the processor has FMA.
INLINE vf32 multiply_add(vf32 a, vf32 b, vf32 sum) {
#if (LANES >= 8 || defined(__aarch64__)) && __has_builtin(__builtin_elementwise_fma)
  return __builtin_elementwise_fma(a, b, sum);
#elif LANES == 16
  return __builtin_ia32_vfmaddps512_mask(a, b, sum, -1, 4);
#elif LANES == 8
  return __builtin_ia32_vfmaddps256(a, b, sum);
#elif defined(__aarch64__)
  __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
#else
  return a * b + sum;
#endif
}

// GCC otherwise finishes one chain of an unrolled loop before it starts the next, and spills their operands.
INLINE vf32 multiply_add_in_order(vf32 a, vf32 b, vf32 sum) {
#if LANES >= 8
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return multiply_add(a, b, sum);
#endif
}

// Both return `b` if either operand is NaN.
#if LANES >= 8
INLINE vf32 max_f32(vf32 a, vf32 b) { vf32 y; __asm__("vmaxps %2, %1, %0" : "=v"(y) : "v"(a), "v"(b)); return y; }
INLINE vf32 min_f32(vf32 a, vf32 b) { vf32 y; __asm__("vminps %2, %1, %0" : "=v"(y) : "v"(a), "v"(b)); return y; }
#else
INLINE vf32 max_f32(vf32 a, vf32 b) { return select_f32(a > b, a, b); }
INLINE vf32 min_f32(vf32 a, vf32 b) { return select_f32(a < b, a, b); }
#endif

INLINE int any_lane(vi32 mask) {
#if LANES == 16
  return __builtin_ia32_cvtd2mask512(mask) != 0;
#elif LANES == 8
  return __builtin_ia32_movmskps256((vf32)mask) != 0;
#else
  return (mask[0] | mask[1] | mask[2] | mask[3]) != 0;
#endif
}

// Butterfly reduction: every lane ends up with the result.
#define ALL_REDUCE_LANES(x, combine) UNROLLED for (int distance = 1; distance < LANES; distance *= 2) x = combine(x, shuffle_xor(x, distance))
INLINE vf32 shuffle_xor(vf32 x, int distance) {
  return distance == 1 ? SHUFFLE_XOR(x, 1) : distance == 2 ? SHUFFLE_XOR(x, 2) : distance == 4 ? SHUFFLE_XOR(x, 4 % LANES) : SHUFFLE_XOR(x, 8 % LANES);
}

// A bit for each lane of a mask.
INLINE u32 lane_bits(vi32 mask) {
#if LANES == 16
  return __builtin_ia32_cvtd2mask512(mask);
#elif LANES == 8
  return __builtin_ia32_movmskps256((vf32)mask);
#else
  mask &= (vi32){1, 2, 4, 8};
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

// ---- Gathers

// Whether the first `count` of the `indices` are from 0 up to `extent`.
INLINE int are_within(vi32 indices, Index extent, int count) {
  return !(lane_bits((vu32)indices >= (u32)index_min(extent, 1ll << 31)) & ((1 << count) - 1));
}

// The `indices` must be within `extent`. If they are close together, as in a resize, one load has them all.
#define GATHERED_LANE(from, n) from[indices[n] * stride]
INLINE vf32 gather_f32(const f32* from, vi32 indices, Index stride, Index extent, int count) {
#if LANES >= 8
  const Index first = index_min(indices[0], extent - LANES);
  const vi32 offsets = indices - (i32)first;
  if (stride == 1 && first >= 0 && are_within(offsets, LANES, count)) {
    vf32 y;
    __asm__("vpermps %2, %1, %0" : "=v"(y) : "v"(offsets), "v"(load_f32(from + first, LANES)));
    return MASK_TAIL(f32, y, count, (vf32){0});
  }
#endif
#if LANES == 16
  if (stride == 1) return __builtin_ia32_gathersiv16sf((vf32){0}, from, indices, (1 << count) - 1, 4);
#endif
  indices = MASK_TAIL(i32, indices, count, (vi32){0});
  return MASK_TAIL(f32, ((vf32){ALL_LANES(GATHERED_LANE, from)}), count, (vf32){0});
}
