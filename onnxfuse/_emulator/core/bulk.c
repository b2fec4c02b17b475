/* Bulk copies (TMA) between global and shared memory. The bytes move at once, and the shadows forbid touching
 * them until the copy has been waited for.
 *
 * Every copy has the operands below. `size` is the tensor's rank, or 0 for a plain range of bytes. */
#include "mbarrier.h"
#include "proxy.h"

enum { CHUNK_BYTES = 16, SECTOR_BYTES = 32, SWIZZLE_LINE_BYTES = 128, MOST_AXES = 5 };
enum { SHARED, GLOBAL, MBARRIER, MULTICAST, COORDINATES, IM2COL_OFFSETS = COORDINATES + MOST_AXES };

/* What one lane's copy covers. Shared memory holds its lines one after another. */
typedef struct {
    TensorMap map;
    s32 coordinates[MOST_AXES], offsets[MOST_AXES];
    u32 shared, lines, line_bytes;
} Box;

/* Bytes `first` to `end` of a line are inside the tensor. */
typedef struct {
    u64 address;
    s64 first, end;
} Line;

typedef struct {
    Box box;
    u32 lane, group;
    Stamp issued;
    bool has_been_read;
} Store;

static const Request CHUNK_READ = {READ, 0, CHUNK_BYTES, CHUNK_BYTES, STAMP_OF_STORE};
static const Request CHUNK_WRITE = {WRITE, ACCESS_ASYNCHRONOUS, CHUNK_BYTES, CHUNK_BYTES, STAMP_UNFINISHED};

static const TensorMap *tensor_map_at(Warp *warp, int lane, u64 address) {
    const Launch *launch = warp->block->launch;
    u64 offset = address - ((u64)WINDOW_OF_PARAM << WINDOW_SHIFT);
    if (offset >= launch->parameter_bytes || launch->parameter_bytes - offset < sizeof(TensorMap))
        report(warp, lane, "unsupported", "a tensor map is emulated only as a kernel parameter");
    if (offset % 64) report(warp, lane, "misaligned", "the tensor map's address is not a multiple of 64");
    const TensorMap *map = (const TensorMap *)(launch->parameters + offset);
    if (map->mark != TENSOR_MAP_MARK) report(warp, lane, "arguments", "the parameter is not a tensor map");
    return map;
}

HANDLER(prefetch_tensor_map) {
    EACH_ACTIVE(lane, mask) tensor_map_at(warp, lane, get_u64(OPERAND(0), lane) + instruction->immediate);
}

/* The last coordinate of an im2col map's bounding box on a spatial axis. */
static s64 last_pixel(const TensorMap *map, u32 axis) {
    return (s64)map->extents[axis] - 1 + map->upper[axis - 1];
}

static void describe_pixels(Warp *warp, const Instruction *instruction, int lane, Box *box) {
    const TensorMap *map = &box->map;
    u32 offset_bits = 16 / (map->rank - 2);
    for (u32 axis = 1; axis < map->rank - 1u; axis++) {
        box->offsets[axis] = get_u16(OPERAND(IM2COL_OFFSETS + axis - 1), lane);
        if (box->offsets[axis] >> offset_bits)
            report(warp, lane, "arguments", "the im2col offset %d has over %u bits", box->offsets[axis],
                   offset_bits);
        if (box->coordinates[axis] < map->lower[axis - 1] || box->coordinates[axis] > last_pixel(map, axis))
            report(warp, lane, "out-of-bounds",
                   "the first pixel is at %d on axis %u, outside the bounding box", box->coordinates[axis],
                   axis);
    }
    box->lines = map->box[1];
}

static Box describe(Warp *warp, const Instruction *instruction, int lane) {
    Box box = {.shared = OPERAND(SHARED)[lane], .lines = 1};
    u64 global = get_u64(OPERAND(GLOBAL), lane);
    if (!instruction->size) {
        u32 bytes = box.line_bytes = OPERAND(COORDINATES)[lane];
        if ((bytes | global | box.shared) % CHUNK_BYTES)
            report(warp, lane, "misaligned", "a bulk copy's size and addresses must be multiples of 16");
        box.map = (TensorMap){.address = global, .extents = {bytes}, .rank = 1, .element_bytes = 1};
        return box;
    }
    box.map = *tensor_map_at(warp, lane, global);
    bool is_im2col = instruction->mode & COPY_IM2COL;
    if (box.map.rank != instruction->size || box.map.is_im2col != is_im2col)
        report(warp, lane, "arguments", "the parameter is not %s tensor map of rank %u",
               is_im2col ? "an im2col" : "a tiled", instruction->size);
    for (u32 axis = 0; axis < box.map.rank; axis++)
        box.coordinates[axis] = get_s32(OPERAND(COORDINATES + axis), lane);
    box.line_bytes = box.map.box[0] * box.map.element_bytes;
    if (box.shared % SWIZZLE_LINE_BYTES || (s64)box.coordinates[0] * box.map.element_bytes % CHUNK_BYTES)
        report(warp, lane, "misaligned",
               "a tensor copy starts at a multiple of 16 bytes, and of 128 in shared memory");
    if (is_im2col)
        describe_pixels(warp, instruction, lane, &box);
    else
        for (u32 axis = 1; axis < box.map.rank; axis++) box.lines *= box.map.box[axis];
    return box;
}

