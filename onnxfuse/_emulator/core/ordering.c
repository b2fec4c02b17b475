/* Barriers, fences and atomics as a happens-before relation; see ordering.h. */
#include "ordering.h"

#include <stdio.h>

/* What a block had fenced when one of its threads made a strong write to `place`. */
struct Release {
    const void *place;
    Stamp whole_block;
    const Stamp *threads; /* May be null. */
    uint32_t first_thread;
    Stamp lanes[LANES]; /* Of the writer's own warp. */
    Release *next;
};

typedef struct {
    const void *place;
    Stamp stamp;
} Acquisition;

static uint32_t serial_of(Stamp stamp) { return stamp >> STAMP_BLOCK_SHIFT; }

static bool is_unfinished(Stamp stamp) { return (stamp & STAMP_CLOCK) == STAMP_UNFINISHED; }

void start_ordering(Block *block, uint32_t serial) {
    /* The stamps that earlier blocks left in the warps are all lower, so they need no clearing. */
    block->start = block->barrier = block->now = (Stamp)serial << STAMP_BLOCK_SHIFT;
    block->fenced_before_barrier = NULL;
    block->acquisitions.count = 0;
}

Stamp tick(Warp *warp) {
    Stamp now = warp->block->now += STAMP_TICK;
    if (is_unfinished(now))
        report(warp, 0, "deadlock", "is still looping after %lld synchronizations",
               (long long)(STAMP_CLOCK / STAMP_TICK));
    return now;
}

/* A barrier makes every thread's fences count for all. Releases keep the old array, so this is a new one. */
static void gather_fences(Block *block) {
    Stamp *fenced = allocate(block, block->warp_count * LANES * sizeof *fenced), whole_block = 0;
    for (uint32_t number = 0; number < block->warp_count; number++)
        EACH_LANE(lane) whole_block = MAX(whole_block, block->warps[number].fenced_block[lane]);
    for (uint32_t number = 0; number < block->warp_count; number++) {
        const Warp *warp = &block->warps[number];
        Stamp whole_warp = whole_block;
        EACH_LANE(lane) whole_warp = MAX(whole_warp, warp->fenced_warp[lane]);
        EACH_LANE(lane) fenced[warp->first_thread + lane] = MAX(whole_warp, warp->fenced_lane[lane]);
    }
    block->fenced_before_barrier = fenced;
}

void synchronize_block(Block *block) {
    if (block->last_fence > block->barrier) gather_fences(block);
    block->barrier = tick(&block->warps[0]);
    for (uint32_t number = 0; number < block->warp_count; number++)
        block->warps[number].proxy_fence_at_barrier = block->warps[number].proxy_fence;
}

void synchronize_lanes(Warp *warp, Mask lanes) {
    Stamp now = tick(warp), joined[LANES] = {0};
    if (lanes == warp->alive) {
        warp->synchronized = now;
        return;
    }
    EACH_ACTIVE(member, lanes) {
        EACH_LANE(lane) joined[lane] = MAX(joined[lane], warp->synchronized_with[member][lane]);
        joined[member] = now;
    }
    EACH_ACTIVE(member, lanes) memcpy(warp->synchronized_with[member], joined, sizeof joined);
}

void fence(Warp *warp, Mask lanes) {
    Block *block = warp->block;
    if (!block->launch->checks) return;
    block->last_fence = tick(warp);
    EACH_ACTIVE(lane, lanes) {
        warp->fenced_lane[lane] = block->now;
        warp->fenced_warp[lane] = warp->synchronized;
        warp->fenced_block[lane] = block->barrier;
    }
}

/* Only across blocks does a fence order anything that is checked: within one, that takes a barrier. */
HANDLER(fence) { fence(warp, mask); }

/* Whether `earlier`, a stamp of this block, happens before the access stamped `stamp`. */
static bool is_ordered_in_block(const Warp *warp, Stamp earlier, Stamp stamp) {
    if (earlier < warp->block->barrier) return true;
    if (is_bulk(earlier)) return earlier < warp->observed[earlier & STAMP_THREAD];
    if ((earlier ^ stamp) & STAMP_WARP) return false;
    if (earlier < warp->synchronized) return true;
    if ((earlier | stamp) & STAMP_WHOLE_WARP) return false;
    int lane = stamp % LANES, other = earlier % LANES;
    return lane == other || earlier < warp->synchronized_with[lane][other];
}

void release(Warp *warp, int lane, const void *place) {
    Block *block = warp->block;
    if (block->last_fence <= block->start) return;
    if (!block->releases)
        block->releases = allocate(block, (block->launch->block_count + 1) * sizeof(void *));
    Release *release = allocate(block, sizeof *release), **list = &block->releases[serial_of(block->now)];
    release->place = place;
    release->threads = block->fenced_before_barrier;
    release->first_thread = warp->first_thread;
    Stamp whole_warp = 0;
    EACH_LANE(other) {
        Stamp its_fence = warp->fenced_lane[other] | (warp->first_thread + other);
        if (!is_ordered_in_block(warp, its_fence, stamp_of(warp, lane, 0))) continue;
        release->lanes[other] = warp->fenced_lane[other];
        whole_warp = MAX(whole_warp, warp->fenced_warp[other]);
        release->whole_block = MAX(release->whole_block, warp->fenced_block[other]);
    }
    EACH_LANE(other) release->lanes[other] = MAX(release->lanes[other], whole_warp);
    release->next = *list;
    *list = release;
}

