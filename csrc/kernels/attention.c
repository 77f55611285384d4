/* Attention of some queries over one span of the cache. */
#include "kernels/attention.h"

#include "kernels/functions.h"

enum {
    PAIR_TILES = PAIR_VECTORS * LANES / PM_TILE,
    SPAN_VECTORS = PM_SPAN / LANES,
    SOFTMAX_DEGREE = 4, /* probabilities are rounded to 15 bits anyway */
};

/* out[query][16 * tile + i] = sum over steps of tiles[tile][step][i] . rows[query][step], each a pair of int16. */
typedef struct {
    const char *tiles, *rows;
    int32_t *out;
    size_t tile_stride, row_stride, out_stride; /* bytes, bytes, values */
    int steps;
    uintptr_t ahead; /* fetched at the rate that tiles are read; or 0 */
} pair_product;

INLINE void multiply_pair_tile(const pair_product *p, int tile, int query, int vectors, int queries, uintptr_t ahead) {
    pair_sums sums[PAIR_QUERIES][PAIR_VECTORS] = {0};
    const char *tiles = p->tiles + (size_t)tile * p->tile_stride, *rows = p->rows + (size_t)query * p->row_stride;
    const size_t tile_stride = p->tile_stride, row_stride = p->row_stride;
    ROLLED for (int step = 0, steps = p->steps; step < steps; step++, tiles += PM_TILE * 4, rows += 4) {
        vi pairs[PAIR_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++)
            pairs[v] = load_ints(tiles + (size_t)(v * LANES / PM_TILE) * tile_stride + v * LANES % PM_TILE * 4);
        if (ahead) UNROLLED for (int line = 0; line < vectors * LANES / PM_TILE; line++, ahead += CACHE_LINE) prefetch(ahead);
        UNROLLED for (int q = 0; q < queries; q++) {
            const int32_t pair = load_word(rows + (size_t)q * row_stride);
            UNROLLED for (int v = 0; v < vectors; v++) sums[q][v] = pair_dot(sums[q][v], pairs[v], pair);
        }
    }
    int32_t *out = p->out + (size_t)query * p->out_stride + tile * PM_TILE;
    const size_t out_stride = p->out_stride;
    UNROLLED for (int q = 0; q < queries; q++)
        UNROLLED for (int v = 0; v < vectors; v++) store_ints(out + (size_t)q * out_stride + v * LANES, pair_total(sums[q][v]));
}

INLINE void multiply_pair_tiles(const pair_product *p, int tile, int tiles, int count) {
    for (int done = 0, left = (count + PAIR_QUERIES - 1) / PAIR_QUERIES; left; left--) {
        const int queries = (count - done + left - 1) / left;
        const uintptr_t ahead = p->ahead && done == 0 ? p->ahead + (size_t)tile * p->tile_stride : 0;
#define TILE_OF(n) if (n <= PAIR_QUERIES && queries == n) multiply_pair_tile(p, tile, done, tiles * PM_TILE / LANES, n, ahead);
        TILE_OF(1) else TILE_OF(2) else TILE_OF(3) else TILE_OF(4) else TILE_OF(5) else TILE_OF(6)
        done += queries;
    }
}

static void multiply_pairs(const pair_product *p, int tile, int end, int count) {
    for (; tile + PAIR_TILES <= end; tile += PAIR_TILES) multiply_pair_tiles(p, tile, PAIR_TILES, count);
    if (PAIR_TILES > 1) for (; tile < end; tile++) multiply_pair_tiles(p, tile, 1, count);
}

typedef struct {
    float largest, total, scale; /* as in pm_softmax; and from integer sums to weighted values */
} span_softmax;

/* Turn integer scores into integer weights on the values, for vectors [begin, end) of a span. With `masked`,
 * positions outside [first, last) get no weight; those inside get the same either way. */
INLINE span_softmax weigh(const pm_span *span, const int32_t *scores, float scale, int16_t *weights, int begin, int end,
                          bool masked, int first, int last) {
    vf values[SPAN_VECTORS], largest = splat(PM_NO_SCORE);
#define SEEN(v) ((lane_numbers() + (v) * LANES >= first) & (lane_numbers() + (v) * LANES < last))
    for (int v = begin; v < end; v++) {
        values[v] = to_floats(load_ints(scores + v * LANES)) * load(span->key_scales + v * LANES);
        largest = larger(largest, masked ? choose(SEEN(v), values[v], largest) : values[v]);
    }
    const float top = max_lanes(largest) * scale;
    vf total = {0}, weight_sum = {0}, weight_top = splat(1e-30f);
    for (int v = begin; v < end; v++) {
        vf odds = decay_exp2(fused(values[v], splat(scale), splat(-top)), SOFTMAX_DEGREE);
        values[v] = odds * load(span->value_scales + v * LANES);
        if (masked) odds = choose(SEEN(v), odds, (vf){0}), values[v] = choose(SEEN(v), values[v], (vf){0});
        total += odds;
        weight_sum += values[v];
        weight_top = larger(weight_top, values[v]);
    }
    /* (262,000 + rounding) * 8,191 is below 2^31. A NaN in the sum reaches the scale. */
    const float by_top = max_lanes(weight_top) * (1.0f / 32767), by_sum = sum_lanes(weight_sum) * (1.0f / 262000);
    const float unit = by_top > by_sum ? by_top : by_sum, inverse = 1.0f / unit;
    for (int v = begin; v < end; v++) store_i16(weights + v * LANES, nearest(values[v] * inverse));
    return (span_softmax){top, sum_lanes(total), unit};
}

