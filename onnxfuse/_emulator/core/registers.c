/* setmaxnreg, by which warpgroups trade registers through their block's pool. */
#include "clocks.h"

static void check_group_has_synchronized(Warp *warp) {
    const Warp *group = warpgroup_of(warp);
    for (const Warp *other = group; other < group + GROUP_WARPS; other++) {
        bool is_level = other->register_changes == warp->register_changes && other != warp;
        if (other->register_changes < warp->register_changes ||
            (is_level && warp->block->launch->checks && !is_ordered(warp, ALL_LANES, other->register_change)))
            report(warp, 0, "registers", "its warpgroup has not synchronized since its last setmaxnreg");
        if (other->register_changes > warp->register_changes &&
            other->register_count != warp->instruction->immediate)
            report(warp, 0, "registers", "another warp of its group asked for %u registers",
                   other->register_count);
    }
}

/* The mode says whether it is an increase, and the immediate is the new count. */
HANDLER(set_registers) {
    Block *block = warp->block;
    int32_t more = instruction->immediate - warp->register_count;
    if (instruction->mode ? more < 0 : more > 0)
        report(warp, 0, "registers", "cannot %s %u registers to %d",
               instruction->mode ? "increase" : "decrease", warp->register_count,
               (int)instruction->immediate);
    if (!more) return; /* Triton repeats a count with no barrier. */
    check_group_has_synchronized(warp);
    if ((warp->is_blocked = more > block->spare_registers)) return;
    block->spare_registers -= more;
    warp->register_count += more;
    warp->register_changes++;
    warp->register_change = stamp_of_warp(warp);
}
