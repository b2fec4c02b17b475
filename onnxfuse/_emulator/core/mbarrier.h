/* What asynchronous copies need of mbarriers. */
#pragma once

#include "address.h"

/* The mbarrier at a shared::cta address of `owner`. */
Mbarrier *mbarrier_at(Warp *warp, int lane, Block *owner, u32 address);

/* Shared memory that counts as written once a thread has seen the mbarrier's current phase complete. */
void add_transfer(Mbarrier *mbarrier, u32 address, u32 size);

/* Takes `arrivals` from the pending count, and adds `bytes` to the transaction count. */
void signal_mbarrier(Warp *warp, Mask lanes, Mbarrier *mbarrier, u32 arrivals, s64 bytes);

/* The lanes of `mask` that have the same operand as its first. */
INLINE Mask alike(const u32 *plane, Mask mask) {
    Mask same = 0;
    EACH_LANE(lane) same |= LANE_BIT[lane] & -(Mask)(plane[lane] == plane[__builtin_ctz(mask)]);
    return same & mask;
}
