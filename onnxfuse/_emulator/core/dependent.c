/* Programmatic dependent launch: the previous grid may be running until griddepcontrol.wait returns. */
#include "address.h"

HANDLER(wait_for_grid) {
    Cluster *cluster = warp->cluster;
    if (!warp->is_early) return;
    cluster->has_ever_waited = true;
    if (is_unfinished(cluster->previous_grid))
        cluster->previous_grid = stamp_of_signal(cluster->blocks, SIGNAL_GRID);
    learn_signal(warp, mask, cluster->previous_grid);
    warp->is_early = mask != warp->alive;
}

void check_after_grid(Warp *warp, int lane, Intent intent, const Window *window, u64 offset) {
    if (intent == READ && window->constant) return;
    Stamp end = warp->cluster->previous_grid;
    if (!is_ordered(warp, LANE_BIT[lane], end))
        report(warp, lane, "launch-race", "%s offset %llu of %s, with no griddepcontrol.wait before it",
               VERBS[intent], (unsigned long long)offset, window->name);
    warp->is_early = !is_ordered(warp, warp->alive, end);
}

/* ptxas takes such memory never to change, so it may move the load above the wait. */
void check_noncoherent_load(Warp *warp, int lane, u64 address) {
    const Window *window = &warp->block->launch->windows[(address >> WINDOW_SHIFT) - 1];
    if (!window->constant)
        report(warp, lane, "launch-race", "reads %s, which is not constant, through the read-only cache",
               window->name);
}

/* The next launch waits for this one alone, and must thereby have waited for all before it. */
void check_waited_for_grid(Cluster *cluster) {
    if (cluster->launch->dependent && !cluster->has_ever_waited)
        report(cluster->warps, 0, "launch-race",
               "the launch ends, and no thread has run griddepcontrol.wait");
}
