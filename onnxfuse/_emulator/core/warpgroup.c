/* wgmma. The decoder turns each into the mma.sync that a warp's share of it amounts to, and these handlers
 * fetch their operands through the matrix descriptors.
 *
 * The sums change at once. Shared memory counts as being read until the warp waits for the product's group. */
#include "proxy.h"

enum { ROW_BYTES = 16, ROWS = 8, DESCRIBED_BYTES = 1 << 18 };

/* One 8 x 16-byte matrix that an unfinished product reads. */
typedef struct {
    u32 addresses[ROWS], group;
    Stamp issued;
} Reading;

static const Request ROW_READ = {READ, 0, ROW_BYTES, ROW_BYTES, STAMP_OF_PRODUCT};

Warp *warpgroup_of(Warp *warp) {
    u32 first = warp->first_thread / LANES / GROUP_WARPS * GROUP_WARPS;
    if (first + GROUP_WARPS > warp->block->warp_count)
        report(warp, 0, "divergence", "needs a whole group of %d warps", GROUP_WARPS);
    return &warp->block->warps[first];
}

void check_warpgroups_ran_alike(Block *block) {
    for (u32 i = 0; i < block->warp_count; i++) {
        Warp *warp = &block->warps[i], *first = warp - i % GROUP_WARPS;
        if (warp->products != first->products)
            report(warp, 0, "divergence", "only some warps of its group ran a wgmma");
        if (warp->register_changes != first->register_changes)
            report(warp, 0, "registers", "only some warps of its group ran a setmaxnreg");
    }
}

/* A descriptor has no room for the tag that says which variable an address came from. */
static u32 tagged(Warp *warp, u32 position) {
    const Launch *launch = warp->block->launch;
    for (u32 number = launch->shared_variable_count; number--;) {
        const SharedVariable *variable = &launch->shared_variables[number];
        u32 offset = (position - variable->start) % DESCRIBED_BYTES;
        if (offset < variable->size) return (number + 1) << SHARED_TAG_SHIFT | (variable->start + offset);
    }
    report(warp, 0, "out-of-bounds", "describes shared address 0x%x, which is in no variable", position);
}

/* The 16-byte half `half` of the depth, for the 8 rows or columns from 8 * `eighth` on, as a fragment. */
static void fetch(Warp *warp, u64 descriptor, bool is_transposed, u32 eighth, u32 half, u32 *fragment) {
    static const u32 SWIZZLES[] = {0, 128, 64, 32};
    u32 swizzle = SWIZZLES[descriptor >> 62], line = MAX(swizzle, ROW_BYTES);
    u32 leading = (descriptor >> 16 & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
    if (descriptor >> 49 & 7) report(warp, 0, "unsupported", "a descriptor's base offset is not emulated");
    u32 first = tagged(warp, (descriptor & 0x3fff) << 4), per_line = line / ROW_BYTES;
    if (!swizzle)
        first += eighth * stride + half * leading;
    else if (is_transposed)
        first += eighth % per_line * ROW_BYTES + eighth / per_line * leading + half * stride;
    else
        first += eighth * stride + half * ROW_BYTES;

    Reading *reading =
        warp->block->launch->checks ? append(warp->cluster, &warp->readings, sizeof *reading) : NULL;
    u16 rows[ROWS][ROWS];
    for (int row = 0; row < ROWS; row++) {
        u32 address = swizzled(first + row * line, swizzle);
        memcpy(rows[row], reach_shared(warp, 0, ROW_READ, address, NULL), ROW_BYTES);
        if (!reading) continue;
        check_writers_are_fenced(warp, ALL_LANES, warp->block, address, ROW_BYTES);
        reading->addresses[row] = address;
    }
    if (reading) reading->group = warp->committed_products, reading->issued = warp->cluster->now;
    spread_matrix(fragment, rows, is_transposed);
}

static u64 descriptor_in(Warp *warp, const u32 *planes) {
    EACH_LANE(lane)
        if (get_u64(planes, lane) != get_u64(planes, 0))
            report(warp, lane, "divergence", "has another matrix descriptor than the first lane of its warp");
    return get_u64(planes, 0);
}

/* The mode says whether A is in registers. */
HANDLER(start_product) {
    warpgroup_of(warp);
    warp->products++;
    if (!warp->has_fenced_products) report(warp, 0, "shared-race", "has no wgmma.fence before it");
    tick(warp); /* So that any later write has a later stamp. */
    if (instruction->mode && warp->block->launch->checks)
        *(Stamp *)append(warp->cluster, &warp->register_products, sizeof(Stamp)) = stamp_of_warp(warp);
}

/* Operands: the descriptor, and four planes for the warp's 16 rows. */
HANDLER(fetch_left) {
    u64 descriptor = descriptor_in(warp, OPERAND(0));
    u32 first = (warp - warpgroup_of(warp)) * 2;
    for (u32 i = 0; i < 4; i++)
        fetch(warp, descriptor, instruction->mode & ACCESS_TRANSPOSED, first + i % 2, i / 2, OPERAND(1 + i));
}

/* Operands: the descriptor, two planes for the 8 columns from 8 * `size` on, whether their sums are kept,
 * and the four planes of those. */
HANDLER(fetch_right) {
    u64 descriptor = descriptor_in(warp, OPERAND(0));
    for (u32 i = 0; i < 2; i++)
        fetch(warp, descriptor, instruction->mode & ACCESS_TRANSPOSED, instruction->size, i, OPERAND(1 + i));
    static const u32 ZEROS[LANES];
    if (~*OPERAND(3))
        for (int i = 0; i < 4; i++) commit(OPERAND(4 + i), ZEROS, ~*OPERAND(3));
}

HANDLER(fence_products) { warp->has_fenced_products = true; }

HANDLER(commit_products) { warp->committed_products++; }

/* Finishes all but the latest `immediate` committed groups. They read their operands up to this moment. */
HANDLER(wait_products) {
    Reading *readings = warp->readings.items;
    size_t done = 0, count = warp->readings.count;
    for (; done < count && warp->committed_products - readings[done].group > instruction->immediate; done++)
        for (int row = 0; row < ROWS; row++) {
            u32 address = readings[done].addresses[row];
            if (is_written_since(warp->block, address, ROW_BYTES, readings[done].issued))
                report(warp, 0, "shared-race", "an operand was overwritten before this wait for its wgmma");
            reach_shared(warp, 0, ROW_READ, address, NULL);
        }
    if (done) memmove(readings, readings + done, (count - done) * sizeof *readings);
    warp->readings.count -= done;
}
