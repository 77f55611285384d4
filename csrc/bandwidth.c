#include "bandwidth.h"

#include <stdatomic.h>
#include <string.h>

/* Memory arrives in whole lines, so one load for each is a full read, and leaves room for the most misses in flight. */
enum { LINE = 64 };

typedef struct {
    uint8_t *memory;
    int items, streams, ahead;
    _Atomic uint64_t sum;
} pass;

static int one_stage(void *context, int thread) {
    (void)thread;
    pass *p = context;
    const int items = p->items;
    p->items = 0;
    return items;
}

static void fill_item(void *context, int thread, int item, int next) {
    (void)thread, (void)next;
    memset(((pass *)context)->memory + (size_t)item * PM_READ_ITEM_BYTES, 1, PM_READ_ITEM_BYTES);
}

static inline uint64_t read_streams(const uint8_t *start, int streams, int ahead) {
    const size_t length = PM_READ_ITEM_BYTES / (size_t)streams;
    uint64_t sum = 0;
    for (size_t at = 0; at < length; at += LINE)
        for (int stream = 0; stream < streams; stream++) {
            const uint8_t *line = start + (size_t)stream * length + at;
            if (ahead) __builtin_prefetch((const void *)((uintptr_t)line + (uintptr_t)ahead), 0, 2);
            sum += *(const volatile uint8_t *)line;
        }
    return sum;
}

/* With a constant count each stream has a load instruction of its own, which is how prefetchers tell them apart. */
static void read_item(void *context, int thread, int item, int next) {
    (void)thread, (void)next;
    pass *p = context;
    const uint8_t *start = p->memory + (size_t)item * PM_READ_ITEM_BYTES;
    atomic_fetch_add(&p->sum, p->streams == 8   ? read_streams(start, 8, p->ahead)
                              : p->streams == 4 ? read_streams(start, 4, p->ahead)
                              : p->streams == 2 ? read_streams(start, 2, p->ahead)
                                                : read_streams(start, 1, p->ahead));
}

void pm_fill_memory(pm_pool *pool, uint8_t *memory, int items) {
    pass p = {.memory = memory, .items = items};
    pm_pool_run(pool, (pm_job){&p, one_stage, fill_item});
}

uint64_t pm_read_memory(pm_pool *pool, const uint8_t *memory, int items, int streams, int ahead) {
    pass p = {.memory = (uint8_t *)memory, .items = items, .streams = streams, .ahead = ahead};
    pm_pool_run(pool, (pm_job){&p, one_stage, read_item});
    return atomic_load(&p.sum);
}
