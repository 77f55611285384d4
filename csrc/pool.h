/* Threads that work through a job's stages.
 *
 * A stage ends when its items are done, not when every thread arrives, so a thread that sleeps or has no core
 * delays nobody. There is no leader: whoever finishes a stage's last item starts the next stage, by writing one word.
 * Each thread works out its own items from that, as dealing.h says. */
#pragma once

#include "system.h"

enum {
    PM_NO_ITEM = -1,
    PM_THREAD_ITEM_LIMIT = (1 << 21) - 1, /* in one stage */
    PM_PATIENCE_NS = 2000, /* before stealing from another team, which slows its threads: about one item of decoding */
};

typedef struct {
    void *context;
    /* Called by one thread while no item runs. Returns the number of items in the next stage, or 0 to end the job. */
    int (*advance)(void *context, int thread);
    /* `next` is the item that this thread will probably take next, or PM_NO_ITEM. */
    void (*run)(void *context, int thread, int item, int next);
} pm_job;

typedef struct pm_pool pm_pool;

/* `threads` counts the caller of pm_pool_run. With more threads than `cores`, waiting threads give way at once.
 * `nodes` is from 1 to `threads`. Returns NULL when the system has no room for them. */
pm_pool *pm_pool_create(int threads, int cores, int nodes);
void pm_pool_destroy(pm_pool *pool);

/* The system's thread that works as `thread`, from 1 on, so that the caller can choose where it runs. */
pm_thread pm_pool_handle(const pm_pool *pool, int thread);

/* One job at a time. The caller works too, as thread 0. */
void pm_pool_run(pm_pool *pool, pm_job job);
