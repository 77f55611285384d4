/* Finding an entry in a sequence's cache. An entry is a position, or in a pooled cache `stride` of them. */
#pragma once

#include "ops/ops.h"

static inline pm_span *span_in(const pm_op *op, pm_cache_place place, const pm_step *step, int token, int span,
                               int kv_head) {
    uint8_t *page = sequence_of(step, token)->pages[span * step->page_groups + place.group];
    return (pm_span *)(page + place.offset + (size_t)kv_head * pm_span_bytes(&op->cache.shape));
}

static inline pm_span *span_of(const pm_op *op, const pm_step *step, int token, int span, int kv_head) {
    return span_in(op, op->cache.place, step, token, span, kv_head);
}

/* The first position that a window sees. */
static inline int first_seen(pm_cache_place place, int position) {
    const int window = place.window;
    return window == 0 ? 0 : place.chunked ? position / window * window : max_int(0, position - window + 1);
}

/* Where a span that is stored in rows has its entry `at`. */
static inline pm_entry entry_of(const pm_cache_shape *shape, const pm_span *span, int at) {
    const uint8_t *key = span->keys + (size_t)at * pm_cache_row_bytes(shape->key_type, shape->key_width);
    const size_t value = pm_key_bytes(shape) + (size_t)at * pm_cache_row_bytes(shape->value_type, shape->value_width);
    return (pm_entry){key, shape->value_type == PM_CACHE_KEYS ? key : span->keys + value};
}
