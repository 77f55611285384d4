/* The C runtime as a program of its own, for emulation.py to run under qemu.
 *
 * Requests carry the test process's own pointers. Touching one faults; the test process then copies those pages
 * into a shared file, at an offset equal to their address, and they are mapped here at that address too. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "run.h"

enum { PAGE = 4096, MOST_LOANS = 1 << 16 };
enum { RUN, DEQUANTIZE }; /* requests */
enum { DONE, BORROW };    /* answers */

static int shared_file, loan_count;
static struct {
    void *start;
    size_t bytes;
} loans[MOST_LOANS];

static void receive(int64_t *words, size_t count) {
    if (read(STDIN_FILENO, words, 8 * count) != (ssize_t)(8 * count)) _exit(0);
}

static void answer(int64_t kind, int64_t first, int64_t second) {
    if (write(STDOUT_FILENO, (int64_t[]){kind, first, second}, 24) != 24) _exit(1);
}

static void borrow(int signal, siginfo_t *fault, void *context) {
    static atomic_flag busy = ATOMIC_FLAG_INIT;
    (void)signal, (void)context;
    while (atomic_flag_test_and_set(&busy)) usleep(50);
    int64_t page = (int64_t)fault->si_addr / PAGE * PAGE, bytes;
    answer(BORROW, page, 0);
    receive(&bytes, 1);
    void *start = mmap((void *)page, (size_t)bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, shared_file, page);
    if (start == MAP_FAILED || loan_count == MOST_LOANS) _exit(1);
    loans[loan_count].start = start, loans[loan_count++].bytes = (size_t)bytes;
    atomic_flag_clear(&busy);
}

static pm_progress run(const pm_kernels *kernels, const int64_t *request) {
    pm_program program = *(const pm_program *)request[1];
    pm_step step = *(const pm_step *)request[2];
    program.kernels = kernels, step.keep_sums = request[5];
    pm_pool *pool = pm_pool_create(program.threads, 1, program.nodes);
    if (!pool) _exit(1);
    const pm_progress progress = pm_run(&program, pool, &step, (int)request[3], (int)request[4]);
    pm_pool_destroy(pool);
    return progress;
}

/* The argument is the shared file's descriptor. Prints the instruction sets that the CPU has, and uses the last. */
int main(int count, char **arguments) {
    static pm_kernels kernels;
    if (count != 2) return 1;
    shared_file = atoi(arguments[1]);
    for (int isa = 0; pm_isa_name(isa); isa++)
        if (pm_isa_supported(isa)) printf("%s ", pm_isa_name(isa)), pm_isa_install(isa, &kernels);
    puts(""), fflush(stdout);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = borrow, .sa_flags = SA_SIGINFO}, NULL);
    for (int64_t request[6];;) {
        receive(request, 6);
        pm_progress progress = {0};
        if (request[0] == RUN) progress = run(&kernels, request);
        else
            kernels.formats[request[1]].dequantize((const uint8_t *)request[2], (float *)request[3],
                                                   (size_t)request[4]);
        while (loan_count) loan_count--, munmap(loans[loan_count].start, loans[loan_count].bytes);
        answer(DONE, progress.stage, progress.bad_router == PM_NO_LAYER ? -1 : progress.bad_router);
    }
}
