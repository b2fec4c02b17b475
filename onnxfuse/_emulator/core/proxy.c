/* See proxy.h. */
#include "proxy.h"

#define EACH_GRANULE(granule, block, address, size)                                                      \
    for (size_t granule = granule_of(block, address), last_ = granule_of(block, (address) + (size) - 1); \
         granule <= last_; granule++)

static size_t granule_of(const Block *block, u32 address) {
    return shared_position(address) >> block->launch->shared_granule_shift;
}

static bool lacks_fence(const Warp *warp, Mask lanes, Stamp earlier) {
    return earlier >= warp->cluster->start && !is_proxy_fenced(warp, lanes, earlier) &&
           !is_unfinished(earlier) && is_ordered(warp, lanes, earlier);
}

static _Noreturn void report_no_fence(Warp *warp, Mask lanes, Stamp earlier, const char *did) {
    report(warp, __builtin_ctz(lanes), "shared-race",
           "touches what %s %s, with no fence.proxy.async between them", name_of(warp, earlier).text, did);
}

void check_writers_are_fenced(Warp *warp, Mask lanes, const Block *owner, u32 address, u32 size) {
    if (!owner->launch->checks) return;
    EACH_GRANULE(granule, owner, address, size) {
        Stamp writer = owner->shared_shadow.writer[granule];
        if (!is_signal(writer) && lacks_fence(warp, lanes, writer))
            report_no_fence(warp, lanes, writer, "wrote");
    }
}

/* A wgmma that takes A from registers waits for their loads, and CUTLASS has no fence after those. */
static bool has_fed_a_product(const Warp *warp, Mask lanes, Stamp read) {
    const List *list = &warp_of(warp->cluster, read)->register_products;
    const Stamp *products = list->items;
    size_t next = list->count;
    while (next && products[next - 1] > (read | (STAMP_TICK - 1))) next--;
    return next < list->count && is_ordered(warp, lanes, products[next]);
}

void check_readers_are_fenced(Warp *warp, Mask lanes, const Block *owner, u32 address, u32 size) {
    if (!owner->launch->checks) return;
    const Shadow *shadow = &owner->shared_shadow;
    EACH_GRANULE(granule, owner, address, size)
        for (int i = 0; i < 2; i++) {
            Stamp read = (i ? shadow->last_reader : shadow->first_reader)[granule];
            bool is_of_proxy = read & STAMP_OF_STORE || (read & STAMP_OF_PRODUCT) == STAMP_OF_PRODUCT;
            if (is_of_proxy || (read | (STAMP_TICK - 1)) < shadow->writer[granule]) continue;
            if (lacks_fence(warp, lanes, read) && !has_fed_a_product(warp, lanes, read))
                report_no_fence(warp, lanes, read, "read");
        }
}

bool is_written_since(const Block *block, u32 address, u32 size, Stamp time) {
    EACH_GRANULE(granule, block, address, size)
        if (block->shared_shadow.writer[granule] >= time) return true;
    return false;
}
