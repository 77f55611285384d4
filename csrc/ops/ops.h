/* What the ops share, and what the walk over stages asks of them. */
#pragma once

#include <stdatomic.h>
#include <string.h>

#include "plan.h"

/* One thread's view of a step. */
typedef struct {
    const pm_kernels *kernels;
    const pm_step *step;
    uintptr_t spaces[4]; /* by pm_space */
    void *scratch;
    int threads, nodes;
    pm_fetching fetching;
    atomic_int *bad_router; /* the lowest layer whose router met a value that is not finite */
} pm_worker;

/* What a thread will read after its item, for prefetching. */
typedef struct {
    const uint8_t *next[2]; /* the first reads of its next item, or NULL */
    size_t fetched;         /* as in pm_product */
} pm_ahead;

typedef struct {
    void (*row)(const pm_op *op, const pm_worker *worker, int token); /* row ops have only this and `scratch` */
    int (*prepare)(const pm_op *op, const pm_worker *worker);         /* fills the workspace; returns the items */
    /* Optional: the `number`-th panel or span that an item reads, or NULL if it has no more. */
    const uint8_t *(*read)(const pm_op *op, const pm_worker *worker, int item, int number);
    void (*run)(const pm_op *op, const pm_worker *worker, int item, pm_ahead *ahead);
    size_t (*workspace)(const pm_op *op, int capacity);
    size_t (*scratch)(const pm_op *op);
} pm_op_class;

extern const pm_op_class pm_embed, pm_norm, pm_add, pm_multiply, pm_scale, pm_apply, pm_clamp, pm_join, pm_quantize,
    pm_angles, pm_rope, pm_temperature, pm_sum, pm_balance, pm_route, pm_store, pm_matmul, pm_glu, pm_down, pm_attend,
    pm_pooling, pm_rank, pm_conv, pm_scan;

static inline int min_int(int a, int b) { return a < b ? a : b; }
static inline int max_int(int a, int b) { return a > b ? a : b; }
static inline int pieces(int whole, int piece) { return (whole + piece - 1) / piece; }

/* NULL for an operand that is absent. */
static inline void *head_of(const pm_worker *worker, const pm_value *value, int token, int head) {
    const size_t row = (size_t)(value->space == PM_OUTPUT ? worker->step->output_rows[token] : token);
    return (void *)(worker->spaces[value->space] + value->offset + row * value->stride + (size_t)head * value->step);
}

static inline void *row_of(const pm_worker *worker, const pm_value *value, int token) {
    return head_of(worker, value, token, 0);
}
static inline void *workspace_of(const pm_op *op, const pm_worker *worker) {
    return (void *)(worker->spaces[PM_ARENA] + op->workspace);
}
static inline const pm_sequence *sequence_of(const pm_step *step, int token) {
    return step->sequences + step->owners[token];
}
static inline float *weights_of(const pm_routing *routing, int max_k) { return (float *)(routing->ids + max_k); }

/* The tokens that an op runs for. */
static inline int scope_size(const pm_op *op, const pm_step *step) {
    return op->tail ? step->wanted_count : step->tokens;
}
static inline const int32_t *scope_of(const pm_op *op, const pm_step *step) {
    return op->tail ? step->wanted : step->everyone;
}
