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

/* An item's panels, in the order that it reads them: by batch, then by place in the slice, then by matrix. */
typedef struct {
    const pm_op *op;
    const batch *batches;
    int batch_count, begin, end, matrices, panel_rows;
} share;

static share share_of(const pm_op *op, const pm_worker *worker, int item) {
    const batch_list *list = workspace_of(op, worker);
    const int begin = item % list->batch_items * list->item_panels;
    return (share){op,
                   list->batches + item / list->batch_items,
                   op->kind == PM_DOWN ? list->count : 1,
                   begin,
                   min_int(begin + list->item_panels, list->panels),
                   op->matrices[1].count ? 2 : 1,
                   list->panel_rows};
}

static int panel_count(const share *s) { return s->batch_count * (s->end - s->begin) * s->matrices; }

static const uint8_t *panel_of(const share *s, int number) {
    const pm_matrix *matrix = s->op->matrices + number % s->matrices;
    const int place = number / s->matrices, panels = s->end - s->begin;
    return matrix->slices[s->batches[place / panels].slice] +
           (size_t)(s->begin + place % panels) * s->panel_rows * matrix->stride;
}

static const uint8_t *read_panel(const pm_op *op, const pm_worker *worker, int item, int number) {
    const share s = share_of(op, worker, item);
    return number < panel_count(&s) ? panel_of(&s, number) : NULL;
}

/* A walk through a share that keeps the two panels after the current one in view. */
typedef struct {
    share share;
    const pm_worker *worker;
    pm_ahead *ahead;
    const uint8_t *coming[2];
    int seen; /* panels that have come into view */
} stream;

/* Where nothing is known to follow, the last panel stands in: fetching it again costs no traffic. */
static void look_further(stream *s) {
    const int beyond = s->seen - panel_count(&s->share);
    const uint8_t *panel = beyond < 0 ? panel_of(&s->share, s->seen) : s->ahead->next[beyond];
    s->coming[0] = s->coming[1];
    if (panel) s->coming[1] = panel;
    s->seen++;
}

static stream open_stream(const pm_op *op, const pm_worker *worker, int item, pm_ahead *ahead) {
    stream s = {share_of(op, worker, item), worker, ahead, {NULL, NULL}, 0};
    look_further(&s), look_further(&s);
    return s;
}

/* Multiply the stream's next panel, which is number `panel` of the batch's slice of `matrix`. */
static pm_sums multiply_next(stream *s, const pm_matrix *matrix, batch b, int panel, const void *const *inputs,
                             float *sums) {
    const pm_format *format = s->worker->kernels->formats + matrix->format;
    const int row = panel * s->share.panel_rows, rows = min_int(s->share.panel_rows, matrix->rows - row);
    const uint8_t *weights = s->coming[0];
    look_further(s);
    const pm_product product = {weights,
                                {s->coming[0], s->coming[1]},
                                &s->ahead->fetched,
                                matrix->stride,
                                (size_t)(matrix->columns / format->block) * (size_t)format->block_bytes,
                                rows,
                                matrix->columns,
                                b.count,
                                inputs,
                                sums};
    (matrix->woven ? format->woven.multiply : format->multiply)(&product);
    return (pm_sums){sums, matrix->bias ? matrix->bias + (size_t)b.slice * matrix->rows + row : NULL,
                     matrix->scales ? matrix->scales[b.slice] : 1, rows, b.count};
}

static int prepare_batches(const pm_op *op, const pm_worker *worker) {
    batch_list *list = pm_list_batches(op, worker, &op->in[2]);
    return pm_cut_panels(list, worker, list->count, THREAD_ITEMS, ITEM_PANELS);
}

/* Operands: x, and third an optional routing. With one, each pick's product is the head of the output for its slot.
 * Without, each slice multiplies one head of x into one head of the output. */
static void matmul(const pm_op *op, const pm_worker *worker, int item, pm_ahead *ahead) {
    const batch_list *list = workspace_of(op, worker);
    stream panels = open_stream(op, worker, item, ahead);
    const batch b = *panels.share.batches;
    room *r = worker->scratch;
    for (int t = 0; t < b.count; t++) {
        r->inputs[0][t] = head_of(worker, &op->in[0], list->tokens[b.first + t], op->slots ? 0 : b.slice);
        r->targets[t] =
            head_of(worker, &op->out, list->tokens[b.first + t], op->slots ? list->slots[b.first + t] : b.slice);
    }
    for (int panel = panels.share.begin; panel < panels.share.end; panel++) {
        const pm_sums sums = multiply_next(&panels, op->matrices, b, panel, r->inputs[0], r->sums[0]);
        worker->kernels->rows.write_sums(&sums, op->matmul.cap, r->targets, panel * list->panel_rows);
    }
}

