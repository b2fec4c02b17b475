/* Loads, stores and atomics. Operand 0 is the address, and the planes of data follow it. */
#include "address.h"
#include "traffic.h"

enum { WIDEST_ACCESS = 32 };

/* An instruction's addresses, with its lanes sorted by the space that they fall in. */
typedef struct {
    u64 wide[LANES];
    u32 narrow[LANES];
    Mask global, shared, local, cluster;
} Addresses;

static void find_addresses(Warp *warp, const Instruction *instruction, Mask mask, Intent intent,
                           Addresses *restrict addresses) {
    const u32 *base = OPERAND(0);
    u32 space = instruction->mode & SPACE_BITS;
    u64 offset = instruction->immediate;
    addresses->shared = space == SPACE_SHARED ? mask : 0;
    addresses->local = space == SPACE_LOCAL ? mask : 0;
    addresses->cluster = space == SPACE_CLUSTER ? mask : 0;
    EACH_LANE(lane) addresses->narrow[lane] = base[lane] + (u32)offset;
    if (!addresses->shared && !addresses->local && !addresses->cluster)
        EACH_LANE(lane) addresses->wide[lane] = get_u64(base, lane) + offset;
    if (space == SPACE_GENERIC)
        EACH_ACTIVE(lane, mask) {
            u32 window = addresses->wide[lane] >> WINDOW_SHIFT;
            if (window == WINDOW_OF_SHARED)
                *(warp->cluster->size > 1 ? &addresses->cluster : &addresses->shared) |= LANE_BIT[lane];
            if (window == WINDOW_OF_LOCAL) addresses->local |= LANE_BIT[lane];
        }
    addresses->global = mask & ~(addresses->shared | addresses->local | addresses->cluster);

    Counters *counters = &warp->block->launch->counters;
    Mask banked = addresses->shared | addresses->cluster;
    if (banked)
        counters->bank_conflicts += count_bank_conflicts(addresses->narrow, banked, instruction->size);
    if (addresses->global && space != SPACE_CONST)
        count_global_sectors(warp, addresses->wide[__builtin_ctz(addresses->global)], intent,
                             count_sectors(addresses->wide, addresses->global));
}

static uint8_t *reach(Warp *warp, int lane, Request request, const Addresses *addresses, const void *value) {
    if (addresses->global >> lane & 1) return reach_global(warp, lane, request, addresses->wide[lane], value);
    if (addresses->shared >> lane & 1)
        return reach_shared(warp, lane, request, addresses->narrow[lane], value);
    u32 address = addresses->narrow[lane];
    if (addresses->local >> lane & 1) return reach_local(warp, lane, request, address);
    Block *owner = visit_owner(warp, lane, &address);
    return reach_shared_of(owner, warp, lane, request, address, value);
}

/* A warp that keeps reading one value from one place is waiting for it to change. It gives way to the other
 * warps of its block; other blocks need not be running at all, so waiting for them never ends. */
static void count_poll(Warp *warp, const Instruction *instruction, const Addresses *addresses, Mask mask) {
    int lane = __builtin_ctz(mask);
    u64 seen = (u64)addresses->narrow[lane] << 32 | OPERAND(1)[lane];
    warp->polls = seen == warp->polled ? warp->polls + 1 : 0;
    warp->polled = seen;
    if (warp->polls > MOST_POLLS)
        report(warp, lane, "deadlock", "spins on a value that no thread of its block changes");
}

static void unpack_narrow(Warp *warp, const Instruction *instruction, int lane, const uint8_t *place) {
    bool is_signed = instruction->mode & ACCESS_SIGNED;
    if (instruction->mode & ACCESS_BYTES) {
        for (u32 i = 0; i < instruction->size; i++)
            OPERAND(1 + i)[lane] = is_signed ? (int8_t)place[i] : place[i];
    } else {
        const u16 *halves = (const u16 *)place;
        for (u32 i = 0; i < instruction->size / 2u; i++)
            OPERAND(1 + i)[lane] = is_signed ? (s16)halves[i] : halves[i];
    }
}

