/* See clocks.h. Times only grow from one cluster to the next, so no clock needs clearing between them. */
#include "clocks.h"

Stamp tick(Warp *warp) {
    Stamp now = warp->cluster->now += STAMP_TICK;
    if (is_unfinished(now))
        report(warp, 0, "deadlock", "is still looping after %lld synchronizations",
               (long long)(STAMP_TIME / STAMP_TICK));
    return now;
}

static Clock made(Cluster *cluster, Clock *clock) {
    if (!*clock) *clock = allocate(cluster, SECTIONS * section_length(cluster) * sizeof(Stamp));
    return *clock;
}

static Clock clock_of_lane(Warp *warp, int lane) {
    warp->lanes_ahead |= LANE_BIT[lane];
    return made(warp->cluster, &warp->lane_clocks[lane]);
}

static void raise_times(Stamp *restrict times, const Stamp *restrict others, size_t count) {
    for (size_t i = 0; i < count; i++) times[i] = MAX(times[i], others[i]);
}

void join(Cluster *cluster, Clock *clock, Clock other) {
    if (other && other != *clock)
        raise_times(made(cluster, clock), other, SECTIONS * section_length(cluster));
}

/* For each lane of the warp, the time before which its accesses are ordered before one of `lanes`. */
static void find_horizons(const Warp *warp, Mask lanes, Stamp horizons[LANES]) {
    EACH_LANE(other) horizons[other] = warp->synchronized;
    if (lanes != ALL_LANES)
        EACH_ACTIVE(lane, lanes) raise_times(horizons, warp->synchronized_with[lane], LANES);
}

static void add_own_warp(const Warp *warp, Stamp *times, const Stamp horizons[LANES]) {
    const Cluster *cluster = warp->cluster;
    times[0] = cluster->barrier;
    times[entry_of(cluster, stamp_of_warp(warp))] = cluster->now;
    raise_times(times + entry_of(cluster, stamp_of(warp, 0, 0)), horizons, LANES);
}

void pass_on(Warp *warp, Mask lanes, Clock *clock) {
    Cluster *cluster = warp->cluster;
    if (!cluster->launch->checks) return;
    Stamp now = tick(warp), horizons[LANES];
    join(cluster, clock, warp->clock);
    EACH_ACTIVE(lane, lanes & warp->lanes_ahead) join(cluster, clock, warp->lane_clocks[lane]);
    find_horizons(warp, lanes, horizons);
    EACH_ACTIVE(lane, lanes) horizons[lane] = now;
    add_own_warp(warp, made(cluster, clock), horizons);
    for (Section section = FENCED; section < SECTIONS; section++) {
        Stamp *own = *clock + section * section_length(cluster) + entry_of(cluster, stamp_of(warp, 0, 0));
        const Stamp *fences = warp->fences[section];
        EACH_LANE(lane)
            if (fences[lane] < horizons[lane]) own[lane] = MAX(own[lane], fences[lane]);
    }
}

void learn(Warp *warp, Mask lanes, Clock clock) {
    if (!clock) return;
    if (lanes == warp->alive) {
        join(warp->cluster, &warp->clock, clock);
        return;
    }
    warp->lanes_ahead |= lanes;
    EACH_ACTIVE(lane, lanes) join(warp->cluster, &warp->lane_clocks[lane], clock);
}

void learn_signal(Warp *warp, Mask lanes, Stamp signal) {
    Cluster *cluster = warp->cluster;
    if (!cluster->launch->checks) return;
    size_t entry = entry_of(cluster, signal);
    Stamp now = tick(warp);
    if (lanes == warp->alive)
        made(cluster, &warp->clock)[entry] = now;
    else
        EACH_ACTIVE(lane, lanes) clock_of_lane(warp, lane)[entry] = now;
}

void synchronize_all(Cluster *cluster) {
    Warp *warps = cluster->warps;
    if (cluster->last_fence > cluster->barrier) {
        for (uint32_t i = 0; i < cluster->warp_count; i++) pass_on(&warps[i], ALL_LANES, &warps->clock);
        for (uint32_t i = 1; i < cluster->warp_count; i++) join(cluster, &warps[i].clock, warps->clock);
    }
    cluster->barrier = tick(warps);
}