/* Pixels go along W, then H, D and N. Past the bounding box, an axis starts again at its lower corner. */
static void find_pixel(const Box *box, u32 number, s64 place[MOST_AXES]) {
    const TensorMap *map = &box->map;
    u32 images = map->rank - 1;
    s64 steps = number;
    for (u32 axis = 1; axis < images; axis++) {
        s64 start = box->coordinates[axis], lower = map->lower[axis - 1],
            stride = map->pixel_strides[axis - 1];
        s64 left = (last_pixel(map, axis) - start) / stride + 1,
            whole = (last_pixel(map, axis) - lower) / stride + 1;
        place[axis] = box->offsets[axis] +
                      (steps < left ? start + steps * stride : lower + (steps - left) % whole * stride);
        steps = steps < left ? 0 : 1 + (steps - left) / whole;
    }
    place[images] = box->coordinates[images] + steps;
}

static Line line_of(const Box *box, u32 number) {
    const TensorMap *map = &box->map;
    s64 place[MOST_AXES], start = (s64)box->coordinates[0] * map->element_bytes;
    if (map->is_im2col)
        find_pixel(box, number, place);
    else
        for (u32 axis = 1; axis < map->rank; number /= map->box[axis++])
            place[axis] = (s64)box->coordinates[axis] + number % map->box[axis];
    Line line = {map->address + start, MAX(-start, 0),
                 MIN((s64)map->extents[0] * map->element_bytes - start, box->line_bytes)};
    for (u32 axis = 1; axis < map->rank; axis++) {
        if (place[axis] < 0 || place[axis] >= map->extents[axis]) line.end = 0;
        line.address += place[axis] * map->strides[axis - 1];
    }
    return line;
}

static void count_line(Warp *warp, Line line, Intent intent) {
    if (line.first >= line.end) return;
    u64 first = line.address + line.first, last = line.address + line.end - 1;
    count_global_sectors(warp, first, intent, last / SECTOR_BYTES - first / SECTOR_BYTES + 1);
}

static u32 chunk_address(const Box *box, u32 line, u32 place) {
    return swizzled(box->shared + line * box->line_bytes + place, box->map.swizzle_bytes);
}

/* To nearest even. Infinities and NaNs pass unchanged. */
static void round_to_tf32(uint8_t *chunk) {
    u32 words[CHUNK_BYTES / 4];
    memcpy(words, chunk, sizeof words);
    for (int i = 0; i < CHUNK_BYTES / 4; i++)
        if (~words[i] & 0x7f800000) words[i] = (words[i] + 0xfff + (words[i] >> 13 & 1)) & 0xffffe000;
    memcpy(chunk, words, sizeof words);
}

static void write_chunk(Warp *warp, int lane, Block *owner, u32 to, const uint8_t *chunk) {
    /* An address that is out of bounds is left for the write to report. */
    if (shared_position(to) + CHUNK_BYTES <= owner->launch->shared_bytes) {
        check_writers_are_fenced(warp, LANE_BIT[lane], owner, to, CHUNK_BYTES);
        check_readers_are_fenced(warp, LANE_BIT[lane], owner, to, CHUNK_BYTES);
    }
    memcpy(reach_shared_of(owner, warp, lane, CHUNK_WRITE, to, chunk), chunk, CHUNK_BYTES);
}

/* To each block whose rank is in `ranks`. What lies outside the tensor is zero. */
static void load_box(Warp *warp, int lane, const Box *box, Mask ranks) {
    for (u32 number = 0; number < box->lines; number++) {
        Line line = line_of(box, number);
        count_line(warp, line, READ);
        for (s64 place = 0; place < box->line_bytes; place += CHUNK_BYTES) {
            uint8_t chunk[CHUNK_BYTES] = {0};
            if (place >= line.first && place < line.end) {
                Request read = {READ, 0, MIN(line.end - place, CHUNK_BYTES), CHUNK_BYTES, 0};
                memcpy(chunk, reach_global(warp, lane, read, line.address + place, NULL), read.size);
            }
            if (box->map.rounds_to_tf32) round_to_tf32(chunk);
            u32 to = chunk_address(box, number, place);
            EACH_ACTIVE(rank, ranks) write_chunk(warp, lane, &warp->cluster->blocks[rank], to, chunk);
        }
    }
}

