/* Turns one lane's address into host memory, making every check on the way. */
#pragma once

#include "lanes.h"
#include "ordering.h"

typedef enum { READ, WRITE, UPDATE } Intent;

/* What all the lanes of an instruction have in common. */
typedef struct {
    Intent intent;
    u32 mode;
    u32 size, alignment;
    Stamp flags; /* Added to each lane's stamp. */
} Request;

static const char *const VERBS[] = {"reads", "writes", "updates"};

/* In a dependent launch, only constant memory may be touched before the wait. */
void check_after_grid(Warp *warp, int lane, Intent intent, const Window *window, u64 offset);
void check_noncoherent_load(Warp *warp, int lane, u64 address);

/* Notes an access to the shared memory of a block in the cluster. */
void visit(Warp *warp, int lane, Block *owner);
/* The same for the block that a shared::cluster address is in. The address becomes that block's own. */
Block *visit_owner(Warp *warp, int lane, u32 *address);

INLINE void check_place(Warp *warp, int lane, Request request, u64 address, s64 offset, u64 limit,
                        const char *name) {
    if (UNLIKELY((u64)offset > limit || request.size > limit - offset))
        report(warp, lane, "out-of-bounds", "%s %u bytes at offset %lld of %s, which has %llu bytes",
               VERBS[request.intent], request.size, (long long)offset, name, (unsigned long long)limit);
    if (UNLIKELY(address & (request.alignment - 1)))
        report(warp, lane, "misaligned", "%s offset %lld of %s, whose address is not a multiple of %u",
               VERBS[request.intent], (long long)offset, name, request.alignment);
}

INLINE void record(Access access, Request request, Shadow *shadow, u64 position, u32 shift, uint8_t *place,
                   const void *value) {
    size_t first = position >> shift, count = ((position + request.size - 1) >> shift) - first + 1;
    if (request.intent == READ) {
        record_read(access, shadow, first, count);
        return;
    }
    if (request.intent == UPDATE)
        for (size_t i = 0; i < count; i++) check_read(&access, shadow, first + i);
    record_write(access, shadow, first, count, shift, place, value);
}

INLINE void check_written(Warp *warp, int lane, const Window *window, u64 offset, u32 size) {
    u64 bit = window->first_bit + offset, bits;
    memcpy(&bits, window->written + bit / 8, sizeof bits);
    u64 unwritten = ~(bits >> bit % 8) & (((u64)1 << size) - 1);
    if (UNLIKELY(unwritten))
        report(warp, lane, "uninitialized", "reads byte %llu of %s, which nothing has written",
               (unsigned long long)offset + __builtin_ctzll(unwritten), window->name);
}

/* Stores are aligned to their size, so their bits lie within one byte or fill whole ones. */
INLINE void mark_written(const Window *window, u64 offset, u32 size) {
    u64 bit = window->first_bit + offset;
    if (size < 8)
        window->written[bit / 8] |= ((1u << size) - 1) << bit % 8;
    else
        memset(window->written + bit / 8, 0xff, size / 8);
}

/* `value` is what a WRITE is about to store. */
INLINE uint8_t *reach_global(Warp *warp, int lane, Request request, u64 address, const void *value) {
    const Launch *launch = warp->block->launch;
    u64 number = (address >> WINDOW_SHIFT) - 1;
    if (UNLIKELY(number >= launch->window_count))
        report(warp, lane, "out-of-bounds", "%s address 0x%llx, which is in no tensor", VERBS[request.intent],
               (unsigned long long)address);
    const Window *window = &launch->windows[number];
    u64 offset = address - window->base;
    check_place(warp, lane, request, address, offset, window->size, window->name);
    if (UNLIKELY(request.intent != READ && !window->writable))
        report(warp, lane, "read-only", "%s offset %llu of %s, which is read-only", VERBS[request.intent],
               (unsigned long long)offset, window->name);
    if (UNLIKELY(warp->is_early)) check_after_grid(warp, lane, request.intent, window, offset);
    uint8_t *place = window->data + offset;
    if (window->written) {
        if (request.intent == WRITE)
            mark_written(window, offset, request.size);
        else
            check_written(warp, lane, window, offset, request.size);
    }
    if (window->shadow) {
        Stamp stamp = stamp_of(warp, lane, request.mode) | request.flags;
        Access access = {warp, lane, stamp, request.mode, false, window->name, offset};
        u64 position = window->shadow_offset + offset;
        u32 shift = launch->global_granule_shift;
        bool synchronizes = request.mode & ACCESS_STRONG && !(request.mode & ACCESS_BLOCK_SCOPE);
        if (synchronizes && request.intent != WRITE && !(request.mode & ACCESS_DISCARDED) &&
            window->shadow->writer[position >> shift] & STAMP_STRONG)
            acquire(warp, lane, place);
        record(access, request, window->shadow, position, shift, place, value);
        if (synchronizes && request.intent != READ) release(warp, lane, place);
    }
    return place;
}

