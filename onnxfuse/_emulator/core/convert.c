/* cvt. The conversions of inner loops have handlers of their own; the rest go through a 64-bit value. */
#include <math.h>

#include "lanes.h"

INLINE bool is_nan(u32 bits) { return (s32)(bits & 0x7fffffff) > 0x7f800000; }

/* Rounds a float to nearest, ties to even, at `dropped` bits above its last. */
INLINE u32 round_off(u32 bits, int dropped) {
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

INLINE u32 to_bfloat(u32 bits) { return is_nan(bits) ? 0x7fff : round_off(bits, 16); }

INLINE u32 to_half(u32 bits) {
    u32 magnitude = bits & 0x7fffffff;
    u32 normal = MIN(round_off(magnitude - 0x38000000, 13), 0x7c00);
    /* Beside one half, a float's last place is that of a subnormal half, so the addition rounds. */
    u32 subnormal = f32_bits(as_f32(magnitude) + 0.5f) - f32_bits(0.5f);
    return is_nan(bits) ? 0x7fff : (magnitude < 0x38800000 ? subnormal : normal) | (bits >> 16 & 0x8000);
}

/* To nearest even, with whatever is too large becoming `largest`. */
INLINE u32 to_fp8(f32 value, int fraction_bits, int bias, u32 largest) {
    u32 bits = f32_bits(value), magnitude = bits & 0x7fffffff;
    u32 normal = MIN(round_off(magnitude - ((127 - bias) << 23), 23 - fraction_bits), largest);
    u32 beside = (127 + 24 - bias - fraction_bits) << 23; /* Its last place is that of a subnormal. */
    u32 subnormal = f32_bits(as_f32(magnitude) + as_f32(beside)) - beside;
    bool is_small = magnitude < (u32)(128 - bias) << 23;
    return is_nan(bits) ? 0x7f : (is_small ? subnormal : normal) | (bits >> 24 & 0x80);
}
INLINE u32 to_e4m3(f32 value) { return to_fp8(value, 3, 7, 0x7e); }
INLINE u32 to_e5m2(f32 value) { return to_fp8(value, 2, 15, 0x7b); }

#define FP8_PAIRS(format)                                                                          \
    UNIFORM(cvt_rn_satfinite_##format##x2_f32, u32,                                                \
            to_##format(as_f32(a)) << 8 | to_##format(as_f32(b)))                                  \
    UNIFORM(cvt_rn_satfinite_##format##x2_f16x2, u32,                                              \
            to_##format(half_to_f32(a >> 16)) << 8 | to_##format(half_to_f32(a)))                  \
    UNIFORM(cvt_rn_f16x2_##format##x2, u32,                                                        \
            to_half(f32_bits(format##_to_f32(a >> 8))) << 16 | to_half(f32_bits(format##_to_f32(a))))
FP8_PAIRS(e4m3)
FP8_PAIRS(e5m2)

/* A float has enough bits for rounding twice to give what rounding once would. */
#define HALF_PAIRS(name, operator)                                                            \
    UNIFORM(name##_f16x2, u32,                                                                \
            to_half(f32_bits(half_to_f32(a >> 16) operator half_to_f32(b >> 16))) << 16 |     \
                to_half(f32_bits(half_to_f32(a) operator half_to_f32(b))))
HALF_PAIRS(add, +)
HALF_PAIRS(sub, -)
HALF_PAIRS(mul, *)

#define TF32_BITS 0xffffe000u
UNIFORM(cvt_rna_tf32_f32, u32, (is_nan(a) ? CANONICAL_NAN : a + 0x1000) & TF32_BITS)
UNIFORM(cvt_rn_tf32_f32, u32, is_nan(a) ? CANONICAL_NAN & TF32_BITS : round_off(a, 13) << 13)
UNIFORM(cvt_rz_tf32_f32, u32, (is_nan(a) ? CANONICAL_NAN : a) & TF32_BITS)
UNIFORM(cvt_rn_f16_f32, u32, to_half(a))
UNIFORM(cvt_rn_bf16_f32, u32, to_bfloat(a))
UNIFORM(cvt_rn_f16x2_f32, u32, to_half(a) << 16 | to_half(b))
UNIFORM(cvt_rn_bf16x2_f32, u32, to_bfloat(a) << 16 | to_bfloat(b))
UNIFORM(cvt_f32_bf16, u32, a << 16)
LANEWISE(cvt_f32_f16, f32, u32, u32, u32, u32, half_to_f32(a))
LANEWISE(cvt_rn_f32_s32, f32, s32, u32, u32, u32, a)
LANEWISE(cvt_s64_s32, s64, s32, u32, u32, u32, a)
LANEWISE(cvt_u64_u32, u64, u32, u32, u32, u32, a)
UNIFORM(cvt_u32_u64, u32, a)

typedef struct {
    u32 kind, bits;
} Type;

/* Operands 2 to 5 are not registers: they describe the two types. */
#define RESULT_TYPE ((Type){instruction->operands[2], instruction->operands[3]})
#define SOURCE_TYPE ((Type){instruction->operands[4], instruction->operands[5]})

INLINE u64 extend(u64 value, Type type) {
    u32 unused = 64 - type.bits;
    return type.kind == KIND_S ? (u64)((s64)(value << unused) >> unused) : value << unused >> unused;
}

INLINE u64 largest(Type type) { return UINT64_MAX >> (64 - type.bits + (type.kind == KIND_S)); }

INLINE s64 smallest(Type type) { return type.kind == KIND_S ? ~largest(type) : 0; }

INLINE u64 read_bits(const u32 *plane, int lane, Type type) {
    return type.bits == 64 ? get_u64(plane, lane) : plane[lane];
}

INLINE void write_bits(u32 *plane, int lane, Type type, u64 value) {
    type.bits == 64 ? put_u64(plane, lane, value) : put_u32(plane, lane, value);
}

INLINE f64 read_float(const u32 *plane, int lane, Type type) {
    if (type.bits == 16) return type.kind == KIND_BF ? as_f32(plane[lane] << 16) : half_to_f32(plane[lane]);
    return type.bits == 64 ? get_f64(plane, lane) : get_f32(plane, lane);
}

INLINE f64 to_integral(f64 value, u32 rounding) {
    switch (rounding) {
    case ROUND_RZ: return trunc(value);
    case ROUND_RM: return floor(value);
    case ROUND_RP: return ceil(value);
    default: return nearbyint(value);
    }
}

/* Rounds once, straight to half or bfloat16. */
static u32 to_16_bits(f64 value, Type type, u32 mode) {
    if (value != value) return 0x7fff;
    int fraction_bits = type.kind == KIND_BF ? 7 : 10, least_exponent = type.kind == KIND_BF ? -126 : -14;
    u32 sign = signbit(value) ? 0x8000 : 0, infinity = 0x7fff >> fraction_bits << fraction_bits;
    u32 rounding = mode & ROUND_BITS;
    if (isinf(value)) return sign | (mode & KEEP_FINITE ? infinity - 1 : infinity);
    int exponent = value == 0 ? least_exponent : MAX(ilogb(value), least_exponent);
    u32 significand = fabs(to_integral(ldexp(value, fraction_bits - exponent), rounding));
    u32 magnitude = ((exponent - least_exponent) << fraction_bits) + significand;
    bool stays_finite =
        mode & KEEP_FINITE || rounding == ROUND_RZ || rounding == (sign ? ROUND_RP : ROUND_RM);
    return sign | MIN(magnitude, infinity - stays_finite);
}

/* Single and double precision round as the host has been told to, by op_with_modifiers. */
INLINE void write_float(u32 *plane, int lane, Type type, f64 value, u32 mode) {
    if (mode & SATURATE) value = value > 0 ? MIN(value, 1) : 0;
    if (type.bits == 64)
        put_f64(plane, lane, value);
    else if (type.bits == 32)
        put_f32(plane, lane, value);
    else
        plane[lane] = to_16_bits(value, type, mode);
}

HANDLER(cvt_integer_integer) {
    Type to = RESULT_TYPE, from = SOURCE_TYPE;
    u32 *result = OPERAND(0), *source = OPERAND(1), mode = instruction->mode;
    EACH_ACTIVE(lane, mask) {
        u64 value = extend(read_bits(source, lane, from), from);
        if (mode & SATURATE)
            value = from.kind == KIND_S && (s64)value < 0 ? (u64)MAX((s64)value, smallest(to))
                                                          : MIN(value, largest(to));
        write_bits(result, lane, to, extend(value, to));
    }
}

HANDLER(cvt_float_integer) {
    Type to = RESULT_TYPE, from = SOURCE_TYPE;
    u32 *result = OPERAND(0), *source = OPERAND(1), mode = instruction->mode;
    EACH_ACTIVE(lane, mask) {
        u64 bits = extend(read_bits(source, lane, from), from);
        /* Going through a double would round a 64-bit integer twice. */
        f64 value = to.bits == 32 ? (from.kind == KIND_S ? (f32)(s64)bits : (f32)bits)
                                  : (from.kind == KIND_S ? (f64)(s64)bits : (f64)bits);
        write_float(result, lane, to, value, mode);
    }
}

HANDLER(cvt_integer_float) {
    Type to = RESULT_TYPE, from = SOURCE_TYPE;
    u32 *result = OPERAND(0), *source = OPERAND(1), rounding = instruction->mode & ROUND_BITS;
    u64 from_nan = from.bits == 64 || to.bits == 64 ? (u64)1 << (to.bits - 1) : 0;
    EACH_ACTIVE(lane, mask) {
        f64 value = to_integral(read_float(source, lane, from), rounding);
        u64 bits = value != value               ? from_nan
                   : value >= (f64)largest(to)  ? largest(to)
                   : value <= (f64)smallest(to) ? (u64)smallest(to)
                   : value < 0                  ? (u64)(s64)value
                                                : (u64)value;
        write_bits(result, lane, to, extend(bits, to));
    }
}

HANDLER(cvt_float_float) {
    Type to = RESULT_TYPE, from = SOURCE_TYPE;
    u32 *result = OPERAND(0), *source = OPERAND(1), mode = instruction->mode;
    EACH_ACTIVE(lane, mask) {
        f64 value = read_float(source, lane, from);
        write_float(result, lane, to, mode & TO_INTEGRAL ? to_integral(value, mode & ROUND_BITS) : value,
                    mode);
    }
}