void acquire(Warp *warp, int lane, const void *place) {
    Block *block = warp->block;
    if (!block->releases) return;
    Acquisition *acquisition = append(block, &block->acquisitions, sizeof *acquisition);
    *acquisition = (Acquisition){place, stamp_of(warp, lane, 0)};
}

static bool covers(const Release *release, Stamp earlier) {
    uint32_t thread = earlier & STAMP_THREAD, lane = thread - release->first_thread;
    return earlier < release->whole_block || (release->threads && earlier < release->threads[thread]) ||
           (lane < LANES && earlier < release->lanes[lane]);
}

/* Blocks run one at a time, so a strong read here has seen every strong write that others made there. */
static bool is_ordered_across_blocks(const Warp *warp, Stamp earlier, Stamp stamp) {
    const Block *block = warp->block;
    const Acquisition *acquisitions = block->acquisitions.items;
    if (!block->releases) return false;
    for (const Release *release = block->releases[serial_of(earlier)]; release; release = release->next) {
        if (!covers(release, earlier)) continue;
        for (size_t i = 0; i < block->acquisitions.count; i++)
            if (acquisitions[i].place == release->place &&
                is_ordered_in_block(warp, acquisitions[i].stamp, stamp))
                return true;
    }
    return false;
}

static bool is_absent(const Access *access, Stamp earlier) {
    return access->shared ? earlier < access->warp->block->start : earlier == 0;
}

static bool conflicts(const Access *access, Stamp earlier) {
    if (is_absent(access, earlier)) return false;
    bool both_strong = earlier & access->stamp & STAMP_STRONG && !is_bulk(earlier);
    if (earlier >= access->warp->block->start)
        return !both_strong && !is_ordered_in_block(access->warp, earlier, access->stamp);
    if (both_strong && !(access->mode & ACCESS_BLOCK_SCOPE)) return false;
    return !is_ordered_across_blocks(access->warp, earlier, access->stamp);
}

static _Noreturn void report_race(const Access *access, const char *does, Stamp earlier, const char *did) {
    const Block *block = access->warp->block;
    const uint32_t *grid = block->launch->grid;
    uint32_t thread = earlier & STAMP_THREAD;
    char who[80];
    int length = earlier & STAMP_WHOLE_WARP ? snprintf(who, sizeof who, "warp %u", thread / LANES)
                                            : snprintf(who, sizeof who, "thread %u", thread);
    const char *missing = (earlier ^ access->stamp) & STAMP_WARP ? "barrier" : "__syncwarp or barrier";
    if (is_bulk(earlier)) {
        snprintf(who, sizeof who, "a tensor copy");
        missing = "wait for its mbarrier";
    } else if (earlier < block->start) {
        uint32_t index = block->launch->block_order[serial_of(earlier) - 1];
        snprintf(who + length, sizeof who - length, " of block (%u, %u, %u)", index % grid[0],
                 index / grid[0] % grid[1], index / grid[0] / grid[1]);
        missing = "fence and atomic";
    }
    report(access->warp, access->lane, access->shared ? "shared-race" : "global-race",
           "%s byte %llu of %s, which %s %s, with no %s between them", does,
           (unsigned long long)access->offset, access->name, who, did, missing);
}

static void check_is_defined(const Access *access, Stamp writer) {
    if (access->shared && is_absent(access, writer))
        report(access->warp, access->lane, "uninitialized",
               "reads byte %llu of %s, which nothing has written yet", (unsigned long long)access->offset,
               access->name);
}

static void check_is_finished(const Access *access, const char *does, Stamp writer) {
    if (!is_absent(access, writer) && is_unfinished(writer))
        report(access->warp, access->lane, "unfinished-copy",
               "%s byte %llu of %s before the copy there, of thread %u, has been waited for", does,
               (unsigned long long)access->offset, access->name, (uint32_t)(writer & STAMP_THREAD));
}

void check_read(const Access *access, const Shadow *shadow, size_t granule) {
    Stamp writer = shadow->writer[granule];
    check_is_defined(access, writer);
    check_is_finished(access, "reads", writer);
    if (conflicts(access, writer)) report_race(access, "reads", writer, "wrote");
    if (access->mode & ACCESS_NONCOHERENT && writer)
        report(access->warp, access->lane, "global-race",
               "reads byte %llu of %s through the read-only cache, though this launch wrote it",
               (unsigned long long)access->offset, access->name);
}

void check_write(const Access *access, const Shadow *shadow, size_t granule, bool changes_value) {
    Stamp writer = shadow->writer[granule];
    /* Threads may store one value to one place in any order, as compilers have them do for broadcasts. */
    if (changes_value || !(access->mode & ACCESS_ASYNCHRONOUS)) check_is_finished(access, "writes", writer);
    if (changes_value && conflicts(access, writer)) report_race(access, "writes", writer, "also wrote");
    if (!shadow->was_read) return;
    Stamp *readers[] = {&shadow->first_reader[granule], &shadow->last_reader[granule]};
    for (int i = 0; i < 2; i++) {
        if (conflicts(access, *readers[i])) report_race(access, "writes", *readers[i], "read");
        /* Whatever is ordered after a plain write is ordered after these reads too. */
        if (!(access->stamp & STAMP_STRONG)) *readers[i] = 0;
    }
}
