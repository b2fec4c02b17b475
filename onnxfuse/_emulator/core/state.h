/* The state of the block being run and of its warps, and access to their registers. */
#pragma once

#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#include "interface.h"

#define INLINE static inline __attribute__((always_inline))
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define ALL_LANES 0xffffffffu
#define EACH_LANE(lane) for (int lane = 0; lane < LANES; lane++)
#define EACH_ACTIVE(lane, mask) \
    for (Mask rest_ = (mask), lane; rest_ && (lane = __builtin_ctz(rest_), true); rest_ &= rest_ - 1)
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

/* The decoder finds handlers by these names. */
#define HANDLER(name) void op_##name(Warp *warp, const Instruction *instruction, Mask mask)

enum { MOST_POLLS = 1 << 16, MOST_MBARRIERS = 64 };

typedef struct Block Block;
typedef struct Release Release;

/* A growing array that lives until the launch ends. */
typedef struct {
    void *items;
    size_t count, capacity;
} List;

/* A phase ends when no arrivals are pending and all the bytes that were announced have come. */
typedef struct {
    uint32_t expected, pending, phase;
    int64_t bytes;
} Mbarrier;

struct Warp {
    uint32_t *registers;
    Block *block;
    const Instruction *instruction; /* The one being run, for findings. */
    uint32_t first_thread;
    uint8_t *local;

    /* Every lane has its own place in the code, so a warp can stop anywhere and resume. */
    uint32_t next[LANES];
    Mask alive, at_barrier, stalled;

    /* A run of strong reads that kept seeing the same thing. */
    uint64_t polled, polls;

    /* Lane i is ordered after what lane j did before max(synchronized, synchronized_with[i][j]). */
    Stamp synchronized, synchronized_with[LANES][LANES];
    /* Each lane's latest fence covers its own, its warp's and its block's accesses before these. */
    Stamp fenced_lane[LANES], fenced_warp[LANES], fenced_block[LANES];

    List copies; /* Unfinished cp.async instructions. */
    uint32_t committed_groups[LANES];

    List readings; /* What unfinished wgmma instructions read. */
    uint32_t committed_products;
    bool has_fenced_products;
    /* The latest proxy fence, the block's last barrier at that time, and the fence before its last barrier. */
    Stamp proxy_fence, barrier_at_proxy_fence, proxy_fence_at_barrier;
    Stamp observed[MOST_MBARRIERS]; /* When it last saw each mbarrier complete a phase. */
};

struct Block {
    Launch *launch;
    Warp *warps;
    uint32_t warp_count, index;
    uint64_t last_instruction; /* The count at which this block is taken never to end. */

    uint8_t *shared;
    Shadow shared_shadow;

    uint32_t barrier_number, arrivals, votes;
    uint32_t last_arrivals, last_votes;

    Stamp start, barrier, now;
    Stamp last_fence;
    const Stamp *fenced_before_barrier; /* For each thread; null if there was no such fence. */
    List acquisitions;
    Release **releases; /* Of every block so far, by serial number; null until there is one. */

    Mbarrier mbarriers[MOST_MBARRIERS];
    uint32_t mbarrier_count;
    List transfers; /* Tensor copies that nobody has waited for. */

    void *allocations;
    jmp_buf stop;
};

/* Ends the launch with a finding against one lane of the instruction being run. */
_Noreturn void report(Warp *warp, int lane, const char *kind, const char *format, ...)
    __attribute__((format(printf, 4, 5), cold));

/* Zeroed memory that is freed when the launch ends. */
void *allocate(Block *block, size_t bytes);
void *append(Block *block, List *list, size_t item_bytes);

void run_block(Block *block);
void check_transfers_finished(Block *block);
HANDLER(warp_barrier);

/* A table, because compilers vectorize a load more readily than a shift by the loop counter. */
#define FOUR_BITS(first) 1u << (first), 2u << (first), 4u << (first), 8u << (first)
static const Mask LANE_BIT[LANES] = {FOUR_BITS(0),  FOUR_BITS(4),  FOUR_BITS(8),  FOUR_BITS(12),
                                     FOUR_BITS(16), FOUR_BITS(20), FOUR_BITS(24), FOUR_BITS(28)};

#define OPERAND(index) (warp->registers + instruction->operands[index])

void blend(uint32_t *restrict plane, const uint32_t *restrict result, Mask mask);

INLINE void commit(uint32_t *plane, const uint32_t *result, Mask mask) {
    if (mask == ALL_LANES) {
        EACH_LANE(lane) plane[lane] = result[lane];
    } else {
        blend(plane, result, mask);
    }
}

INLINE void commit_predicate(Mask *predicate, Mask result, Mask mask) {
    *predicate = (*predicate & ~mask) | (result & mask);
}

INLINE void fill_plane(uint32_t *plane, uint32_t word) {
    EACH_LANE(lane) plane[lane] = word;
}
