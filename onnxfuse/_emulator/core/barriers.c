/* A block's named barriers (bar.sync, bar.arrive and bar.red), and its cluster's barrier. */
#include "clocks.h"

static uint32_t live_threads(const Block *block) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < block->warp_count; i++) count += block->warps[i].alive ? LANES : 0;
    return count;
}

/* Operands: the barrier's number, how many threads it expects (0 for all), and a vote. */
void reach_barrier(Warp *warp, const Instruction *instruction, Mask mask) {
    int lane = __builtin_ctz(mask);
    uint32_t number = OPERAND(0)[lane], expected = OPERAND(1)[lane];
    if (number >= NAMED_BARRIERS || expected % LANES || (!expected && instruction->mode & BARRIER_ARRIVES))
        report(warp, lane, "arguments", "there is no barrier %u for %u threads", number, expected);
    if (warp->at_barrier && (number != warp->barrier_number || (instruction->mode & BARRIER_ALIGNED &&
                                                                instruction != warp->barrier_instruction)))
        report(warp, lane, "divergence", "waits here while other lanes of its warp wait at another barrier");
    NamedBarrier *barrier = &warp->block->barriers[number];
    if (barrier->voters && expected != barrier->expected)
        report(warp, lane, "barrier-phase",
               "gives barrier %u another thread count than those that have arrived", number);
    barrier->expected = expected;
    barrier->voters += __builtin_popcount(mask);
    barrier->votes += __builtin_popcount(mask & *OPERAND(2));
    warp->barrier_number = number;
    warp->barrier_instruction = instruction;
    warp->at_barrier |= mask;
}

static void open_if_complete(Block *block, uint32_t number) {
    Cluster *cluster = block->cluster;
    NamedBarrier *barrier = &block->barriers[number];
    if (barrier->arrived < (barrier->expected ?: live_threads(block))) return;
    bool is_for_all =
        cluster->size == 1 &&
        (!barrier->expected || (uint32_t)__builtin_popcount(barrier->waiting) == block->warp_count);
    barrier->completed = stamp_of_signal(block, 1 + number);
    if (is_for_all)
        synchronize_all(cluster);
    else
        EACH_ACTIVE(i, barrier->waiting) pass_on(&block->warps[i], ALL_LANES, &barrier->clock);
    EACH_ACTIVE(i, barrier->waiting) {
        Warp *warp = &block->warps[i];
        warp->at_barrier = 0;
        warp->barrier_votes = barrier->votes;
        warp->barrier_voters = barrier->voters;
        if (is_for_all) continue;
        learn(warp, warp->alive, barrier->clock);
        learn_signal(warp, warp->alive, barrier->completed);
    }
    barrier->arrived = barrier->waiting = barrier->votes = barrier->voters = 0;
    cluster->timeouts = 0;
}

/* A warp arrives as one, and counts as 32 threads, once each of its lanes has come or has exited. */
void arrive_at_barrier(Warp *warp) {
    Block *block = warp->block;
    NamedBarrier *barrier = &block->barriers[warp->barrier_number];
    Mask own = 1u << warp->first_thread / LANES;
    if (barrier->waiting & own) return;
    warp->instruction = warp->barrier_instruction;
    if (block->launch->checks && !is_ordered(warp, warp->alive, barrier->completed)) {
        synchronize_lanes(warp, warp->alive); /* One lane's knowledge is enough. */
        if (!is_ordered(warp, warp->alive, barrier->completed))
            report(warp, __builtin_ctz(warp->alive), "barrier-phase",
                   "may arrive at barrier %u before its previous use has ended", warp->barrier_number);
    }
    barrier->arrived += LANES;
    if (warp->instruction->mode & BARRIER_ARRIVES) {
        pass_on(warp, ALL_LANES, &barrier->clock);
        warp->at_barrier = 0;
    } else {
        barrier->waiting |= own;
    }
    open_if_complete(block, warp->barrier_number);
}

void leave_barriers(Block *block) {
    for (uint32_t number = 0; number < NAMED_BARRIERS; number++)
        if (block->barriers[number].arrived) open_if_complete(block, number);
}

/* A release also publishes the mbarriers that the block has initialized. */
HANDLER(cluster_arrive) {
    Mask twice = mask & (warp->in_cluster_barrier | warp->past_cluster_barrier);
    if (twice)
        report(warp, __builtin_ctz(twice), "barrier-phase",
               "arrives at the cluster's barrier twice with no wait");
    if (instruction->mode & ACCESS_RELEASE) op_publish_mbarriers(warp, instruction, mask);
    pass_on(warp, mask, &warp->cluster->arriving);
    warp->in_cluster_barrier |= mask;
}

static void open_cluster_barrier_if_complete(Cluster *cluster) {
    for (uint32_t i = 0; i < cluster->warp_count; i++)
        if (cluster->warps[i].alive & ~cluster->warps[i].in_cluster_barrier) return;
    for (uint32_t i = 0; i < cluster->warp_count; i++) {
        Warp *warp = &cluster->warps[i];
        if (!warp->alive) pass_on(warp, ALL_LANES, &cluster->arriving);
        warp->past_cluster_barrier = warp->in_cluster_barrier;
        warp->in_cluster_barrier = 0;
    }
    join(cluster, &cluster->arrived, cluster->arriving);
    cluster->timeouts = 0;
}

HANDLER(cluster_wait) {
    open_cluster_barrier_if_complete(warp->cluster);
    if ((warp->is_blocked = mask & ~warp->past_cluster_barrier)) return;
    warp->past_cluster_barrier &= ~mask;
    learn(warp, mask, warp->cluster->arrived);
}