HANDLER(bulk_load) {
    Cluster *cluster = warp->cluster;
    EACH_ACTIVE(lane, mask) {
        Box box = describe(warp, instruction, lane);
        u32 address = OPERAND(MBARRIER)[lane], bytes = box.lines * box.line_bytes;
        Block *owner = visit_owner(warp, lane, &box.shared);
        if (visit_owner(warp, lane, &address) != owner)
            report(warp, lane, "arguments", "the mbarrier is not in the same block as the destination");
        Mask ranks =
            instruction->mode & COPY_MULTICAST ? get_u16(OPERAND(MULTICAST), lane) : 1u << owner->rank;
        if (!ranks || ranks >> cluster->size)
            report(warp, lane, "out-of-bounds", "multicasts to blocks 0x%x of a cluster of %u", ranks,
                   cluster->size);
        EACH_ACTIVE(rank, ranks) visit(warp, lane, &cluster->blocks[rank]);
        load_box(warp, lane, &box, ranks);
        EACH_ACTIVE(rank, ranks) {
            Mbarrier *mbarrier = mbarrier_at(warp, lane, &cluster->blocks[rank], address);
            add_transfer(mbarrier, box.shared, bytes);
            signal_mbarrier(warp, LANE_BIT[lane], mbarrier, 0, -(s64)bytes);
        }
    }
}

/* A prefetch never faults, but it must be well formed. */
HANDLER(bulk_prefetch) {
    EACH_ACTIVE(lane, mask) describe(warp, instruction, lane);
}

/* Chunks outside the tensor are left out. One that is partly inside is written whole, as on an H100. */
static void store_box(Warp *warp, int lane, const Box *box) {
    for (u32 number = 0; number < box->lines; number++) {
        Line line = line_of(box, number);
        count_line(warp, line, WRITE);
        for (s64 place = 0; place < line.end; place += CHUNK_BYTES) {
            u32 from = chunk_address(box, number, place);
            const uint8_t *chunk = reach_shared(warp, lane, CHUNK_READ, from, NULL);
            check_writers_are_fenced(warp, LANE_BIT[lane], warp->block, from, CHUNK_BYTES);
            memcpy(reach_global(warp, lane, CHUNK_WRITE, line.address + place, chunk), chunk, CHUNK_BYTES);
        }
    }
}

HANDLER(bulk_store) {
    EACH_ACTIVE(lane, mask) {
        Box box = describe(warp, instruction, lane);
        if (box.map.rounds_to_tf32)
            report(warp, lane, "unsupported", "a store that rounds to tf32 is not emulated");
        for (u32 axis = 0; axis < box.map.rank; axis++)
            if (box.coordinates[axis] < 0)
                report(warp, lane, "out-of-bounds", "a tensor store cannot start at coordinate %d",
                       box.coordinates[axis]);
        store_box(warp, lane, &box);
        if (!warp->block->launch->checks) continue;
        Store *store = append(warp->cluster, &warp->stores, sizeof *store);
        *store = (Store){box, lane, warp->committed_stores[lane], tick(warp), false};
    }
}

HANDLER(commit_stores) {
    EACH_ACTIVE(lane, mask) warp->committed_stores[lane]++;
}

/* The source has been read up to this moment. */
static void finish_reading(Warp *warp, Store *store) {
    for (u32 number = 0; number < store->box.lines; number++)
        for (s64 place = 0, end = line_of(&store->box, number).end; place < end; place += CHUNK_BYTES) {
            u32 from = chunk_address(&store->box, number, place);
            if (is_written_since(warp->block, from, CHUNK_BYTES, store->issued))
                report(warp, store->lane, "shared-race",
                       "a bulk store's source was overwritten before this wait for it");
            reach_shared(warp, store->lane, CHUNK_READ, from, NULL);
        }
    store->has_been_read = true;
}

/* From here on the destination counts as just written by the waiting thread. */
static void finish_writing(Warp *warp, const Store *store) {
    const Launch *launch = warp->block->launch;
    for (u32 number = 0; number < store->box.lines; number++) {
        Line line = line_of(&store->box, number);
        if (line.end <= 0) continue;
        const Window *window = &launch->windows[(line.address >> WINDOW_SHIFT) - 1];
        u64 first = window->shadow_offset + line.address - window->base;
        for (u64 at = first; at < first + (line.end + CHUNK_BYTES - 1) / CHUNK_BYTES * CHUNK_BYTES;
             at += 1 << launch->global_granule_shift)
            window->shadow->writer[at >> launch->global_granule_shift] = stamp_of(warp, store->lane, 0);
    }
}

/* Finishes all but the latest `immediate` committed groups, or with COPY_READ_ONLY just their reading. */
HANDLER(wait_stores) {
    Store *stores = warp->stores.items;
    size_t kept = 0;
    for (size_t i = 0; i < warp->stores.count; i++) {
        Store *store = &stores[i];
        bool is_due = mask >> store->lane & 1 &&
                      warp->committed_stores[store->lane] - store->group > instruction->immediate;
        if (is_due && !store->has_been_read) finish_reading(warp, store);
        if (is_due && !(instruction->mode & COPY_READ_ONLY))
            finish_writing(warp, store);
        else
            stores[kept++] = *store;
    }
    warp->stores.count = kept;
}

void check_stores_have_read(Block *block) {
    for (Warp *warp = block->warps; warp < block->warps + block->warp_count; warp++)
        for (const Store *store = warp->stores.items, *end = store + warp->stores.count; store < end; store++)
            if (!store->has_been_read)
                report(warp, store->lane, "unfinished-copy",
                       "the block ends before a bulk store has read its source");
}
