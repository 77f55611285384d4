/* The ops that multiply by weights: `matmul`, and the two halves of an expert, `glu` and `down`. */
#include "ops/batches.h"

enum {
    THREAD_ITEMS = 32, /* threads then finish within about a sixtieth of the stage of each other */
    ITEM_PANELS = 8,
    /* A `down` item reads every pick's hidden row, so it pays to make it wider. */
    DOWN_THREAD_ITEMS = 8,
    DOWN_PANELS = 4,
};

typedef struct {
    float sums[2][BATCH_TOKENS * PM_PANEL_ROWS];
    const void *inputs[2][BATCH_TOKENS];
    void *targets[BATCH_TOKENS];
} room;

static size_t scratch(const pm_op *op) { return (void)op, sizeof(room); }

typedef struct {
    batch batch;
    int begin, end; /* panels */
} share;

static share share_of(const batch_list *list, int item) {
    const int begin = item % list->batch_items * list->item_panels;
    return (share){list->batches[item / list->batch_items], begin, min_int(begin + list->item_panels, list->panels)};
}

static int prepare_batches(const pm_op *op, const pm_worker *worker) {
    batch_list *list = pm_list_batches(op, worker, &op->in[2]);
    return pm_cut_panels(list, worker, list->count, THREAD_ITEMS, ITEM_PANELS);
}

static pm_extent first_panel(const pm_op *op, const pm_worker *worker, int item) {
    const share mine = share_of(workspace_of(op, worker), item);
    return panel_extent(op->matrices, mine.batch.slice, mine.begin);
}

/* Operands: x, and third an optional routing. With one, each pick's product is the head of the output for its slot.
 * Without, each slice multiplies one head of x into one head of the output. */
static void matmul(const pm_op *op, const pm_worker *worker, int item, const uint8_t *next) {
    const batch_list *list = workspace_of(op, worker);
    const share mine = share_of(list, item);
    const batch b = mine.batch;
    room *r = worker->scratch;
    for (int t = 0; t < b.count; t++) {
        r->inputs[0][t] = head_of(worker, &op->in[0], list->tokens[b.first + t], op->slots ? 0 : b.slice);
        r->targets[t] = head_of(worker, &op->out, list->tokens[b.first + t], op->slots ? list->slots[b.first + t] : b.slice);
    }
    for (int panel = mine.begin; panel < mine.end; panel++) {
        const uint8_t *after = panel + 1 < mine.end ? panel_of(op->matrices, b.slice, panel + 1) : next;
        const pm_sums sums = multiply_panel(worker, op->matrices, b, panel, r->inputs[0], r->sums[0], after);
        worker->kernels->rows.write_sums(&sums, op->matmul.cap, r->targets, panel * PM_PANEL_ROWS);
    }
}

/* With a routing, hidden rows are in the order of picks, so that an expert's are together. */
static void *hidden_row(const pm_worker *worker, const pm_value *hidden, int pick) { return head_of(worker, hidden, 0, pick); }

/* Matrices: up, and gate unless the activation has none. Operands: x for each of them, and an optional routing. */
static void glu(const pm_op *op, const pm_worker *worker, int item, const uint8_t *next) {
    const batch_list *list = workspace_of(op, worker);
    const share mine = share_of(list, item);
    const batch b = mine.batch;
    const pm_matrix *up = op->matrices, *gate = op->expert.activation == PM_SQUARED_RELU ? NULL : op->matrices + 1;
    room *r = worker->scratch;
    for (int t = 0; t < b.count; t++) {
        const int token = list->tokens[b.first + t];
        r->inputs[0][t] = row_of(worker, &op->in[0], token);
        r->inputs[1][t] = row_of(worker, &op->in[1], token);
        r->targets[t] = op->slots ? hidden_row(worker, &op->out, b.first + t) : row_of(worker, &op->out, token);
    }
    pm_gating gating = {.activation = op->expert.activation, .limit = op->expert.limit, .quantized = op->expert.quantized};
    if (op->expert.weights_input) gating.input_weights = list->weights + b.first;
    for (int panel = mine.begin; panel < mine.end; panel++) {
        const uint8_t *after = panel + 1 < mine.end ? panel_of(up, b.slice, panel + 1) : next;
        gating.up = multiply_panel(worker, up, b, panel, r->inputs[0], r->sums[0], gate ? panel_of(gate, b.slice, panel) : after);
        gating.gate = gate ? multiply_panel(worker, gate, b, panel, r->inputs[1], r->sums[1], after) : gating.up;
        worker->kernels->rows.gate_sums(&gating, r->targets, panel * PM_PANEL_ROWS);
    }
}

static int prepare_down(const pm_op *op, const pm_worker *worker) {
    batch_list *list = pm_list_batches(op, worker, &op->in[1]);
    return pm_cut_panels(list, worker, scope_size(op, worker->step) > 0, DOWN_THREAD_ITEMS, DOWN_PANELS);
}

static pm_extent first_down_panel(const pm_op *op, const pm_worker *worker, int item) {
    const batch_list *list = workspace_of(op, worker);
    return list->count ? panel_extent(op->matrices, list->batches[0].slice, item * list->item_panels) : (pm_extent){0};
}

/* Operands: the hidden rows and their routing. An item owns some output rows and visits experts in ascending id,
 * which fixes the order of each token's sum. */
static void down(const pm_op *op, const pm_worker *worker, int item, const uint8_t *next) {
    const batch_list *list = workspace_of(op, worker);
    const pm_matrix *matrix = op->matrices;
    const int begin = item * list->item_panels, end = min_int(begin + list->item_panels, list->panels);
    const int first_row = begin * PM_PANEL_ROWS, rows = min_int(end * PM_PANEL_ROWS, matrix->rows) - first_row;
    if (!worker->step->keep_sums)
        for (int i = 0; i < scope_size(op, worker->step); i++)
            memset((float *)row_of(worker, &op->out, scope_of(op, worker->step)[i]) + first_row, 0, (size_t)rows * sizeof(float));

    room *r = worker->scratch;
    float *ones = r->sums[1];
    for (int i = 0; i < list->count; i++) {
        const batch b = list->batches[i];
        for (int t = 0; t < b.count; t++) {
            r->inputs[0][t] = hidden_row(worker, &op->in[0], b.first + t);
            r->targets[t] = row_of(worker, &op->out, list->tokens[b.first + t]);
            ones[t] = 1;
        }
        const uint8_t *following = i + 1 < list->count ? panel_of(matrix, list->batches[i + 1].slice, begin) : next;
        for (int panel = begin; panel < end; panel++) {
            const uint8_t *after = panel + 1 < end ? panel_of(matrix, b.slice, panel + 1) : following;
            const pm_sums sums = multiply_panel(worker, matrix, b, panel, r->inputs[0], r->sums[0], after);
            const float *weights = op->expert.weights_input ? ones : list->weights + b.first;
            worker->kernels->rows.add_sums(&sums, weights, r->targets, panel * PM_PANEL_ROWS);
        }
    }
}

const pm_op_class pm_matmul = {NULL, prepare_batches, first_panel, matmul, pm_batch_workspace, scratch};
const pm_op_class pm_glu = {NULL, prepare_batches, first_panel, glu, pm_batch_workspace, scratch};
const pm_op_class pm_down = {NULL, prepare_down, first_down_panel, down, pm_batch_workspace, scratch};
