/* mbarriers.
 *
 * A wait names only the parity of a phase, and an arrival names no phase at all. So beside the phases that
 * they happen to meet here, each is checked to meet the same one in any order that the kernel allows. */
#include "mbarrier.h"

#define MBARRIER_MARK 0x6d62617200000000ull /* What a live mbarrier holds, beside its number. */
enum { MOST_COUNT = (1 << 20) - 1 };

typedef struct {
    u32 position, size, phase;
} Transfer;

static Stamp signal_of(const Mbarrier *mbarrier) {
    return stamp_of_signal(mbarrier->owner, 1 + NAMED_BARRIERS + (mbarrier - mbarrier->owner->mbarriers));
}

Mbarrier *mbarrier_at(Warp *warp, int lane, Block *owner, u32 address) {
    u64 held;
    memcpy(&held, reach_shared_of(owner, warp, lane, (Request){READ, 0, 8, 8, 0}, address, NULL),
           sizeof held);
    if ((held ^ MBARRIER_MARK) >= owner->mbarrier_count)
        report(warp, lane, "uninitialized", "uses shared memory that holds no mbarrier as one");
    Mbarrier *mbarrier = &owner->mbarriers[held ^ MBARRIER_MARK];
    if (owner != warp->block && owner->launch->checks && !mbarrier->is_published)
        report(warp, lane, "shared-race",
               "uses another block's mbarrier with no fence.mbarrier_init before it");
    return mbarrier;
}

static void put_mbarrier(Warp *warp, int lane, u32 address, u64 held) {
    memcpy(reach_shared(warp, lane, (Request){WRITE, 0, 8, 8, 0}, address, &held), &held, sizeof held);
}

#define MBARRIER_ADDRESS(lane) (OPERAND(0)[lane] + (u32)instruction->immediate)

/* Operands: the address, and the arrivals that complete a phase. */
HANDLER(mbarrier_init) {
    Block *block = warp->block;
    EACH_ACTIVE(lane, mask) {
        u32 count = OPERAND(1)[lane], address = MBARRIER_ADDRESS(lane), number = 0;
        while (number < block->mbarrier_count && block->mbarriers[number].address != address) number++;
        if (number == MOST_MBARRIERS)
            report(warp, lane, "unsupported", "at most %d mbarriers are emulated", MOST_MBARRIERS);
        if (count == 0 || count > MOST_COUNT) report(warp, lane, "arguments", "expects %u arrivals", count);
        put_mbarrier(warp, lane, address, MBARRIER_MARK | number);
        block->mbarrier_count = MAX(block->mbarrier_count, number + 1);
        Mbarrier *mbarrier = &block->mbarriers[number];
        if (mbarrier->transfers.count)
            report(warp, lane, "unfinished-copy",
                   "initializes an mbarrier before anyone has waited for its copy");
        *mbarrier = (Mbarrier){.owner = block,
                               .address = address,
                               .expected = count,
                               .pending = count,
                               .arriving = mbarrier->arriving,
                               .arrived = mbarrier->arrived,
                               .transfers = mbarrier->transfers};
    }
}

HANDLER(mbarrier_inval) {
    EACH_ACTIVE(lane, mask) {
        mbarrier_at(warp, lane, warp->block, MBARRIER_ADDRESS(lane));
        put_mbarrier(warp, lane, MBARRIER_ADDRESS(lane), 0);
    }
}

HANDLER(publish_mbarriers) {
    for (u32 i = 0; i < warp->block->mbarrier_count; i++) warp->block->mbarriers[i].is_published = true;
}

void add_transfer(Mbarrier *mbarrier, u32 address, u32 size) {
    if (!mbarrier->owner->launch->checks) return;
    Transfer *transfer = append(mbarrier->owner->cluster, &mbarrier->transfers, sizeof *transfer);
    *transfer = (Transfer){shared_position(address), size, mbarrier->phase};
}

/* A warp that was late would find the parity flipped back, and wait for a later phase. */
static void check_no_waiter_lags(Warp *warp, int lane, const Mbarrier *mbarrier) {
    for (u32 i = 0; i < mbarrier->owner->warp_count; i++)
        if (mbarrier->waits[i] && !covers(warp->cluster, mbarrier->arriving, SEEN, mbarrier->waits[i]))
            report(warp, lane, "barrier-phase",
                   "completes phase %u of an mbarrier, which may happen before warp %u's wait for parity %u",
                   mbarrier->phase, i, ~mbarrier->phase & 1);
}

