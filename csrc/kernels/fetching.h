/* Asking for weights before they are needed.
 *
 * In a file, a kernel reads a strip of rows side by side, which defeats the hardware's prefetchers. So while it works
 * it asks, in address order, for the bytes a strip and a little further on in the stream of panels. It asks twice,
 * since a request is dropped whenever memory is busy, and a line that is then missed stalls the whole strip: on Zen 5
 * the second request takes one token from 75% of a bare read to over 90%.
 *
 * A packed panel is read in address order, and asked for once, in the way that `pm_fetching` gives. */
#pragma once

#include "kernels/products.h"
#include "simd/simd.h"

enum {
    FETCH_PASSES = 3,  /* the most */
    FETCH_LEAD = 4096, /* beyond the strip, and between the passes: memory's latency times its bandwidth */
};

/* One pass: a panel's worth of bytes, which lie in two panels. */
typedef struct {
    uintptr_t next, end, then, then_end;
} fetch_pass;

typedef struct {
    fetch_pass passes[FETCH_PASSES];
    int pace; /* lines for each call of fetch_some */
} fetcher;

INLINE uintptr_t stream_panel(const pm_product *product, size_t number) {
    return (uintptr_t)(number == 0 ? product->weights : product->next[number - 1]);
}

/* The pass that runs `distance` ahead of the reading, in the first `part` bytes of each panel. */
INLINE fetch_pass pass_at(const pm_product *product, size_t distance, size_t part) {
    const size_t number = distance > part, offset = distance - number * part;
    const uintptr_t first = stream_panel(product, number), second = stream_panel(product, number + 1);
    return (fetch_pass){first + offset, first + part, second, second + offset};
}

/* Ask for what lies before such a pass, from byte `at` on, in each of `streams` parts. */
INLINE void catch_up(const pm_product *product, size_t at, size_t distance, size_t part, int streams) {
    for (; at < distance; at += CACHE_LINE)
        for (size_t s = 0; s < (size_t)streams; s++)
            prefetch(stream_panel(product, at >= part) + at - (at >= part) * part + s * part);
    *product->fetched = distance;
}

/* Begin a product whose strips have `strip_rows` rows, and which fetches in multiples of `step` bytes. */
INLINE fetcher start_fetching(const pm_product *product, int strip_rows, size_t step) {
    const size_t panel = (size_t)product->rows * product->stride, lead = (FETCH_LEAD + step - 1) / step * step;
    fetcher ahead = {0};
    size_t distance = (size_t)at_most(strip_rows, product->rows) * product->stride;
    UNROLLED for (int pass = 0; pass < FETCH_PASSES; pass++) {
        distance = distance + lead < 2 * panel ? distance + lead : 2 * panel;
        ahead.passes[pass] = pass_at(product, distance, panel);
        if (pass > 0) continue;
        /* What nobody has asked for yet. Loads cannot be dropped, but only this panel's rows may be read. */
        const size_t own = product->stride > product->row_bytes ? 0 : distance < panel ? distance : panel;
        size_t at = *product->fetched;
        for (; at < own; at += CACHE_LINE) (void)*(const volatile uint8_t *)(product->weights + at);
        catch_up(product, at, distance, panel, 1);
    }
    return ahead;
}

/* Where a pass's next `bytes` are, for a caller that fetches exactly a pass in all. */
INLINE uintptr_t take_bytes(fetch_pass *pass, size_t bytes) {
    const uintptr_t from = pass->next == pass->end ? pass->then : pass->next;
    pass->end = pass->next == pass->end ? 0 : pass->end;
    pass->next = from + bytes;
    return from;
}

/* Keep prefetches where they were written. The compiler would gather them, and a burst is dropped. */
INLINE void fetch_here(uintptr_t *from, int bytes) {
    __asm__ volatile("" : : "r"(*from));
    UNROLLED for (int at = 0; at < bytes; at += CACHE_LINE) prefetch(*from + (unsigned)at);
    *from += (unsigned)bytes;
    __asm__ volatile("" : : "r"(*from));
}

/* Whether the first pass has anything left. Its first part may have to give way to its second. */
INLINE bool has_lines(fetch_pass *p) {
    if (p->next < p->end) return true;
    if (!p->then) return false;
    *p = (fetch_pass){p->then, p->then_end, 0, 0};
    return true;
}

/* Where the next lines are, for a caller that fetches them itself. Past the end, it is the last ones again. */
INLINE uintptr_t take_lines(fetcher *ahead, int lines) {
    fetch_pass *p = ahead->passes;
    if (has_lines(p)) p->next += (size_t)lines * CACHE_LINE;
    return p->next - (size_t)lines * CACHE_LINE;
}

/* One pass only: with several tokens, arithmetic leaves memory the time to take every request. */
INLINE void fetch_some(fetcher *ahead) {
    fetch_pass *p = ahead->passes;
    if (!has_lines(p)) return;
    uintptr_t next = p->next;
    ROLLED for (int line = 0; line < ahead->pace; line++, next += CACHE_LINE) prefetch(next);
    p->next = next;
}
