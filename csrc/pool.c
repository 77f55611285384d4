#include "pool.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "dealing.h"
#include "simd/cpu.h"

enum {
    SPIN_NS = 50000,    /* longer than a row chain or an uneven last item */
    AWAKE_NS = 2000000, /* longer than Python's work between two steps */
    APART = 128,        /* lines are fetched in pairs */
};

/* The word that announces a stage: its number in the high half, and its items in the low. No items end the job. */
static int items_of(uint64_t stage) { return (int)(uint32_t)stage; }
static const uint64_t NEXT_STAGE = 1ull << 32;

/* The claims on a thread's items are one word: a stage's number, the items that thieves took from the back, and those
 * that the owner took from the front. Under another stage's number, none is taken, so nobody has to reset it. A thread
 * that holds an item keeps the stage from ending, so a claim that succeeds belongs to the current stage. */
enum { COUNT_BITS = 21, RENEWAL_STAGES = 64 };
_Static_assert(PM_THREAD_ITEM_LIMIT == (1 << COUNT_BITS) - 1, "a count of claims holds a thread's items");
static uint64_t no_claims(uint64_t stage) { return stage >> 32 << 2 * COUNT_BITS; }

typedef struct {
    _Alignas(APART) _Atomic uint64_t claims;
    /* In a team's first member: the team's items that are done, and the last stage in which they all were. */
    _Alignas(APART) atomic_int team_done;
    _Atomic uint64_t team_finished;
    _Alignas(APART) pm_place place;
    pm_pool *pool;
    pm_task task;
    pm_thread id;
} member;

struct pm_pool {
    _Alignas(APART) atomic_int done; /* items of the teams that have finished */
    _Alignas(APART) _Atomic uint64_t stage;
    _Alignas(APART) atomic_int sleepers;
    atomic_bool closing;
    pm_job job;
    int threads, started;
    int64_t spin_ns;
    pm_bed *bed;
    void *memory; /* the allocation that this lies in */
    member members[];
};

static void announce(pm_pool *pool, uint64_t last, int items) {
    atomic_store(&pool->stage, last - (uint64_t)items_of(last) + NEXT_STAGE + (uint64_t)items);
    if (atomic_load(&pool->sleepers)) pm_wake_all(pool->bed);
}

static bool has_news(pm_pool *pool, uint64_t seen) { return atomic_load(&pool->stage) != seen; }

static bool watch_for_news(pm_pool *pool, uint64_t seen, int64_t nanoseconds) {
    if (has_news(pool, seen)) return true;
    for (int64_t start = pm_nanoseconds(), waited = 0; waited < nanoseconds; waited = pm_nanoseconds() - start) {
        if (waited >= pool->spin_ns) pm_yield();
        for (int turn = 0; turn < 16; turn++, cpu_relax())
            if (has_news(pool, seen)) return true;
    }
    return false;
}

static void await_news(pm_pool *pool, uint64_t seen) {
    if (watch_for_news(pool, seen, AWAKE_NS)) return;
    atomic_fetch_add(&pool->sleepers, 1);
    pm_sleep_while(pool->bed, &pool->stage, seen);
    atomic_fetch_sub(&pool->sleepers, 1);
}

static void start_stage(pm_pool *pool, int thread, uint64_t last) {
    /* Renew each thread's claims now and then: if it gets no items for long, their number would come round again. */
    if ((last >> 32) % RENEWAL_STAGES == 0)
        atomic_store(&pool->members[(last >> 32) / RENEWAL_STAGES % (uint64_t)pool->threads].claims,
                     no_claims(last) + PM_THREAD_ITEM_LIMIT);
    announce(pool, last, pool->job.advance(pool->job.context, thread));
}

/* Run the items of `owner` until none is left. Returns how many. */
static int drain(pm_pool *pool, int thread, int owner, uint64_t stage) {
    member *theirs = pool->members + owner;
    const pm_range dealt = pm_dealt(&theirs->place, (pm_range){owner, owner + 1}, items_of(stage));
    if (dealt.begin == dealt.end) return 0;
    const bool own = owner == thread;
    int done = 0;
    for (uint64_t seen = atomic_load(&theirs->claims); !has_news(pool, stage);) {
        const uint64_t claims = (seen ^ no_claims(stage)) >> 2 * COUNT_BITS ? no_claims(stage) : seen;
        const int begin = dealt.begin + (int)(claims & PM_THREAD_ITEM_LIMIT);
        const int end = dealt.end - (int)(claims >> COUNT_BITS & PM_THREAD_ITEM_LIMIT);
        if (begin >= end) break;
        const uint64_t more = claims + (own ? 1 : 1 << COUNT_BITS);
        if (!atomic_compare_exchange_weak(&theirs->claims, &seen, more)) continue;
        const int next = end - begin == 1 ? PM_NO_ITEM : own ? begin + 1 : end - 2;
        pool->job.run(pool->job.context, thread, own ? begin : end - 1, next);
        done++;
        seen = more;
    }
    return done;
}

