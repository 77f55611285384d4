/* `store` puts a token's keys and values in the cache, and `attend` reads them.
 *
 * An item of `attend` is a block of one sequence's tokens and a bundle of query heads that share a key head. When
 * that gives too few items, as in decoding, each span is an item, and the last one done folds them together.
 *
 * Where each token reads entries of its own, a block is one token, and its spans are gathered from its list of them. */
#include <math.h>

#include "ops/pages.h"

enum {
    ITEM_QUERIES = 192,       /* a span is read from far away once for this many */
    THREAD_ITEMS = 8,         /* with fewer for each thread, spans become items */
    PARTIAL_BYTES = 64 << 20, /* room for the spans' results; address space until it is used */
    SPLIT_LIMIT = 4096,       /* blocks times bundles, when spans are items */
};

/* Operands: keys, and values unless they are the start of the keys. */
static void store(const pm_op *op, const pm_worker *worker, int token) {
    const int position = worker->step->positions[token], entry = position / op->cache.stride;
    if ((position + 1) % op->cache.stride) return;
    for (int head = 0; head < op->cache.kv_heads; head++)
        worker->kernels->attention.store(&op->cache.shape, span_of(op, worker->step, token, entry / PM_SPAN, head),
                                         entry % PM_SPAN, head_of(worker, &op->in[0], token, head),
                                         head_of(worker, &op->in[1], token, head));
}

/* The list of a token that gathers: entries of the near cache, then the picked ones, then the newest of the others. */
typedef struct {
    int near, picked, length, entries;
} listing;

static bool gathers(const pm_op *op) { return op->cache.picks || op->cache.near.window; }

static listing listing_of(const pm_op *op, int position) {
    const int near = op->cache.near.window ? position + 1 - first_seen(op->cache.near, position) : 0;
    const int entries = (position + 1) / op->cache.stride, segment = op->cache.segment;
    const int segments = (entries - op->cache.own_segment) / segment, picked = min_int(op->cache.picks, segments) * segment;
    return (listing){near, picked, near + picked + (op->cache.picks ? entries - segments * segment : entries), entries};
}

/* The positions that a token sees, or the places in its list. */
static pm_query sight_of(const pm_op *op, const pm_step *step, int token) {
    const int position = step->positions[token], horizon = op->cache.both_ways ? sequence_of(step, token)->horizon : 0;
    if (gathers(op)) return (pm_query){.last = listing_of(op, position).length};
    return (pm_query){.first = first_seen(op->cache.place, position), .last = max_int(position + 1, horizon)};
}

/* Find one span of a token's list, and put its scales in `scales`. */
static void gather(const pm_op *op, const pm_worker *worker, int token, int kv_head, int start, pm_span *scales,
                   pm_entry *entries) {
    const int position = worker->step->positions[token], segment = op->cache.segment;
    const listing list = listing_of(op, position);
    const int32_t *picks = row_of(worker, &op->in[2], token);
    for (int i = 0; i < min_int(PM_SPAN, list.length - start); i++) {
        const int far = start + i - list.near;
        const int entry = far < 0             ? position + 1 + far
                          : far < list.picked ? picks[far / segment] * segment + far % segment
                                              : list.entries - (list.length - start - i);
        const pm_span *span =
            span_in(op, far < 0 ? op->cache.near : op->cache.place, worker->step, token, entry / PM_SPAN, kv_head);
        entries[i] = entry_of(&op->cache.shape, span, entry % PM_SPAN);
        scales->key_scales[i] = span->key_scales[entry % PM_SPAN];
        scales->value_scales[i] = span->value_scales[entry % PM_SPAN];
    }
}

typedef struct {
    int first, count; /* in the op's scope */
    int from, to;     /* the positions that any of its tokens sees */
    int span, spans;  /* the spans that hold those */
    int spans_before; /* in earlier blocks */
} block;

typedef struct {
    int blocks, spans; /* spans of all blocks */
    int bundles, bundle_heads;
    bool split;
    size_t partial_bytes; /* one span's softmaxes */
    char *partials;       /* [bundles][spans] */
    atomic_int *left;     /* [bundles][blocks]: spans not yet done */
    block list[];
} layout;

static int group_size(const pm_op *op) { return op->heads / op->cache.kv_heads; }

static size_t workspace(const pm_op *op, int capacity) {
    (void)op;
    return sizeof(layout) + (size_t)capacity * sizeof(block) + SPLIT_LIMIT * sizeof(atomic_int) + 64 + PARTIAL_BYTES;
}