INLINE void unpack(Warp *warp, const Instruction *instruction, int lane, Request request,
                   const uint8_t *place) {
    if (request.mode & (ACCESS_BYTES | ACCESS_HALVES))
        unpack_narrow(warp, instruction, lane, place);
    else
        for (u32 i = 0; i < request.size / 4; i++) memcpy(&OPERAND(1 + i)[lane], place + 4 * i, 4);
}

INLINE void pack(Warp *warp, const Instruction *instruction, int lane, Request request, uint8_t *value) {
    if (request.mode & ACCESS_BYTES)
        for (u32 i = 0; i < request.size; i++) value[i] = OPERAND(1 + i)[lane];
    else if (request.mode & ACCESS_HALVES)
        for (u32 i = 0; i < request.size / 2; i++) memcpy(value + 2 * i, &OPERAND(1 + i)[lane], 2);
    else
        for (u32 i = 0; i < request.size / 4; i++) memcpy(value + 4 * i, &OPERAND(1 + i)[lane], 4);
}

INLINE void load(Warp *warp, const Instruction *instruction, const Addresses *addresses, u32 size) {
    Request request = {READ, instruction->mode, size, size, 0};
    EACH_ACTIVE(lane, addresses->global)
        unpack(warp, instruction, lane, request,
               reach_global(warp, lane, request, addresses->wide[lane], NULL));
    EACH_ACTIVE(lane, addresses->shared)
        unpack(warp, instruction, lane, request,
               reach_shared(warp, lane, request, addresses->narrow[lane], NULL));
    EACH_ACTIVE(lane, addresses->local)
        unpack(warp, instruction, lane, request, reach_local(warp, lane, request, addresses->narrow[lane]));
    EACH_ACTIVE(lane, addresses->cluster)
        unpack(warp, instruction, lane, request, reach(warp, lane, request, addresses, NULL));
}

INLINE void store(Warp *warp, const Instruction *instruction, const Addresses *addresses, u32 size) {
    Request request = {WRITE, instruction->mode, size, size, 0};
    uint8_t value[WIDEST_ACCESS];
    EACH_ACTIVE(lane, addresses->global) {
        pack(warp, instruction, lane, request, value);
        memcpy(reach_global(warp, lane, request, addresses->wide[lane], value), value, size);
    }
    EACH_ACTIVE(lane, addresses->shared) {
        pack(warp, instruction, lane, request, value);
        memcpy(reach_shared(warp, lane, request, addresses->narrow[lane], value), value, size);
    }
    EACH_ACTIVE(lane, addresses->local)
        pack(warp, instruction, lane, request, reach_local(warp, lane, request, addresses->narrow[lane]));
    EACH_ACTIVE(lane, addresses->cluster) {
        pack(warp, instruction, lane, request, value);
        memcpy(reach(warp, lane, request, addresses, value), value, size);
    }
}

/* The commonest sizes get their own copies of the loops. */
#define WITH_CONSTANT_SIZE(function)                 \
    if (instruction->size == 4)                      \
        function(warp, instruction, &addresses, 4);  \
    else if (instruction->size == 16)                \
        function(warp, instruction, &addresses, 16); \
    else                                             \
        function(warp, instruction, &addresses, instruction->size)

HANDLER(load) {
    Addresses addresses;
    find_addresses(warp, instruction, mask, READ, &addresses);
    WITH_CONSTANT_SIZE(load);
    if (instruction->mode & ACCESS_NONCOHERENT && warp->block->launch->dependent)
        EACH_ACTIVE(lane, mask) check_noncoherent_load(warp, lane, addresses.wide[lane]);
    if (instruction->mode & ACCESS_STRONG)
        count_poll(warp, instruction, &addresses, mask);
    else if (addresses.global)
        warp->polls = 0;
}

HANDLER(store) {
    Addresses addresses;
    find_addresses(warp, instruction, mask, WRITE, &addresses);
    if (instruction->mode & ACCESS_RELEASE) fence(warp, mask, FENCED);
    WITH_CONSTANT_SIZE(store);
    if (addresses.global) warp->polls = 0;
}