Clock gathered(Warp *warp, Mask lanes) {
    Cluster *cluster = warp->cluster;
    memset(made(cluster, &cluster->scratch), 0, SECTIONS * section_length(cluster) * sizeof(Stamp));
    pass_on(warp, lanes, &cluster->scratch);
    return cluster->scratch;
}

void synchronize_lanes(Warp *warp, Mask lanes) {
    bool needs_clocks = lanes & warp->lanes_ahead || warp->last_fence > warp->synchronized;
    if (lanes == warp->alive) {
        if (needs_clocks) pass_on(warp, ALL_LANES, &warp->clock);
        warp->lanes_ahead = 0;
        warp->synchronized = tick(warp);
        return;
    }
    if (needs_clocks) learn(warp, lanes, gathered(warp, lanes));
    Stamp now = tick(warp), horizons[LANES];
    find_horizons(warp, lanes, horizons);
    EACH_ACTIVE(member, lanes) horizons[member] = now;
    EACH_ACTIVE(member, lanes) memcpy(warp->synchronized_with[member], horizons, sizeof horizons);
}

/* Marks as fenced all that `clock` has seen, and all that `lanes` have seen of their own warp. */
static void fence_clock(Warp *warp, Mask lanes, Clock clock, Section section) {
    size_t length = section_length(warp->cluster);
    Stamp horizons[LANES], *fenced = clock + section * length;
    raise_times(fenced, clock, length);
    find_horizons(warp, lanes, horizons);
    add_own_warp(warp, fenced, horizons);
}

/* A lane's own accesses stay out of the clocks until it passes them on, so that a warp can share one. */
void fence(Warp *warp, Mask lanes, Section section) {
    Cluster *cluster = warp->cluster;
    if (!cluster->launch->checks) return;
    cluster->last_fence = warp->last_fence = tick(warp);
    EACH_ACTIVE(lane, lanes) warp->fences[section][lane] = cluster->now;
    if (lanes == warp->alive) {
        fence_clock(warp, 0, made(cluster, &warp->clock), section);
        lanes &= warp->lanes_ahead;
    }
    EACH_ACTIVE(lane, lanes) {
        join(cluster, &warp->lane_clocks[lane], warp->clock);
        fence_clock(warp, LANE_BIT[lane], clock_of_lane(warp, lane), section);
    }
}

HANDLER(fence) {
    fence(warp, mask, FENCED);
    op_publish_mbarriers(warp, instruction, mask);
}

HANDLER(fence_proxy) { fence(warp, mask, PROXY_FENCED); }

static bool clocks_cover(const Warp *warp, Mask lanes, Section section, Stamp earlier) {
    if (covers(warp->cluster, warp->clock, section, earlier)) return true;
    if (lanes & ~warp->lanes_ahead) return false;
    EACH_ACTIVE(lane, lanes)
        if (!covers(warp->cluster, warp->lane_clocks[lane], section, earlier)) return false;
    return true;
}

static bool is_of_warp(const Warp *warp, Stamp stamp) {
    return !is_signal(stamp) && (stamp & STAMP_WARP) == warp->first_in_cluster;
}

/* Whether `lanes` is one lane, and `stamp` its own. */
static bool is_of_lane(const Warp *warp, Mask lanes, Stamp stamp) {
    return is_of_warp(warp, stamp) && !(stamp & STAMP_WHOLE_WARP) && lanes == LANE_BIT[stamp % LANES];
}

bool is_ordered(const Warp *warp, Mask lanes, Stamp earlier) {
    if (earlier < warp->cluster->barrier || is_of_lane(warp, lanes, earlier)) return true;
    if (is_of_warp(warp, earlier)) {
        if (earlier < warp->synchronized) return true;
        bool is_one_lane = !(earlier & STAMP_WHOLE_WARP) && !(lanes & (lanes - 1));
        if (is_one_lane && earlier < warp->synchronized_with[__builtin_ctz(lanes)][earlier % LANES])
            return true;
    }
    return clocks_cover(warp, lanes, SEEN, earlier);
}

bool is_proxy_fenced(const Warp *warp, Mask lanes, Stamp earlier) {
    return clocks_cover(warp, lanes, PROXY_FENCED, earlier) ||
           (is_of_lane(warp, lanes, earlier) && earlier < warp->fences[PROXY_FENCED][earlier % LANES]);
}