static int prepare(const pm_op *op, const pm_worker *worker) {
    const pm_step *step = worker->step;
    const int32_t *scope = scope_of(op, step);
    const int size = scope_size(op, step), enough = THREAD_ITEMS * worker->threads;
    /* Smaller blocks on many cores, but never so small that a span is fetched for a few queries. */
    const int queries = max_int(PM_SPAN_QUERIES, min_int(ITEM_QUERIES, (int)((int64_t)size * op->heads / enough)));
    const int block_tokens = gathers(op) ? 1 : max_int(1, queries / group_size(op));
    layout *l = workspace_of(op, worker);
    *l = (layout){.bundles = op->cache.kv_heads, .bundle_heads = group_size(op)};
    int longest = 0;
    for (int first = 0, count; first < size; first += count) {
        for (count = 1; count < block_tokens && first + count < size; count++)
            if (step->owners[scope[first + count]] != step->owners[scope[first]]) break;
        const int from = sight_of(op, step, scope[first]).first, to = sight_of(op, step, scope[first + count - 1]).last;
        const int spans = pieces(to, PM_SPAN) - from / PM_SPAN;
        l->list[l->blocks++] = (block){first, count, from, to, from / PM_SPAN, spans, l->spans};
        l->spans += spans;
        longest = max_int(longest, count);
    }
    while ((int64_t)l->bundles * l->spans < worker->threads && l->bundle_heads % 2 == 0 && l->bundle_heads > 4)
        l->bundles *= 2, l->bundle_heads /= 2;

    const int whole = l->bundles * l->blocks;
    l->partial_bytes = (size_t)longest * (size_t)l->bundle_heads * pm_softmax_bytes(op->cache.shape.value_width);
    l->split = worker->threads > 1 && whole < min_int(enough, SPLIT_LIMIT) && l->spans > l->blocks &&
               (size_t)l->bundles * (size_t)l->spans * l->partial_bytes <= PARTIAL_BYTES;
    if (!l->split) return whole;
    l->left = (atomic_int *)(l->list + l->blocks);
    l->partials = (char *)(((uintptr_t)(l->left + whole) + 63) & ~(uintptr_t)63);
    for (int i = 0; i < whole; i++) atomic_init(l->left + i, l->list[i % l->blocks].spans);
    return l->bundles * l->spans;
}

typedef struct {
    const block *block;
    int bundle, kv_head, token; /* the token is the block's first */
    int span, spans;
} share;

static share share_of(const pm_op *op, const pm_worker *worker, int item) {
    const layout *l = workspace_of(op, worker);
    share mine = {.bundle = item / (l->split ? l->spans : l->blocks)};
    if (l->split) {
        const int place = item % l->spans;
        for (mine.block = l->list; place >= mine.block->spans_before + mine.block->spans;) mine.block++;
        mine.span = mine.block->span + place - mine.block->spans_before, mine.spans = 1;
    } else {
        mine.block = l->list + item % l->blocks;
        mine.span = mine.block->span, mine.spans = mine.block->spans;
    }
    mine.kv_head = mine.bundle * l->bundle_heads / group_size(op);
    mine.token = scope_of(op, worker->step)[mine.block->first];
    return mine;
}

static const uint8_t *read_span(const pm_op *op, const pm_worker *worker, int item, int number) {
    const share mine = share_of(op, worker, item);
    return number < mine.spans && !gathers(op)
               ? (const uint8_t *)span_of(op, worker->step, mine.token, mine.span + number, mine.kv_head)
               : NULL;
}

/* A thread's scratch, in this order. */
typedef struct {
    size_t kernel, tiles, softmaxes, codes, queries;
} room_sizes;

static room_sizes room_for(const pm_op *op) {
    const pm_cache_shape *shape = &op->cache.shape;
    const size_t queries = (size_t)max_int(ITEM_QUERIES, group_size(op)),
                 key_bytes = pm_cache_row_bytes(PM_CACHE_I16, shape->key_width);
    return (room_sizes){pm_attend_scratch(shape->value_width),
                        PM_SPAN * (key_bytes + pm_cache_row_bytes(PM_CACHE_I16, shape->value_width)),
                        queries * pm_softmax_bytes(shape->value_width), queries * key_bytes,
                        queries * sizeof(pm_query)};
}

static size_t scratch(const pm_op *op) {
    const room_sizes sizes = room_for(op);
    return sizes.kernel + sizes.tiles + sizes.softmaxes + sizes.codes + sizes.queries;
}

static pm_softmax *softmax_at(const pm_op *op, char *softmaxes, int query) {
    return (pm_softmax *)(softmaxes + (size_t)query * pm_softmax_bytes(op->cache.shape.value_width));
}

