/* Integer, bit and predicate instructions.
 *
 * Where the low bits of a result depend only on the low bits of its operands, one b32 handler serves
 * signed and unsigned, 16-bit and 32-bit. */
#include "lanes.h"

typedef unsigned __int128 u128;
typedef __int128 s128;

#define SIGNLESS(bits)                                                                                 \
    UNIFORM(mov_b##bits, u##bits, a)                                                                   \
    UNIFORM(add_b##bits, u##bits, a + b)                                                               \
    UNIFORM(sub_b##bits, u##bits, a - b)                                                               \
    UNIFORM(neg_b##bits, u##bits, -a)                                                                  \
    UNIFORM(mul_lo_b##bits, u##bits, a * b)                                                            \
    UNIFORM(mad_lo_b##bits, u##bits, a * b + c)                                                        \
    UNIFORM(and_b##bits, u##bits, a & b)                                                               \
    UNIFORM(or_b##bits, u##bits, a | b)                                                                \
    UNIFORM(xor_b##bits, u##bits, a ^ b)                                                               \
    UNIFORM(not_b##bits, u##bits, ~a)                                                                  \
    LANEWISE(shl_b##bits, u##bits, u##bits, u32, u32, u32, b < bits ? a << (b % bits) : 0)             \
    LANEWISE(popc_b##bits, u32, u##bits, u32, u32, u32, __builtin_popcountll(a))                       \
    LANEWISE(clz_b##bits, u32, u##bits, u32, u32, u32, bits - bit_length(a))                           \
    UNIFORM(brev_b##bits, u##bits, reverse_bits(a) >> (64 - bits))                                     \
    LANEWISE(bfi_b##bits, u##bits, u##bits, u##bits, u32, u32, insert_field(a, b, c & 0xff, d & 0xff)) \
    LANEWISE(bfe_u##bits, u##bits, u##bits, u32, u32, u32, unsigned_field(a, b & 0xff, c & 0xff))      \
    LANEWISE(bfe_s##bits, s##bits, s##bits, u32, u32, u32, signed_field(a, b & 0xff, c & 0xff))        \
    LANEWISE(bfind_u##bits, u32, u##bits, u32, u32, u32, bit_length(a) - 1)                            \
    LANEWISE(bfind_s##bits, u32, s##bits, u32, u32, u32, bit_length(a < 0 ? ~a : a) - 1)

#define ORDERED(Type, Wide)                                       \
    UNIFORM(min_##Type, Type, MIN(a, b))                          \
    UNIFORM(max_##Type, Type, MAX(a, b))                          \
    UNIFORM(sad_##Type, Type, c + (a < b ? b - a : a - b))        \
    UNIFORM(mul_hi_##Type, Type, (Wide)a * b >> 8 * sizeof(Type)) \
    PREDICATE(setp_##Type, Type, a < b ? IS_LESS : a == b ? IS_EQUAL : IS_GREATER)

/* Division by zero is unspecified, but does not trap on a GPU and must not here. */
#define BY_SIGN(bits, wider)                                                               \
    ORDERED(u##bits, u##wider)                                                             \
    ORDERED(s##bits, s##wider)                                                             \
    UNIFORM(abs_s##bits, s##bits, a < 0 ? -a : a)                                          \
    UNIFORM(div_u##bits, u##bits, b ? a / b : (u##bits)-1)                                 \
    UNIFORM(rem_u##bits, u##bits, b ? a % b : (u##bits)-1)                                 \
    UNIFORM(div_s##bits, s##bits, b == 0 ? -1 : b == -1 ? -a : a / b)                      \
    UNIFORM(rem_s##bits, s##bits, b == 0 ? -1 : b == -1 ? 0 : a % b)                       \
    LANEWISE(shr_u##bits, u##bits, u##bits, u32, u32, u32, b < bits ? a >> (b % bits) : 0) \
    LANEWISE(shr_s##bits, s##bits, s##bits, u32, u32, u32, a >> MIN(b, bits - 1))

#define WIDENING(Type, Wide) LANEWISE(mul_wide_##Type, Wide, Type, Type, Type, Type, (Wide)a * b)

static u32 bit_length(u64 value) { return value ? 64 - __builtin_clzll(value) : 0; }

INLINE u64 low_bits(u32 count) { return count < 64 ? ((u64)1 << count) - 1 : UINT64_MAX; }

static u64 reverse_bits(u64 value) {
    u64 result = 0;
    for (; value; value &= value - 1) result |= (u64)1 << (63 - __builtin_ctzll(value));
    return result;
}

INLINE u64 insert_field(u64 field, u64 into, u32 position, u32 length) {
    if (position >= 64) return into;
    u64 place = low_bits(length) << position;
    return (into & ~place) | (field << position & place);
}

INLINE u64 unsigned_field(u64 value, u32 position, u32 length) {
    return position < 64 ? value >> position & low_bits(length) : 0;
}

INLINE s64 signed_field(s64 value, u32 position, u32 length) {
    if (length == 0) return 0;
    u32 unused = 64 - MIN(length, 64);
    return (s64)((u64)(value >> MIN(position, 63)) << unused) >> unused;
}

/* Each nibble picks one of the eight bytes; its top bit asks for that byte's sign instead. */
INLINE u32 permute_bytes(u32 low, u32 high, u32 selectors) {
    u32 result = 0;
    _Pragma("GCC unroll 4") for (int i = 0; i < 4; i++) {
        u32 selector = selectors >> 4 * i, byte = (selector & 4 ? high : low) >> 8 * (selector & 3) & 0xff;
        result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
    }
    return result;
}

INLINE u32 look_up_bits(u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
    _Pragma("GCC unroll 8") for (int row = 0; row < 8; row++)
        result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c) & -(table >> row & 1);
    return result;
}

INLINE s32 clamp_to_s32(s64 value) { return MAX(INT32_MIN, MIN(value, INT32_MAX)); }

// Adds to `sum` the products of `a`'s halves or bytes with as many bytes of `b`.
INLINE u32 dot_product(u32 a, u32 b, u32 sum, int bits, int a_is_signed, int b_is_signed) {
    for (int i = 0; i < 32 / bits; i++) {
        u32 left = a_is_signed ? (u32)signed_field(a, i * bits, bits) : a >> i * bits & ((1u << bits) - 1);
        sum += left * (b_is_signed ? (u32)signed_field(b, i * 8, 8) : b >> i * 8 & 0xff);
    }
    return sum;
}

#define DOT_PRODUCTS(types, a_is_signed, b_is_signed)                                      \
    UNIFORM(dp2a_lo_##types, u32, dot_product(a, b, c, 16, a_is_signed, b_is_signed))       \
    UNIFORM(dp2a_hi_##types, u32, dot_product(a, b >> 16, c, 16, a_is_signed, b_is_signed)) \
    UNIFORM(dp4a_##types, u32, dot_product(a, b, c, 8, a_is_signed, b_is_signed))

DOT_PRODUCTS(u32_u32, 0, 0)
DOT_PRODUCTS(u32_s32, 0, 1)
DOT_PRODUCTS(s32_u32, 1, 0)
DOT_PRODUCTS(s32_s32, 1, 1)
SIGNLESS(32)
SIGNLESS(64)
BY_SIGN(16, 32)
BY_SIGN(32, 64)
BY_SIGN(64, 128)
WIDENING(u16, u32)
WIDENING(s16, s32)
WIDENING(u32, u64)
WIDENING(s32, s64)

UNIFORM(add_sat_s32, s32, clamp_to_s32((s64)a + b))
UNIFORM(sub_sat_s32, s32, clamp_to_s32((s64)a - b))
UNIFORM(mul24_lo_u32, u32, (a & 0xffffff) * (b & 0xffffff))
UNIFORM(mul24_lo_s32, s32, signed_field(a, 0, 24) * signed_field(b, 0, 24))
UNIFORM(position_to_shift, u32, a == UINT32_MAX ? a : b - a)
UNIFORM(prmt_b32, u32, permute_bytes(a, b, c))
UNIFORM(lop3_b32, u32, look_up_bits(a, b, c, d))
UNIFORM(shf_l_wrap_b32, u32, ((u64)b << 32 | a) << (c & 31) >> 32)
UNIFORM(shf_r_wrap_b32, u32, ((u64)b << 32 | a) >> (c & 31))
UNIFORM(shf_l_clamp_b32, u32, ((u64)b << 32 | a) << MIN(c, 32) >> 32)
UNIFORM(shf_r_clamp_b32, u32, ((u64)b << 32 | a) >> MIN(c, 32))
UNIFORM(pack_halves, u32, (a & 0xffff) | b << 16)
LANEWISE(pack_words, u64, u32, u32, u32, u32, (u64)b << 32 | a)

INLINE void select_plane(Warp *warp, const Instruction *instruction, Mask mask, int plane) {
    const u32 *if_true = OPERAND(1) + plane * LANES, *if_false = OPERAND(2) + plane * LANES;
    u32 result[LANES];
    Mask condition = *OPERAND(3);
    EACH_LANE(lane) {
        u32 chosen = -(u32)((condition & LANE_BIT[lane]) != 0);
        result[lane] = (if_true[lane] & chosen) | (if_false[lane] & ~chosen);
    }
    commit(OPERAND(0) + plane * LANES, result, mask);
}

HANDLER(selp_b32) { select_plane(warp, instruction, mask, 0); }

HANDLER(selp_b64) {
    select_plane(warp, instruction, mask, 0);
    select_plane(warp, instruction, mask, 1);
}

HANDLER(mov_pred) { commit_predicate(OPERAND(0), *OPERAND(1), mask); }
HANDLER(not_pred) { commit_predicate(OPERAND(0), ~*OPERAND(1), mask); }
HANDLER(and_pred) { commit_predicate(OPERAND(0), *OPERAND(1) & *OPERAND(2), mask); }
HANDLER(or_pred) { commit_predicate(OPERAND(0), *OPERAND(1) | *OPERAND(2), mask); }
HANDLER(xor_pred) { commit_predicate(OPERAND(0), *OPERAND(1) ^ *OPERAND(2), mask); }

/* One link of a carry chain. After a subtraction the flag is the borrow. */
#define CARRYING(bits)                                                                 \
    HANDLER(carry_b##bits) {                                                           \
        u32 *flags = warp->registers + PLANE_CARRY * LANES, mode = instruction->mode;  \
        EACH_ACTIVE(lane, mask) {                                                      \
            u128 a = get_u##bits(OPERAND(1), lane), b = get_u##bits(OPERAND(2), lane); \
            if (mode & CARRY_IN) b += flags[lane] & 1;                                 \
            u128 total = mode & CARRY_SUBTRACT ? a - b : a + b;                        \
            put_u##bits(OPERAND(0), lane, total);                                      \
            if (mode & CARRY_OUT) flags[lane] = total >> bits & 1;                     \
        }                                                                              \
    }
CARRYING(32)
CARRYING(64)

UNIFORM(add_b16x2, u32, ((a >> 16) + (b >> 16)) << 16 | ((a + b) & 0xffff))
