/* From a router's logits to the experts that a token runs, and their weights.
 * Operands: `width` logits, and an optional selection bias. Ties go to the lower id. */
#include <math.h>

#include "ops/largest.h"
#include "ops/ops.h"

typedef struct {
    float *scores, *ranks, *worth; /* [experts] each; a rank of minus infinity is out of the running */
    float *impacts;                /* by expert, for ranked ones: the score, times the expected size of the output */
    int32_t *order;
} room;

static size_t scratch(const pm_op *op) { return (size_t)op->width * 5 * sizeof(float); }

static void keep_best_groups(const pm_op *op, const room *r) {
    const int groups = op->route.groups, size = op->width / groups;
    for (int group = 0; group < groups; group++) {
        const float *ranks = r->ranks + group * size;
        const int found = select_largest(ranks, size, op->route.groups_by_maximum ? 1 : 2, r->order);
        r->worth[group] = found == 0 ? -INFINITY : ranks[r->order[0]] + (found > 1 ? ranks[r->order[1]] : 0);
    }
    const int kept = select_largest(r->worth, groups, op->route.groups_used, r->order);
    for (int place = 0; place < kept; place++) r->worth[r->order[place]] = INFINITY;
    for (int group = 0; group < groups; group++)
        if (r->worth[group] != INFINITY)
            for (int id = group * size; id < (group + 1) * size; id++) r->ranks[id] = -INFINITY;
}

/* Find the scores, and leave the logits in `ranks`, with minus infinity for banned experts. */
static void score(const pm_op *op, const pm_worker *worker, const float *logits, const float *preference, const room *r) {
    const pm_row_kernels *rows = &worker->kernels->rows;
    const int experts = op->width;
    for (int id = 0; id < experts; id++)
        r->ranks[id] = preference && preference[id] == -INFINITY ? -INFINITY : logits[id];
    if (op->route.scoring == PM_BY_SIGMOID) {
        rows->apply(PM_SIGMOID, r->ranks, r->scores, experts);
    } else if (op->route.scoring == PM_BY_SQRT_SOFTPLUS) {
        rows->apply(PM_SOFTPLUS, r->ranks, r->scores, experts);
        rows->apply(PM_ROOT, r->scores, r->scores, experts);
    } else {
        float largest = -INFINITY, total = 0;
        for (int id = 0; id < experts; id++) largest = r->ranks[id] > largest ? r->ranks[id] : largest;
        for (int id = 0; id < experts; id++) r->scores[id] = r->ranks[id] - largest;
        rows->apply(PM_EXP, r->scores, r->scores, experts);
        for (int id = 0; id < experts; id++) total += r->scores[id];
        rows->scale(r->scores, 1 / total, r->scores, experts);
    }
}

/* Find the scores, and the ranks by which experts are picked. A policy's bias moves only the ranks. */
static void score_and_rank(const pm_op *op, const pm_worker *worker, const float *logits, const float *selection_bias,
                           const pm_policy *policy, const room *r) {
    const pm_row_kernels *rows = &worker->kernels->rows;
    const int experts = op->width;
    if (policy->bias) rows->add(logits, policy->bias, r->worth, experts);
    score(op, worker, policy->bias ? r->worth : logits, policy->preference, r);
    /* Where they give the same order, logits rank: they survive scores that round to 0 or 1. */
    if (selection_bias) rows->add(op->route.biases_logits ? r->ranks : r->scores, selection_bias, r->ranks, experts);
    else if (op->route.groups > 1) memcpy(r->ranks, r->scores, (size_t)experts * sizeof(float));
    if (policy->preference) rows->add(r->ranks, policy->preference, r->ranks, experts);
    if (op->route.groups > 1) keep_best_groups(op, r);
    if (policy->bias) score(op, worker, logits, policy->preference, &(room){.scores = r->scores, .ranks = r->worth});
}

typedef struct {
    float sum, squares;
} totals;

static totals add_up(const float *scores, const int32_t *ids, int count) {
    totals found = {0, 0};
    for (int place = 0; place < count; place++)
        found.sum += scores[ids[place]], found.squares += scores[ids[place]] * scores[ids[place]];
    return found;
}

static float divisor(const pm_op *op, totals of) { return op->route.renormalize ? of.sum + 1e-20f : 1; }

/* Sizes beyond e^4 times the usual one, either way, are a line carried far past the text that it was fitted to. */
static float expected_size(const float *line, float weight) {
    return expf(fminf(fmaxf(line[0] + line[1] * logf(weight + 1e-30f), -4), 4));
}

