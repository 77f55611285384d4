/* What sparse attention adds: `pool` makes one entry of a segment of positions, and `rank` picks the entries to read. */
#include "ops/pages.h"

enum {
    POOL_TOKENS = 16, /* in an item */
    THREAD_PARTS = 4, /* with fewer tokens for each thread, a token's entries are ranked in parts */
    PART_LIMIT = 256, /* tokens times parts, when there are several */
    PART_SPANS = 4,   /* the fewest that are worth a part */
};

static int prepare_pool(const pm_op *op, const pm_worker *worker) {
    return pieces(scope_size(op, worker->step), POOL_TOKENS);
}
static size_t pool_scratch(const pm_op *op) { return (size_t)op->cache.place.window * sizeof(pm_pooled); }

/* Operand: an optional bias on the gates, [segment][heads][width]. The cache's keys are what is pooled and its values the
 * gates, if it has any. With two heads, the first counts for the next segment and the second for the position's own.
 * Only the last token of a segment gets a result; the others get zeros. */
static void pool(const pm_op *op, const pm_worker *worker, int item, pm_ahead *ahead) {
    (void)ahead;
    const pm_step *step = worker->step;
    const int segment = op->cache.segment, heads = op->cache.kv_heads;
    const float *bias = row_of(worker, &op->in[0], 0);
    pm_pooled *members = worker->scratch;
    for (int i = item * POOL_TOKENS; i < min_int((item + 1) * POOL_TOKENS, scope_size(op, step)); i++) {
        const int token = scope_of(op, step)[i], last = step->positions[token];
        float *out = row_of(worker, &op->out, token);
        if ((last + 1) % segment) {
            memset(out, 0, (size_t)op->width * sizeof(float));
            continue;
        }
        int count = 0;
        for (int position = first_seen(op->cache.place, last); position <= last; position++) {
            const int head = position > last - segment ? heads - 1 : 0;
            const pm_span *span = span_of(op, step, token, position / PM_SPAN, head);
            members[count++] = (pm_pooled){entry_of(&op->cache.shape, span, position % PM_SPAN),
                                           bias ? bias + (size_t)(position % segment * heads + head) * op->width : NULL};
        }
        worker->kernels->attention.pool(members, count, op->width, out);
    }
}

/* A rating and an entry in one number. All differ, and ties go to the earlier entry, so the best are the same however
 * the entries were shared out. */
static uint64_t merit_of(float rating, int entry) {
    uint32_t bits;
    memcpy(&bits, &rating, sizeof bits);
    return (uint64_t)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~(uint32_t)entry;
}

/* The merit that has `above` larger ones. The list is reordered. */
static uint64_t find_by_place(uint64_t *merits, int count, int above) {
    for (uint32_t chance = 1;;) {
        chance = chance * 1664525 + 1013904223;
        const int chosen = (int)((uint64_t)chance * (uint64_t)count >> 32);
        const uint64_t pivot = merits[chosen];
        merits[chosen] = merits[--count];
        int larger = 0;
        for (int i = 0; i < count; i++) {
            const uint64_t merit = merits[i];
            merits[i] = merits[larger], merits[larger] = merit;
            larger += merit > pivot;
        }
        if (larger == above) return pivot;
        if (larger > above) count = larger;
        else merits += larger, count -= larger, above -= larger + 1;
    }
}

/* The best so far and some others, in the order in which they came. Its memory does not grow with the context. */
typedef struct {
    uint64_t *merits, *spare; /* [2 * most] each */
    uint64_t bar;
    int most, count;
} shortlist;

static void trim(shortlist *list) {
    if (list->count <= list->most) return;
    memcpy(list->spare, list->merits, (size_t)list->count * sizeof(uint64_t));
    list->bar = find_by_place(list->spare, list->count, list->most);
    int kept = 0;
    for (int i = 0; i < list->count; i++) kept += (list->merits[kept] = list->merits[i]) > list->bar;
    list->count = kept;
}

static void offer(shortlist *list, uint64_t merit) {
    list->merits[list->count] = merit;
    list->count += merit > list->bar;
    if (list->count == 2 * list->most) trim(list);
}

typedef struct {
    int parts, counts[PART_LIMIT];
    atomic_int left[PART_LIMIT]; /* by token: parts not yet done */
    uint64_t merits[];           /* [items][picks] */
} ranking;

static size_t rank_workspace(const pm_op *op, int capacity) {
    return (void)capacity, sizeof(ranking) + (size_t)PART_LIMIT * (size_t)op->width * sizeof(uint64_t);
}

static size_t code_bytes(const pm_op *op) { return pm_cache_row_bytes(PM_CACHE_I16, op->cache.shape.key_width); }

