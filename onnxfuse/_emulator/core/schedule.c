/* Decides which lanes run next: branches, reconvergence, barriers and deadlock.
 *
 * Of a warp's lanes, those earliest in the code run first. The decoder lays the code out so that this
 * brings lanes together again after every `if` and every loop. */
#include "clocks.h"
#include "lanes.h"

enum { TIMEOUT_NANOSECONDS = 1024, PATIENCE = 64 /* In timeouts. */ };

static void park(Warp *warp, Mask lanes, uint32_t position) {
    EACH_LANE(lane) warp->next[lane] = lanes & LANE_BIT[lane] ? position : warp->next[lane];
}

static Mask lanes_at(const Warp *warp, uint32_t position) {
    Mask lanes = 0;
    EACH_LANE(lane) lanes |= LANE_BIT[lane] & -(Mask)(warp->next[lane] == position);
    return lanes;
}

static uint32_t earliest(const Warp *warp, Mask lanes, uint32_t from) {
    uint32_t position = UINT32_MAX;
    EACH_LANE(lane) {
        uint32_t ignored = -(uint32_t)(((lanes & LANE_BIT[lane]) == 0) | (warp->next[lane] < from));
        position = MIN(position, warp->next[lane] | ignored);
    }
    return position;
}

/* The lanes of `mask` for which every partner has arrived. Lanes that have exited are not waited for. */
static Mask lanes_with_partners(Warp *warp, const Instruction *instruction, Mask mask) {
    if (instruction->flow == FLOW_WHOLE_WARP) {
        if (warp->alive != ALL_LANES)
            report(warp, __builtin_ctz(mask), "divergence", "needs all 32 lanes, but only 0x%08x are running",
                   warp->alive);
        return mask == ALL_LANES ? mask : 0;
    }
    const Mask *members = OPERAND(MEMBERS);
    Mask absent = warp->alive & ~mask, named = 0, ready = 0;
    EACH_LANE(lane) {
        named |= members[lane] & LANE_BIT[lane];
        ready |= LANE_BIT[lane] & -(Mask)((members[lane] & absent) == 0);
    }
    if (mask & ~named) {
        int lane = __builtin_ctz(mask & ~named);
        report(warp, lane, "divergence", "is not in its own member mask 0x%08x", members[lane]);
    }
    return ready & mask;
}

/* Gives `instruction` all that has been counted since `before`, which it brings up to date. */
static void attribute(Launch *launch, const Instruction *instruction, Counters *before, uint64_t count) {
    launch->counters.warp_instructions = count;
    uint64_t *own = (uint64_t *)&launch->profile[instruction - launch->code];
    for (size_t i = 0; i < sizeof(Counters) / sizeof *own; i++)
        own[i] += ((uint64_t *)&launch->counters)[i] - ((uint64_t *)before)[i];
    *before = launch->counters;
}

/* Runs `active` from `position` until they part, wait, exit, or catch up with other lanes at `rejoin`.
 * Returns false if the warp should give way to the others. */
static bool run_lanes(Warp *warp, Mask active, uint32_t position, uint32_t rejoin) {
    Launch *launch = warp->block->launch;
    const Instruction *code = launch->code;
    const uint32_t *registers = warp->registers;
    uint64_t count = launch->counters.warp_instructions;
    bool keeps_going = true;
    const bool is_profiled = launch->profile;
    Counters before = launch->counters;
    warp->instruction = &code[position];
    while (position < rejoin) {
        if (UNLIKELY(is_profiled)) attribute(launch, warp->instruction, &before, count);
        const Instruction *instruction = warp->instruction = &code[position++];
        Mask mask = active & (registers[instruction->guard] ^ instruction->guard_flip);
        count += instruction->counted;
        if (!mask) continue;
        if (instruction->flow == FLOW_NEXT) {
            instruction->run(warp, instruction, mask);
        } else if (instruction->flow == FLOW_BRANCH) {
            uint32_t target = instruction->immediate;
            bool backward = target < position;
            if (backward && count > warp->cluster->last_instruction)
                report(warp, __builtin_ctz(mask), "deadlock", "is still looping after %llu warp instructions",
                       (unsigned long long)launch->instruction_limit);
            keeps_going = !(backward && warp->polls);
            if (mask != active || !keeps_going || (backward && warp->stalled)) {
                park(warp, mask, target);
                active &= ~mask;
                break;
            }
            position = target;
        } else if (instruction->flow == FLOW_EXIT) {
            warp->alive &= ~mask;
            warp->stalled = 0; /* They may have been waiting for these lanes. */
            break;
        } else if (instruction->flow == FLOW_BARRIER) {
            reach_barrier(warp, instruction, mask);
            break;
        } else {
            Mask ready = instruction->flow == FLOW_WAIT ? mask : lanes_with_partners(warp, instruction, mask);
            if (ready) instruction->run(warp, instruction, ready);
            if (UNLIKELY(warp->is_blocked)) {
                count -= instruction->counted;
                position--;
                keeps_going = false;
                break;
            }
            if (ready == mask) continue;
            if (!ready) count -= instruction->counted;
            park(warp, mask & ~ready, position - 1);
            warp->stalled |= mask & ~ready;
            active &= ready | ~mask;
            break;
        }
    }
    if (is_profiled) attribute(launch, warp->instruction, &before, count);
    park(warp, active, position);
    launch->counters.warp_instructions = count;
    return keeps_going;
}

