// Types, vector accesses and scalar primitives. Needs no other header.

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };
struct i4 { u8 bits; };  // the low four
struct u4 { u8 bits; };

#define DEVICE __device__ __forceinline__

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_floating = is_same<T, float> || is_same<T, double>;
template <bool FIRST, class A, class B> struct ConditionalType { using Type = B; };
template <class A, class B> struct ConditionalType<true, A, B> { using Type = A; };
template <bool FIRST, class A, class B> using Conditional = typename ConditionalType<FIRST, A, B>::Type;

// The type in which T's arithmetic wraps around, as in ONNX, with no undefined overflow.
template <class T> using Wrapping = Conditional<is_floating<T>, T, Conditional<sizeof(T) == 8, u64, u32>>;

// ---- Indices

using Unsigned = Wrapping<Index>;
DEVICE Index quotient(Index x, Index divisor) { return Unsigned(x) / Unsigned(divisor); }
DEVICE Index modulo(Index x, Index divisor) { return Unsigned(x) % Unsigned(divisor); }
DEVICE Index floor_quotient(Index x, Index divisor) { return x / divisor - (x % divisor < 0); }
DEVICE Index floor_modulo(Index x, Index divisor) { return x - floor_quotient(x, divisor) * divisor; }
DEVICE Index ceil_quotient(Index x, Index divisor) { return quotient(x + divisor - 1, divisor); }
DEVICE Index at_most(Index x, Index limit) { return x < limit ? x : limit; }

// Bounds-checks an index that came from data. A bad one sets `status` and becomes 0, so no read is out of
// bounds.
DEVICE Index checked_index(i64 index, Index extent, bool is_used, u32* status, u32 error_bit) {
  if (index < 0) index += extent;
  if (u64(index) < u64(extent)) return Index(index);
  if (is_used) atomicOr(status, error_bit);
  return 0;
}

// ---- Memory

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T lanes[N];
  DEVICE T& operator[](int lane) { return lanes[lane]; }
  DEVICE const T& operator[](int lane) const { return lanes[lane]; }
};

template <class To, class From> DEVICE To bit_cast(From x) {
  union { From from; To to; } both = {x};
  return both.to;
}

// A vector load. When NVRTC 13.5 splits a loaded word in two, it wrongly treats the lower half as all sign
// bits, and drops its sign extensions and shifts. The empty asm hides the value's origin and costs no
// instruction.
template <int N, class T> DEVICE Pack<T, N> load(const T* from) {
  if constexpr (sizeof(T) == 1 && N >= 4) {
    auto words = load<N / 4>(reinterpret_cast<const u32*>(from));
#pragma unroll
    for (u32& word : words.lanes) asm("" : "+r"(word));
    return bit_cast<Pack<T, N>>(words);
  } else {
    auto values = *reinterpret_cast<const Pack<T, N>*>(from);
    if constexpr (is_same<T, i16> || is_same<T, u16>)
#pragma unroll
      for (T& lane : values.lanes) asm("" : "+h"(lane));
    return values;
  }
}
template <int N, class T> DEVICE Pack<T, N> load_if(bool inside, const T* from) {
  Pack<T, N> values = {};
  if (inside) values = load<N>(from);
  return values;
}
template <int N, class T> DEVICE void store(T* to, const Pack<T, N>& values) {
  *reinterpret_cast<Pack<T, N>*>(to) = values;
}

// Loads through L2, bypassing L1, to see what another block of this launch wrote.
template <class T> DEVICE T load_l2(const T* from) {
  using Word = Conditional<alignof(T) % 16 == 0, uint4, Conditional<sizeof(T) % 4 == 0, u32, u8>>;
  union { T value; Word words[sizeof(T) / sizeof(Word)]; } copy;
#pragma unroll
  for (int i = 0; i < sizeof(T) / sizeof(Word); ++i) copy.words[i] = __ldcg(reinterpret_cast<const Word*>(from) + i);
  return copy.value;
}

// True in the last of `blocks` blocks to arrive, which then sees all that the others wrote.
DEVICE bool is_last_block(u32* counter, u32 blocks) {
  __threadfence();
  __syncthreads();
  bool is_last = false;
  if (threadIdx.x == 0) {
    // The counter wraps to zero at the last arrival, ready for the next launch.
    is_last = atomicInc(counter, blocks - 1) == blocks - 1;
    __threadfence();
  }
  return __syncthreads_or(is_last);
}

// ---- Storage types, which are widened to float or to bytes for arithmetic

template <class T> DEVICE T widen(T x) { return x; }
DEVICE float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
DEVICE float widen(e5m2 x) { return widen(f16{u16(x.bits << 8)}); }
DEVICE float widen(e4m3 x) {
  const u32 magnitude = x.bits & 0x7f;
  return 256 * widen(f16{u16((magnitude == 0x7f ? 0x7fff : magnitude << 7) | (x.bits & 0x80) << 8)});
}
DEVICE i8 widen(i4 x) { return i8(x.bits << 4) >> 4; }
DEVICE u8 widen(u4 x) { return x.bits & 15; }