/* Counts `count` sectors of the tensor that `address` is in. */
INLINE void count_global_sectors(Warp *warp, u64 address, Intent intent, u32 count) {
    Launch *launch = warp->block->launch;
    u64 number = (address >> WINDOW_SHIFT) - 1;
    *(intent == READ ? &launch->counters.load_sectors : &launch->counters.store_sectors) += count;
    if (number < launch->window_count) launch->windows[number].sectors += count;
}

/* Hopper's units exchange the 16-byte chunks within each `span` bytes, by the address's 128-byte line. */
INLINE u32 swizzled(u32 address, u32 span) { return span ? address ^ (address >> 3 & (span - 16)) : address; }

/* An 8 x 8 matrix of 16-bit elements as a fragment: row r goes to lanes 4r to 4r + 3. */
INLINE void spread_matrix(u32 *fragment, u16 rows[8][8], bool is_transposed) {
    if (!is_transposed) {
        memcpy(fragment, rows, 8 * sizeof *rows);
        return;
    }
    for (int row = 0; row < 8; row++)
        for (int column = 0; column < 8; column++) ((u16 *)fragment)[row * 8 + column] = rows[column][row];
}

INLINE u32 shared_position(u32 address) { return address & ((1u << SHARED_TAG_SHIFT) - 1); }

INLINE uint8_t *reach_shared_of(Block *block, Warp *warp, int lane, Request request, u32 address,
                                const void *value) {
    const Launch *launch = block->launch;
    /* The nearest tag, so that a small negative offset is still blamed on its own variable. */
    u32 number = ((address + (1u << (SHARED_TAG_SHIFT - 1))) >> SHARED_TAG_SHIFT) - 1;
    if (UNLIKELY(number >= launch->shared_variable_count))
        report(warp, lane, "out-of-bounds", "%s shared address 0x%x, which is in no variable",
               VERBS[request.intent], address);
    const SharedVariable *variable = &launch->shared_variables[number];
    s32 offset = address - ((number + 1) << SHARED_TAG_SHIFT) - variable->start;
    check_place(warp, lane, request, address, offset, variable->size, variable->name);
    uint8_t *place = block->shared + shared_position(address);
    if (launch->checks) {
        Stamp stamp =
            stamp_of(warp, request.flags & STAMP_WHOLE_WARP ? 0 : lane, request.mode) | request.flags;
        Access access = {warp, lane, stamp, request.mode, true, variable->name, offset};
        record(access, request, &block->shared_shadow, shared_position(address), launch->shared_granule_shift,
               place, value);
    }
    return place;
}

INLINE uint8_t *reach_shared(Warp *warp, int lane, Request request, u32 address, const void *value) {
    return reach_shared_of(warp->block, warp, lane, request, address, value);
}

INLINE uint8_t *reach_local(Warp *warp, int lane, Request request, u32 address) {
    u32 frame = warp->block->launch->local_bytes;
    check_place(warp, lane, request, address, (s32)address, frame, "local memory");
    return warp->local + (size_t)lane * frame + address;
}
