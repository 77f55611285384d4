/* For replay.py: a stand-in for pool.c that times a job's items on one thread, and a simulation of the real pool. */
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "dealing.h"
#include "run.h"
#include "simd/cpu.h"

/* For each stage the log gets the serial nanoseconds before it, its count of items, and each item's nanoseconds. */
struct pm_pool {
    int threads, nodes;
    float *log;
};

static float lap(int64_t *since) {
    const int64_t before = *since;
    return (float)((*since = pm_nanoseconds()) - before);
}

/* Each item runs as the thread that it is dealt to, so that it prefetches what it would there. */
void pm_pool_run(pm_pool *pool, pm_job job) {
    const uint64_t mode = float_mode();
    set_float_mode(KERNEL_FLOAT_MODE);
    int64_t clock = pm_nanoseconds();
    for (int items = 1; items;) {
        items = job.advance(job.context, 0);
        *pool->log++ = lap(&clock), *pool->log++ = (float)items;
        for (int thread = 0; thread < pool->threads; thread++) {
            const pm_place place = pm_place_of(thread, pool->threads, pool->nodes);
            const pm_range own = pm_dealt(&place, (pm_range){thread, thread + 1}, items);
            lap(&clock);
            for (int item = own.begin; item < own.end; item++) {
                job.run(job.context, thread, item, item + 1 < own.end ? item + 1 : PM_NO_ITEM);
                *pool->log++ = lap(&clock);
            }
        }
    }
    set_float_mode(mode);
}

/* Run a program's stages [start, stop). Returns the numbers that were logged. */
long record(const pm_program *program, const pm_step *step, int start, int stop, float *log) {
    pm_pool pool = {program->threads, program->nodes, log};
    while (start < stop) start = pm_run(program, &pool, step, start, stop).stage;
    return pool.log - log;
}

typedef struct {
    pm_place place;
    pm_range left; /* of its own items */
    double clock;
    int turn, done;    /* whose items it is taking, and how many of those it has run */
    int team_left;     /* in a team's first member */
    double team_clock; /* when the team's counter is free */
} simulated;

/* Add to a counter that others use too. Its cache line serves one thread at a time. */
static void count(double *clock, double *counter, double transfer) { *clock = *counter = fmax(*clock, *counter) + transfer; }

/* How long a stage takes by the rules of pool.c, where a cache line needs `transfer` to reach another core. */
double simulate(const float *item_times, int items, int threads, int nodes, double transfer) {
    simulated *all = calloc((size_t)threads, sizeof *all);
    if (!all) return NAN;
    if (threads == 1) transfer = 0;
    for (int t = 0; t < threads; t++) {
        const pm_place place = pm_place_of(t, threads, nodes);
        const pm_range team = pm_dealt(&place, place.team, items);
        /* The announcement, the claims and the stage's inputs each come from another core. */
        all[t] = (simulated){place, pm_dealt(&place, (pm_range){t, t + 1}, items), 3 * transfer,
                             .team_left = team.end - team.begin};
    }
    double end = 0, root_clock = 0;
    for (int unfinished = items; unfinished;) {
        simulated *s = all;
        for (simulated *other = all; other < all + threads; other++) s = other->clock < s->clock ? other : s;
        simulated *owner = all + pm_owner_in_turn(&s->place, (int)(s - all), s->turn, threads);
        if (owner->left.begin < owner->left.end) {
            s->clock += owner == s ? item_times[s->left.begin++] : item_times[--owner->left.end] + 2 * transfer;
            s->done++;
            continue;
        }
        simulated *team = all + owner->place.team.begin;
        if (s->done) {
            count(&s->clock, &team->team_clock, transfer);
            if (!(team->team_left -= s->done) && threads > PM_TEAM_THREADS) count(&s->clock, &root_clock, transfer);
            unfinished -= s->done, end = fmax(end, s->clock), s->done = 0;
        }
        s->clock += ++s->turn == s->place.team.end - s->place.team.begin ? PM_PATIENCE_NS : transfer;
        if (s->turn == threads) s->clock = INFINITY;
    }
    free(all);
    return end;
}

enum { PASSES = 20000 };

static void pass_on(atomic_int *ball, int first) {
    for (int turn = first; turn < PASSES; turn += 2) {
        while (atomic_load(ball) != turn) cpu_relax();
        atomic_store(ball, turn + 1);
    }
}

static void *answer(void *ball) { return pass_on(ball, 1), NULL; }

/* The nanoseconds that a written cache line takes to reach a second thread, which needs a core of its own. */
double measure_transfer(void) {
    _Alignas(128) atomic_int ball = 0;
    pthread_t other;
    if (pthread_create(&other, NULL, answer, &ball)) return NAN;
    int64_t clock = pm_nanoseconds();
    pass_on(&ball, 0);
    const double passed = lap(&clock);
    pthread_join(other, NULL);
    return passed / PASSES;
}