// Rounds to nearest even. The encoding after the largest number is infinity in e5m2, and NaN in e4m3.
template <int MANTISSA_BITS, int BIAS, u32 TOO_LARGE> DEVICE u8 round_to_fp8(float x) {
  constexpr u32 DROPPED = 23 - MANTISSA_BITS;
  constexpr float SMALLEST_NORMAL = 2.0f / (1 << BIAS), SUBNORMAL_ADDEND = SMALLEST_NORMAL * (1 << DROPPED);
  const u32 bits = __float_as_uint(fabsf(x)) - ((127 - BIAS) << 23);
  const u32 normal = min((bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED, TOO_LARGE);
  const u32 subnormal = __float_as_uint(fabsf(x) + SUBNORMAL_ADDEND) & 0x7f;
  return (x != x ? 0x7f : fabsf(x) < SMALLEST_NORMAL ? subnormal : normal) | (__float_as_uint(x) >> 24 & 0x80);
}

template <class T, class Wide> DEVICE T narrow(Wide x) {
  T result;
  if constexpr (is_same<T, Wide>) result = x;
  else if constexpr (is_same<T, f16>) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
#if __CUDA_ARCH__ >= 800
  else if constexpr (is_same<T, bf16>) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
#else
  else if constexpr (is_same<T, bf16>)
    result.bits = x != x ? 0x7fff : (__float_as_uint(x) + 0x7fff + (__float_as_uint(x) >> 16 & 1)) >> 16;
#endif
  else if constexpr (is_same<T, e4m3>) result.bits = round_to_fp8<3, 7, 0x7f>(x);
  else if constexpr (is_same<T, e5m2>) result.bits = round_to_fp8<2, 15, 0x7c>(x);
  else if constexpr (is_same<T, i4> || is_same<T, u4>) result.bits = x & 15;
  else result = x;
  return result;
}

// ---- Scalar primitives whose ONNX semantics differ from C++'s

template <class To, class From> DEVICE To convert(From x) {
  if constexpr (is_same<To, bool>) return x != From(0);
  else if constexpr (is_floating<From> && sizeof(To) < 4) return To(i32(x));
  else return To(x);
}
template <class T> DEVICE T add(T a, T b) { return T(Wrapping<T>(a) + Wrapping<T>(b)); }
template <class T> DEVICE T subtract(T a, T b) { return T(Wrapping<T>(a) - Wrapping<T>(b)); }
template <class T> DEVICE T multiply(T a, T b) { return T(Wrapping<T>(a) * Wrapping<T>(b)); }
template <class T> DEVICE T negate(T x) { return subtract(T(0), x); }
template <class T> DEVICE T magnitude(T x) { return x < T(0) ? negate(x) : x; }
template <class T> DEVICE bool is_minus_one(T x) { return T(-1) < T(0) && x == T(-1); }
template <class T> DEVICE T divide(T a, T b) { return b == 0 ? T(0) : is_minus_one(b) ? negate(a) : T(a / b); }
template <class T> DEVICE T truncated_remainder(T a, T b) { return b == 0 || is_minus_one(b) ? T(0) : T(a % b); }
DEVICE u8 bit_field(u8 byte, u32 first, u32 count) { return byte >> first & ((1 << count) - 1); }

template <class T> DEVICE T multiply_add(T a, T b, T addend) {
  if constexpr (is_same<T, float>) return fmaf(a, b, addend);
  else if constexpr (is_same<T, double>) return fma(a, b, addend);
  else return add(multiply(a, b), addend);
}

// x / divisor for a constant divisor, without the branch that would keep the lanes from interleaving. One
// correction of the estimate gives the correctly rounded result (Brisebarre, Muller and Raina, 2004),
// barring underflow.
DEVICE float divide_by_constant(float x, float divisor) {
  const float inverse = 1 / divisor, estimate = x * inverse, residual = fmaf(-divisor, estimate, x);
  return fabsf(residual) > 0 ? fmaf(residual, inverse, estimate) : estimate;
}

// These use the hardware's approximate exp2 and reciprocal. Rounding the exponent costs |x| / 2 ulps, which
// in a softmax or a sigmoid is large only for negligible results.
constexpr float LOG2_E = 1.4426950408889634f;
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE double sigmoid(double x) { return 1 / (1 + exp(-x)); }
DEVICE float sigmoid(float x) {
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(1 + fast_exp2(x * -LOG2_E)));
  return x;
}
// A polynomial for log2(erfc(|x|)), minimax in the error of erfc itself. It decreases monotonically.
DEVICE float one_plus_erf(float x) {
  constexpr float COEFFICIENTS[] = {4.4529274e-4f, -1.488841e-3f, -7.7546894e-4f, 0.0282543f, -0.14848185f,
                                    -0.9184164f, -1.6279086f};
  float polynomial = -4.5328477e-5f;
#pragma unroll
  for (const float coefficient : COEFFICIENTS) polynomial = fmaf(polynomial, fabsf(x), coefficient);
  const float tail = fast_exp2(polynomial * fabsf(x));
  return x < 0 ? tail : 2 - tail;
}
// Squaring preserves subnormal results, whose logarithm the model may take.
DEVICE float softmax_exp(float x) {
  const float root = fast_exp2(x * (LOG2_E / 2));
  return root * root;
}
DEVICE float softmax_divide(float x, float total) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(total));
  return x;
}

DEVICE i64 power(i64 base, i64 exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  i64 result = 1;
  for (; exponent; exponent >>= 1, base = multiply(base, base))
    if (exponent & 1) result = multiply(result, base);
  return result;
}

// Both give NaN if either operand is NaN.
template <class T> DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
DEVICE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif
