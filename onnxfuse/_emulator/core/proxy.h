/* Tensor cores and TMA reach shared memory through the asynchronous proxy. A barrier alone does not order
 * them after a thread's access: that also takes fence.proxy.async. */
#pragma once

#include "address.h"

/* Flags that tell the proxy's reads from a thread's: those of a wgmma, and of a bulk store. */
#define STAMP_OF_PRODUCT (STAMP_WHOLE_WARP | 1)
#define STAMP_OF_STORE STAMP_STRONG

/* Both leave an access that is not ordered at all for the race check to report. */
void check_writers_are_fenced(Warp *warp, Mask lanes, const Block *owner, u32 address, u32 size);
void check_readers_are_fenced(Warp *warp, Mask lanes, const Block *owner, u32 address, u32 size);

bool is_written_since(const Block *block, u32 address, u32 size, Stamp time);
