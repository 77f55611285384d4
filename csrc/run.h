/* The walk over a plan's stages. */
#pragma once

#include "plan.h"
#include "pool.h"

/* Either wide ops that do not depend on each other, or a chain of row ops. */
typedef struct {
    int first, count;    /* ops */
    int64_t nanoseconds; /* running totals, for profiles */
    int64_t serial_nanoseconds, barriers;
} pm_stage;

/* How one wide op's items fit among its stage's. Each NUMA node takes an equal run of them. */
typedef struct {
    int items;
    int node_end; /* where its run ends, among one node's items of the stage */
} pm_numbering;

typedef struct {
    const pm_kernels *kernels;
    const pm_op *ops;
    pm_stage *stages;
    pm_numbering *numberings; /* [ops]: room for those of one stage */
    char *arena;
    char *rooms; /* [threads][room_bytes]: PM_ROOM_HEAD bytes, the local values, and then the ops' scratch */
    size_t room_bytes, local_bytes;
    int threads, nodes;
    pm_fetching fetching;
} pm_program;

enum { PM_ROOM_HEAD = 128, PM_NO_LAYER = 0x7fffffff };

typedef struct {
    int stage;      /* the next to run */
    int bad_router; /* a layer, or PM_NO_LAYER */
} pm_progress;

/* Run stages [start, stop). Returns early at a bad router, and now and then so that signals can be handled. */
pm_progress pm_run(const pm_program *program, pm_pool *pool, const pm_step *step, int start, int stop);