INLINE void fold_in(pm_softmax *into, span_softmax later, const void *weighted, bool integers, int width) {
    const bool rises = later.largest > into->largest;
    const float gap = rises ? into->largest - later.largest : later.largest - into->largest;
    const float shrink = decay_exp2(splat(gap), 6)[0], keep = rises ? shrink : 1, take = rises ? 1 : shrink;
    if (rises) into->largest = later.largest;
    into->total = into->total * keep + later.total * take;
    for (int at = 0; at < width; at += LANES) {
        vf values = load((const float *)weighted + at);
        if (integers) values = to_floats((vi)values) * later.scale;
        store(into->weighted + at, fused(values, splat(take), load(into->weighted + at) * keep));
    }
}

static void fold(pm_softmax *into, const pm_softmax *later, int value_width) {
    if (later->largest == PM_NO_SCORE && later->total == 0) return;
    fold_in(into, (span_softmax){later->largest, later->total, 1}, later->weighted, false, pm_padded(value_width));
}

static void attend(const pm_attention *work) {
    const size_t key_width = (size_t)pm_padded(work->shape->key_width);
    const int value_width = pm_padded(work->shape->value_width);
    int first = PM_SPAN, last = 0;
    for (int q = 0; q < work->count; q++) {
        first = at_most(first, at_least(work->queries[q].first - work->start, 0));
        last = at_least(last, at_most(work->queries[q].last - work->start, PM_SPAN));
    }
    if (first >= last) return;
    const int begin = first / PM_TILE, end = (last + PM_TILE - 1) / PM_TILE;

    int32_t *scores = work->scratch, *sums = scores + PM_SPAN_QUERIES * PM_SPAN;
    int16_t *weights = (int16_t *)(sums + PM_SPAN_QUERIES * value_width);
    const bool fetch = work->next && end - begin == PM_SPAN / PM_TILE;
    if (fetch) for (size_t at = 0; at < sizeof(pm_span); at += CACHE_LINE) prefetch((uintptr_t)work->next + at);
    multiply_pairs(&(pair_product){work->keys, (const char *)work->codes, scores, key_width * 2 * PM_TILE, key_width * 2,
                                   PM_SPAN, (work->shape->key_width + 1) / 2, fetch ? (uintptr_t)work->values : 0},
                   begin, end, work->count);

    span_softmax found[PM_SPAN_QUERIES];
    for (int q = 0; q < work->count; q++) {
        const pm_query query = work->queries[q];
        const int from = query.first - work->start, to = query.last - work->start;
        if (from <= 0 && to >= PM_SPAN)
            found[q] = weigh(work->span, scores + q * PM_SPAN, query.scale, weights + q * PM_SPAN, 0, SPAN_VECTORS, false, 0, 0);
        else
            found[q] = weigh(work->span, scores + q * PM_SPAN, query.scale, weights + q * PM_SPAN, begin * PM_TILE / LANES,
                             end * PM_TILE / LANES, true, from, to);
    }

    const int skipped = begin * PM_TILE / 2;
    multiply_pairs(&(pair_product){(const char *)work->values + skipped * PM_TILE * 4, (const char *)weights + skipped * 4,
                                   sums, PM_SPAN * 2 * PM_TILE, PM_SPAN * 2, (size_t)value_width, (last + 1) / 2 - skipped,
                                   fetch ? (uintptr_t)work->next + sizeof(pm_span) : 0},
                   0, value_width / PM_TILE, work->count);
    for (int q = 0; q < work->count; q++) {
        if (work->queries[q].last <= work->start || work->queries[q].first >= work->start + PM_SPAN) continue;
        pm_softmax *softmax = (pm_softmax *)(work->softmaxes + (size_t)q * pm_softmax_bytes(value_width));
        fold_in(softmax, found[q], sums + q * value_width, true, value_width);
    }
}

void PER_ISA(pm_install_attention)(pm_attention_kernels *kernels) {
    kernels->attend = attend;
    kernels->fold = fold;
}
