/* The state of the cluster being run, of its blocks and of their warps, and access to their registers. */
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

enum { MOST_POLLS = 1 << 16, MOST_MBARRIERS = 64, NAMED_BARRIERS = 16, MOST_WARPS = 32, GROUP_WARPS = 4 };

typedef struct Block Block;
typedef struct Cluster Cluster;
typedef struct Release Release;

/* A growing array that lives until the launch ends. */
typedef struct {
    void *items;
    size_t count, capacity;
} List;

/* A vector clock: see clocks.h. Null covers nothing. Its sections cover what happens before its holder, and
 * what does so with a device-wide fence, or a proxy fence, on the way. */
typedef Stamp *Clock;
typedef enum { SEEN, FENCED, PROXY_FENCED, SECTIONS } Section;

/* A phase ends when no arrivals are pending and all the bytes that were announced have come. */
typedef struct {
    Block *owner;
    uint32_t address, expected, pending, phase;
    int64_t bytes;
    bool is_published;       /* To the other blocks of the cluster. */
    Clock arriving, arrived; /* Of all the arrivals so far, and of those in completed phases. */
    Stamp completed[2];      /* The latest phase, and the one before. */
    Stamp waits[MOST_WARPS]; /* Each warp's latest successful one. */
    List transfers;          /* Copies that nobody has waited for. */
} Mbarrier;

typedef struct {
    uint32_t expected, arrived, voters, votes; /* In threads. */
    Mask waiting;                              /* One bit a warp. */
    Clock clock;
    Stamp completed;
} NamedBarrier;

/* An access to another block's shared memory. */
typedef struct {
    Stamp stamp;
    const Instruction *instruction;
} Visit;

struct Warp {
    uint32_t *registers;
    Block *block;
    Cluster *cluster;
    const Instruction *instruction; /* The one being run, for findings. */
    uint32_t first_thread, first_in_cluster;
    uint8_t *local;

    /* Every lane has its own place in the code, so a warp can stop anywhere and resume. */
    uint32_t next[LANES];
    Mask alive, at_barrier, stalled;
    bool is_blocked, may_time_out;
    bool is_early; /* Some lane may not yet be ordered after the previous grid. */

    const Instruction *barrier_instruction;
    uint32_t barrier_number, barrier_voters, barrier_votes;
    Mask in_cluster_barrier, past_cluster_barrier; /* Lanes that have arrived, and have yet to wait. */

    /* A run of strong reads that kept seeing the same thing. */
    uint64_t polled, polls;

    /* Lane i is ordered after what lane j did before max(synchronized, synchronized_with[i][j]). */
    Stamp synchronized, synchronized_with[LANES][LANES];
    Clock clock, lane_clocks[LANES]; /* The latter add to the former, for the lanes in `lanes_ahead`. */
    Mask lanes_ahead;
    Stamp last_fence, fences[SECTIONS][LANES];
    Stamp ordered_writer; /* One that `clock` covers, so that a tile is not looked up for each granule. */

    List copies; /* Unfinished cp.async instructions. */
    uint32_t committed_groups[LANES];

    List stores; /* Unfinished bulk stores. */
    uint32_t committed_stores[LANES];

    List readings;          /* What unfinished wgmma instructions read. */
    List register_products; /* When each wgmma with A in registers was issued. */
    uint32_t products, committed_products;
    bool has_fenced_products;

    uint32_t register_count, register_changes;
    Stamp register_change;
};

struct Block {
    Launch *launch;
    Cluster *cluster;
    Warp *warps;
    uint32_t warp_count, index, rank;
    bool has_exited;

    uint8_t *shared;
    Shadow shared_shadow;
    Visit *visits; /* The latest by each thread of the cluster. */

    NamedBarrier barriers[NAMED_BARRIERS];
    Mbarrier mbarriers[MOST_MBARRIERS];
    uint32_t mbarrier_count;
    int32_t spare_registers; /* For each lane of one warp. */
};

/* The blocks that run together. Without clusters, each block is one. */
struct Cluster {
    Launch *launch;
    Block *blocks;
    Warp *warps;
    uint32_t size, warp_count;
    uint64_t last_instruction; /* The count at which this cluster is taken never to end. */
    uint64_t timeouts;         /* Of try_wait, since a barrier last opened. */
    uint64_t idle_time;

    Stamp start, barrier, now; /* Every thread is ordered after all that came before `barrier`. */
    Stamp last_fence, previous_grid;
    bool has_ever_waited;    /* For the previous grid, in any cluster. */
    Clock arriving, arrived; /* At barrier.cluster. */
    Clock scratch;
    List acquisitions;
    Release **releases; /* Of every cluster so far, by serial number; null until there is one. */

    void *allocations;
    jmp_buf stop;
};

/* Ends the launch with a finding against one lane of the instruction being run. */
_Noreturn void report(Warp *warp, int lane, const char *kind, const char *format, ...)
    __attribute__((format(printf, 4, 5), cold));

/* Zeroed memory that is freed when the launch ends. */
void *allocate(Cluster *cluster, size_t bytes);
void *append(Cluster *cluster, List *list, size_t item_bytes);

/* The number in the grid, with x counting fastest, of a block of the cluster that runs `serial`-th. */
uint32_t block_index(const Launch *launch, uint32_t serial, uint32_t rank);

void run_cluster(Cluster *cluster);
HANDLER(warp_barrier);
HANDLER(mbarrier_test);
HANDLER(set_registers);
HANDLER(publish_mbarriers);

void reach_barrier(Warp *warp, const Instruction *instruction, Mask mask);
void arrive_at_barrier(Warp *warp);
/* After a warp has exited, opens any barrier that waited only for it. */
void leave_barriers(Block *block);

/* The first of the warp's group of four. */
Warp *warpgroup_of(Warp *warp);

/* What must hold when a block ends, and when the launch does. */
void check_transfers_finished(Block *block);
void check_stores_have_read(Block *block);
void check_visits_finished(Block *block);
void check_warpgroups_ran_alike(Block *block);
void check_waited_for_grid(Cluster *cluster);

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
