/* The contract of the kernels for recurrent layers. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* What one token brings to one head. `value` and `out` start at the first column that the recurrence covers. */
typedef struct {
    const float *query, *key, *value, *decay;
    float *out;
    float strength;
} pm_recurrent_token;

enum { PM_STATE_COLUMNS = 64 }; /* the most that a kernel holds in its scratch at once */

/* Some columns of one head's state S, [key_width][stride], take in each token's key and value and answer its query:
 *     S = decay * S;   S += outer(key, strength * (value - key . S if `corrects` else value));   out = query . S
 * which is Mamba-2 without the correction and the delta rule with it. Columns do not interact, and the result does
 * not depend on how many tokens come at once. */
typedef struct {
    const float *before; /* may be `after` */
    float *after;        /* or NULL, to drop the state */
    float *scratch;      /* [key_width][PM_STATE_COLUMNS] */
    const pm_recurrent_token *tokens;
    int count; /* of tokens, at least one */
    int key_width, columns, stride;
    int decay_step; /* 1 for a decay per key dimension, 0 for one in all */
    bool corrects;
} pm_recurrence;

static inline int pm_state_stride(int value_width) { return (value_width + 15) / 16 * 16; }

typedef struct {
    void (*recur)(const pm_recurrence *step);
    /* out = silu(bias + sum over j < taps of kernel[j * kernel_stride] * rows[j]); bias may be NULL */
    void (*convolve)(const float *const *rows, const float *kernel, size_t kernel_stride, int taps, const float *bias,
                     float *out, int count);
} pm_recurrent_kernels;
