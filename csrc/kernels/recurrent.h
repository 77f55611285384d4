/* The contract of the kernels for recurrent layers. Each handles one token. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* One head's state S, [key_width][state_stride], takes in a key and a value and answers a query:
 *     S = decay * S;   S += outer(key, strength * (value - key . S if `corrects` else value));   out = query . S
 * which is Mamba-2 without the correction and the delta rule with it. */
typedef struct {
    const float *before; /* may be `after` */
    float *after;
    const float *query, *key, *value, *decay;
    float *out;
    float strength;
    int key_width, value_width;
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
