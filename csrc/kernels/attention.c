/* Attention of some queries over one span of the cache. */
#include "kernels/attention.h"

#include "kernels/fetching.h"
#include "kernels/functions.h"

enum {
    PAIR_TILES = PAIR_VECTORS * LANES / PM_TILE,
    SPAN_VECTORS = PM_SPAN / LANES,
    PASS_QUERIES = 8,   /* their scores, 8 KB, stay in the first-level cache from pass to pass */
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

INLINE void multiply_pair_tile(const pair_product *p, int tile, int query, int vectors, int queries, uintptr_t ahead,
                               size_t pace) {
    pair_sums sums[PAIR_QUERIES][PAIR_VECTORS] = {0};
    const char *tiles = p->tiles + (size_t)tile * p->tile_stride, *rows = p->rows + (size_t)query * p->row_stride;
    const size_t tile_stride = p->tile_stride, row_stride = p->row_stride;
    ROLLED for (int step = 0, steps = p->steps; step < steps; step++, tiles += PM_TILE * 4, rows += 4) {
        vi pairs[PAIR_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++)
            pairs[v] = load_ints(tiles + (size_t)(v * LANES / PM_TILE) * tile_stride + v * LANES % PM_TILE * 4);
        if (ahead)
            UNROLLED for (int line = 0; line < vectors * LANES / PM_TILE; line++, ahead += pace) {
                prefetch(ahead);
                prefetch(ahead - FETCH_LEAD);
            }
        UNROLLED for (int q = 0; q < queries; q++) {
            const int32_t pair = load_word(rows + (size_t)q * row_stride);
            UNROLLED for (int v = 0; v < vectors; v++) sums[q][v] = pair_dot(sums[q][v], pairs[v], pair);
        }
    }
    int32_t *out = p->out + (size_t)query * p->out_stride + tile * PM_TILE;
    const size_t out_stride = p->out_stride;
    UNROLLED for (int q = 0; q < queries; q++)
        UNROLLED for (int v = 0; v < vectors; v++)
            store_ints(out + (size_t)q * out_stride + v * LANES, pair_total(sums[q][v]));
}

INLINE void multiply_pair_tiles(const pair_product *p, int tile, int tiles, int count) {
    /* The first few passes over these tiles share the fetching, so that memory works while they do. */
    const int passes = (count + PAIR_QUERIES - 1) / PAIR_QUERIES, sharing = passes >= 4 ? 4 : at_most(passes, 2);
    const size_t pace = (size_t)(CACHE_LINE / sharing);
    for (int done = 0, pass = 0; pass < passes; pass++) {
        const int queries = (count - done + passes - pass - 1) / (passes - pass);
        const size_t from = (size_t)tile * p->tile_stride + (size_t)(pass * tiles * p->steps) * pace;
        const uintptr_t ahead = p->ahead && pass < sharing ? p->ahead + from : 0;
#define TILE_OF(n)                                                                                                     \
    if (n <= PAIR_QUERIES && queries == n) multiply_pair_tile(p, tile, done, tiles * PM_TILE / LANES, n, ahead, pace);
        TILE_OF(1) else TILE_OF(2) else TILE_OF(3) else TILE_OF(4) else TILE_OF(5) else TILE_OF(6)
        done += queries;
    }
}

static void multiply_pairs(const pair_product *p, int tile, int end, int count) {
    for (; tile + PAIR_TILES <= end; tile += PAIR_TILES) multiply_pair_tiles(p, tile, PAIR_TILES, count);
    if (PAIR_TILES > 1)
        for (; tile < end; tile++) multiply_pair_tiles(p, tile, 1, count);
}

typedef struct {
    float largest, total, scale; /* as in pm_softmax; and from integer sums to weighted values */
} span_softmax;

/* Scores become weights on the values in three passes. Each ends in a reduction that the next must wait for, so a
 * pass runs over several queries before the next begins. */
typedef struct {
    int begin, end;  /* the vectors that any query sees */
    int first, last; /* the positions that this one sees */
} span_view;

INLINE bool sees_all(span_view view) { return view.first <= 0 && view.last >= PM_SPAN; }

/* Positions that a query sees give the same numbers whether or not others are masked. */
INLINE vf if_seen(span_view view, bool masked, int v, vf values, vf otherwise) {
    const vi positions = lane_numbers() + v * LANES;
    return masked ? choose((positions >= view.first) & (positions < view.last), values, otherwise) : values;
}

#define EACH_VECTOR for (int v = masked ? view.begin : 0; v < (masked ? view.end : SPAN_VECTORS); v++)

/* From integers to floats, in place. Returns the largest. */
INLINE float scale_scores(const pm_span *span, int32_t *scores, span_view view, bool masked) {
    vf largest = splat(PM_NO_SCORE);
    EACH_VECTOR {
        const vf values = to_floats(load_ints(scores + v * LANES)) * load(span->key_scales + v * LANES);
        store(scores + v * LANES, values);
        largest = larger(largest, if_seen(view, masked, v, values, splat(PM_NO_SCORE)));
    }
    return max_lanes(largest);
}

/* From scores to probabilities times the values' scales, in place. */
INLINE void exponentiate(const pm_span *span, int32_t *scores, float scale, span_softmax *found, span_view view,
                         bool masked) {
    const vf minus_top = splat(-found->largest);
    vf total = {0}, weight_sum = {0}, weight_top = splat(1e-30f);
    EACH_VECTOR {
        const vf odds = decay_exp2(fused(load(scores + v * LANES), splat(scale), minus_top), SOFTMAX_DEGREE);
        const vf weights = if_seen(view, masked, v, odds * load(span->value_scales + v * LANES), (vf){0});
        store(scores + v * LANES, weights);
        total += if_seen(view, masked, v, odds, (vf){0});
        weight_sum += weights;
        weight_top = larger(weight_top, weights);
    }
    /* (262,000 + rounding) * 8,191 is below 2^31. A NaN in the sum reaches the scale. */
    const float by_top = max_lanes(weight_top) * (1.0f / 32767), by_sum = sum_lanes(weight_sum) * (1.0f / 262000);
    found->total = sum_lanes(total);
    found->scale = by_top > by_sum ? by_top : by_sum;
}

INLINE void round_weights(const int32_t *scores, float scale, int16_t *weights, span_view view, bool masked) {
    const float inverse = 1.0f / scale;
    EACH_VECTOR store_i16(weights + v * LANES, nearest(load(scores + v * LANES) * inverse));
}

INLINE span_view view_of(const pm_attention *work, int query, int begin, int end) {
    return (span_view){begin * PM_TILE / LANES, end * PM_TILE / LANES, work->queries[query].first - work->start,
                       work->queries[query].last - work->start};
}

INLINE void weigh(const pm_attention *work, int begin, int end, bool masked, int32_t *scores, int16_t *weights,
                  span_softmax *found) {
    const pm_span *span = work->span;
    for (int first = 0; first < work->count; first += PASS_QUERIES) {
        const int last = at_most(first + PASS_QUERIES, work->count);
        for (int q = first; q < last; q++)
            found[q].largest =
                scale_scores(span, scores + q * PM_SPAN, view_of(work, q, begin, end), masked) * work->queries[q].scale;
        for (int q = first; q < last; q++)
            exponentiate(span, scores + q * PM_SPAN, work->queries[q].scale, found + q, view_of(work, q, begin, end),
                         masked);
        for (int q = first; q < last; q++)
            round_weights(scores + q * PM_SPAN, found[q].scale, weights + q * PM_SPAN, view_of(work, q, begin, end),
                          masked);
    }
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
    bool masked = false;
    for (int q = 0; q < work->count; q++) {
        masked |= !sees_all(view_of(work, q, 0, 0));
        first = at_most(first, at_least(work->queries[q].first - work->start, 0));
        last = at_least(last, at_most(work->queries[q].last - work->start, PM_SPAN));
    }
    if (first >= last) return;
    const int begin = first / PM_TILE, end = (last + PM_TILE - 1) / PM_TILE;

    int32_t *scores = work->scratch, *sums = scores + PM_SPAN_QUERIES * PM_SPAN;
    int16_t *weights = (int16_t *)(sums + PM_SPAN_QUERIES * value_width);
    const bool fetch = work->next && end - begin == PM_SPAN / PM_TILE;
    if (fetch)
        for (size_t at = 0; at < sizeof(pm_span); at += CACHE_LINE) prefetch((uintptr_t)work->next + at);
    multiply_pairs(&(pair_product){work->keys, (const char *)work->codes, scores, key_width * 2 * PM_TILE,
                                   key_width * 2, PM_SPAN, (work->shape->key_width + 1) / 2,
                                   fetch ? (uintptr_t)work->values : 0},
                   begin, end, work->count);

    span_softmax found[PM_SPAN_QUERIES];
    if (masked) weigh(work, begin, end, true, scores, weights, found);
    else weigh(work, begin, end, false, scores, weights, found);

    const int skipped = begin * PM_TILE / 2;
    multiply_pairs(&(pair_product){(const char *)work->values + skipped * PM_TILE * 4,
                                   (const char *)weights + skipped * 4, sums, PM_SPAN * 2 * PM_TILE, PM_SPAN * 2,
                                   (size_t)value_width, (last + 1) / 2 - skipped,
                                   fetch ? (uintptr_t)work->next + sizeof(pm_span) : 0},
                   0, value_width / PM_TILE, work->count);
    for (int q = 0; q < work->count; q++) {
        if (work->queries[q].last <= work->start || work->queries[q].first >= work->start + PM_SPAN) continue;
        pm_softmax *softmax = (pm_softmax *)(work->softmaxes + (size_t)q * pm_softmax_bytes(value_width));
        fold_in(softmax, found[q], sums + q * value_width, true, value_width);
    }
}

static void rate(const pm_attention *work, float ratings[PM_SPAN]) {
    const size_t key_width = (size_t)pm_padded(work->shape->key_width);
    const int tiles = (at_most(work->queries->last - work->start, PM_SPAN) + PM_TILE - 1) / PM_TILE;
    int32_t *scores = work->scratch;
    memset(ratings, 0, PM_SPAN * sizeof(float));
    for (int first = 0; first < work->count; first += PM_SPAN_QUERIES) {
        const int count = at_most(PM_SPAN_QUERIES, work->count - first);
        multiply_pairs(&(pair_product){(const char *)work->span->keys, (const char *)(work->codes + first * key_width),
                                       scores, key_width * 2 * PM_TILE, key_width * 2, PM_SPAN,
                                       (work->shape->key_width + 1) / 2, 0},
                       0, tiles, count);
        for (int q = 0; q < count; q++)
            for (int at = 0; at < tiles * PM_TILE; at += LANES) {
                const vf positive = to_floats(larger_ints(load_ints(scores + q * PM_SPAN + at), (vi){0}));
                store(ratings + at, fused(positive, splat(work->queries[first + q].scale), load(ratings + at)));
            }
    }
    for (int at = 0; at < tiles * PM_TILE; at += LANES)
        store(ratings + at, load(ratings + at) * load(work->span->key_scales + at));
}

void PER_ISA(pm_install_attention)(pm_attention_kernels *kernels) {
    kernels->attend = attend;
    kernels->fold = fold;
    kernels->rate = rate;
}
