/* Hopper's tensor copies (TMA), and the mbarriers that tell when they have finished. */
#include "address.h"

enum { CHUNK_BYTES = 16, SECTOR_BYTES = 32, SWIZZLE_LINE_BYTES = 128 };
#define MBARRIER_MARK 0x6d62617200000000ull /* What a live mbarrier holds, beside its number. */

typedef struct {
    u32 position, size, phase, mbarrier;
} Transfer;

static Mbarrier *mbarrier_at(Warp *warp, int lane, u32 address) {
    Block *block = warp->block;
    u64 held;
    memcpy(&held, reach_shared(warp, lane, (Request){READ, 0, 8, 8, 0}, address, NULL), sizeof held);
    if ((held ^ MBARRIER_MARK) >= block->mbarrier_count)
        report(warp, lane, "uninitialized", "uses shared memory that holds no mbarrier as one");
    return &block->mbarriers[held ^ MBARRIER_MARK];
}

static void put_mbarrier(Warp *warp, int lane, u32 address, u64 held) {
    memcpy(reach_shared(warp, lane, (Request){WRITE, 0, 8, 8, 0}, address, &held), &held, sizeof held);
}

static void advance_if_complete(Mbarrier *mbarrier) {
    if (mbarrier->pending || mbarrier->bytes) return;
    mbarrier->phase++;
    mbarrier->pending = mbarrier->expected;
}

#define MBARRIER_ADDRESS(lane) (OPERAND(0)[lane] + (u32)instruction->immediate)

/* Operands: the address, and the arrivals that complete a phase. */
HANDLER(mbarrier_init) {
    Block *block = warp->block;
    EACH_ACTIVE(lane, mask) {
        u32 count = OPERAND(1)[lane];
        if (block->mbarrier_count == MOST_MBARRIERS)
            report(warp, lane, "unsupported", "at most %d mbarriers are emulated", MOST_MBARRIERS);
        if (count == 0 || count >= 1 << 20) report(warp, lane, "arguments", "expects %u arrivals", count);
        put_mbarrier(warp, lane, MBARRIER_ADDRESS(lane), MBARRIER_MARK | block->mbarrier_count);
        block->mbarriers[block->mbarrier_count++] = (Mbarrier){.expected = count, .pending = count};
    }
}

HANDLER(mbarrier_inval) {
    EACH_ACTIVE(lane, mask) {
        mbarrier_at(warp, lane, MBARRIER_ADDRESS(lane));
        put_mbarrier(warp, lane, MBARRIER_ADDRESS(lane), 0);
    }
}

/* Operands: the address, more bytes to expect, and the arrivals. */
HANDLER(mbarrier_arrive) {
    EACH_ACTIVE(lane, mask) {
        Mbarrier *mbarrier = mbarrier_at(warp, lane, MBARRIER_ADDRESS(lane));
        if (OPERAND(2)[lane] > mbarrier->pending)
            report(warp, lane, "deadlock", "arrives at an mbarrier whose phase has had all its arrivals");
        mbarrier->bytes += OPERAND(1)[lane];
        mbarrier->pending -= OPERAND(2)[lane];
        advance_if_complete(mbarrier);
    }
}

/* The copies of completed phases count as finished from the first time that a thread sees so. */
static void observe(Warp *warp, const Mbarrier *mbarrier) {
    Block *block = warp->block;
    u32 number = mbarrier - block->mbarriers, shift = block->launch->shared_granule_shift;
    Transfer *transfers = block->transfers.items;
    size_t kept = 0;
    for (size_t i = 0; i < block->transfers.count; i++) {
        Transfer one = transfers[i];
        if (one.mbarrier != number || one.phase == mbarrier->phase) {
            transfers[kept++] = one;
            continue;
        }
        Stamp *writers = block->shared_shadow.writer + (one.position >> shift);
        for (u32 j = 0; j < one.size >> shift; j++) writers[j] = block->now | STAMP_BULK | number;
    }
    block->transfers.count = kept;
    warp->observed[number] = tick(warp);
}

/* Operands: the address, the result, and the parity of the phase to wait for. */
HANDLER(mbarrier_test) {
    Mask complete = 0;
    const Mbarrier *seen = NULL;
    EACH_ACTIVE(lane, mask) {
        const Mbarrier *mbarrier = mbarrier_at(warp, lane, MBARRIER_ADDRESS(lane));
        if (((mbarrier->phase ^ OPERAND(2)[lane]) & 1) == 0) continue;
        complete |= LANE_BIT[lane];
        if (mbarrier != seen && warp->block->launch->checks) observe(warp, seen = mbarrier);
    }
    commit_predicate(OPERAND(1), complete, mask);
    warp->polls = complete == mask ? 0 : warp->polls + 1;
    if (warp->polls > MOST_POLLS)
        report(warp, __builtin_ctz(mask & ~complete), "deadlock", "waits for an mbarrier phase that never ends");
}

