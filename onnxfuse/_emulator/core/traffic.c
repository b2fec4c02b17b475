#include "traffic.h"

enum { SECTOR_BYTES = 32, BANKS = 32, BANK_BYTES = 4 };

static bool contains(const uint64_t *values, uint32_t count, uint64_t value) {
    while (count--)
        if (values[count] == value) return true;
    return false;
}

uint32_t count_sectors(const uint64_t addresses[LANES], Mask mask) {
    uint64_t seen[LANES], highest = 0;
    uint32_t count = 0;
    EACH_ACTIVE(lane, mask) {
        uint64_t sector = addresses[lane] / SECTOR_BYTES;
        /* Addresses mostly rise with the lane, and then no search is needed. */
        if (sector > highest || (sector < highest && !contains(seen, count, sector))) seen[count++] = sector;
        highest = MAX(highest, sector);
    }
    return count;
}

/* Lanes that read the same unit share one broadcast; different units in the same banks take turns. */
static uint32_t count_passes(const uint32_t addresses[LANES], Mask lanes, uint32_t unit_shift,
                             uint32_t units_per_pass) {
    uint64_t units[BANKS][LANES];
    uint8_t counts[BANKS] = {0};
    uint32_t passes = 1;
    EACH_ACTIVE(lane, lanes) {
        uint32_t unit = addresses[lane] >> unit_shift, bank = unit & (units_per_pass - 1);
        if (contains(units[bank], counts[bank], unit)) continue;
        units[bank][counts[bank]++] = unit;
        passes = MAX(passes, counts[bank]);
    }
    return passes;
}

/* A pass serves 128 bytes: all the lanes for 4-byte accesses, half for 8-byte, a quarter for 16-byte. */
uint32_t count_bank_conflicts(const uint32_t addresses[LANES], Mask mask, uint32_t size) {
    uint32_t unit_shift = __builtin_ctz(MAX(size, BANK_BYTES)), width = BANKS * BANK_BYTES >> unit_shift;
    uint32_t conflicts = 0;
    for (uint32_t first = 0; first < LANES; first += width) {
        Mask lanes = mask & (ALL_LANES >> (LANES - width) << first), banks = 0;
        EACH_ACTIVE(lane, lanes) banks |= 1u << (addresses[lane] >> unit_shift & (width - 1));
        if (__builtin_popcount(banks) != __builtin_popcount(lanes))
            conflicts += count_passes(addresses, lanes, unit_shift, width) - 1;
    }
    return conflicts;
}
