/* The race check, and the ordering of blocks by fences and atomics; see ordering.h. */
#include <stdio.h>

#include "address.h"

/* What a thread had seen fenced when it made a strong write to `place`. */
struct Release {
    const void *place;
    Stamp stamp;
    Stamp *fenced; /* One section of a clock. */
    Release *next;
};

typedef struct {
    const void *place;
    Stamp stamp;
} Acquisition;

static uint32_t serial_of(Stamp stamp) { return stamp >> STAMP_SERIAL_SHIFT; }

void release(Warp *warp, int lane, const void *place) {
    Cluster *cluster = warp->cluster;
    if (cluster->last_fence <= cluster->start) return;
    if (!cluster->releases)
        cluster->releases = allocate(cluster, (cluster->launch->cluster_count + 1) * sizeof(void *));
    Release *release = allocate(cluster, sizeof *release),
            **list = &cluster->releases[serial_of(cluster->now)];
    size_t length = section_length(cluster), bytes = length * sizeof(Stamp);
    *release = (Release){place, stamp_of(warp, lane, 0), NULL, *list};
    const Stamp *fenced = gathered(warp, LANE_BIT[lane]) + FENCED * length;
    bool is_as_before = *list && !memcmp((*list)->fenced, fenced, bytes);
    release->fenced = is_as_before ? (*list)->fenced : memcpy(allocate(cluster, bytes), fenced, bytes);
    *list = release;
}

void acquire(Warp *warp, int lane, const void *place) {
    Cluster *cluster = warp->cluster;
    if (!cluster->releases) return;
    Acquisition *acquisition = append(cluster, &cluster->acquisitions, sizeof *acquisition);
    *acquisition = (Acquisition){place, stamp_of(warp, lane, 0)};
}

/* A strong read has seen every strong write that was made there before it. */
static bool is_ordered_by_atomics(const Warp *warp, Mask lanes, Stamp earlier) {
    const Cluster *cluster = warp->cluster;
    const Acquisition *acquisitions = cluster->acquisitions.items;
    if (!cluster->releases) return false;
    for (const Release *release = cluster->releases[serial_of(earlier)]; release; release = release->next) {
        if (!covers(cluster, release->fenced, 0, earlier)) continue;
        for (size_t i = 0; i < cluster->acquisitions.count; i++)
            if (acquisitions[i].place == release->place && release->stamp < acquisitions[i].stamp &&
                is_ordered(warp, lanes, acquisitions[i].stamp))
                return true;
    }
    return false;
}

static bool is_absent(const Access *access, Stamp earlier) {
    return access->shared ? earlier < access->warp->cluster->start : earlier == 0;
}

static bool is_of_another_block(const Warp *warp, Stamp earlier) {
    const Cluster *cluster = warp->cluster;
    return earlier < cluster->start ||
           (!is_signal(earlier) && warp_of(cluster, earlier)->block != warp->block);
}

static bool conflicts(const Access *access, Stamp earlier) {
    const Warp *warp = access->warp;
    if (is_absent(access, earlier)) return false;
    Mask lanes = access->stamp & STAMP_WHOLE_WARP ? ALL_LANES : LANE_BIT[access->lane];
    if (earlier >= warp->cluster->start && is_ordered(warp, lanes, earlier)) return false;
    bool both_strong = earlier & access->stamp & STAMP_STRONG && !is_signal(earlier);
    if (!is_of_another_block(warp, earlier)) return !both_strong;
    if (both_strong && !(access->mode & ACCESS_BLOCK_SCOPE)) return false;
    return !is_ordered_by_atomics(warp, lanes, earlier);
}

Name name_of(const Warp *warp, Stamp stamp) {
    Name name = {"an asynchronous copy"};
    if (is_signal(stamp)) return name;
    const Warp *own = warp_of(warp->cluster, stamp);
    int length =
        stamp & STAMP_WHOLE_WARP
            ? snprintf(name.text, sizeof name, "warp %u", own->first_thread / LANES)
            : snprintf(name.text, sizeof name, "thread %u", own->first_thread + (u32)(stamp % LANES));
    if (is_of_another_block(warp, stamp)) {
        const Launch *launch = warp->block->launch;
        const uint32_t *grid = launch->grid, index = block_index(launch, serial_of(stamp), own->block->rank);
        snprintf(name.text + length, sizeof name - length, " of block (%u, %u, %u)", index % grid[0],
                 index / grid[0] % grid[1], index / grid[0] / grid[1]);
    }
    return name;
}

static _Noreturn void report_race(const Access *access, const char *does, Stamp earlier, const char *did) {
    const char *missing = is_signal(earlier)                       ? "wait for its mbarrier"
                          : earlier < access->warp->cluster->start ? "fence and atomic"
                          : (earlier ^ access->stamp) & STAMP_WARP ? "barrier"
                                                                   : "__syncwarp or barrier";
    report(access->warp, access->lane, access->shared ? "shared-race" : "global-race",
           "%s byte %llu of %s, which %s %s, with no %s between them", does,
           (unsigned long long)access->offset, access->name, name_of(access->warp, earlier).text, did,
           missing);
}

static void check_is_defined(const Access *access, Stamp writer) {
    if (access->shared && is_absent(access, writer))
        report(access->warp, access->lane, "uninitialized",
               "reads byte %llu of %s, which nothing has written yet", (unsigned long long)access->offset,
               access->name);
}

static void check_is_finished(const Access *access, const char *does, Stamp writer) {
    if (!is_absent(access, writer) && is_unfinished(writer))
        report(access->warp, access->lane, "unfinished-copy",
               "%s byte %llu of %s before the copy there, of %s, has been waited for", does,
               (unsigned long long)access->offset, access->name, name_of(access->warp, writer).text);
}

void check_read(const Access *access, const Shadow *shadow, size_t granule) {
    Stamp writer = shadow->writer[granule];
    check_is_defined(access, writer);
    check_is_finished(access, "reads", writer);
    if (conflicts(access, writer)) report_race(access, "reads", writer, "wrote");
    if (access->shared && covers(access->warp->cluster, access->warp->clock, SEEN, writer))
        access->warp->ordered_writer = writer;
    if (access->mode & ACCESS_NONCOHERENT && writer)
        report(access->warp, access->lane, "global-race",
               "reads byte %llu of %s through the read-only cache, though this launch wrote it",
               (unsigned long long)access->offset, access->name);
}

void check_write(const Access *access, const Shadow *shadow, size_t granule, bool changes_value) {
    Stamp writer = shadow->writer[granule];
    /* Threads may store one value to one place in any order, as compilers have them do for broadcasts. */
    if (changes_value || !(access->mode & ACCESS_ASYNCHRONOUS)) check_is_finished(access, "writes", writer);
    if (changes_value && conflicts(access, writer)) report_race(access, "writes", writer, "also wrote");
    if (!shadow->was_read) return;
    Stamp *readers[] = {&shadow->first_reader[granule], &shadow->last_reader[granule]};
    for (int i = 0; i < 2; i++) {
        if (conflicts(access, *readers[i])) report_race(access, "writes", *readers[i], "read");
        /* Whatever is ordered after a plain write is ordered after these reads too. */
        if (!(access->stamp & STAMP_STRONG)) *readers[i] = 0;
    }
}
