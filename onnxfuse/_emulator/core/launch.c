/* Sets up a launch, runs its blocks one after another, and cleans up however it ends. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "ordering.h"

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
    longjmp(warp->block->stop, 1);
}

void *allocate(Block *block, size_t bytes) {
    void **link = calloc(1, sizeof *link + CACHE_LINE + bytes);
    if (!link) {
        block->launch->finding.kind = "host-memory";
        longjmp(block->stop, 1);
    }
    *link = block->allocations;
    block->allocations = link;
    return (void *)(((uintptr_t)(link + 1) + CACHE_LINE - 1) & -(uintptr_t)CACHE_LINE);
}

void *append(Block *block, List *list, size_t item_bytes) {
    if (list->count == list->capacity) {
        list->capacity = MAX(16, 2 * list->capacity);
        void *larger = allocate(block, list->capacity * item_bytes);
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

static uint32_t thread_count(const Launch *launch) {
    return launch->block[0] * launch->block[1] * launch->block[2];
}

static uint32_t coordinate(uint32_t index, const uint32_t extents[3], int axis) {
    for (int inner = 0; inner < axis; inner++) index /= extents[inner];
    return index % extents[axis];
}

static void *allocate_garbage(Block *block, size_t bytes) {
    return memset(allocate(block, bytes), GARBAGE, bytes);
}

static void prepare_warp(Block *block, uint32_t number) {
    const Launch *launch = block->launch;
    Warp *warp = &block->warps[number];
    warp->block = block;
    warp->first_thread = number * LANES;
    warp->registers = allocate_garbage(block, launch->register_words * sizeof(uint32_t));
    warp->local = allocate_garbage(block, (size_t)launch->local_bytes * LANES);
    for (uint32_t i = 0; i < launch->constant_count; i++)
        fill_plane(warp->registers + launch->constants[2 * i], launch->constants[2 * i + 1]);
    for (int axis = 0; axis < 3; axis++) {
        uint32_t *thread_index = plane_of(warp, PLANE_TID + axis);
        EACH_LANE(lane) thread_index[lane] = coordinate(warp->first_thread + lane, launch->block, axis);
        fill_plane(plane_of(warp, PLANE_NTID + axis), launch->block[axis]);
        fill_plane(plane_of(warp, PLANE_NCTAID + axis), launch->grid[axis]);
    }
    EACH_LANE(lane) plane_of(warp, PLANE_LANEID)[lane] = lane;
    fill_plane(plane_of(warp, PLANE_WARPID), number);
    fill_plane(plane_of(warp, PLANE_DYNAMIC_SHARED_BYTES), launch->dynamic_shared_bytes);
}

static void prepare(Block *block) {
    const Launch *launch = block->launch;
    block->warp_count = (thread_count(launch) + LANES - 1) / LANES;
    block->warps = allocate(block, block->warp_count * sizeof(Warp));
    for (uint32_t number = 0; number < block->warp_count; number++) prepare_warp(block, number);
    block->shared = allocate_garbage(block, launch->shared_bytes);
    if (launch->checks) {
        size_t bytes = ((launch->shared_bytes >> launch->shared_granule_shift) + 1) * sizeof(Stamp);
        block->shared_shadow.writer = allocate(block, bytes);
        block->shared_shadow.first_reader = allocate(block, bytes);
        block->shared_shadow.last_reader = allocate(block, bytes);
    }
}

static void start_block(Block *block, uint32_t position) {
    const Launch *launch = block->launch;
    block->index = launch->block_order[position];
    block->last_instruction = launch->counters.warp_instructions + launch->instruction_limit;
    block->mbarrier_count = 0;
    start_ordering(block, position + 1);
    for (uint32_t number = 0; number < block->warp_count; number++) {
        Warp *warp = &block->warps[number];
        uint32_t lanes = thread_count(launch) - warp->first_thread;
        warp->alive = lanes >= LANES ? ALL_LANES : (1u << lanes) - 1;
        warp->polls = warp->copies.count = warp->readings.count = 0;
        warp->has_fenced_products = false;
        fill_plane(warp->next, 0);
        fill_plane(warp->committed_groups, 0);
        for (int axis = 0; axis < 3; axis++)
            fill_plane(plane_of(warp, PLANE_CTAID + axis), coordinate(block->index, launch->grid, axis));
    }
}

/* Apart from run_launch, so that `block` is not a local of the function that calls setjmp. */
static __attribute__((noinline)) void run_until_stopped(Block *block, Caller *caller) {
    if (setjmp(block->stop)) return;
    prepare(block);
    for (uint32_t position = 0; position < block->launch->block_count && !is_interrupted(caller); position++) {
        start_block(block, position);
        run_block(block);
        check_transfers_finished(block);
    }
}

void run_launch(Launch *launch, const Python *python) {
    Caller caller = leave_python(python);
    Block block = {.launch = launch};
    run_until_stopped(&block, &caller);
    for (void **link = block.allocations, **next; link; link = next) {
        next = *link;
        free(link);
    }
    return_to_python(&caller);
}
