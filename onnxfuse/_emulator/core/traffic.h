/* Counts what one warp instruction's addresses would cost the memory system. */
#pragma once

#include "state.h"

/* The distinct 32-byte sectors touched. No access is wider than a sector, or straddles two. */
uint32_t count_sectors(const uint64_t addresses[LANES], Mask mask);

/* The passes through shared memory beyond the least that accesses of `size` bytes could take. */
uint32_t count_bank_conflicts(const uint32_t addresses[LANES], Mask mask, uint32_t size);