/* With a routing, hidden rows are in the order of picks, so that an expert's are together. */
static void *hidden_row(const pm_worker *worker, const pm_value *hidden, int pick) {
    return head_of(worker, hidden, 0, pick);
}

/* Matrices: up, and gate unless the activation has none. Operands: x for each of them, and an optional routing. */
static void glu(const pm_op *op, const pm_worker *worker, int item, pm_ahead *ahead) {
    const batch_list *list = workspace_of(op, worker);
    stream panels = open_stream(op, worker, item, ahead);
    const batch b = *panels.share.batches;
    room *r = worker->scratch;
    for (int t = 0; t < b.count; t++) {
        const int token = list->tokens[b.first + t];
        r->inputs[0][t] = row_of(worker, &op->in[0], token);
        r->inputs[1][t] = row_of(worker, &op->in[1], token);
        r->targets[t] = op->slots ? hidden_row(worker, &op->out, b.first + t) : row_of(worker, &op->out, token);
    }
    pm_gating gating = {
        .activation = op->expert.activation, .limit = op->expert.limit, .quantized = op->expert.quantized};
    if (op->expert.weights_input) gating.input_weights = list->weights + b.first;
    for (int panel = panels.share.begin; panel < panels.share.end; panel++) {
        gating.gate = gating.up = multiply_next(&panels, op->matrices, b, panel, r->inputs[0], r->sums[0]);
        if (panels.share.matrices == 2)
            gating.gate = multiply_next(&panels, op->matrices + 1, b, panel, r->inputs[1], r->sums[1]);
        worker->kernels->rows.gate_sums(&gating, r->targets, panel * PM_PANEL_ROWS);
    }
}

static int prepare_down(const pm_op *op, const pm_worker *worker) {
    batch_list *list = pm_list_batches(op, worker, &op->in[1]);
    return pm_cut_panels(list, worker, scope_size(op, worker->step) > 0, DOWN_THREAD_ITEMS, DOWN_PANELS);
}

/* Operands: the hidden rows and their routing. An item owns some output rows and visits experts in ascending id,
 * which fixes the order of each token's sum. */
static void down(const pm_op *op, const pm_worker *worker, int item, pm_ahead *ahead) {
    const batch_list *list = workspace_of(op, worker);
    const pm_matrix *matrix = op->matrices;
    stream panels = open_stream(op, worker, item, ahead);
    const int begin = panels.share.begin, end = panels.share.end;
    const int first_row = begin * PM_PANEL_ROWS, rows = min_int(end * PM_PANEL_ROWS, matrix->rows) - first_row;
    if (!worker->step->keep_sums)
        for (int i = 0; i < scope_size(op, worker->step); i++)
            memset((float *)row_of(worker, &op->out, scope_of(op, worker->step)[i]) + first_row, 0,
                   (size_t)rows * sizeof(float));

    room *r = worker->scratch;
    float *ones = r->sums[1];
    for (int i = 0; i < list->count; i++) {
        const batch b = list->batches[i];
        for (int t = 0; t < b.count; t++) {
            r->inputs[0][t] = hidden_row(worker, &op->in[0], b.first + t);
            r->targets[t] = row_of(worker, &op->out, list->tokens[b.first + t]);
            ones[t] = 1;
        }
        for (int panel = begin; panel < end; panel++) {
            const pm_sums sums = multiply_next(&panels, matrix, b, panel, r->inputs[0], r->sums[0]);
            const float *weights = op->expert.weights_input ? ones : list->weights + b.first;
            worker->kernels->rows.add_sums(&sums, weights, r->targets, panel * PM_PANEL_ROWS);
        }
    }
}

const pm_op_class pm_matmul = {NULL, prepare_batches, read_panel, matmul, pm_batch_workspace, scratch};
const pm_op_class pm_glu = {NULL, prepare_batches, read_panel, glu, pm_batch_workspace, scratch};
const pm_op_class pm_down = {NULL, prepare_down, read_panel, down, pm_batch_workspace, scratch};
