/* Sets up a launch, runs its clusters one after another, and cleans up however it ends. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "clocks.h"

enum { CACHE_LINE = 64 };

/* Registers and local memory start as this, which is a NaN and not a usable address. */
enum { GARBAGE = 0xff };

void report(Warp *warp, int lane, const char *kind, const char *format, ...) {
    Launch *launch = warp->block->launch;
    Finding *finding = &launch->finding;
    finding->kind = kind;
    finding->instruction = warp->instruction - launch->code;
    finding->block = warp->block->index;
    finding->thread = warp->first_thread + lane;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(finding->detail, sizeof finding->detail, format, arguments);
    va_end(arguments);
    longjmp(warp->cluster->stop, 1);
}

void *allocate(Cluster *cluster, size_t bytes) {
    void **link = calloc(1, sizeof *link + CACHE_LINE + bytes);
    if (!link) {
        cluster->launch->finding.kind = "host-memory";
        longjmp(cluster->stop, 1);
    }
    *link = cluster->allocations;
    cluster->allocations = link;
    return (void *)(((uintptr_t)(link + 1) + CACHE_LINE - 1) & -(uintptr_t)CACHE_LINE);
}

void *append(Cluster *cluster, List *list, size_t item_bytes) {
    if (list->count == list->capacity) {
        list->capacity = MAX(16, 2 * list->capacity);
        void *larger = allocate(cluster, list->capacity * item_bytes);
        if (list->count) memcpy(larger, list->items, list->count * item_bytes);
        list->items = larger;
    }
    return (char *)list->items + list->count++ * item_bytes;
}

void blend(uint32_t *restrict plane, const uint32_t *restrict result, Mask mask) {
    EACH_LANE(lane) {
        uint32_t chosen = -(uint32_t)((mask & LANE_BIT[lane]) != 0);
        plane[lane] = (result[lane] & chosen) | (plane[lane] & ~chosen);
    }
}

static uint32_t *plane_of(Warp *warp, int plane) { return warp->registers + plane * LANES; }

static uint32_t volume(const uint32_t extents[3]) { return extents[0] * extents[1] * extents[2]; }

static uint32_t coordinate(uint32_t index, const uint32_t extents[3], int axis) {
    for (int inner = 0; inner < axis; inner++) index /= extents[inner];
    return index % extents[axis];
}

uint32_t block_index(const Launch *launch, uint32_t serial, uint32_t rank) {
    uint32_t clusters[3], index = 0;
    for (int axis = 0; axis < 3; axis++) clusters[axis] = launch->grid[axis] / launch->cluster[axis];
    for (int axis = 3; axis--;)
        index = index * launch->grid[axis] + coordinate(rank, launch->cluster, axis) +
                coordinate(launch->cluster_order[serial - 1], clusters, axis) * launch->cluster[axis];
    return index;
}

static void *allocate_garbage(Cluster *cluster, size_t bytes) {
    return memset(allocate(cluster, bytes), GARBAGE, bytes);
}

static void prepare_warp(Block *block, uint32_t number) {
    const Launch *launch = block->launch;
    Warp *warp = &block->warps[number];
    Cluster *cluster = warp->cluster = block->cluster;
    warp->block = block;
    warp->first_thread = number * LANES;
    warp->first_in_cluster = (warp - cluster->warps) * LANES;
    warp->registers = allocate_garbage(cluster, launch->register_words * sizeof(uint32_t));
    warp->local = allocate_garbage(cluster, (size_t)launch->local_bytes * LANES);
    for (uint32_t i = 0; i < launch->constant_count; i++)
        fill_plane(warp->registers + launch->constants[2 * i], launch->constants[2 * i + 1]);
    for (int axis = 0; axis < 3; axis++) {
        uint32_t *thread_index = plane_of(warp, PLANE_TID + axis);
        EACH_LANE(lane) thread_index[lane] = coordinate(warp->first_thread + lane, launch->block, axis);
        fill_plane(plane_of(warp, PLANE_NTID + axis), launch->block[axis]);
        fill_plane(plane_of(warp, PLANE_NCTAID + axis), launch->grid[axis]);
        fill_plane(plane_of(warp, PLANE_CLUSTER_CTAID + axis),
                   coordinate(block->rank, launch->cluster, axis));
        fill_plane(plane_of(warp, PLANE_CLUSTER_NCTAID + axis), launch->cluster[axis]);
        fill_plane(plane_of(warp, PLANE_NCLUSTERID + axis), launch->grid[axis] / launch->cluster[axis]);
    }
    EACH_LANE(lane) plane_of(warp, PLANE_LANEID)[lane] = lane;
    fill_plane(plane_of(warp, PLANE_WARPID), number);
    fill_plane(plane_of(warp, PLANE_CLUSTER_CTARANK), block->rank);
    fill_plane(plane_of(warp, PLANE_CLUSTER_NCTARANK), cluster->size);
    fill_plane(plane_of(warp, PLANE_DYNAMIC_SHARED_BYTES), launch->dynamic_shared_bytes);
}

