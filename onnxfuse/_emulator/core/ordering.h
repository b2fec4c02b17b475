/* The race check.
 *
 * A race is found from the synchronization that the kernel performs, not from the order in which the
 * emulator happened to run it. Each granule of memory remembers its writer and two of its readers: the
 * first that no later one is ordered after, and the last. */
#pragma once

#include "clocks.h"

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

/* A strong write passes on what was fenced before it, to any block that later reads that place. */
void release(Warp *warp, int lane, const void *place);
void acquire(Warp *warp, int lane, const void *place);

/* The complete checks, for granules that fail the quick ones below. */
void check_read(const Access *access, const Shadow *shadow, size_t granule);
void check_write(const Access *access, const Shadow *shadow, size_t granule, bool changes_value);

typedef struct {
    char text[80];
} Name;

/* Who made an access, as `warp` would put it. */
Name name_of(const Warp *warp, Stamp stamp);

/* Whether `earlier` was made by this cluster before its last barrier. Shared memory starts afresh with each
 * cluster, and global memory with each launch, so `or_absent` adds whatever is older than that. */
INLINE bool is_settled(const Cluster *cluster, Stamp earlier, bool shared, bool or_absent) {
    if (shared && or_absent) return earlier < cluster->barrier;
    return ((earlier >= cluster->start) & (earlier < cluster->barrier)) | (or_absent & (earlier == 0));
}

/* Whether `earlier` needs no remembering once the thread of `stamp` has read the same place. */
INLINE bool is_superseded(const Warp *warp, Stamp earlier, Stamp stamp, bool shared) {
    Stamp difference = (earlier ^ stamp) & ~STAMP_TIME;
    bool same_warp = (difference & ~(STAMP_THREAD - STAMP_WARP) & ~STAMP_WHOLE_WARP) == 0;
    return is_settled(warp->cluster, earlier, shared, true) | (difference == 0) |
           (same_warp & (earlier < warp->synchronized));
}

INLINE void record_read(Access access, Shadow *shadow, size_t first, size_t count) {
    const Cluster *cluster = access.warp->cluster;
    Stamp *writer = shadow->writer, *first_reader = shadow->first_reader, *last_reader = shadow->last_reader;
    bool must_be_unwritten = !access.shared && access.mode & ACCESS_NONCOHERENT;
    shadow->was_read = true;
    for (size_t granule = first; granule < first + count; granule++) {
        if (UNLIKELY(must_be_unwritten
                         ? writer[granule] != 0
                         : !is_settled(cluster, writer[granule], access.shared, !access.shared)) &&
            !(access.shared && writer[granule] == access.warp->ordered_writer)) {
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
    const Cluster *cluster = access.warp->cluster;
    for (size_t i = 0, granule = first; i < count; i++, granule++) {
        bool settled = is_settled(cluster, shadow->writer[granule], access.shared, true);
        if (access.shared || shadow->was_read)
            settled &= is_settled(cluster, shadow->first_reader[granule], access.shared, true) &&
                       is_settled(cluster, shadow->last_reader[granule], access.shared, true);
        if (UNLIKELY(!settled || !value)) {
            Access copy = access;
            size_t at = i << shift;
            bool changes = !value || memcmp(place + at, (const uint8_t *)value + at, (size_t)1 << shift);
            check_write(&copy, shadow, granule, changes);
        }
        shadow->writer[granule] = access.stamp;
    }
}
