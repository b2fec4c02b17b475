/* Which accesses happen before which, and the race check built on that.
 *
 * A race is found from the synchronization that the kernel performs, not from the order in which the
 * emulator happened to run it. Each granule of memory remembers its writer and two of its readers: the
 * first that no later one is ordered after, and the last. */
#pragma once

#include "state.h"

/* A stamp is, from the top: the block's serial number in this launch, its clock, two flags, and the
 * thread. The clock ticks at every synchronization. Zero means never. */
#define STAMP_THREAD ((Stamp)0x3ff)
#define STAMP_WARP ((Stamp)0x3e0)
#define STAMP_WHOLE_WARP ((Stamp)0x400) /* Made by the warp as one, as ldmatrix is. */
#define STAMP_STRONG ((Stamp)0x800)
#define STAMP_BULK (STAMP_WHOLE_WARP | STAMP_STRONG) /* By a tensor copy; the thread is its mbarrier. */
#define STAMP_TICK ((Stamp)0x1000)
#define STAMP_BLOCK_SHIFT 37
#define STAMP_CLOCK (((Stamp)1 << STAMP_BLOCK_SHIFT) - STAMP_TICK)
#define STAMP_UNFINISHED STAMP_CLOCK /* The time of a copy that has not been waited for. */

/* One lane's access. The constant `shared` lets each inlined check drop the other space's cases. */
typedef struct {
    Warp *warp;
    int lane;
    Stamp stamp;
    uint32_t mode;
    bool shared;
    const char *name; /* Of the argument or variable, for findings. */
    uint64_t offset;  /* From its start. */
} Access;

void start_ordering(Block *block, uint32_t serial);
Stamp tick(Warp *warp);
void synchronize_block(Block *block);
void synchronize_lanes(Warp *warp, Mask lanes);
void fence(Warp *warp, Mask lanes);

/* A strong write passes on what was fenced before it, to any block that later reads that place. */
void release(Warp *warp, int lane, const void *place);
void acquire(Warp *warp, int lane, const void *place);

/* The complete checks, for granules that fail the quick ones below. */
void check_read(const Access *access, const Shadow *shadow, size_t granule);
void check_write(const Access *access, const Shadow *shadow, size_t granule, bool changes_value);

INLINE bool is_bulk(Stamp stamp) { return (stamp & STAMP_BULK) == STAMP_BULK; }

INLINE Stamp stamp_of(const Warp *warp, int lane, uint32_t mode) {
    return warp->block->now | (mode & ACCESS_STRONG ? STAMP_STRONG : 0) | (warp->first_thread + lane);
}

/* Whether `earlier` was made by this block before its last barrier. Shared memory starts afresh with each
 * block, and global memory with each launch, so `or_absent` adds whatever is older than that. */
INLINE bool is_settled(const Block *block, Stamp earlier, bool shared, bool or_absent) {
    if (shared && or_absent) return earlier < block->barrier;
    return ((earlier >= block->start) & (earlier < block->barrier)) | (or_absent & (earlier == 0));
}

/* Whether `earlier` needs no remembering once the thread of `stamp` has read the same place. */
INLINE bool is_superseded(const Warp *warp, Stamp earlier, Stamp stamp, bool shared) {
    Stamp difference = (earlier ^ stamp) & ~STAMP_CLOCK;
    bool same_warp = (difference & ~(STAMP_THREAD - STAMP_WARP) & ~STAMP_WHOLE_WARP) == 0;
    return is_settled(warp->block, earlier, shared, true) | (difference == 0) |
           (same_warp & (earlier < warp->synchronized));
}

INLINE void record_read(Access access, Shadow *shadow, size_t first, size_t count) {
    const Block *block = access.warp->block;
    Stamp *writer = shadow->writer, *first_reader = shadow->first_reader, *last_reader = shadow->last_reader;
    bool must_be_unwritten = !access.shared && access.mode & ACCESS_NONCOHERENT;
    shadow->was_read = true;
    for (size_t granule = first; granule < first + count; granule++) {
        if (UNLIKELY(must_be_unwritten
                         ? writer[granule] != 0
                         : !is_settled(block, writer[granule], access.shared, !access.shared))) {
            Access copy = access; /* So that the quick path keeps `access` in registers. */
            check_read(&copy, shadow, granule);
        }
        bool replaces = is_superseded(access.warp, first_reader[granule], access.stamp, access.shared);
        (replaces ? first_reader : last_reader)[granule] = access.stamp;
    }
}

/* `place` still holds the old bytes. `value` has the new ones, or is null for an atomic. */
INLINE void record_write(Access access, Shadow *shadow, size_t first, size_t count, uint32_t shift,
                         const uint8_t *place, const void *value) {
    const Block *block = access.warp->block;
    for (size_t i = 0, granule = first; i < count; i++, granule++) {
        bool settled = is_settled(block, shadow->writer[granule], access.shared, true);
        if (access.shared || shadow->was_read)
            settled &= is_settled(block, shadow->first_reader[granule], access.shared, true) &&
                       is_settled(block, shadow->last_reader[granule], access.shared, true);
        if (UNLIKELY(!settled || !value)) {
            Access copy = access;
            size_t at = i << shift;
            bool changes = !value || memcmp(place + at, (const uint8_t *)value + at, (size_t)1 << shift);
            check_write(&copy, shadow, granule, changes);
        }
        shadow->writer[granule] = access.stamp;
    }
}
