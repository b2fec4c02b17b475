// Scalar primitives whose ONNX semantics differ from C's, or that have a vectorized implementation.

#define INFINITE __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")
#define SIGN_BIT ((i32)0x80000000)

INLINE vf32 abs_f32(vf32 x) { return (vf32)((vi32)x & ~SIGN_BIT); }
INLINE vf64 abs_f64(vf64 x) { return (vf64)((vu64)x << 1 >> 1); }
INLINE vf32 with_sign_of(vf32 x, vf32 magnitude) { return (vf32)((vi32)magnitude | ((vi32)x & SIGN_BIT)); }

// ---- Scalar integer ops. Division by zero is reported elsewhere, and must not trap here.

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

// ---- Narrow floats, to and from their bits. Encodings from `first_nonfinite` up are NaN, except that the first
// ---- is infinity if `has_infinity`.

INLINE vf32 widen_float(vi32 bits, int width, int mantissa_bits, int bias, int first_nonfinite, int has_infinity) {
  const vi32 encoded = bits & ((1 << (width - 1)) - 1), shifted = encoded << (23 - mantissa_bits);
  const vf32 normal = (vf32)(shifted + ((127 - bias) << 23));
  const vf32 subnormal = CONVERT(f32, encoded) * (2.0f / (1 << bias) / (1 << mantissa_bits));
  const vf32 nonfinite = has_infinity ? (vf32)(shifted | 0x7f800000) : splat_f32(NOT_A_NUMBER);
  const vf32 magnitude = select_f32(encoded >= first_nonfinite, nonfinite, select_f32(encoded < (1 << mantissa_bits), subnormal, normal));
  return with_sign_of((vf32)(bits << (32 - width)), magnitude);
}

