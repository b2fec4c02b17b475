// Vectors of LANES elements. Integers of up to 32 bits, and booleans as 0 or -1, all have 32-bit lanes.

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
#define SAME(x, n) x
#define FLIPPED(x, n) (x ^ n)
#define LANE_NUMBERS ((vi32){ALL_LANES(FLIPPED, 0)})

#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLED(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLED(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a < a)){__VA_ARGS__})
#endif
#define SWAPPED(x, distance) SHUFFLED(x, x, ALL_LANES(FLIPPED, distance))
#define CONVERTED(T, x) __builtin_convertvector(x, v##T)
#define EACH_LANE(count) for (int lane = 0; lane < (count); ++lane)

#define HOLDER(T, Bits)                                                             \
  INLINE v##T splat_##T(T x) { return (v##T){ALL_LANES(SAME, x)}; }                 \
  INLINE v##T select_##T(vi32 condition, v##T a, v##T b) {                          \
    const v##Bits mask = CONVERTED(Bits, condition);                                \
    return (v##T)(((v##Bits)a & mask) | ((v##Bits)b & ~mask));                      \
  }
HOLDER(i32, i32) HOLDER(u32, i32) HOLDER(f32, i32) HOLDER(i64, i64) HOLDER(u64, i64) HOLDER(f64, i64)

#define ONLY_LIVE(T, x, count, filler) (__builtin_expect(count == LANES, 1) ? x : select_##T(LANE_NUMBERS < count, x, filler))

// ---- Indices

#define true 1
#define Unsigned(x) ((u64)(x))
// Many processors take three times as long to divide 64 bits.
INLINE Index quotient(Index x, Index divisor) {
  if (!__builtin_constant_p(divisor) && !((x | divisor) >> 32)) return (u32)x / (u32)divisor;
  return (u64)x / (u64)divisor;
}
INLINE Index modulo(Index x, Index divisor) { return x - quotient(x, divisor) * divisor; }
INLINE Index floor_quotient(Index x, Index divisor) { return x / divisor - (x % divisor < 0); }
INLINE Index floor_modulo(Index x, Index divisor) { return x - floor_quotient(x, divisor) * divisor; }
INLINE Index ceil_quotient(Index x, Index divisor) { return quotient(x + divisor - 1, divisor); }
INLINE Index at_most(Index x, Index limit) { return x < limit ? x : limit; }
INLINE Index at_least(Index x, Index limit) { return x > limit ? x : limit; }

// An index that came from data. A bad one is reported and replaced, so nothing outside a tensor is read.
INLINE Index checked_index(i64 index, Index extent, int is_used, u32* status, u32 problem) {
  if (index < 0) index += extent;
  if ((u64)index < (u64)extent) return index;
  if (is_used) __atomic_fetch_or(status, problem, __ATOMIC_RELAXED);
  return 0;
}

// The lanes in which first + lane * step >= 0. The step is below 2^24.
INLINE vi32 not_negative(Index first, int step) {
  return (i32)at_most(at_least(first, -(1 << 30)), 1 << 30) + LANE_NUMBERS * step >= 0;
}

// ---- Memory. Only the first `count` lanes are touched, and the others load as zero.

#if LANES == 16 && !defined(__SANITIZE_ADDRESS__)
#define PART_MOVE(T) (sizeof(T) == 4)
INLINE void load_words(void* to, const void* from, int count) {
  *(vf32*)to = __builtin_ia32_loadups512_mask((const f32*)from, (vf32){0}, (1 << count) - 1);
}
INLINE void store_words(void* to, const void* from, int count) {
  __builtin_ia32_storeups512_mask((f32*)to, *(const vf32*)from, (1 << count) - 1);
}
#else
#define PART_MOVE(T) 0
#define load_words(...) (void)0
#define store_words(...) (void)0
#endif

#define ACCESSES(T, Holder)                                                         \
  INLINE v##Holder load_##T(const T* from, int count) {                             \
    v##T x;                                                                         \
    if (__builtin_expect(count == LANES, 1)) __builtin_memcpy(&x, from, sizeof x);  \
    else if (PART_MOVE(T)) load_words(&x, from, count);                             \
    else {                                                                          \
      v##T part = {0};                                                              \
      __builtin_memcpy(&part, from, count * sizeof(T));                             \
      x = part;                                                                     \
    }                                                                               \
    return widened_##T(x);                                                          \
  }                                                                                 \
  INLINE void store_##T(T* to, v##Holder values, int count) {                       \
    const v##T x = narrowed_##T(values);                                            \
    if (__builtin_expect(count == LANES, 1)) __builtin_memcpy(to, &x, sizeof x);    \
    else if (PART_MOVE(T)) store_words(to, &x, count);                              \
    else {                                                                          \
      const v##T part = x;                                                          \
      __builtin_memcpy(to, &part, count * sizeof(T));                               \
    }                                                                               \
  }
