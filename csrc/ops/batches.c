#include "ops/batches.h"

#include "pool.h"

enum {
    INPUT_BYTES = 400000, /* a batch's inputs stay in the second-level cache beside two panels */
    FEWEST_TOKENS = 48,   /* but unpacking must stay a small part of the work */
    NARROW_ROWS = 4,      /* one tile of float weights */
};

static size_t most_picks(const pm_op *op, int capacity) { return (size_t)capacity * (size_t)op->max_k; }

static size_t most_batches(const pm_op *op, int capacity) {
    const size_t slices = (size_t)op->matrices[0].count;
    return slices + (op->max_k ? most_picks(op, capacity) : slices * (size_t)capacity) / FEWEST_TOKENS;
}

size_t pm_batch_workspace(const pm_op *op, int capacity) {
    return sizeof(batch_list) + most_batches(op, capacity) * sizeof(batch) +
           (3 * most_picks(op, capacity) + (size_t)op->matrices[0].count + 1) * sizeof(int32_t);
}

/* Sort picks by expert, keeping tokens in order. Expert e's picks end at ends[e]. */
static void sort_picks(const pm_op *op, const pm_worker *worker, const pm_value *value, int32_t *ends, int32_t *tokens,
                       batch_list *list) {
    const int experts = op->matrices[0].count, size = scope_size(op, worker->step);
    const int32_t *scope = scope_of(op, worker->step);
    memset(ends, 0, (size_t)(experts + 1) * sizeof *ends);
    for (int i = 0; i < size; i++) {
        const pm_routing *routing = row_of(worker, value, scope[i]);
        for (int place = 0; place < routing->count; place++) ends[routing->ids[place] + 1]++;
    }
    for (int expert = 1; expert < experts; expert++) ends[expert] += ends[expert - 1];
    for (int i = 0; i < size; i++) {
        const pm_routing *routing = row_of(worker, value, scope[i]);
        for (int place = 0; place < routing->count; place++) {
            const int pick = ends[routing->ids[place]]++;
            tokens[pick] = scope[i];
            list->places[pick] = place;
            list->weights[pick] = weights_of(routing, op->max_k)[place];
        }
    }
}

static void add_batches(batch_list *list, int slice, int first, int count, int most) {
    for (int left = pieces(count, most); left; left--) {
        const int taken = pieces(count, left);
        list->batches[list->count++] = (batch){slice, first, taken};
        first += taken, count -= taken;
    }
}

batch_list *pm_list_batches(const pm_op *op, const pm_worker *worker, const pm_value *routing) {
    const pm_matrix *matrix = op->matrices;
    const int size = scope_size(op, worker->step);
    const bool floats = worker->kernels->formats[matrix->format].block == 1;
    const size_t input_bytes = floats ? matrix->columns * sizeof(float) : matrix->columns / PM_GROUP * sizeof(pm_block);
    const int most = min_int(BATCH_TOKENS, max_int(FEWEST_TOKENS, (int)(INPUT_BYTES / input_bytes)));

    batch_list *list = workspace_of(op, worker);
    /* A router is a few long rows of floats: in whole panels, most threads would get none. */
    const bool narrow = floats && matrix->homes == 1 && op->kind == PM_MATMUL && size < FEWEST_TOKENS &&
                        matrix->rows < 8 * PM_PANEL_ROWS * worker->threads;
    const int panel_rows = narrow ? NARROW_ROWS : PM_PANEL_ROWS;
    *list = (batch_list){
        .panel_rows = panel_rows, .panels = pieces(matrix->rows, panel_rows), .batches = (batch *)(list + 1)};
    if (op->max_k == 0) {
        list->tokens = scope_of(op, worker->step);
        for (int slice = 0; slice < matrix->count; slice++) add_batches(list, slice, 0, size, most);
        return list;
    }
    int32_t *ends = (int32_t *)(list->batches + most_batches(op, size)), *tokens = ends + matrix->count + 1;
    list->tokens = tokens;
    list->places = tokens + most_picks(op, size);
    list->weights = (float *)(list->places + most_picks(op, size));
    sort_picks(op, worker, routing, ends, tokens, list);
    for (int expert = 0, first = 0; expert < matrix->count; first = ends[expert++])
        if (ends[expert] > first && matrix->slices[expert])
            add_batches(list, expert, first, ends[expert] - first, most);
    return list;
}

int pm_cut_panels(batch_list *list, const pm_worker *worker, int units, int fewest_items, int most_panels) {
    const int64_t share = (int64_t)units * list->panels / worker->threads;
    const int wanted = (int)(share / fewest_items < most_panels ? share / fewest_items : most_panels);
    const int node_panels = pieces(list->panels, worker->nodes);
    const int items = pieces(node_panels, max_int(wanted, 1 + (int)(share / (PM_THREAD_ITEM_LIMIT / 8))));
    list->item_panels = pieces(node_panels, items);
    list->unit_items = pieces(node_panels, list->item_panels);
    list->units = units;
    return worker->nodes * units * list->unit_items;
}