static size_t rank_scratch(const pm_op *op) {
    return pm_attend_scratch(0) + (size_t)op->cache.raters * (code_bytes(op) + sizeof(pm_query)) +
           4 * (size_t)op->width * sizeof(uint64_t);
}

/* The segments of keys that a token may pick from. */
static int entries_of(const pm_op *op, const pm_step *step, int token) {
    return ((step->positions[token] + 1) / op->cache.stride - op->cache.own_segment) / op->cache.segment;
}

static int prepare_rank(const pm_op *op, const pm_worker *worker) {
    const int size = scope_size(op, worker->step);
    int longest = 0;
    for (int i = 0; i < size; i++)
        longest = max_int(longest, entries_of(op, worker->step, scope_of(op, worker->step)[i]));
    ranking *r = workspace_of(op, worker);
    r->parts = worker->threads == 1 || longest <= op->width
                   ? 1
                   : max_int(1, min_int(min_int(THREAD_PARTS * worker->threads, PART_LIMIT) / size,
                                        longest * op->cache.segment / (PART_SPANS * PM_SPAN)));
    for (int i = 0; r->parts > 1 && i < size; i++) atomic_init(r->left + i, r->parts);
    return size * r->parts;
}

/* Operands: `raters` queries, and an optional weight for each. An entry's rating is the weighted sum of their positive
 * products with its key, or with the best of its `segment` keys.
 * The result is the best `width` entries, or all if there are fewer, as ascending int32. */
static void rank(const pm_op *op, const pm_worker *worker, int item, pm_ahead *ahead) {
    (void)ahead;
    const pm_attention_kernels *kernels = &worker->kernels->attention;
    ranking *r = workspace_of(op, worker);
    const int place = item / r->parts, part = item % r->parts, token = scope_of(op, worker->step)[place];
    const int entries = entries_of(op, worker->step, token), raters = op->cache.raters, most = op->width;
    const int segment = op->cache.segment, keys = entries * segment;
    int32_t *picks = row_of(worker, &op->out, token);
    if (entries <= most) {
        for (int entry = 0; part == 0 && entry < entries; entry++) picks[entry] = entry;
        return;
    }

    char *codes = (char *)worker->scratch + pm_attend_scratch(0);
    uint64_t *merits = (uint64_t *)(codes + (size_t)raters * code_bytes(op));
    pm_query *queries = (pm_query *)(merits + 4 * (size_t)most);
    for (int q = 0; q < raters; q++) {
        const float *weight = head_of(worker, &op->in[1], token, q);
        const float scale = kernels->encode(head_of(worker, &op->in[0], token, q), op->cache.shape.key_width,
                                            (int16_t *)(codes + (size_t)q * code_bytes(op)));
        queries[q] = (pm_query){weight ? scale * *weight : scale, 0, keys};
    }
    shortlist list = {merits, merits + 2 * (size_t)most, .most = most};
    const int spans = pieces(keys, PM_SPAN);
    for (int span = spans * part / r->parts; span < spans * (part + 1) / r->parts; span++) {
        float ratings[PM_SPAN];
        kernels->rate(&(pm_attention){.shape = &op->cache.shape,
                                      .span = span_of(op, worker->step, token, span, 0),
                                      .start = span * PM_SPAN,
                                      .count = raters,
                                      .queries = queries,
                                      .codes = (int16_t *)codes,
                                      .scratch = worker->scratch},
                      ratings);
        for (int at = 0, entry = span * PM_SPAN / segment; at < PM_SPAN && entry < entries; at += segment, entry++) {
            float best = ratings[at];
            for (int i = at + 1; i < at + segment; i++) best = ratings[i] > best ? ratings[i] : best;
            offer(&list, merit_of(best, entry));
        }
    }
    trim(&list);

    if (r->parts > 1) {
        memcpy(r->merits + (size_t)item * most, merits, (size_t)list.count * sizeof(uint64_t));
        r->counts[item] = list.count;
        if (atomic_fetch_sub(r->left + place, 1) != 1) return;
        list.count = 0, list.bar = 0;
        for (int other = item - part; other < item - part + r->parts; other++)
            for (int i = 0; i < r->counts[other]; i++) offer(&list, r->merits[(size_t)other * most + i]);
        trim(&list);
    }
    for (int i = 0; i < most; i++) picks[i] = (int32_t)~(uint32_t)merits[i];
}

const pm_op_class pm_pooling = {NULL, prepare_pool, NULL, pool, NULL, pool_scratch};
const pm_op_class pm_rank = {NULL, prepare_rank, NULL, rank, rank_workspace, rank_scratch};
