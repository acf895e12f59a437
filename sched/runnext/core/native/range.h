/* Consecutive tiles in one word. Its owner takes them from the front, and a thief takes the back
 * half. Tiles are numbered through the whole job, so the word alone says what work it holds. */

#pragma once

#include "system.h"

typedef _Atomic uint64_t Range;

static inline uint64_t range_pack(uint32_t begin, uint32_t end)
{
    return (uint64_t)begin << 32 | end;
}

static inline uint32_t range_begin(uint64_t word) { return (uint32_t)(word >> 32); }

static inline uint32_t range_end(uint64_t word) { return (uint32_t)word; }

static inline uint32_t range_length(uint64_t word) { return range_end(word) - range_begin(word); }

/* For the owner. */
static inline bool range_take_first(Range *range, uint32_t *tile)
{
    uint64_t word = atomic_load(range);
    while (range_length(word)) {
        *tile = range_begin(word);
        if (atomic_compare_exchange_weak(range, &word, range_pack(*tile + 1, range_end(word))))
            return true;
    }
    return false;
}

/* For the owner, with the tile that it took last. */
static inline void range_put_back(Range *range, uint32_t tile)
{
    uint64_t rest = atomic_exchange(range, 0);
    atomic_store(range, range_pack(tile, tile + 1 + range_length(rest)));
}

/* Returns the back half, rounded up, which is empty if the range was. */
static inline uint64_t range_steal(Range *range)
{
    uint64_t word = atomic_load(range);
    while (range_length(word)) {
        uint32_t middle = range_begin(word) + range_length(word) / 2;
        if (atomic_compare_exchange_weak(range, &word, range_pack(range_begin(word), middle)))
            return range_pack(middle, range_end(word));
    }
    return 0;
}