/* The decoder has checked the offset against the parameter's size. */
HANDLER(load_parameter) {
    const uint8_t *place = warp->block->launch->parameters + instruction->immediate;
    if (instruction->mode & (ACCESS_BYTES | ACCESS_HALVES)) {
        EACH_ACTIVE(lane, mask) unpack_narrow(warp, instruction, lane, place);
        return;
    }
    for (u32 i = 0; i < instruction->size / 4u; i++) {
        u32 word, result[LANES];
        memcpy(&word, place + 4 * i, 4);
        fill_plane(result, word);
        commit(OPERAND(1 + i), result, mask);
    }
}

/* Passes an argument or a result of a call. The operands are offsets in each thread's local memory. */
HANDLER(copy_local) {
    EACH_ACTIVE(lane, mask) {
        uint8_t *frame = warp->local + (size_t)lane * warp->block->launch->local_bytes;
        memcpy(frame + instruction->operands[0], frame + instruction->operands[1], instruction->size);
    }
}

static u64 combine(u32 operation, bool is_signed, u64 old, u64 value, u64 replacement) {
    bool is_less = is_signed ? (s64)old < (s64)value : old < value;
    switch (operation) {
    case ATOMIC_ADD: return old + value;
    case ATOMIC_INC: return old >= value ? 0 : old + 1;
    case ATOMIC_DEC: return old == 0 || old > value ? value : old - 1;
    case ATOMIC_MIN: return is_less ? old : value;
    case ATOMIC_MAX: return is_less ? value : old;
    case ATOMIC_AND: return old & value;
    case ATOMIC_OR: return old | value;
    case ATOMIC_XOR: return old ^ value;
    case ATOMIC_EXCH: return value;
    default: return old == value ? replacement : old;
    }
}

static u64 widen(const u32 *plane, int lane, u32 size, bool is_signed) {
    return size == 8 ? get_u64(plane, lane) : is_signed ? (u64)get_s32(plane, lane) : get_u32(plane, lane);
}

/* Operands: the address, the result, the value, the replacement of a cas, and the ATOMIC_ operation. */
HANDLER(atomic) {
    Addresses addresses;
    find_addresses(warp, instruction, mask, UPDATE, &addresses);
    if (instruction->mode & ACCESS_RELEASE) fence(warp, mask, FENCED);
    u32 size = instruction->size;
    bool is_signed = instruction->mode & ACCESS_SIGNED, changed = false;
    Request request = {UPDATE, instruction->mode, size, size, 0};
    EACH_ACTIVE(lane, mask) {
        uint8_t *place = reach(warp, lane, request, &addresses, NULL);
        u64 old = 0;
        memcpy(&old, place, size);
        if (size == 4 && is_signed) old = (s32)old;
        u64 new = combine(instruction->operands[4], is_signed, old, widen(OPERAND(2), lane, size, is_signed),
                          widen(OPERAND(3), lane, size, is_signed));
        memcpy(place, &new, size);
        changed |= new != old;
        size == 8 ? put_u64(OPERAND(1), lane, old) : put_u32(OPERAND(1), lane, old);
    }
    if (changed || instruction->mode & ACCESS_DISCARDED)
        warp->polls = 0;
    else
        count_poll(warp, instruction, &addresses, mask);
}

/* redux.sync folds its members' values with the same operations. Operands: result, value, operation. */
HANDLER(reduce_lanes) {
    bool is_signed = instruction->mode & ACCESS_SIGNED;
    u32 result[LANES] = {0};
    EACH_ACTIVE(lane, mask) {
        u64 total = widen(OPERAND(1), lane, 4, is_signed);
        for (int other = 0; other < LANES; other++)
            if (other != (int)lane && OPERAND(MEMBERS)[lane] & mask & LANE_BIT[other])
                total = combine(instruction->operands[2], is_signed, total,
                                widen(OPERAND(1), other, 4, is_signed), 0);
        result[lane] = total;
    }
    commit(OPERAND(0), result, mask);
}
