// The primitives of scalar expressions that C does not spell as ONNX means them.

#define INFINITE __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")
#define SIGN_BIT ((i32)0x80000000)

INLINE vf32 abs_f32(vf32 x) { return (vf32)((vi32)x & ~SIGN_BIT); }
INLINE vf64 abs_f64(vf64 x) { return (vf64)((vu64)x << 1 >> 1); }
INLINE vf32 with_sign_of(vf32 x, vf32 magnitude) { return (vf32)((vi32)magnitude | ((vi32)x & SIGN_BIT)); }

// ---- Integers, one at a time. A divisor of zero is reported elsewhere, and must not trap here.

INLINE i64 signed_div(i64 a, i64 b) { return b == 0 ? 0 : b == -1 ? -a : a / b; }
INLINE i64 signed_fmod(i64 a, i64 b) { return b == 0 || b == -1 ? 0 : a % b; }
INLINE u64 unsigned_div(u64 a, u64 b) { return b == 0 ? 0 : a / b; }
INLINE u64 unsigned_fmod(u64 a, u64 b) { return b == 0 ? 0 : a % b; }
INLINE i64 power(i64 base, i64 exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  i64 result = 1;
  for (; exponent; exponent >>= 1, base *= base)
    if (exponent & 1) result *= base;
  return result;
}

// ---- Narrow floats, to and from their bits. Codes from `special` up are infinity, if `has_infinity`, and NaN.

INLINE vf32 widen_float(vi32 bits, int width, int fraction, int bias, int special, int has_infinity) {
  const vi32 code = bits & ((1 << (width - 1)) - 1), moved = code << (23 - fraction);
  const vf32 normal = (vf32)(moved + ((127 - bias) << 23));
  const vf32 subnormal = CONVERTED(f32, code) * (2.0f / (1 << bias) / (1 << fraction));
  const vf32 beyond = has_infinity ? (vf32)(moved | 0x7f800000) : splat_f32(NOT_A_NUMBER);
  const vf32 magnitude = select_f32(code >= special, beyond, select_f32(code < (1 << fraction), subnormal, normal));
  return with_sign_of((vf32)(bits << (32 - width)), magnitude);
}