void check_transfers_finished(Block *block) {
    if (block->transfers.count)
        report(&block->warps[0], 0, "unfinished-copy", "the block ends before anyone has waited for a tensor copy");
}

static const TensorMap *tensor_map_at(Warp *warp, int lane, u64 address, u32 rank) {
    const Launch *launch = warp->block->launch;
    u64 offset = address - ((u64)WINDOW_OF_PARAM << WINDOW_SHIFT);
    if (offset >= launch->parameter_bytes || launch->parameter_bytes - offset < sizeof(TensorMap))
        report(warp, lane, "unsupported", "a tensor map is emulated only as a kernel parameter");
    if (offset % 64) report(warp, lane, "misaligned", "the tensor map's address is not a multiple of 64");
    const TensorMap *map = (const TensorMap *)(launch->parameters + offset);
    if (map->mark != TENSOR_MAP_MARK || map->rank != rank)
        report(warp, lane, "arguments", "the parameter is not a tensor map of rank %u", rank);
    return map;
}

/* To nearest even. Infinities and NaNs pass unchanged. */
static void round_to_tf32(uint8_t *chunk) {
    u32 words[CHUNK_BYTES / 4];
    memcpy(words, chunk, sizeof words);
    for (int i = 0; i < CHUNK_BYTES / 4; i++)
        if (~words[i] & 0x7f800000) words[i] = (words[i] + 0xfff + (words[i] >> 13 & 1)) & 0xffffe000;
    memcpy(chunk, words, sizeof words);
}

/* One line of the box, which starts at byte `first` of a row of the tensor. What lies outside is zero. */
static void copy_line(Warp *warp, int lane, const TensorMap *map, u32 to, u64 row, s64 first, s64 row_bytes) {
    s64 line_bytes = map->box[0] * map->element_bytes, end = MIN(first + line_bytes, row_bytes);
    if (MAX(first, 0) < end)
        count_global_sectors(warp, row, READ,
                             (row + end - 1) / SECTOR_BYTES - (row + MAX(first, 0)) / SECTOR_BYTES + 1);
    for (s64 place = first; place < first + line_bytes; place += CHUNK_BYTES, to += CHUNK_BYTES) {
        uint8_t chunk[CHUNK_BYTES] = {0};
        if (place >= 0 && place < end) {
            Request read = {READ, 0, MIN(end - place, CHUNK_BYTES), CHUNK_BYTES, 0};
            memcpy(chunk, reach_global(warp, lane, read, row + place, NULL), read.size);
        }
        if (map->rounds_to_tf32) round_to_tf32(chunk);
        Request write = {WRITE, ACCESS_ASYNCHRONOUS, CHUNK_BYTES, CHUNK_BYTES, STAMP_UNFINISHED};
        memcpy(reach_shared(warp, lane, write, swizzled(to, map->swizzle_bytes), chunk), chunk, CHUNK_BYTES);
    }
}

/* Operands: the destination and its offset, the mbarrier and its offset, the map, then `size` coordinates. */
HANDLER(copy_tensor) {
    Block *block = warp->block;
    EACH_ACTIVE(lane, mask) {
        const TensorMap *map = tensor_map_at(warp, lane, get_u64(OPERAND(4), lane), instruction->size);
        Mbarrier *mbarrier = mbarrier_at(warp, lane, OPERAND(2)[lane] + instruction->operands[3]);
        u32 to = OPERAND(0)[lane] + instruction->operands[1], lines = 1;
        u32 line_bytes = map->box[0] * map->element_bytes;
        s64 first = (s64)get_s32(OPERAND(5), lane) * map->element_bytes;
        if (to % SWIZZLE_LINE_BYTES || first % CHUNK_BYTES)
            report(warp, lane, "misaligned", "a tensor copy goes from a multiple of 16 bytes to one of 128");
        for (u32 axis = 1; axis < map->rank; axis++) lines *= map->box[axis];
        for (u32 line = 0; line < lines; line++) {
            u64 row = map->address;
            bool is_inside = true;
            for (u32 axis = 1, rest = line; axis < map->rank; rest /= map->box[axis++]) {
                s64 coordinate = (s64)get_s32(OPERAND(5 + axis), lane) + rest % map->box[axis];
                is_inside &= coordinate >= 0 && coordinate < map->extents[axis];
                row += coordinate * map->strides[axis - 1];
            }
            s64 row_bytes = is_inside ? (s64)map->extents[0] * map->element_bytes : 0;
            copy_line(warp, lane, map, to + line * line_bytes, row, first, row_bytes);
        }
        if (block->launch->checks)
            *(Transfer *)append(block, &block->transfers, sizeof(Transfer)) = (Transfer){
                shared_position(to), lines * line_bytes, mbarrier->phase, mbarrier - block->mbarriers};
        mbarrier->bytes -= lines * line_bytes;
        advance_if_complete(mbarrier);
    }
}