void signal_mbarrier(Warp *warp, Mask lanes, Mbarrier *mbarrier, u32 arrivals, s64 bytes) {
    int lane = __builtin_ctz(lanes);
    bool checks = warp->block->launch->checks;
    if (checks && !is_ordered(warp, lanes, mbarrier->completed[0]))
        report(warp, lane, "barrier-phase",
               "counts toward phase %u of an mbarrier, but is not ordered after a wait for phase %u",
               mbarrier->phase, mbarrier->phase - 1);
    if (arrivals > mbarrier->pending)
        report(warp, lane, "barrier-phase", "makes %u arrivals at an mbarrier whose phase lacks only %u",
               arrivals, mbarrier->pending);
    mbarrier->pending -= arrivals;
    mbarrier->bytes += bytes;
    if (mbarrier->bytes > MOST_COUNT || mbarrier->bytes < -MOST_COUNT)
        report(warp, lane, "arguments", "an mbarrier cannot count %lld bytes", (long long)mbarrier->bytes);
    if (arrivals || bytes < 0) pass_on(warp, lanes, &mbarrier->arriving);
    if (mbarrier->pending || mbarrier->bytes) return;
    if (checks) check_no_waiter_lags(warp, lane, mbarrier);
    join(warp->cluster, &mbarrier->arrived, mbarrier->arriving);
    mbarrier->completed[1] = mbarrier->completed[0];
    mbarrier->completed[0] = signal_of(mbarrier) | STAMP_UNFINISHED;
    mbarrier->phase++;
    mbarrier->pending = mbarrier->expected;
    warp->cluster->timeouts = 0;
}

/* Operands: the address, more bytes to expect, the arrivals, and the result, which names the phase. */
HANDLER(mbarrier_arrive) {
    for (Mask lanes; mask; mask &= ~lanes) {
        lanes = alike(OPERAND(0), mask);
        Mbarrier *mbarrier = NULL;
        u32 arrivals = 0;
        s64 bytes = 0;
        EACH_ACTIVE(lane, lanes) {
            u32 address = MBARRIER_ADDRESS(lane);
            bool may_be_remote = (instruction->mode & SPACE_BITS) == SPACE_CLUSTER;
            Block *owner = may_be_remote ? visit_owner(warp, lane, &address) : warp->block;
            mbarrier = mbarrier_at(warp, lane, owner, address);
            bytes += OPERAND(1)[lane];
            arrivals += OPERAND(2)[lane];
            put_u64(OPERAND(3), lane, mbarrier->phase);
        }
        signal_mbarrier(warp, lanes, mbarrier, arrivals, bytes);
    }
}

/* A phase and its copies count as complete from the first time that a thread sees so. */
static void finish_phase(Mbarrier *mbarrier) {
    Block *block = mbarrier->owner;
    u32 shift = block->launch->shared_granule_shift;
    Stamp stamp = mbarrier->completed[0] = signal_of(mbarrier);
    Transfer *transfers = mbarrier->transfers.items;
    size_t kept = 0;
    for (size_t i = 0; i < mbarrier->transfers.count; i++) {
        Transfer one = transfers[i];
        if (one.phase == mbarrier->phase) {
            transfers[kept++] = one;
            continue;
        }
        Stamp *writers = block->shared_shadow.writer + (one.position >> shift);
        for (u32 j = 0; j < one.size >> shift; j++) writers[j] = stamp;
    }
    mbarrier->transfers.count = kept;
}

static void observe(Warp *warp, Mask lanes, Mbarrier *mbarrier) {
    if (!is_ordered(warp, lanes, mbarrier->completed[1]))
        report(warp, __builtin_ctz(lanes), "barrier-phase",
               "waits for phase %u of an mbarrier, but may come before phase %u has ended, and pass at once",
               mbarrier->phase - 1, mbarrier->phase - 2);
    mbarrier->waits[warp->first_thread / LANES] = stamp_of_warp(warp);
    if (mbarrier->phase == 0) return;
    if (is_unfinished(mbarrier->completed[0])) finish_phase(mbarrier);
    learn(warp, lanes, mbarrier->arrived);
    learn_signal(warp, lanes, mbarrier->completed[0]);
}

/* Operands: the address, the result, and the parity of the phase to wait for. A try_wait blocks, and times
 * out only when nothing else can run. */
HANDLER(mbarrier_test) {
    Mbarrier *mbarriers[LANES];
    Mask complete = 0;
    EACH_ACTIVE(lane, mask) {
        mbarriers[lane] = mbarrier_at(warp, lane, warp->block, MBARRIER_ADDRESS(lane));
        if ((mbarriers[lane]->phase ^ OPERAND(2)[lane]) & 1) complete |= LANE_BIT[lane];
    }
    if (complete == mask) {
        warp->polls = 0;
    } else if (instruction->flow == FLOW_WAIT && !warp->may_time_out) {
        warp->is_blocked = true;
        return;
    } else {
        warp->polls++;
        if ((instruction->flow == FLOW_WAIT ? warp->cluster->timeouts : warp->polls) > MOST_POLLS)
            report(warp, __builtin_ctz(mask & ~complete), "deadlock",
                   "waits for an mbarrier phase that never ends");
    }
    warp->may_time_out = false;
    for (Mask rest = warp->block->launch->checks ? complete : 0, lanes; rest; rest &= ~lanes) {
        lanes = alike(OPERAND(0), rest);
        observe(warp, lanes, mbarriers[__builtin_ctz(lanes)]);
    }
    commit_predicate(OPERAND(1), complete, mask);
}

void check_transfers_finished(Block *block) {
    for (u32 i = 0; i < block->mbarrier_count; i++)
        if (block->mbarriers[i].transfers.count)
            report(block->warps, 0, "unfinished-copy",
                   "the block ends before anyone has waited for a copy to it");
}
