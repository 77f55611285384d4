#define _POSIX_C_SOURCE 200809L
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "simd/cpu.h"

enum {
    SPIN_NS = 50000,    /* longer than a row chain or an uneven last item */
    AWAKE_NS = 2000000, /* longer than Python's work between two steps */
    STACK_BYTES = 1 << 20,
    APART = 128, /* lines are fetched in pairs */
};

/* The items that a thread has yet to start: begin in the low word, end in the high one. Its owner takes from the
 * front and others from the back. A thread that holds an item keeps the stage from ending, so a claim that
 * succeeds always belongs to the current stage, however late the thread was. */
typedef struct {
    _Alignas(APART) _Atomic uint64_t range;
    pm_pool *pool;
    pthread_t id;
} member;

struct pm_pool {
    _Alignas(APART) atomic_int unfinished;  /* items of this stage */
    _Alignas(APART) atomic_int open_ranges; /* those not yet empty, so that idle threads need not look at each */
    _Alignas(APART) atomic_uint epoch;      /* changes when there is something new to see */
    atomic_int sleepers;
    atomic_bool job_done, closing;
    pm_job job;
    int threads, started;
    int64_t spin_ns;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    member members[];
};

int64_t pm_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void announce(pm_pool *pool) {
    atomic_fetch_add(&pool->epoch, 1);
    if (atomic_load(&pool->sleepers) == 0) return;
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

static bool has_news(pm_pool *pool, unsigned seen) { return atomic_load(&pool->epoch) != seen; }

static void await_news(pm_pool *pool, unsigned seen) {
    if (has_news(pool, seen)) return;
    for (int64_t start = pm_nanoseconds(), waited = 0; waited < AWAKE_NS; waited = pm_nanoseconds() - start) {
        if (waited >= pool->spin_ns) sched_yield();
        for (int turn = 0; turn < 16; turn++, cpu_relax())
            if (has_news(pool, seen)) return;
    }
    pthread_mutex_lock(&pool->lock);
    atomic_fetch_add(&pool->sleepers, 1);
    while (!has_news(pool, seen)) pthread_cond_wait(&pool->wake, &pool->lock);
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->lock);
}

static void start_stage(pm_pool *pool, int thread) {
    const uint64_t items = (uint64_t)pool->job.advance(pool->job.context, thread), threads = (uint64_t)pool->threads;
    atomic_store_explicit(&pool->unfinished, (int)items, memory_order_relaxed);
    atomic_store_explicit(&pool->open_ranges, (int)(items < threads ? items : threads), memory_order_relaxed);
    for (uint64_t t = 0; t < threads; t++) {
        const uint64_t begin = (items * t + threads - 1) / threads, end = (items * (t + 1) + threads - 1) / threads;
        /* An empty range is not written: by then the stage may be over, and the range in use by the next. */
        if (begin < end) atomic_store_explicit(&pool->members[t].range, end << 32 | begin, memory_order_release);
    }
    if (items == 0) atomic_store(&pool->job_done, true);
    announce(pool);
}

/* Run items from one thread's range until it is empty. Returns how many. */
static int drain(pm_pool *pool, int thread, int owner) {
    _Atomic uint64_t *range = &pool->members[owner].range;
    int done = 0;
    for (uint64_t seen = atomic_load_explicit(range, memory_order_relaxed);;) {
        const int begin = (int)(uint32_t)seen, end = (int)(seen >> 32);
        if (begin >= end) return done;
        const bool own = owner == thread;
        const uint64_t rest = own ? seen + 1 : seen - (1ull << 32);
        if (!atomic_compare_exchange_weak_explicit(range, &seen, rest, memory_order_acquire, memory_order_relaxed))
            continue;
        if (end - begin == 1) atomic_fetch_sub_explicit(&pool->open_ranges, 1, memory_order_relaxed);
        const int next = end - begin == 1 ? PM_NO_ITEM : own ? begin + 1 : end - 2;
        pool->job.run(pool->job.context, thread, own ? begin : end - 1, next);
        done++;
        seen = rest;
    }
}

static void work(pm_pool *pool, int thread, atomic_bool *until) {
    const uint64_t mode = float_mode();
    set_float_mode(KERNEL_FLOAT_MODE);
    if (thread == 0) start_stage(pool, thread);
    for (unsigned seen; seen = atomic_load(&pool->epoch), !atomic_load(until); await_news(pool, seen))
        for (int turn = 0; turn < pool->threads && !has_news(pool, seen); turn++) {
            if (turn && !atomic_load_explicit(&pool->open_ranges, memory_order_relaxed)) break;
            const int done = drain(pool, thread, (thread + turn) % pool->threads);
            if (done && atomic_fetch_sub(&pool->unfinished, done) == done) start_stage(pool, thread);
        }
    set_float_mode(mode);
}

static void *serve(void *argument) {
    member *self = argument;
    work(self->pool, (int)(self - self->pool->members), &self->pool->closing);
    return NULL;
}

void pm_pool_run(pm_pool *pool, pm_job job) {
    pool->job = job;
    atomic_store(&pool->job_done, false);
    work(pool, 0, &pool->job_done);
}

pm_pool *pm_pool_create(int threads, int cores) {
    pm_pool *pool = aligned_alloc(APART, sizeof(pm_pool) + (size_t)threads * sizeof(member));
    if (!pool) return NULL;
    *pool = (pm_pool){.threads = threads, .started = 1, .spin_ns = threads <= cores ? SPIN_NS : 0};
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    for (int t = 0; t < threads; t++) pool->members[t] = (member){.pool = pool};

    /* Signals are for the program's own threads. Faults stay deliverable, since blocking those is undefined. */
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV), sigdelset(&blocked, SIGBUS), sigdelset(&blocked, SIGFPE), sigdelset(&blocked, SIGILL);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    for (member *m = pool->members + 1; pool->started < threads && !pthread_create(&m->id, &attributes, serve, m); m++)
        pool->started++;
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (pool->started == threads) return pool;
    pm_pool_destroy(pool);
    return NULL;
}

uintptr_t pm_pool_handle(const pm_pool *pool, int thread) { return (uintptr_t)pool->members[thread].id; }

void pm_pool_destroy(pm_pool *pool) {
    atomic_store(&pool->closing, true);
    announce(pool);
    for (int t = 1; t < pool->started; t++) pthread_join(pool->members[t].id, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
