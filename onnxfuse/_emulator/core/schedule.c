/* Decides which lanes run next: branches, reconvergence, barriers and deadlock.
 *
 * Of a warp's lanes, those earliest in the code run first. The decoder lays the code out so that this
 * brings lanes together again after every `if` and every loop. */
#include "ordering.h"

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

/* Operands: the barrier's number, how many threads it expects (0 for all), and a vote. */
static void arrive_at_barrier(Warp *warp, const Instruction *instruction, Mask mask, uint32_t after) {
    Block *block = warp->block;
    int lane = __builtin_ctz(mask);
    uint32_t number = OPERAND(0)[lane], expected = OPERAND(1)[lane];
    if (expected && expected != block->warp_count * LANES)
        report(warp, lane, "unsupported", "a barrier for part of a block is not emulated");
    if (block->arrivals && number != block->barrier_number)
        report(warp, lane, "deadlock", "waits at barrier %u while other threads wait at barrier %u", number,
               block->barrier_number);
    if (instruction->mode & BARRIER_ALIGNED && warp->at_barrier & ~lanes_at(warp, after))
        report(warp, lane, "divergence", "waits here while other lanes of its warp wait at another barrier");
    block->barrier_number = number;
    block->arrivals += __builtin_popcount(mask);
    block->votes += __builtin_popcount(mask & *OPERAND(2));
    warp->at_barrier |= mask;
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
            if (backward && count > warp->block->last_instruction)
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
            arrive_at_barrier(warp, instruction, mask, position);
            break;
        } else {
            Mask ready = lanes_with_partners(warp, instruction, mask);
            if (ready) instruction->run(warp, instruction, ready);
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

/* Returns true once every lane has exited or reached a barrier, and false to be resumed later. */
static bool run_warp(Warp *warp) {
    for (Mask present; (present = warp->alive & ~warp->at_barrier);) {
        if (present == warp->stalled) resolve_stall(warp);
        uint32_t position = earliest(warp, present & ~warp->stalled, 0);
        Mask active = present & lanes_at(warp, position);
        warp->stalled &= ~active;
        if (!run_lanes(warp, active, position, earliest(warp, present, position + 1))) return false;
    }
    return true;
}

static void release_barrier(Block *block) {
    block->last_arrivals = block->arrivals;
    block->last_votes = block->votes;
    block->arrivals = block->votes = 0;
    synchronize_block(block);
    for (uint32_t number = 0; number < block->warp_count; number++) block->warps[number].at_barrier = 0;
}

void run_block(Block *block) {
    for (;;) {
        bool settled = true;
        for (uint32_t number = 0; number < block->warp_count; number++)
            settled &= run_warp(&block->warps[number]);
        if (!settled) continue;
        if (!block->arrivals) return;
        release_barrier(block);
    }
}

HANDLER(trap) { report(warp, __builtin_ctz(mask), "trap", "the kernel trapped"); }

HANDLER(nothing) {}
