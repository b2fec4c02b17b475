/* Distributed shared memory. A block's is there only from its start until its last thread exits.
 *
 * mapa puts a block's rank, plus one, above the position in a shared address. Zero means its own. */
#include "address.h"

enum { RANK_SHIFT = 20, RANK_BITS = 0xf << RANK_SHIFT };

/* More than any rank, as the borrow of a negative offset is, counts as part of the address. */
static u32 rank_field(const Warp *warp, u32 address) {
    u32 field = (address & RANK_BITS) >> RANK_SHIFT;
    return field <= warp->cluster->size ? field : 0;
}

/* Operands: the result, the address and the rank. */
HANDLER(map_address) {
    EACH_ACTIVE(lane, mask) {
        u32 address = OPERAND(1)[lane], rank = OPERAND(2)[lane];
        if (rank >= warp->cluster->size)
            report(warp, lane, "out-of-bounds", "there is no block %u in a cluster of %u", rank,
                   warp->cluster->size);
        OPERAND(0)[lane] = address + ((rank + 1 - rank_field(warp, address)) << RANK_SHIFT);
        if (instruction->size == 8) OPERAND(0)[LANES + lane] = OPERAND(1)[LANES + lane];
    }
}

static bool is_known_to_run(const Warp *warp, int lane, const Block *block) {
    for (u32 i = 0; i < block->warp_count; i++) {
        Stamp start = warp->cluster->start | STAMP_WHOLE_WARP | block->warps[i].first_in_cluster;
        if (is_ordered(warp, LANE_BIT[lane], start)) return true;
    }
    return false;
}

void visit(Warp *warp, int lane, Block *owner) {
    if (owner == warp->block) return;
    if (owner->has_exited)
        report(warp, lane, "exited-block",
               "touches the shared memory of the block of rank %u, which has exited", owner->rank);
    if (!owner->launch->checks) return;
    if (!is_known_to_run(warp, lane, owner))
        report(warp, lane, "shared-race",
               "touches the shared memory of the block of rank %u with no cluster barrier since it started",
               owner->rank);
    owner->visits[warp->first_in_cluster + lane] = (Visit){stamp_of(warp, lane, 0), warp->instruction};
}

Block *visit_owner(Warp *warp, int lane, u32 *address) {
    u32 field = rank_field(warp, *address);
    Block *owner = field ? &warp->cluster->blocks[field - 1] : warp->block;
    *address -= field << RANK_SHIFT;
    visit(warp, lane, owner);
    return owner;
}

void check_visits_finished(Block *block) {
    Cluster *cluster = block->cluster;
    if (cluster->size == 1 || !block->launch->checks) return;
    Clock at_exit = gathered(block->warps, ALL_LANES);
    for (u32 i = 1; i < block->warp_count; i++) pass_on(&block->warps[i], ALL_LANES, &at_exit);
    for (u32 thread = 0; thread < cluster->warp_count * LANES; thread++) {
        Visit one = block->visits[thread];
        if (one.stamp < cluster->start || covers(cluster, at_exit, SEEN, one.stamp)) continue;
        cluster->warps[thread / LANES].instruction = one.instruction;
        report(&cluster->warps[thread / LANES], thread % LANES, "exited-block",
               "touches the shared memory of the block of rank %u, which may have exited by then",
               block->rank);
    }
}
