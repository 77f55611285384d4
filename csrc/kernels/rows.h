/* The contract of the kernels that work on one row of floats, or finish a panel's sums. Any count is allowed
 * unless stated, and an output may be an input. */
#pragma once

#include <stdbool.h>

#include "kernels/products.h"

#define LOG2_E 1.44269504f

/* PM_GELU is the approximation by tanh. The root is of the magnitude, and keeps the sign. */
typedef enum { PM_SILU, PM_GELU, PM_EXACT_GELU, PM_SIGMOID, PM_SOFTPLUS, PM_EXP, PM_ROOT } pm_function;

/* How an expert joins its gate g and its up projection u, given a limit c, which is 0 for none. */
typedef enum {
    PM_SWIGLU,       /* silu(g) * u; with c, min(silu(g), c) * clamp(u, c) */
    PM_CLAMPED_GLU,  /* silu(min(g, c)) * clamp(u, c); without c, as the first */
    PM_SOFT_GLU,     /* 4 tanh(g / 4) sigmoid(g) * c tanh(u / c) */
    PM_GEGLU,        /* gelu(g) * u */
    PM_SHIFTED_GLU,  /* g' * sigmoid(1.702 g') * (clamp(u, c) + 1), with g' = min(g, c) */
    /* These have no gate. */
    PM_SQUARED_RELU, /* max(u, 0)^2 */
    PM_GELU_ALONE,
    PM_EXACT_GELU_ALONE,
} pm_activation;

/* A panel's sums, standing for `sums * scale + bias`. */
typedef struct {
    const float *sums; /* [tokens][PM_PANEL_ROWS] */
    const float *bias; /* [rows] or NULL */
    float scale;
    int rows, tokens;
} pm_sums;

typedef struct {
    pm_sums gate, up;
    const float *input_weights; /* [tokens] or NULL: a further factor on both sums */
    pm_activation activation;
    float limit;
    bool quantized; /* write one pm_block for each token, or else floats */
} pm_gating;

typedef struct {
    void (*quantize)(const float *x, pm_block *blocks, int count); /* whole groups */
    /* x / sqrt(sum of squares / divisor + epsilon) * weight; weight may be NULL */
    void (*normalize)(const float *x, const float *weight, float *out, int count, float divisor, float epsilon);
    void (*add)(const float *a, const float *b, float *out, int count);
    void (*multiply)(const float *a, const float *b, float *out, int count);
    void (*scale)(const float *x, float factor, float *out, int count);
    float (*sum)(const float *x, int count);
    void (*centre)(const float *x, float *out, int count); /* subtracts the mean */
    void (*clamp)(const float *x, float low, float high, float *out, int count);
    void (*apply)(pm_function function, const float *x, float *out, int count);
    /* `turns` is [2][pairs]: cosines, then sines. Pairs are neighbours, or else `pairs` apart. */
    void (*rotate)(const float *x, const float *turns, float *out, int pairs, bool adjacent);

    /* Write each token's sums at `targets[token] + row`, soft-capped unless `cap` is 0. */
    void (*write_sums)(const pm_sums *sums, float cap, void *const *targets, int row);
    /* Add them there instead, times each token's weight. */
    void (*add_sums)(const pm_sums *sums, const float *weights, void *const *targets, int row);
    void (*gate_sums)(const pm_gating *gating, void *const *targets, int row);
} pm_row_kernels;