static void prepare_block(Cluster *cluster, uint32_t rank) {
    Block *block = &cluster->blocks[rank];
    const Launch *launch = block->launch = cluster->launch;
    block->cluster = cluster;
    block->rank = rank;
    block->warp_count = cluster->warp_count / cluster->size;
    block->warps = cluster->warps + rank * block->warp_count;
    for (uint32_t number = 0; number < block->warp_count; number++) prepare_warp(block, number);
    block->shared = allocate_garbage(cluster, launch->shared_bytes);
    if (!launch->checks) return;
    size_t bytes = ((launch->shared_bytes >> launch->shared_granule_shift) + 1) * sizeof(Stamp);
    block->shared_shadow.writer = allocate(cluster, bytes);
    block->shared_shadow.first_reader = allocate(cluster, bytes);
    block->shared_shadow.last_reader = allocate(cluster, bytes);
    block->visits = allocate(cluster, cluster->warp_count * LANES * sizeof(Visit));
}

static void prepare(Cluster *cluster) {
    cluster->size = volume(cluster->launch->cluster);
    cluster->warp_count = cluster->size * ((volume(cluster->launch->block) + LANES - 1) / LANES);
    cluster->blocks = allocate(cluster, cluster->size * sizeof(Block));
    cluster->warps = allocate(cluster, cluster->warp_count * sizeof(Warp));
    for (uint32_t rank = 0; rank < cluster->size; rank++) prepare_block(cluster, rank);
}

static void start_warp(Warp *warp, const uint32_t place[3], const uint32_t cluster_place[3]) {
    const Launch *launch = warp->block->launch;
    uint32_t lanes = volume(launch->block) - warp->first_thread;
    warp->alive = lanes >= LANES ? ALL_LANES : (1u << lanes) - 1;
    warp->polls = warp->copies.count = warp->stores.count = warp->readings.count = 0;
    warp->register_products.count = 0;
    warp->lanes_ahead = warp->in_cluster_barrier = warp->past_cluster_barrier = 0;
    warp->last_fence = warp->register_change = warp->register_changes = warp->products = 0;
    warp->register_count = launch->entry_registers;
    warp->has_fenced_products = false;
    warp->is_early = launch->dependent;
    warp->ordered_writer = -1;
    fill_plane(warp->next, 0);
    for (int axis = 0; axis < 3; axis++) {
        fill_plane(plane_of(warp, PLANE_CTAID + axis), place[axis]);
        fill_plane(plane_of(warp, PLANE_CLUSTERID + axis), cluster_place[axis]);
    }
}

static void start_block(Block *block, uint32_t serial) {
    const Launch *launch = block->launch;
    block->index = block_index(launch, serial, block->rank);
    block->has_exited = false;
    block->mbarrier_count = block->spare_registers = 0;
    for (int i = 0; i < NAMED_BARRIERS; i++)
        block->barriers[i] = (NamedBarrier){.clock = block->barriers[i].clock};
    uint32_t place[3], cluster_place[3];
    for (int axis = 0; axis < 3; axis++) {
        place[axis] = coordinate(block->index, launch->grid, axis);
        cluster_place[axis] = place[axis] / launch->cluster[axis];
    }
    for (uint32_t i = 0; i < block->warp_count; i++) start_warp(&block->warps[i], place, cluster_place);
}

static void start_cluster(Cluster *cluster, uint32_t serial) {
    const Launch *launch = cluster->launch;
    cluster->last_instruction =
        launch->counters.warp_instructions + cluster->size * launch->instruction_limit;
    /* The stamps that earlier clusters left behind are all lower, so they need no clearing. */
    cluster->start = cluster->barrier = cluster->now = (Stamp)serial << STAMP_SERIAL_SHIFT;
    cluster->previous_grid = stamp_of_signal(cluster->blocks, SIGNAL_GRID) | STAMP_UNFINISHED;
    cluster->acquisitions.count = cluster->timeouts = 0;
    for (uint32_t rank = 0; rank < cluster->size; rank++) start_block(&cluster->blocks[rank], serial);
}

/* Apart from run_launch, so that `cluster` is not a local of the function that calls setjmp. */
static __attribute__((noinline)) void run_until_stopped(Cluster *cluster, Caller *caller) {
    if (setjmp(cluster->stop)) return;
    prepare(cluster);
    for (uint32_t serial = 1; serial <= cluster->launch->cluster_count; serial++) {
        if (is_interrupted(caller)) return;
        start_cluster(cluster, serial);
        run_cluster(cluster);
    }
    check_waited_for_grid(cluster);
}

void run_launch(Launch *launch, const Python *python) {
    Caller caller = leave_python(python);
    Cluster cluster = {.launch = launch};
    run_until_stopped(&cluster, &caller);
    for (void **link = cluster.allocations, **next; link; link = next) {
        next = *link;
        free(link);
    }
    return_to_python(&caller);
}