/* How many of the ranked experts have more impact than the one at `place`. */
static int place_by_impact(const room *r, int ranked, int place) {
    const float mine = r->impacts[r->order[place]];
    int ahead = 0;
    for (int other = 0; other < ranked; other++)
        ahead += other < place ? r->impacts[r->order[other]] >= mine : r->impacts[r->order[other]] > mine;
    return ahead;
}

/* Copy the forced experts in the order of the ranking, so that a replay sums their scores as the run did. */
static int take_forced(const int32_t *forced, int max_k, const float *ranks, int32_t *ids) {
    int count = 0;
    for (; count < max_k && forced[count] >= 0; count++) {
        const int id = forced[count];
        int place = count;
        for (; place > 0; place--) {
            const int other = ids[place - 1];
            if (ranks[other] > ranks[id] || (ranks[other] == ranks[id] && other < id)) break;
            ids[place] = other;
        }
        ids[place] = id;
    }
    return count;
}

static void estimate_impacts(const room *r, const float *sizes, float divisor, const int32_t *ids, int count) {
    for (int place = 0; place < count; place++) {
        const int id = ids[place];
        r->impacts[id] = r->scores[id] * expected_size(sizes + 2 * id, r->scores[id] / divisor);
    }
}

static void route(const pm_op *op, const pm_worker *worker, int token) {
    const pm_step *step = worker->step;
    const pm_policy *policy = sequence_of(step, token)->policies + op->layer;
    const pm_policy as_trained = {.count = op->route.trained,
                                  .gain = 1,
                                  .preference = policy->preference,
                                  .bias = policy->bias,
                                  .expert_gains = policy->expert_gains};
    if (policy->spared && step->positions[token] < policy->spared) policy = &as_trained;
    const int32_t *forced = step->forced ? step->forced + ((size_t)op->layer * step->tokens + token) * op->max_k : NULL;
    if (forced && forced[0] == -1) forced = NULL;
    pm_routing *routing = row_of(worker, &op->out, token);
    routing->count = 0;
    if (policy->count == 0 && !forced) return;

    const float *logits = row_of(worker, &op->in[0], token);
    int broken = 0;
    for (int id = 0; id < op->width; id++) broken |= !(fabsf(logits[id]) < INFINITY);
    if (broken) {
        for (int known = atomic_load(worker->bad_router); op->layer < known;)
            atomic_compare_exchange_weak(worker->bad_router, &known, op->layer);
        return;
    }
    float *floats = worker->scratch;
    const room r = {floats, floats + op->width, floats + 2 * op->width, floats + 3 * op->width,
                    (int32_t *)(floats + 4 * op->width)};
    score_and_rank(op, worker, logits, row_of(worker, &op->in[1], token), policy, &r);

    /* Floors and rescaling are stated in the weights that the trained count gives. */
    const bool sized = policy->sizes, compares = policy->rescale || policy->floor > 0 || sized;
    const int ranked = select_largest(r.ranks, op->width,
                                      max_int(max_int(policy->count, 1), compares ? op->route.trained : 0), r.order);
    const totals trained = add_up(r.scores, r.order, min_int(ranked, op->route.trained));
    const float *impacts = sized ? r.impacts : r.scores;
    if (sized) estimate_impacts(&r, policy->sizes, divisor(op, trained), r.order, ranked);
    int count = 0;
    if (forced) {
        count = take_forced(forced, op->max_k, r.ranks, routing->ids);
        if (sized) estimate_impacts(&r, policy->sizes, divisor(op, trained), routing->ids, count);
    } else {
        const float least = policy->floor * divisor(op, trained);
        for (int place = 0; place < ranked && count < policy->count; place++) {
            const int id = r.order[place], ahead = sized ? place_by_impact(&r, ranked, place) : place;
            if (ahead < policy->count && (ahead == 0 || impacts[id] >= least)) routing->ids[count++] = id;
        }
    }
    const totals kept = add_up(r.scores, routing->ids, count);
    float factor = op->route.scale * policy->gain / divisor(op, policy->rescale ? trained : kept);
    if (policy->rescale) {
        const float wanted = add_up(impacts, r.order, min_int(ranked, op->route.trained)).squares;
        const float found = add_up(impacts, routing->ids, count).squares;
        if (found > 0) factor *= sqrtf(wanted / found);
    }
    for (int place = 0; place < count; place++) {
        const int id = routing->ids[place];
        weights_of(routing, op->max_k)[place] =
            r.scores[id] * factor * (policy->expert_gains ? policy->expert_gains[id] : 1);
    }
    routing->count = count;
}

const pm_op_class pm_route = {.row = route, .scratch = scratch};
