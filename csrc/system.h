/* What the runtime asks of the operating system: threads, sleeping and the time. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

int64_t pm_nanoseconds(void);
int64_t pm_process_id(void);

/* Offer the core to another thread that is ready to run. */
void pm_yield(void);

/* A pthread, or a Windows handle. */
typedef uintptr_t pm_thread;

/* Must outlive its thread. */
typedef struct {
    void (*run)(void *argument);
    void *argument;
} pm_task;

/* Start a thread that takes none of the program's signals. Returns false if the system has no room for it. */
bool pm_thread_start(pm_thread *thread, pm_task *task);
void pm_thread_join(pm_thread thread);

/* A place where threads sleep until a word changes. Creating one returns NULL if there is no memory. */
typedef struct pm_bed pm_bed;
pm_bed *pm_bed_create(void);
void pm_bed_destroy(pm_bed *bed);
void pm_sleep_while(pm_bed *bed, const _Atomic uint64_t *word, uint64_t value);
/* To be called after the word has changed. */
void pm_wake_all(pm_bed *bed);