// To nearest even.
INLINE vi32 narrow_float(vf32 x, int width, int fraction, int bias, int special) {
  const int dropped = 23 - fraction, all = (1 << (width - 1)) - 1;
  const f32 smallest_normal = 2.0f / (1 << bias);
  const vi32 bits = (vi32)abs_f32(x) - ((127 - bias) << 23);
  const vi32 normal = (bits + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped;
  const vi32 subnormal = (vi32)(abs_f32(x) + smallest_normal * (1 << dropped)) & all;
  const vi32 code = select_i32(abs_f32(x) < smallest_normal, subnormal, select_i32(normal < special, normal, splat_i32(special)));
  return code | ((x != x) & all) | ((vi32)x >> 31 & (all + 1));
}

INLINE vf32 widen_float16(vi32 bits) { return widen_float(bits, 16, 10, 15, 0x7c00, 1); }
INLINE vi32 narrow_float16(vf32 x) { return narrow_float(x, 16, 10, 15, 0x7c00); }
INLINE vf32 widen_float8e5m2(vi32 bits) { return widen_float(bits, 8, 2, 15, 0x7c, 1); }
INLINE vi32 narrow_float8e5m2(vf32 x) { return narrow_float(x, 8, 2, 15, 0x7c); }
INLINE vf32 widen_float8e4m3fn(vi32 bits) { return widen_float(bits, 8, 3, 7, 0x7f, 0); }
INLINE vi32 narrow_float8e4m3fn(vf32 x) { return narrow_float(x, 8, 3, 7, 0x7f); }
INLINE vf32 widen_bfloat16(vi32 bits) { return (vf32)(bits << 16); }
INLINE vi32 narrow_bfloat16(vf32 x) {
  const vu32 bits = (vu32)x;
  return (vi32)((bits + 0x7fff + (bits >> 16 & 1)) >> 16) | ((x != x) & 0x7fff);
}
INLINE vi32 widen_int4(vi32 bits) { return bits << 28 >> 28; }
INLINE vi32 narrow_int4(vi32 x) { return x & 15; }
INLINE vi32 widen_uint4(vi32 bits) { return bits & 15; }
INLINE vi32 narrow_uint4(vi32 x) { return x & 15; }
INLINE vi32 widen_bool(vi32 bits) { return bits != 0; }
INLINE vi32 narrow_bool(vi32 x) { return x & 1; }

// ---- Exponentials. Each polynomial interpolates its function at Chebyshev's nodes.

#define POLYNOMIAL(x, ...) polynomial(x, (const f32[]){__VA_ARGS__}, sizeof((f32[]){__VA_ARGS__}) / sizeof(f32))
INLINE vf32 polynomial(vf32 x, const f32* factors, int count) {
  vf32 sum = splat_f32(factors[0]);
  UNROLLED for (int i = 1; i < count; ++i) sum = multiply_add(sum, x, splat_f32(factors[i]));
  return sum;
}

// Adding this rounds to a whole number, and leaves that number in the lowest bits.
#define ROUNDER 12582912.0f
INLINE vf32 two_to_the(vi32 exponent) { return (vf32)((exponent + 127) << 23); }

// exp(x) is 2^exponent * (1 + the result).
INLINE vf32 reduced_exp(vf32 x, vi32* exponent) {
  const vf32 rounded = multiply_add(x, splat_f32(1.442695f), splat_f32(ROUNDER)), whole = rounded - ROUNDER;
  const vf32 rest = multiply_add(whole, splat_f32(-1.4286068e-6f), multiply_add(whole, splat_f32(-0.69314575f), x));
  *exponent = (vi32)rounded - (vi32)splat_f32(ROUNDER);
  return multiply_add(POLYNOMIAL(rest, 0.0013926176f, 0.008363173f, 0.041666556f, 0.16666578f, 0.5f), rest * rest, rest);
}

// Results that underflow are slow on many processors, so those that would be zero are not worked out.
INLINE vf32 exp_f32(vf32 x) {
  const vi32 is_zero = x < -104.0f;
  vi32 exponent;
  const vf32 power = 1 + reduced_exp(smaller(splat_f32(89), (vf32)((vi32)x & ~is_zero)), &exponent);
  return (vf32)((vi32)(power * two_to_the(exponent >> 1) * two_to_the(exponent - (exponent >> 1))) & ~is_zero);
}

// For x <= 0. What would be subnormal is zero.
INLINE vf32 decay(vf32 x) {
  vi32 exponent;
  const vf32 part = reduced_exp(larger(splat_f32(-87), x), &exponent);
  return (vf32)((vi32)((1 + part) * two_to_the(exponent)) & ~(x < -87.0f));
}

INLINE vf32 sigmoid_f32(vf32 x) {
  const vf32 small = decay(-abs_f32(x));
  return select_f32(x < 0, small, splat_f32(1)) / (1 + small);
}
INLINE f64 sigmoid(f64 x) { return 1 / (1 + __builtin_exp(-x)); }

INLINE vf32 tanh_f32(vf32 x) {
  vi32 exponent;
  const vf32 part = reduced_exp(smaller(splat_f32(20), 2 * abs_f32(x)), &exponent), scale = two_to_the(exponent);
  const vf32 growth = multiply_add(part, scale, scale - 1);
  return with_sign_of(x, growth / (growth + 2));
}

// For x <= 0, and zero from -126.5 down.
INLINE vf32 power_of_two(vf32 x) {
  x = larger(splat_f32(-127), x);
  const vf32 rounded = x + (ROUNDER + 127), rest = x - (rounded - (ROUNDER + 127));
  return POLYNOMIAL(rest, 0.0013381302f, 0.009666368f, 0.05550381f, 0.2402235f, 0.6931472f, 1) * (vf32)((vi32)rounded << 23);
}

// 1 - erf(|x|), from a polynomial for its logarithm that only ever falls, fitted for the least absolute error.
INLINE vf32 erf_tail(vf32 x) {
  const vf32 size = abs_f32(x);
  return power_of_two(size * POLYNOMIAL(size, -4.5328477e-5f, 4.4529274e-4f, -1.488841e-3f, -7.7546894e-4f, 0.0282543f,
                                        -0.14848185f, -0.9184164f, -1.6279086f));
}
INLINE vf32 one_plus_erf_f32(vf32 x) {
  const vf32 tail = erf_tail(x);
  return select_f32(x < 0, tail, 2 - tail);
}
INLINE vf32 erf_f32(vf32 x) {
  const vf32 near_zero =
      x * POLYNOMIAL(x * x, 7.875875e-05f, -0.00080168643f, 0.0051890872f, -0.026854211f, 0.11283594f, -0.37612626f, 1.1283791f);
  return select_f32(abs_f32(x) < 1, near_zero, with_sign_of(x, 1 - erf_tail(x)));
}