/* The lanes that are stalled at any bar.warp.sync, and the members that each names. */
static Mask lanes_at_warp_barriers(const Warp *warp, Mask members[LANES]) {
    Mask lanes = 0;
    EACH_ACTIVE(lane, warp->stalled) {
        const Instruction *instruction = &warp->block->launch->code[warp->next[lane]];
        if (instruction->run != op_warp_barrier) continue;
        lanes |= LANE_BIT[lane];
        members[lane] = OPERAND(MEMBERS)[lane] & warp->alive;
    }
    return lanes;
}

/* No lane can run. That is a deadlock, unless some meet at different copies of bar.warp.sync. */
static void resolve_stall(Warp *warp) {
    Mask members[LANES], waiting = lanes_at_warp_barriers(warp, members);
    int first = __builtin_ctz(warp->stalled);
    warp->instruction = &warp->block->launch->code[warp->next[first]];
    EACH_ACTIVE(lane, waiting) {
        Mask group = members[lane];
        if (group & ~waiting) continue;
        synchronize_lanes(warp, group);
        EACH_LANE(member) warp->next[member] += group >> member & 1;
        warp->stalled &= ~group;
        warp->block->launch->counters.warp_instructions++;
        return;
    }
    report(warp, first, "deadlock", "waits for lanes among 0x%08x, which wait at another instruction",
           warp->alive & ~lanes_at(warp, warp->next[first]));
}

static void end_block_if_empty(Block *block) {
    for (uint32_t i = 0; i < block->warp_count; i++)
        if (block->warps[i].alive) return;
    block->has_exited = true;
    check_transfers_finished(block);
    check_stores_have_read(block);
    check_visits_finished(block);
    check_warpgroups_ran_alike(block);
}

/* Runs a warp until it exits, waits or gives way. */
static void run_warp(Warp *warp) {
    warp->is_blocked = false;
    for (Mask present; (present = warp->alive & ~warp->at_barrier);) {
        if (present == warp->stalled) resolve_stall(warp);
        uint32_t position = earliest(warp, present & ~warp->stalled, 0);
        Mask active = present & lanes_at(warp, position);
        warp->stalled &= ~active;
        if (!run_lanes(warp, active, position, earliest(warp, present, position + 1))) return;
    }
    if (warp->alive) {
        arrive_at_barrier(warp);
    } else {
        leave_barriers(warp->block);
        end_block_if_empty(warp->block);
    }
}

/* Nothing can run, so each try_wait times out. Time passes ever faster, so that a bounded wait ends soon. */
static void time_out(Cluster *cluster) {
    Warp *stuck = NULL;
    bool can_time_out = false;
    for (Warp *warp = cluster->warps; warp < cluster->warps + cluster->warp_count; warp++) {
        if (warp->alive != warp->at_barrier && !warp->is_blocked) return; /* It only gave way. */
        if (warp->alive && (!stuck || warp->instruction->run == op_set_registers)) stuck = warp;
        can_time_out |= warp->may_time_out = warp->is_blocked && warp->instruction->run == op_mbarrier_test;
    }
    if (stuck->instruction->run == op_set_registers && (!can_time_out || cluster->timeouts > PATIENCE))
        report(stuck, 0, "registers", "waits for more registers than the other warps have given up");
    if (!can_time_out)
        report(stuck, __builtin_ctz(stuck->alive), "deadlock",
               "waits at a barrier for threads that never arrive");
    cluster->idle_time += ++cluster->timeouts * TIMEOUT_NANOSECONDS;
}

void run_cluster(Cluster *cluster) {
    const uint64_t *count = &cluster->launch->counters.warp_instructions;
    for (bool is_alive = true; is_alive;) {
        uint64_t before = *count;
        is_alive = false;
        for (Warp *warp = cluster->warps; warp < cluster->warps + cluster->warp_count; warp++) {
            if (warp->alive) run_warp(warp);
            is_alive |= warp->alive != 0;
        }
        if (is_alive && *count == before) time_out(cluster);
    }
}

/* %globaltimer and %clock64. An instruction takes a nanosecond, shared among the warps. */
HANDLER(read_timer) {
    const Cluster *cluster = warp->cluster;
    u64 time = cluster->launch->counters.warp_instructions / cluster->warp_count + cluster->idle_time;
    EACH_ACTIVE(lane, mask) put_u64(OPERAND(0), lane, time);
}

HANDLER(trap) {
    bool is_stuck = warp->polls && warp->cluster->timeouts;
    report(warp, __builtin_ctz(mask), "trap", "the kernel trapped%s",
           is_stuck ? " after waiting for an mbarrier phase that never ends" : "");
}

HANDLER(nothing) {}
