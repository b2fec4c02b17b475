/* Floating-point arithmetic, on the host's IEEE unit. Approximate instructions get the accurate answer. */
#include <fenv.h>
#include <float.h>
#include <math.h>

#include "lanes.h"

/* min and max prefer a number to a NaN, and put -0 below +0. */
#define EXTREME(Type, name, comparison, merge)                     \
    INLINE Type name##_of_##Type(Type a, Type b) {                 \
        Type tie = as_##Type(Type##_bits(a) merge Type##_bits(b)); \
        return a == b ? tie : (a comparison b || b != b) ? a : b; \
    }                                                              \
    UNIFORM(name##_##Type, Type, name##_of_##Type(a, b))

#define ARITHMETIC(Type, Bits, suffix, smallest_normal)                                                   \
    UNIFORM(add_##Type, Type, a + b)                                                                      \
    UNIFORM(sub_##Type, Type, a - b)                                                                      \
    UNIFORM(mul_##Type, Type, a * b)                                                                      \
    UNIFORM(div_##Type, Type, a / b)                                                                      \
    UNIFORM(rcp_##Type, Type, 1 / a)                                                                      \
    UNIFORM(fma_##Type, Type, fma##suffix(a, b, c))                                                       \
    UNIFORM(sqrt_##Type, Type, sqrt##suffix(a))                                                           \
    UNIFORM(rsqrt_##Type, Type, 1 / sqrt(a))                                                              \
    UNIFORM(abs_##Type, Type, fabs##suffix(a))                                                            \
    UNIFORM(neg_##Type, Type, -a)                                                                         \
    LANEWISE(copysign_##Type, Bits, Type, Type, Type, Type, Type##_bits(copysign##suffix(b, a)))          \
    EXTREME(Type, min, <, |)                                                                              \
    EXTREME(Type, max, >, &)                                                                              \
    PREDICATE(setp_##Type, Type, a < b ? IS_LESS : a == b ? IS_EQUAL : a > b ? IS_GREATER : IS_UNORDERED) \
    PREDICATE(testp_##Type, Type,                                                                         \
              a != a                              ? IS_NAN                                                \
              : a == 0                            ? IS_ZERO                                               \
              : fabs##suffix(a) < smallest_normal ? IS_SUBNORMAL                                          \
              : fabs##suffix(a) < INFINITY        ? IS_NORMAL                                             \
                                                  : IS_INFINITE)

ARITHMETIC(f32, u32, f, FLT_MIN)
ARITHMETIC(f64, u64, , DBL_MIN)

UNIFORM(min_NaN_f32, f32, a != a || b != b ? NAN : min_of_f32(a, b))
UNIFORM(max_NaN_f32, f32, a != a || b != b ? NAN : max_of_f32(a, b))
UNIFORM(ex2_f32, f32, exp2f(a))
UNIFORM(lg2_f32, f32, log2f(a))
UNIFORM(sin_f32, f32, sinf(a))
UNIFORM(cos_f32, f32, cosf(a))
UNIFORM(tanh_f32, f32, tanhf(a))

/* div.approx multiplies by a reciprocal, which is zero where it would be subnormal. */
UNIFORM(div_approx_f32, f32, fabsf(b) > 0x1p126f ? a * copysignf(0, b) : a / b)

/* The only two double-precision instructions that flush. */
INLINE f64 flush_f64(f64 value) { return fabs(value) < DBL_MIN ? copysign(0, value) : value; }
UNIFORM(rcp_ftz_f64, f64, flush_f64(1 / flush_f64(a)))
UNIFORM(rsqrt_ftz_f64, f64, 1 / sqrt(flush_f64(a)))

static void flush_plane(u32 *to, const u32 *from, Mask mask) {
    u32 result[LANES];
    EACH_LANE(lane) result[lane] = from[lane] & (from[lane] & 0x7f800000 ? UINT32_MAX : 0x80000000);
    commit(to, result, mask);
}

static void saturate_plane(u32 *plane, Mask mask) {
    u32 result[LANES];
    EACH_LANE(lane) {
        f32 value = get_f32(plane, lane);
        result[lane] = f32_bits(value > 0 ? MIN(value, 1.0f) : 0.0f);
    }
    commit(plane, result, mask);
}

/* Runs `inner` under the .ftz, .sat and rounding in `immediate`. The call through a pointer also keeps the
 * compiler from moving arithmetic across the change of rounding mode. */
HANDLER(with_modifiers) {
    static const int HOST_ROUNDING[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    u32 modifiers = instruction->immediate, rounding = modifiers & ROUND_BITS;
    Instruction plain = *instruction;
    for (int i = 1; modifiers & FLUSH_SOURCES && i <= 3 && instruction->operands[i]; i++) {
        plain.operands[i] = (PLANE_FLUSHED + i - 1) * LANES;
        flush_plane(warp->registers + plain.operands[i], OPERAND(i), ALL_LANES);
    }
    if (rounding != ROUND_RN) fesetround(HOST_ROUNDING[rounding]);
    instruction->inner(warp, &plain, mask);
    if (rounding != ROUND_RN) fesetround(FE_TONEAREST);
    if (modifiers & FLUSH_RESULT) flush_plane(OPERAND(0), OPERAND(0), mask);
    if (modifiers & SATURATE) saturate_plane(OPERAND(0), mask);
}
