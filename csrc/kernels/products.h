/* The contract of the matrix kernels. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    PM_GROUP = 32,        /* activations that share a scale */
    PM_PANEL_ROWS = 32,   /* weight rows in one product: one group of the next product's input */
    PM_PACKED = 64,       /* above every GGML type id; added to one, it names that format's packed layout */
    PM_FORMAT_LIMIT = 2 * PM_PACKED,
};

/* 32 activations, each `scale * codes[i]`. Integer formats of every kind multiply these. */
typedef struct {
    int8_t codes[PM_GROUP]; /* -127 to 127 */
    float scale;
    float sum;           /* of the codes */
    int32_t minus_sum;   /* the same, negated: times a format's zero, it starts an integer sum */
    int32_t minus_first; /* likewise for the first 16 codes. With HALF_SUMS, each of these two is a pair of sums */
} pm_block;

/* How one token's product reads a packed panel. It changes no result, and CPUs differ in which way is fastest. */
typedef struct {
    int streams; /* parts of the panel that are read side by side: 1, 2 or 4 */
    int lead;    /* bytes that are prefetched ahead of the reading, in all the streams together */
} pm_fetching;

/* One panel of weights times some tokens. A token's result does not depend on the other tokens or rows.
 * Nothing outside the rows is read, and no alignment is assumed of them. A packed panel has all PM_PANEL_ROWS rows. */
typedef struct {
    const uint8_t *weights; /* [rows][stride] */
    const uint8_t *next[2]; /* like panels that follow, to prefetch; any address will do */
    size_t *fetched;        /* how many bytes from `weights` on were prefetched; then, from `next[0]` on */
    size_t stride, row_bytes;
    int rows;    /* 1 to PM_PANEL_ROWS */
    int columns; /* whole blocks */
    int tokens;
    const void *const *inputs; /* per token: pm_block for integer formats, float for float formats */
    float *sums;               /* [tokens][PM_PANEL_ROWS]; entries past `rows` hold anything */
    pm_fetching fetching;
} pm_product;

typedef struct {
    int block, block_bytes; /* a block of 1 marks a float format, and 0 a format without kernels */
    void (*multiply)(const pm_product *product);
    void (*dequantize)(const uint8_t *blocks, float *values, size_t count);
    /* Only in a packed layout, which has no `dequantize`: make one panel from up to PM_PANEL_ROWS rows of a file. */
    void (*pack)(const uint8_t *rows, size_t stride, int count, int blocks, uint8_t *panel);
} pm_format;