// Rounds to nearest even.
INLINE vi32 narrow_float(vf32 x, int width, int mantissa_bits, int bias, int first_nonfinite) {
  const int dropped = 23 - mantissa_bits, magnitude_mask = (1 << (width - 1)) - 1;
  const f32 smallest_normal = 2.0f / (1 << bias);
  const vi32 bits = (vi32)abs_f32(x) - ((127 - bias) << 23);
  const vi32 normal = (bits + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped;
  const vi32 subnormal = (vi32)(abs_f32(x) + smallest_normal * (1 << dropped)) & magnitude_mask;
  const vi32 encoded = select_i32(abs_f32(x) < smallest_normal, subnormal, select_i32(normal < first_nonfinite, normal, splat_i32(first_nonfinite)));
  return encoded | ((x != x) & magnitude_mask) | ((vi32)x >> 31 & (magnitude_mask + 1));
}

#if LANES >= 8 && defined(__F16C__)
INLINE vf32 widen_float16(vi32 bits) { return X86("vcvtph2ps", narrowed_u16(bits)); }
INLINE vi32 narrow_float16(vf32 x) {
  vu16 bits;
  __asm__("vcvtps2ph $0, %1, %0" : "=v"(bits) : "v"(x));
  return widened_u16(bits);
}
#else
INLINE vf32 widen_float16(vi32 bits) { return widen_float(bits, 16, 10, 15, 0x7c00, 1); }
INLINE vi32 narrow_float16(vf32 x) { return narrow_float(x, 16, 10, 15, 0x7c00); }
#endif
INLINE vf32 widen_float8e5m2(vi32 bits) { return widen_float(bits, 8, 2, 15, 0x7c, 1); }
INLINE vi32 narrow_float8e5m2(vf32 x) { return narrow_float(x, 8, 2, 15, 0x7c); }
INLINE vf32 widen_float8e4m3fn(vi32 bits) { return widen_float(bits, 8, 3, 7, 0x7f, 0); }
INLINE vi32 narrow_float8e4m3fn(vf32 x) { return narrow_float(x, 8, 3, 7, 0x7f); }
INLINE vf32 widen_bfloat16(vi32 bits) { return (vf32)(bits << 16); }
INLINE vi32 narrow_bfloat16(vf32 x) {
  const vu32 bits = (vu32)x;
  return (vi32)((bits + 0x7fff + (bits >> 16 & 1)) >> 16) | ((x != x) & 0x7fff);
}
#if LANES == 16 && defined(__AVX512BF16__)
// For what the precision rounds, and not the model: a subnormal becomes zero, as it would in the product.
INLINE vu16 flushed_bfloat16(vf32 x) { vu16 y; __asm__("vcvtneps2bf16 %1, %0" : "=v"(y) : "v"(x)); return y; }
INLINE void store_bfloat16(u16* to, vf32 x, int count) {
  const vu16 bits = flushed_bfloat16(x);
  if (__builtin_expect(count == LANES, 1)) __builtin_memcpy(to, &bits, sizeof bits);
  else store_u16(to, widened_u16(bits), count);
}
#endif
INLINE vi32 widen_int4(vi32 bits) { return bits << 28 >> 28; }
INLINE vi32 narrow_int4(vi32 x) { return x & 15; }
INLINE vi32 widen_uint4(vi32 bits) { return bits & 15; }
INLINE vi32 narrow_uint4(vi32 x) { return x & 15; }
INLINE vi32 widen_bool(vi32 bits) { return bits != 0; }
INLINE vi32 narrow_bool(vi32 x) { return x & 1; }

// ---- Exponentials. Each polynomial interpolates its function at Chebyshev nodes.

#define POLYNOMIAL(x, ...) polynomial(x, (const f32[]){__VA_ARGS__}, sizeof((f32[]){__VA_ARGS__}) / sizeof(f32))
INLINE vf32 polynomial(vf32 x, const f32* coefficients, int count) {
  vf32 sum = splat_f32(coefficients[0]);
  UNROLLED for (int i = 1; i < count; ++i) sum = multiply_add(sum, x, splat_f32(coefficients[i]));
  return sum;
}

// 1.5 * 2^23: adding it rounds to an integer, and leaves that integer in the low mantissa bits.
#define ROUND_MAGIC 12582912.0f

// QuantizeLinear with constants. NaN gives `low`. With FMA, one correction of x * (1 / scale) gives the correctly
// rounded quotient, in half the time of a division.
INLINE vi32 quantize(vf32 x, f32 scale, int zero, int low, int high) {
  x = min_f32(max_f32(x, splat_f32((low - zero) * scale)), splat_f32((high - zero) * scale));
  if (scale != 1 && HAS_FMA) {
    const vf32 inverse = splat_f32(1 / scale), rough = x * inverse;
    x = multiply_add(multiply_add(rough, splat_f32(-scale), x), inverse, rough);
  } else if (scale != 1) x /= scale;
  return (vi32)(x + ROUND_MAGIC) - ((vi32)splat_f32(ROUND_MAGIC) - zero);
}

INLINE vf32 exp2_int(vi32 exponent) { return (vf32)((exponent + 127) << 23); }

// Range reduction: exp(x) = 2^exponent * (1 + the result).
INLINE vf32 reduced_exp(vf32 x, vi32* exponent) {
  const vf32 rounded = multiply_add(x, splat_f32(1.442695f), splat_f32(ROUND_MAGIC)), n = rounded - ROUND_MAGIC;
  const vf32 r = multiply_add(n, splat_f32(-1.4286068e-6f), multiply_add(n, splat_f32(-0.69314575f), x));
  *exponent = (vi32)rounded - (vi32)splat_f32(ROUND_MAGIC);
  return multiply_add(POLYNOMIAL(r, 0.0013926176f, 0.008363173f, 0.041666556f, 0.16666578f, 0.5f), r * r, r);
}

// Underflow is slow on many processors, so lanes whose result would be zero are masked out first.
INLINE vf32 exp_f32(vf32 x) {
  const vi32 is_zero = x < -104.0f;
  vi32 exponent;
  const vf32 power = 1 + reduced_exp(min_f32(splat_f32(89), (vf32)((vi32)x & ~is_zero)), &exponent);
  return (vf32)((vi32)(power * exp2_int(exponent >> 1) * exp2_int(exponent - (exponent >> 1))) & ~is_zero);
}

// exp(x) for x <= 0. Subnormal results flush to zero.
INLINE vf32 exp_nonpositive(vf32 x) {
  vi32 exponent;
  const vf32 expm1_r = reduced_exp(max_f32(splat_f32(-87), x), &exponent);
  return (vf32)((vi32)((1 + expm1_r) * exp2_int(exponent)) & ~(x < -87.0f));
}

INLINE vf32 sigmoid_f32(vf32 x) {
  const vf32 e = exp_nonpositive(-abs_f32(x));
  return select_f32(x < 0, e, splat_f32(1)) / (1 + e);
}
INLINE f64 sigmoid(f64 x) { return 1 / (1 + __builtin_exp(-x)); }

INLINE vf32 tanh_f32(vf32 x) {
  vi32 exponent;
  const vf32 expm1_r = reduced_exp(min_f32(splat_f32(20), 2 * abs_f32(x)), &exponent), scale = exp2_int(exponent);
  const vf32 expm1_2x = multiply_add(expm1_r, scale, scale - 1);
  return with_sign_of(x, expm1_2x / (expm1_2x + 2));
}

// 2^x for x <= 0. It is zero from -126.5 down.
INLINE vf32 exp2_nonpositive(vf32 x) {
  x = max_f32(splat_f32(-127), x);
  const vf32 rounded = x + (ROUND_MAGIC + 127), r = x - (rounded - (ROUND_MAGIC + 127));
  return POLYNOMIAL(r, 0.0013381302f, 0.009666368f, 0.05550381f, 0.2402235f, 0.6931472f, 1) * (vf32)((vi32)rounded << 23);
}

// erfc(|x|), from a monotonic polynomial for its logarithm, fitted for the least absolute error.
INLINE vf32 erfc_of_abs(vf32 x) {
  const vf32 a = abs_f32(x);
  return exp2_nonpositive(a * POLYNOMIAL(a, -4.5328477e-5f, 4.4529274e-4f, -1.488841e-3f, -7.7546894e-4f, 0.0282543f,
                                         -0.14848185f, -0.9184164f, -1.6279086f));
}
INLINE vf32 one_plus_erf_f32(vf32 x) {
  const vf32 tail = erfc_of_abs(x);
  return select_f32(x < 0, tail, 2 - tail);
}
INLINE vf32 erf_f32(vf32 x) {
  const vf32 near_zero =
      x * POLYNOMIAL(x * x, 7.875875e-05f, -0.00080168643f, 0.0051890872f, -0.026854211f, 0.11283594f, -0.37612626f, 1.1283791f);
  return select_f32(abs_f32(x) < 1, near_zero, with_sign_of(x, 1 - erfc_of_abs(x)));
}

// ---- Sine and cosine

// Pi is subtracted in three parts. That is exact enough only for a moderate angle, and only with FMA.
#define MAX_ANGLE (HAS_FMA ? 0x1p16f : 0)

static __attribute__((noinline, cold, unused)) vf32 with_large_angles(vf32 x, vf32 y, int is_cosine) {
  EACH_LANE(LANES) if (__builtin_fabsf(x[lane]) > MAX_ANGLE) y[lane] = is_cosine ? __builtin_cosf(x[lane]) : __builtin_sinf(x[lane]);
  return y;
}

INLINE vf32 sinusoid(vf32 x, int is_cosine) {
  const vf32 angle = abs_f32(x), shift = splat_f32(is_cosine ? 0.5f : 0);
  const vf32 rounded = multiply_add(angle, splat_f32(0.31830987f), shift) + ROUND_MAGIC, n = rounded - ROUND_MAGIC - shift;
  vf32 r = multiply_add(n, splat_f32(-3.1415927f), angle);
  r = multiply_add(n, splat_f32(3.430249e-15f), multiply_add(n, splat_f32(8.742278e-8f), r));
  const vf32 sine = multiply_add(POLYNOMIAL(r * r, 2.5936158e-6f, -1.9804135e-4f, 0.008332992f, -0.16666657f), r * r * r, r);
  const vf32 y = (vf32)((vi32)min_f32(splat_f32(1), max_f32(splat_f32(-1), sine)) ^ (vi32)rounded << 31 ^ (is_cosine ? 0 : SIGN_BIT) & (vi32)x);
  return __builtin_expect(any_lane(angle > MAX_ANGLE), 0) ? with_large_angles(x, y, is_cosine) : y;
}
INLINE vf32 sin_f32(vf32 x) { return sinusoid(x, 0); }
INLINE vf32 cos_f32(vf32 x) { return sinusoid(x, 1); }
