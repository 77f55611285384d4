/* A bare read of memory, to show how fast the machine can deliver it. */
#pragma once

#include <stddef.h>

#include "pool.h"

enum { PM_READ_ITEM_BYTES = 1 << 20 };

/* Both take whole items. The threads write the memory themselves, so that each page lies near its reader. */
void pm_fill_memory(pm_pool *pool, uint8_t *memory, int items);

/* Each thread reads `streams` (1, 2, 4 or 8) runs side by side, and prefetches `ahead` bytes in front of each unless
 * that is 0. Returns the sum of the first byte of every cache line. */
uint64_t pm_read_memory(pm_pool *pool, const uint8_t *memory, int items, int streams, int ahead);