/* Add to a count. Returns whether that completes it, and then leaves it at zero for the next stage. */
static bool completes(atomic_int *count, int added, int whole) {
    if (atomic_fetch_add(count, added) + added != whole) return false;
    atomic_store_explicit(count, 0, memory_order_relaxed);
    return true;
}

static void take_part(pm_pool *pool, int thread, uint64_t stage) {
    const pm_place *own = &pool->members[thread].place;
    const int items = items_of(stage), teammates = own->team.end - own->team.begin;
    for (int turn = 0; turn < pool->threads && !has_news(pool, stage); turn++) {
        if (turn == teammates && pool->spin_ns && watch_for_news(pool, stage, PM_PATIENCE_NS)) return;
        const int owner = pm_owner_in_turn(own, thread, turn, pool->threads);
        const pm_place *place = &pool->members[owner].place;
        member *team = pool->members + place->team.begin;
        if (turn >= teammates && atomic_load_explicit(&team->team_finished, memory_order_relaxed) == stage) continue;
        const int done = drain(pool, thread, owner, stage);
        if (!done) continue;
        const pm_range dealt = pm_dealt(place, place->team, items);
        const int team_items = dealt.end - dealt.begin;
        if (!completes(&team->team_done, done, team_items)) continue;
        atomic_store_explicit(&team->team_finished, stage, memory_order_relaxed);
        if (team_items == items || completes(&pool->done, team_items, items)) start_stage(pool, thread, stage);
    }
}

static void serve(void *argument) {
    member *self = argument;
    pm_pool *pool = self->pool;
    set_float_mode(KERNEL_FLOAT_MODE);
    for (uint64_t stage; stage = atomic_load(&pool->stage), !atomic_load(&pool->closing); await_news(pool, stage))
        if (items_of(stage)) take_part(pool, (int)(self - pool->members), stage);
}

void pm_pool_run(pm_pool *pool, pm_job job) {
    const uint64_t mode = float_mode();
    set_float_mode(KERNEL_FLOAT_MODE);
    pool->job = job;
    start_stage(pool, 0, atomic_load(&pool->stage));
    for (uint64_t stage; items_of(stage = atomic_load(&pool->stage)); await_news(pool, stage))
        take_part(pool, 0, stage);
    set_float_mode(mode);
}

pm_pool *pm_pool_create(int threads, int cores, int nodes) {
    char *memory = malloc(APART + sizeof(pm_pool) + (size_t)threads * sizeof(member));
    pm_bed *bed = memory ? pm_bed_create() : NULL;
    if (!bed) return free(memory), NULL;
    pm_pool *pool = (pm_pool *)(memory + -(uintptr_t)memory % APART);
    *pool = (pm_pool){
        .threads = threads, .started = 1, .spin_ns = threads <= cores ? SPIN_NS : 0, .bed = bed, .memory = memory};
    for (int t = 0; t < threads; t++)
        pool->members[t] =
            (member){.place = pm_place_of(t, threads, nodes), .pool = pool, .task = {serve, pool->members + t}};
    for (member *m = pool->members + 1; pool->started < threads && pm_thread_start(&m->id, &m->task); m++)
        pool->started++;
    if (pool->started == threads) return pool;
    pm_pool_destroy(pool);
    return NULL;
}

pm_thread pm_pool_handle(const pm_pool *pool, int thread) { return pool->members[thread].id; }

void pm_pool_destroy(pm_pool *pool) {
    atomic_store(&pool->closing, true);
    announce(pool, atomic_load(&pool->stage), 0);
    for (int t = 1; t < pool->started; t++) pm_thread_join(pool->members[t].id);
    pm_bed_destroy(pool->bed);
    free(pool->memory);
}
