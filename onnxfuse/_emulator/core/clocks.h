/* Which events of a cluster happen before which: stamps, and vector clocks over them.
 *
 * Most kernels need no vector clock. A barrier for all the threads settles everything before it, which one
 * time records, and so does __syncwarp within a warp. Clocks carry the rest, and are made on first use. */
#pragma once

#include "state.h"

/* A stamp is, from the top: the cluster's serial number in this launch, its time, two flags, and the thread's
 * number in the cluster. The time ticks at every synchronization. Zero means never. */
#define STAMP_THREAD ((Stamp)0x1fff)
#define STAMP_WARP ((Stamp)0x1fe0)
#define STAMP_WHOLE_WARP ((Stamp)0x2000) /* Made by the warp as one, as ldmatrix is. */
#define STAMP_STRONG ((Stamp)0x4000)
#define STAMP_SIGNAL (STAMP_WHOLE_WARP | STAMP_STRONG) /* No thread's: the thread field is a signal. */
#define STAMP_TICK ((Stamp)0x8000)
#define STAMP_SERIAL_SHIFT 40
#define STAMP_TIME (((Stamp)1 << STAMP_SERIAL_SHIFT) - STAMP_TICK)
#define STAMP_UNFINISHED STAMP_TIME /* The time of a copy that has not been waited for. */

/* A signal is an event that a thread learns of by waiting: the end of the previous grid, or of a phase. */
enum { SIGNAL_GRID = 0, SIGNALS_PER_BLOCK = 1 + NAMED_BARRIERS + MOST_MBARRIERS };

Stamp tick(Warp *warp);

/* Adds to `*clock` all that happens before `lanes` go on. */
void pass_on(Warp *warp, Mask lanes, Clock *clock);
/* The same, in a clock of its own, which lasts until the next call. */
Clock gathered(Warp *warp, Mask lanes);
/* Orders `lanes` after all that `clock` covers. */
void learn(Warp *warp, Mask lanes, Clock clock);
/* Orders `lanes` after every event of the same signal so far. */
void learn_signal(Warp *warp, Mask lanes, Stamp signal);
void join(Cluster *cluster, Clock *clock, Clock other);

void synchronize_all(Cluster *cluster);
void synchronize_lanes(Warp *warp, Mask lanes);
void fence(Warp *warp, Mask lanes, Section section);

/* Whether `earlier`, a stamp of this cluster, happens before what each of `lanes` does next. */
bool is_ordered(const Warp *warp, Mask lanes, Stamp earlier);
/* The same, with a fence.proxy.async on the way. */
bool is_proxy_fenced(const Warp *warp, Mask lanes, Stamp earlier);

INLINE bool is_signal(Stamp stamp) { return (stamp & STAMP_SIGNAL) == STAMP_SIGNAL; }

INLINE bool is_unfinished(Stamp stamp) { return (stamp & STAMP_TIME) == STAMP_UNFINISHED; }

INLINE const Warp *warp_of(const Cluster *cluster, Stamp stamp) {
    return &cluster->warps[(stamp & STAMP_THREAD) / LANES];
}

INLINE Stamp stamp_of(const Warp *warp, int lane, uint32_t mode) {
    return warp->cluster->now | (mode & ACCESS_STRONG ? STAMP_STRONG : 0) | (warp->first_in_cluster + lane);
}

INLINE Stamp stamp_of_warp(const Warp *warp) { return stamp_of(warp, 0, 0) | STAMP_WHOLE_WARP; }

INLINE Stamp stamp_of_signal(const Block *block, uint32_t signal) {
    return block->cluster->now | STAMP_SIGNAL | (block->rank * SIGNALS_PER_BLOCK + signal);
}

/* A section has one time for everyone, then one for each thread, for each warp and for each signal. */
INLINE size_t entry_of(const Cluster *cluster, Stamp stamp) {
    size_t thread = stamp & STAMP_THREAD, warps = cluster->warp_count;
    if (is_signal(stamp)) return 1 + warps * (LANES + 1) + thread;
    return 1 + (stamp & STAMP_WHOLE_WARP ? warps * LANES + thread / LANES : thread);
}

INLINE size_t section_length(const Cluster *cluster) {
    return 1 + cluster->warp_count * (LANES + 1) + cluster->size * SIGNALS_PER_BLOCK;
}

INLINE bool covers(const Cluster *cluster, Clock clock, Section section, Stamp earlier) {
    if (!clock) return false;
    const Stamp *times = clock + section * section_length(cluster);
    return earlier < times[0] || earlier < times[entry_of(cluster, earlier)];
}
