/* The operating systems: Windows, and then POSIX. */
#define _POSIX_C_SOURCE 200809L
#include "system.h"

#include <stdatomic.h>
#include <stdlib.h>

enum { STACK_BYTES = 1 << 20 };

#ifdef _WIN32

#include <windows.h>

struct pm_bed {
    SRWLOCK lock;
    CONDITION_VARIABLE wake;
};

int64_t pm_nanoseconds(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&rate);
    return ticks.QuadPart / rate.QuadPart * 1000000000 + ticks.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
}

int64_t pm_process_id(void) { return GetCurrentProcessId(); }
void pm_yield(void) { SwitchToThread(); }

static DWORD WINAPI begin(void *task) { return ((pm_task *)task)->run(((pm_task *)task)->argument), 0; }

bool pm_thread_start(pm_thread *thread, pm_task *task) {
    return (*thread = (pm_thread)CreateThread(NULL, STACK_BYTES, begin, task, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL));
}

void pm_thread_join(pm_thread thread) { WaitForSingleObject((HANDLE)thread, INFINITE), CloseHandle((HANDLE)thread); }

pm_bed *pm_bed_create(void) { return calloc(1, sizeof(pm_bed)); } /* both members start as zeros */
void pm_bed_destroy(pm_bed *bed) { free(bed); }

void pm_sleep_while(pm_bed *bed, const _Atomic uint64_t *word, uint64_t value) {
    AcquireSRWLockExclusive(&bed->lock);
    while (atomic_load(word) == value) SleepConditionVariableSRW(&bed->wake, &bed->lock, INFINITE, 0);
    ReleaseSRWLockExclusive(&bed->lock);
}

void pm_wake_all(pm_bed *bed) {
    AcquireSRWLockExclusive(&bed->lock);
    WakeAllConditionVariable(&bed->wake);
    ReleaseSRWLockExclusive(&bed->lock);
}

#else

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

struct pm_bed {
    pthread_mutex_t lock;
    pthread_cond_t wake;
};

int64_t pm_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

int64_t pm_process_id(void) { return getpid(); }
void pm_yield(void) { sched_yield(); }

static void *begin(void *task) { return ((pm_task *)task)->run(((pm_task *)task)->argument), NULL; }

bool pm_thread_start(pm_thread *thread, pm_task *task) {
    /* A thread inherits the mask. Faults stay deliverable, since blocking those is undefined. */
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV), sigdelset(&blocked, SIGBUS), sigdelset(&blocked, SIGFPE), sigdelset(&blocked, SIGILL);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_t id;
    const bool started = !pthread_create(&id, &attributes, begin, task);
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) *thread = (pm_thread)id;
    return started;
}

void pm_thread_join(pm_thread thread) { pthread_join((pthread_t)thread, NULL); }

pm_bed *pm_bed_create(void) {
    pm_bed *bed = malloc(sizeof *bed);
    if (bed) pthread_mutex_init(&bed->lock, NULL), pthread_cond_init(&bed->wake, NULL);
    return bed;
}

void pm_bed_destroy(pm_bed *bed) { pthread_cond_destroy(&bed->wake), pthread_mutex_destroy(&bed->lock), free(bed); }

void pm_sleep_while(pm_bed *bed, const _Atomic uint64_t *word, uint64_t value) {
    pthread_mutex_lock(&bed->lock);
    while (atomic_load(word) == value) pthread_cond_wait(&bed->wake, &bed->lock);
    pthread_mutex_unlock(&bed->lock);
}

void pm_wake_all(pm_bed *bed) {
    pthread_mutex_lock(&bed->lock);
    pthread_cond_broadcast(&bed->wake);
    pthread_mutex_unlock(&bed->lock);
}

#endif
