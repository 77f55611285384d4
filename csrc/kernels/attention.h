/* The contract of the attention kernels, and the layout of the cache.
 *
 * Both products run on 16-bit integers, which x86 multiplies at twice the rate of floats and without rounding.
 * A query or key is scaled to a length of 32,700, so that no dot product overflows. A value is scaled to a largest
 * entry of 8,191, and a span's probabilities to a sum that keeps their product with it in 31 bits.
 *
 * The softmax is taken over spans fixed by absolute position, which are then folded from left to right. So the
 * result is the same whether one thread or many share a query's spans. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    PM_SPAN = 256,        /* positions in a span, which is also a page of the cache */
    PM_TILE = 16,         /* positions or dimensions side by side in a tile, whatever the vector width */
    PM_SPAN_QUERIES = 48, /* the most in one call of `attend` */
    PM_HEAD_LIMIT = 2048, /* the widest key or value */
};

typedef enum {
    PM_CACHE_I16,  /* tiles of int16 pairs: keys [position / 16][dimension / 2][16], values the other way round */
    PM_CACHE_F16,  /* a row for each position, turned into tiles when read */
    PM_CACHE_Q8_0, /* likewise, with an F16 scale before each 32 signed bytes */
    PM_CACHE_KEYS, /* values only: they are the start of each key, which must be in rows; or there are none */
} pm_cache_type;

typedef struct {
    int key_width, value_width;
    pm_cache_type key_type, value_type;
} pm_cache_shape;

/* One head's span in the cache. Positions that were never stored may hold anything. */
typedef struct {
    float key_scales[PM_SPAN], value_scales[PM_SPAN];
    uint8_t keys[]; /* and after them the values */
} pm_span;

static inline int pm_padded(int width) { return (width + 31) / 32 * 32; }

static inline size_t pm_cache_row_bytes(pm_cache_type type, int width) {
    return (size_t)(type == PM_CACHE_KEYS   ? 0
                    : type == PM_CACHE_Q8_0 ? pm_padded(width) / 32 * 34
                                            : pm_padded(width) * 2);
}

static inline size_t pm_key_bytes(const pm_cache_shape *shape) {
    return PM_SPAN * pm_cache_row_bytes(shape->key_type, shape->key_width);
}

static inline size_t pm_span_bytes(const pm_cache_shape *shape) {
    return sizeof(pm_span) + pm_key_bytes(shape) + PM_SPAN * pm_cache_row_bytes(shape->value_type, shape->value_width);
}

/* A query's softmax so far. An empty one is zero but for `largest`, which is PM_NO_SCORE. */
typedef struct {
    float largest, total; /* the largest score in bits, and the sum of 2^(score - largest) */
    float unused[14];
    float weighted[]; /* [padded value width] */
} pm_softmax;

#define PM_NO_SCORE (-1e30f)

static inline size_t pm_softmax_bytes(int value_width) {
    return sizeof(pm_softmax) + (size_t)pm_padded(value_width) * sizeof(float);
}

typedef struct {
    float scale;     /* from integer products to scores in bits */
    int first, last; /* the positions that it sees: first <= position < last */
} pm_query;

/* An entry that is stored in rows. */
typedef struct {
    const uint8_t *key, *value;
} pm_entry;

/* One of the positions that are pooled: its key, in F16, is weighted by its value plus `bias`, or else by 1. */
typedef struct {
    pm_entry entry;
    const float *bias;
} pm_pooled;

/* Some queries against one span. */
typedef struct {
    const pm_cache_shape *shape;
    const pm_span *span;
    const void *keys, *values; /* as tiles */
    const void *next;          /* the span that follows, to prefetch along with this one's values; or NULL */
    int start;                 /* the span's first position */
    int count;
    const pm_query *queries;
    const int16_t *codes; /* [count][padded key width] */
    char *softmaxes;      /* [count], to fold the span into */
    void *scratch;        /* pm_attend_scratch bytes */
} pm_attention;

static inline size_t pm_attend_scratch(int value_width) {
    return PM_SPAN_QUERIES * (PM_SPAN * sizeof(int16_t) + (size_t)(PM_SPAN + pm_padded(value_width)) * sizeof(int32_t));
}

typedef struct {
    void (*store)(const pm_cache_shape *shape, pm_span *span, int position, const float *key, const float *value);
    /* Write a query's padded codes, and return their scale. */
    float (*encode)(const float *query, int width, int16_t *codes);
    /* Point `work` at its span's tiles. What is stored in rows is made into tiles in `room`, from entries
     * [first, last), which may lie anywhere: the span then gives only their scales. */
    void (*open)(pm_attention *work, const pm_entry *entries, int first, int last, void *room);
    void (*attend)(const pm_attention *work);
    void (*fold)(pm_softmax *into, const pm_softmax *later, int value_width);
    /* For each key of a span in tiles, the sum of its positive products with any number of queries, each scaled. */
    void (*rate)(const pm_attention *work, float ratings[PM_SPAN]);
    /* A mean in which each channel has its own softmax over the members. */
    void (*pool)(const pm_pooled *members, int count, int width, float *out);
} pm_attention_kernels;