#define WIDE(T)                                      \
  INLINE v##T widened_##T(v##T x) { return x; }      \
  INLINE v##T narrowed_##T(v##T x) { return x; }     \
  ACCESSES(T, T)
WIDE(i32) WIDE(u32) WIDE(f32) WIDE(i64) WIDE(u64) WIDE(f64)

// GCC converts between bytes and words a lane at a time, unless it is given the instruction or two steps.
#if LANES >= 8 && !defined(__clang__)
#define NARROW(T, extension)                                                        \
  INLINE vi32 widened_##T(v##T x) {                                                 \
    vi32 wide;                                                                      \
    __asm__(extension " %1, %0" : "=v"(wide) : "vm"(x));                            \
    return wide;                                                                    \
  }                                                                                 \
  INLINE v##T narrowed_##T(vi32 x) { return CONVERTED(T, CONVERTED(i16, x)); }      \
  ACCESSES(T, i32)
#else
#define NARROW(T, extension)                                                        \
  INLINE vi32 widened_##T(v##T x) { return CONVERTED(i32, x); }                     \
  INLINE v##T narrowed_##T(vi32 x) { return CONVERTED(T, x); }                      \
  ACCESSES(T, i32)
#endif
NARROW(i8, "vpmovsxbd") NARROW(u8, "vpmovzxbd") NARROW(i16, "vpmovsxwd") NARROW(u16, "vpmovzxwd")

// The second load starts early, so as to end with the last element that is wanted.
#define EVERY_OTHER(x, n) (2 * n + (2 * n >= LANES))
INLINE vf32 load_every_other(const f32* from, int count) {
  const vf32 low = load_f32(from, at_most(2 * count - 1, LANES));
  const vf32 high = 2 * count > LANES ? load_f32(from + LANES - 1, 2 * count - LANES) : low;
  return SHUFFLED(low, high, ALL_LANES(EVERY_OTHER, 0));
}

// ---- Instructions that vector extensions cannot ask for

#if LANES >= 8
#define X86(instruction, x) ({ vf32 y; __asm__(instruction " %1, %0" : "=v"(y) : "v"(x)); y; })
#define ROUNDED(x, mode, arm, name) X86(ROUNDING " $" #mode ",", x)
#if LANES == 16
#define ROUNDING "vrndscaleps"
#else
#define ROUNDING "vroundps"
#endif
#elif defined(__aarch64__)
#define ARM(instruction, x) ({ vf32 y; __asm__(instruction " %0.4s, %1.4s" : "=w"(y) : "w"(x)); y; })
#define ROUNDED(x, mode, arm, name) ARM(arm, x)
#else
#define ROUNDED(x, mode, arm, name) ({ vf32 y; EACH_LANE(LANES) y[lane] = name(x[lane]); y; })
#endif
INLINE vf32 rint_f32(vf32 x) { return ROUNDED(x, 8, "frintn", __builtin_rintf); }
INLINE vf32 floor_f32(vf32 x) { return ROUNDED(x, 9, "frintm", __builtin_floorf); }
INLINE vf32 ceil_f32(vf32 x) { return ROUNDED(x, 10, "frintp", __builtin_ceilf); }
#if LANES >= 8
INLINE vf32 sqrt_f32(vf32 x) { return X86("vsqrtps", x); }
#else
INLINE vf32 sqrt_f32(vf32 x) { return ROUNDED(x, 0, "fsqrt", __builtin_sqrtf); }
#endif

#ifndef __has_builtin
#define __has_builtin(name) 0
#endif
// Rounds once, where the processor can.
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

// Both give `b` if either is NaN.
#if LANES >= 8
INLINE vf32 larger(vf32 a, vf32 b) { vf32 y; __asm__("vmaxps %2, %1, %0" : "=v"(y) : "v"(a), "v"(b)); return y; }
INLINE vf32 smaller(vf32 a, vf32 b) { vf32 y; __asm__("vminps %2, %1, %0" : "=v"(y) : "v"(a), "v"(b)); return y; }
#else
INLINE vf32 larger(vf32 a, vf32 b) { return select_f32(a > b, a, b); }
INLINE vf32 smaller(vf32 a, vf32 b) { return select_f32(a < b, a, b); }
#endif

// Leaves the combination of all lanes in each.
#define ACROSS(x, combined) UNROLLED for (int distance = 1; distance < LANES; distance *= 2) x = combined(x, swapped(x, distance))
INLINE vf32 swapped(vf32 x, int distance) {
  return distance == 1 ? SWAPPED(x, 1) : distance == 2 ? SWAPPED(x, 2) : distance == 4 ? SWAPPED(x, 4 % LANES) : SWAPPED(x, 8 % LANES);
}
