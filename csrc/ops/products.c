/* The ops that multiply by weights: `matmul`, and the two halves of an expert, `glu` and `down`. */
#include "dealing.h"
#include "ops/adapters.h"

enum {
    THREAD_ITEMS = 32, /* threads then finish within about a sixtieth of the stage of each other */
    ITEM_PANELS = 8,
    /* A `down` item reads every pick's hidden row, so it pays to make it wider. */
    DOWN_THREAD_ITEMS = 8,
    DOWN_PANELS = 4,
    DOWN_THREAD_PANELS = 4, /* with fewer for each thread, `down` is cut by batches or by tokens too */
    APART_PICKS = 128,      /* the most whose products wait in the workspace */
    PART_TOKENS = 12,       /* for each expert, in a part of the tokens: each part unpacks the weights again */
};

typedef struct {
    float sums[2][BATCH_TOKENS * PM_PANEL_ROWS];
    const void *inputs[2][BATCH_TOKENS];
    void *targets[BATCH_TOKENS];
} room;

static size_t scratch(const pm_op *op) { return sizeof(room) + pm_adapter_scratch(op); }

/* An item's panels, in the order that it reads them: by batch, then by place in the slice, then by matrix. */
typedef struct {
    const pm_op *op;
    const batch *batches;
    int batch_count, begin, end, matrices, panel_rows;
    int unit, node, node_begin;
} share;

/* Whether `down` has an item for each batch and panel. Few tokens would otherwise give many threads too few items. */
static bool has_batches_apart(const pm_op *op, const pm_worker *worker) {
    const batch_list *list = workspace_of(op, worker);
    return worker->threads > 1 && list->panels < DOWN_THREAD_PANELS * worker->threads && list->count > 1 &&
           scope_size(op, worker->step) * op->max_k <= APART_PICKS;
}

static share share_of(const pm_op *op, const pm_worker *worker, int item) {
    const batch_list *list = workspace_of(op, worker);
    const int node_items = list->units * list->unit_items, node = item / node_items, in_node = item % node_items;
    /* Batches that are apart come panel by panel, so that the products to be added up are made by few threads. */
    const bool apart = op->kind == PM_DOWN && has_batches_apart(op, worker), all = op->kind == PM_DOWN && !apart;
    const int unit = apart ? in_node % list->units : in_node / list->unit_items;
    const int place = apart ? in_node / list->units : in_node % list->unit_items;
    const pm_range own = pm_part((pm_range){0, list->panels}, node, worker->nodes);
    const int begin = min_int(own.begin + place * list->item_panels, own.end);
    return (share){.op = op,
                   .batches = list->batches + (all ? 0 : unit),
                   .batch_count = all ? list->count : 1,
                   .begin = begin,
                   .end = min_int(begin + list->item_panels, own.end),
                   .matrices = op->matrices[1].count ? 2 : 1,
                   .panel_rows = list->panel_rows,
                   .unit = unit,
                   .node = node,
                   .node_begin = own.begin};
}

static int panel_count(const share *s) { return s->batch_count * (s->end - s->begin) * s->matrices; }