/* Divide by the total, which a sink joins as a score with no value. */
static void write_answers(const pm_op *op, const pm_worker *worker, const share *mine, int bundle_heads,
                          char *softmaxes) {
    for (int q = 0; q < mine->block->count * bundle_heads; q++) {
        const int token = scope_of(op, worker->step)[mine->block->first + q / bundle_heads];
        const int head = mine->bundle * bundle_heads + q % bundle_heads;
        const pm_softmax *softmax = softmax_at(op, softmaxes, q);
        const float *sink = head_of(worker, &op->in[1], token, head);
        const float total = softmax->total + (sink ? exp2f(*sink * LOG2_E - softmax->largest) : 0);
        worker->kernels->rows.scale(softmax->weighted, 1 / total, head_of(worker, &op->out, token, head),
                                    op->cache.shape.value_width);
    }
}

/* Operands: queries, and optionally a sink for each head and the picks. */
static void attend(const pm_op *op, const pm_worker *worker, int item, pm_ahead *ahead) {
    const pm_attention_kernels *kernels = &worker->kernels->attention;
    const pm_step *step = worker->step;
    const pm_cache_shape *shape = &op->cache.shape;
    const layout *l = workspace_of(op, worker);
    const share mine = share_of(op, worker, item);
    const block *b = mine.block;
    const int count = b->count * l->bundle_heads, code_width = pm_padded(shape->key_width);

    const room_sizes sizes = room_for(op);
    char *tiles = (char *)worker->scratch + sizes.kernel, *softmaxes = tiles + sizes.tiles;
    int16_t *codes = (int16_t *)(softmaxes + sizes.softmaxes);
    pm_query *queries = (pm_query *)((char *)codes + sizes.codes);
    char *partials =
        l->split ? l->partials + ((size_t)mine.bundle * l->spans + b->spans_before) * l->partial_bytes : NULL;
    if (l->split) softmaxes = partials + (size_t)(mine.span - b->span) * l->partial_bytes;

    memset(softmaxes, 0, (size_t)count * pm_softmax_bytes(shape->value_width));
    for (int q = 0; q < count; q++) {
        const int token = scope_of(op, step)[b->first + q / l->bundle_heads];
        const float *query = head_of(worker, &op->in[0], token, mine.bundle * l->bundle_heads + q % l->bundle_heads);
        queries[q] = sight_of(op, step, token);
        queries[q].scale = kernels->encode(query, shape->key_width, codes + q * code_width) * op->cache.scale * LOG2_E;
        softmax_at(op, softmaxes, q)->largest = PM_NO_SCORE;
    }

    for (int span = mine.span; span < mine.span + mine.spans; span++) {
        pm_span scales;
        pm_entry entries[PM_SPAN];
        pm_attention work = {.shape = shape, .span = &scales, .start = span * PM_SPAN, .scratch = worker->scratch};
        const int first = max_int(b->from - work.start, 0), last = min_int(b->to - work.start, PM_SPAN);
        if (gathers(op)) {
            gather(op, worker, mine.token, mine.kv_head, work.start, &scales, entries);
        } else {
            work.span = span_of(op, step, mine.token, span, mine.kv_head);
            work.next = span + 1 < mine.span + mine.spans
                            ? (const void *)span_of(op, step, mine.token, span + 1, mine.kv_head)
                        : ahead->next[0] ? (const void *)ahead->next[0]
                                         : work.span;
            if (shape->key_type != PM_CACHE_I16 || shape->value_type != PM_CACHE_I16)
                for (int at = first; at < last; at++) entries[at] = entry_of(shape, work.span, at);
        }
        kernels->open(&work, entries, first, last, tiles);
        for (int q = 0; q < count; q += PM_SPAN_QUERIES, work.next = NULL) {
            work.count = min_int(PM_SPAN_QUERIES, count - q);
            work.queries = queries + q, work.codes = codes + q * code_width,
            work.softmaxes = (char *)softmax_at(op, softmaxes, q);
            kernels->attend(&work);
        }
    }

    if (l->split) {
        if (atomic_fetch_sub(l->left + mine.bundle * l->blocks + (b - l->list), 1) != 1) return;
        softmaxes = partials;
        for (int span = 1; span < b->spans; span++)
            for (int q = 0; q < count; q++)
                kernels->fold(softmax_at(op, softmaxes, q),
                              softmax_at(op, partials + (size_t)span * l->partial_bytes, q), shape->value_width);
    }
    write_answers(op, worker, &mine, l->bundle_heads, softmaxes);
}

const pm_op_class pm_store = {.row = store};
const pm_op_class pm_attend = {NULL, prepare, read_span, attend, workspace, scratch};
