/* The path that feeds tensor cores: cp.async into shared memory, and ldmatrix out of it. stmatrix goes back. */
#include "mbarrier.h"
#include "traffic.h"

enum { ROW_BYTES = 16, ROWS = 8 };

/* One cp.async instruction. Groups are each thread's own, so its lanes may finish apart. */
typedef struct {
    Mask unfinished;
    u32 size;
    u32 addresses[LANES], groups[LANES];
} Copy;

/* The bytes move at once. Until the thread waits, the shadow forbids anyone to touch them. */
INLINE void copy_lanes(Warp *warp, const Instruction *instruction, Mask mask, const u32 *destinations,
                       const u64 *sources, u32 size) {
    const u32 *source_sizes = OPERAND(2);
    Request write = {WRITE, ACCESS_ASYNCHRONOUS, size, size, STAMP_UNFINISHED};
    EACH_ACTIVE(lane, mask) {
        uint8_t value[16] = {0};
        Request read = {READ, 0, source_sizes[lane], size, 0};
        if (read.size == size)
            memcpy(value, reach_global(warp, lane, (Request){READ, 0, size, size, 0}, sources[lane], NULL),
                   size);
        else if (read.size > size)
            report(warp, lane, "out-of-bounds", "reads %u bytes for a copy of %u", read.size, size);
        else if (read.size)
            memcpy(value, reach_global(warp, lane, read, sources[lane], NULL), read.size);
        memcpy(reach_shared(warp, lane, write, destinations[lane], value), value, size);
    }
}

/* Operands: the shared address, the global address, the bytes to read, and the shared address's offset. */
HANDLER(copy_async) {
    Launch *launch = warp->block->launch;
    u32 destinations[LANES], size = instruction->size;
    u64 sources[LANES];
    Mask reading = 0;
    const u32 *shared_base = OPERAND(0), *global_base = OPERAND(1), *source_sizes = OPERAND(2);
    EACH_LANE(lane) {
        destinations[lane] = shared_base[lane] + instruction->operands[3];
        sources[lane] = get_u64(global_base, lane) + instruction->immediate;
        reading |= LANE_BIT[lane] & -(Mask)(source_sizes[lane] != 0);
    }
    if ((reading &= mask))
        count_global_sectors(warp, sources[__builtin_ctz(reading)], READ, count_sectors(sources, reading));
    launch->counters.bank_conflicts += count_bank_conflicts(destinations, mask, size);
    if (size == 16)
        copy_lanes(warp, instruction, mask, destinations, sources, 16);
    else
        copy_lanes(warp, instruction, mask, destinations, sources, size);
    if (!launch->checks) return;
    Copy *copy = append(warp->cluster, &warp->copies, sizeof *copy);
    copy->unfinished = mask;
    copy->size = size;
    memcpy(copy->addresses, destinations, sizeof destinations);
    memcpy(copy->groups, warp->committed_groups, sizeof copy->groups);
}

HANDLER(commit_copies) {
    EACH_LANE(lane) warp->committed_groups[lane] += (mask & LANE_BIT[lane]) != 0;
}

/* From here on the bytes count as just written by the waiting thread: others still need a barrier. */
static void finish(Warp *warp, const Copy *copy, Mask lanes) {
    u32 shift = warp->block->launch->shared_granule_shift, count = copy->size >> shift;
    Stamp *writers = warp->block->shared_shadow.writer, first_lane = stamp_of(warp, 0, 0);
    EACH_ACTIVE(lane, lanes) {
        Stamp *writer = writers + (shared_position(copy->addresses[lane]) >> shift);
        for (u32 i = 0; i < count; i++) writer[i] = first_lane + lane;
    }
}

/* Finishes all but the latest `immediate` committed groups, and nothing more. */
HANDLER(wait_copies) {
    Copy *copies = warp->copies.items;
    u32 allowed = instruction->immediate;
    size_t kept = 0;
    for (size_t i = 0; i < warp->copies.count; i++) {
        Copy *copy = &copies[i];
        Mask due = 0;
        EACH_LANE(lane)
            due |= LANE_BIT[lane] & -(Mask)(warp->committed_groups[lane] - copy->groups[lane] > allowed);
        finish(warp, copy, copy->unfinished & due & mask);
        copy->unfinished &= ~(due & mask);
        if (copy->unfinished) copies[kept++] = *copy;
    }
    warp->copies.count = kept;
}

/* An mbarrier takes over each lane's copies. Operands: its address, and the arrivals. */
HANDLER(arrive_after_copies) {
    Copy *copies = warp->copies.items;
    Mbarrier *mbarrier = NULL;
    for (Mask lanes; mask; mask &= ~lanes) {
        lanes = alike(OPERAND(0), mask);
        EACH_ACTIVE(lane, lanes)
            mbarrier = mbarrier_at(warp, lane, warp->block, OPERAND(0)[lane] + (u32)instruction->immediate);
        size_t kept = 0;
        for (Copy *copy = copies; copy < copies + warp->copies.count; copy++) {
            EACH_ACTIVE(lane, copy->unfinished & lanes)
                add_transfer(mbarrier, copy->addresses[lane], copy->size);
            if ((copy->unfinished &= ~lanes)) copies[kept++] = *copy;
        }
        warp->copies.count = kept;
        signal_mbarrier(warp, lanes, mbarrier, *OPERAND(1) * __builtin_popcount(lanes), 0);
    }
}

/* Lanes 8m to 8m + 7 address the rows of matrix m. */
HANDLER(load_matrices) {
    u32 addresses[LANES], count = instruction->size;
    const u32 *base = OPERAND(0);
    EACH_LANE(lane) addresses[lane] = base[lane] + (u32)instruction->immediate;
    warp->block->launch->counters.bank_conflicts +=
        count_bank_conflicts(addresses, ALL_LANES >> (LANES - count * ROWS), ROW_BYTES);
    Request request = {READ, 0, ROW_BYTES, ROW_BYTES, STAMP_WHOLE_WARP};
    for (u32 matrix = 0; matrix < count; matrix++) {
        u16 rows[ROWS][ROWS];
        for (int row = 0, lane = matrix * ROWS; row < ROWS; row++, lane++)
            memcpy(rows[row], reach_shared(warp, lane, request, addresses[lane], NULL), ROW_BYTES);
        spread_matrix(OPERAND(1 + matrix), rows, instruction->mode & ACCESS_TRANSPOSED);
    }
}

HANDLER(store_matrices) {
    const u32 *base = OPERAND(0);
    u32 addresses[LANES], count = instruction->size;
    EACH_LANE(lane) addresses[lane] = base[lane] + (u32)instruction->immediate;
    warp->block->launch->counters.bank_conflicts +=
        count_bank_conflicts(addresses, ALL_LANES >> (LANES - count * ROWS), ROW_BYTES);
    Request request = {WRITE, 0, ROW_BYTES, ROW_BYTES, STAMP_WHOLE_WARP};
    for (u32 lane = 0; lane < count * ROWS; lane++) {
        u16 held[ROWS][ROWS], row[ROWS];
        memcpy(held, OPERAND(1 + lane / ROWS), sizeof held);
        for (int i = 0; i < ROWS; i++)
            row[i] = instruction->mode & ACCESS_TRANSPOSED ? held[i][lane % ROWS] : held[lane % ROWS][i];
        memcpy(reach_shared(warp, lane, request, addresses[lane], row), row, ROW_BYTES);
    }
}