static const uint8_t *panel_of(const share *s, int number) {
    const pm_matrix *matrix = s->op->matrices + number % s->matrices;
    const int place = number / s->matrices, panels = s->end - s->begin;
    const int home = matrix->homes > 1 ? s->node : 0, panel = s->begin + place % panels - (home ? s->node_begin : 0);
    return matrix->slices[home * matrix->count + s->batches[place / panels].slice] +
           (size_t)panel * s->panel_rows * matrix->stride;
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

static pm_sums sums_of(const pm_matrix *matrix, batch b, int row, int panel_rows, const float *sums) {
    return (pm_sums){sums, matrix->bias ? matrix->bias + (size_t)b.slice * matrix->rows + row : NULL,
                     matrix->scales ? matrix->scales[b.slice] : 1, min_int(panel_rows, matrix->rows - row), b.count};
}

/* Multiply the stream's next panel, which is number `panel` of the batch's slice of `matrix`. */
static pm_sums multiply_next(stream *s, const pm_matrix *matrix, batch b, int panel, const void *const *inputs,
                             float *sums) {
    const pm_format *format = s->worker->kernels->formats + matrix->format;
    const pm_sums result = sums_of(matrix, b, panel * s->share.panel_rows, s->share.panel_rows, sums);
    const uint8_t *weights = s->coming[0];
    look_further(s);
    const pm_product product = {weights,
                                {s->coming[0], s->coming[1]},
                                &s->ahead->fetched,
                                matrix->stride,
                                (size_t)(matrix->columns / format->block) * (size_t)format->block_bytes,
                                result.rows,
                                matrix->columns,
                                b.count,
                                inputs,
                                sums,
                                s->worker->fetching};
    if (b.count) format->multiply(&product);
    if (matrix->adapters)
        pm_add_adapters(s->share.op, s->worker, matrix, b, panel * s->share.panel_rows, &product,
                        (room *)s->worker->scratch + 1);
    return result;
}

static size_t workspace(const pm_op *op, int capacity) {
    return pm_batch_workspace(op, capacity) + pm_adapter_workspace(op, capacity);
}

static int prepare_batches(const pm_op *op, const pm_worker *worker) {
    batch_list *list = pm_list_batches(op, worker, &op->in[2]);
    pm_prepare_adapters(op, worker, pm_batch_workspace(op, scope_size(op, worker->step)));
    return pm_cut_panels(list, worker, list->count, THREAD_ITEMS, ITEM_PANELS);
}

/* Operands: x, and third an optional routing. With one, each pick's product is the head of the output for its place in the routing.
 * Without, each slice multiplies one head of x into one head of the output. */
static void matmul(const pm_op *op, const pm_worker *worker, int item, pm_ahead *ahead) {
    const batch_list *list = workspace_of(op, worker);
    stream panels = open_stream(op, worker, item, ahead);
    const batch b = *panels.share.batches;
    room *r = worker->scratch;
    for (int t = 0; t < b.count; t++) {
        r->inputs[0][t] = head_of(worker, &op->in[0], list->tokens[b.first + t], op->max_k ? 0 : b.slice);
        r->targets[t] =
            head_of(worker, &op->out, list->tokens[b.first + t], op->max_k ? list->places[b.first + t] : b.slice);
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
        r->targets[t] = op->max_k ? hidden_row(worker, &op->out, b.first + t) : row_of(worker, &op->out, token);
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

/* One panel's products for `down` with its batches apart. These follow the list of batches in the workspace. */
typedef struct {
    _Alignas(64) atomic_int batches_left;
    _Alignas(64) float sums[APART_PICKS * PM_PANEL_ROWS];
} waiting_panel;

static size_t own_down_workspace(const pm_op *op, int capacity) {
    return pm_batch_workspace(op, max_int(capacity, APART_PICKS)) + _Alignof(waiting_panel) +
           (size_t)pieces(op->matrices->rows, PM_PANEL_ROWS) * sizeof(waiting_panel);
}

static size_t down_workspace(const pm_op *op, int capacity) {
    return own_down_workspace(op, capacity) + pm_adapter_workspace(op, capacity);
}

static waiting_panel *waiting_panels(const pm_op *op, const pm_worker *worker) {
    const uintptr_t end = (uintptr_t)workspace_of(op, worker) + pm_batch_workspace(op, APART_PICKS);
    return (waiting_panel *)(end + -end % _Alignof(waiting_panel));
}

static int prepare_down(const pm_op *op, const pm_worker *worker) {
    batch_list *list = pm_list_batches(op, worker, &op->in[1]);
    pm_prepare_adapters(op, worker, own_down_workspace(op, scope_size(op, worker->step)));
    if (has_batches_apart(op, worker)) {
        waiting_panel *waiting = waiting_panels(op, worker);
        for (int panel = 0; panel < list->panels; panel++) atomic_init(&waiting[panel].batches_left, list->count);
        return pm_cut_panels(list, worker, list->count, 1, 1);
    }
    const int tokens = scope_size(op, worker->step);
    const int most_parts = max_int(1, tokens * op->max_k / (PART_TOKENS * max_int(list->count, 1)));
    const int parts = worker->threads > 1 ? pieces(DOWN_THREAD_PANELS * worker->threads, list->panels) : 1;
    return pm_cut_panels(list, worker, min_int(min_int(parts, most_parts), tokens), DOWN_THREAD_ITEMS, DOWN_PANELS);
}

/* Clear some panels' rows of the output, for some places in the op's scope. */
static void clear_sums(const pm_op *op, const pm_worker *worker, const share *s, pm_range places) {
    const int first = s->begin * PM_PANEL_ROWS, rows = min_int(s->end * PM_PANEL_ROWS, op->matrices->rows) - first;
    for (int i = places.begin; i < places.end && !worker->step->keep_sums; i++)
        memset((float *)row_of(worker, &op->out, scope_of(op, worker->step)[i]) + first, 0,
               (size_t)rows * sizeof(float));
}

/* Find a batch's hidden rows and output rows. Returns the weights of its picks. */
static const float *aim_down(const pm_op *op, const pm_worker *worker, batch b) {
    const batch_list *list = workspace_of(op, worker);
    room *r = worker->scratch;
    float *ones = r->sums[1];
    for (int t = 0; t < b.count; t++) {
        r->inputs[0][t] = hidden_row(worker, &op->in[0], b.first + t);
        r->targets[t] = row_of(worker, &op->out, list->tokens[b.first + t]);
        ones[t] = 1;
    }
    return op->expert.weights_input ? ones : list->weights + b.first;
}

/* One batch times one panel. Whoever makes a panel's last product adds them all up. */
static void down_apart(const pm_op *op, const pm_worker *worker, stream *panels) {
    const batch_list *list = workspace_of(op, worker);
    const int panel = panels->share.begin;
    waiting_panel *waiting = waiting_panels(op, worker) + panel;
    room *r = worker->scratch;
    batch b = *panels->share.batches;
    aim_down(op, worker, b);
    multiply_next(panels, op->matrices, b, panel, r->inputs[0], waiting->sums + b.first * PM_PANEL_ROWS);
    if (atomic_fetch_sub(&waiting->batches_left, 1) != 1) return;

    clear_sums(op, worker, &panels->share, (pm_range){0, scope_size(op, worker->step)});
    for (int i = 0; i < list->count; i++) {
        b = list->batches[i];
        const int row = panel * PM_PANEL_ROWS;
        const pm_sums sums = sums_of(op->matrices, b, row, PM_PANEL_ROWS, waiting->sums + b.first * PM_PANEL_ROWS);
        worker->kernels->rows.add_sums(&sums, aim_down(op, worker, b), r->targets, row);
    }
}

/* Operands: the hidden rows and their routing. An item owns some output rows, for all the tokens or a part of them,
 * and visits experts in ascending id, which fixes the order of each token's sum. */
static void down(const pm_op *op, const pm_worker *worker, int item, pm_ahead *ahead) {
    const batch_list *list = workspace_of(op, worker);
    stream panels = open_stream(op, worker, item, ahead);
    const share *s = &panels.share;
    if (s->begin == s->end) return;
    if (has_batches_apart(op, worker)) {
        down_apart(op, worker, &panels);
        return;
    }
    const pm_range places = pm_part((pm_range){0, scope_size(op, worker->step)}, s->unit, list->units);
    const int first = scope_of(op, worker->step)[places.begin], last = scope_of(op, worker->step)[places.end - 1];
    clear_sums(op, worker, s, places);

    room *r = worker->scratch;
    for (int i = 0; i < list->count; i++) {
        batch b = list->batches[i];
        while (b.count && list->tokens[b.first] < first) b.first++, b.count--;
        while (b.count && list->tokens[b.first + b.count - 1] > last) b.count--;
        const float *weights = aim_down(op, worker, b);
        for (int panel = s->begin; panel < s->end; panel++) {
            const pm_sums sums = multiply_next(&panels, op->matrices, b, panel, r->inputs[0], r->sums[0]);
            worker->kernels->rows.add_sums(&sums, weights, r->targets, panel * PM_PANEL_ROWS);
        }
    }
}

const pm_op_class pm_matmul = {NULL, prepare_batches, read_panel, matmul, workspace, scratch};
const pm_op_class pm_glu = {NULL, prepare_batches, read_panel, glu, workspace, scratch};
const pm_op_class pm_down = {NULL, prepare_down, read_panel, down, down_workspace, scratch};
