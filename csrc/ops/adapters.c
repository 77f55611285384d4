#include "ops/adapters.h"

#include "simd/cpu.h"

enum { F32_FORMAT = 0 };
enum { MISSING, ARRIVING, READY };

/* One pick's a x, for one matrix. */
typedef struct {
    atomic_int state;
    float values[];
} narrow_row;

typedef struct {
    float sums[BATCH_TOKENS * PM_PANEL_ROWS];
    const void *inputs[BATCH_TOKENS];
    float floats[]; /* a x in whole panels, and then x */
} room;

static int rank_of(const pm_op *op) { return max_int(op->matrices[0].rank, op->matrices[1].rank); }
static size_t row_bytes(const pm_op *op) { return sizeof(narrow_row) + (size_t)rank_of(op) * sizeof(float); }

/* Each of two matrices has a row for every pick. */
static size_t row_count(const pm_op *op, int tokens) {
    return rank_of(op) ? 2 * (size_t)tokens * (size_t)(op->max_k ? op->max_k : op->matrices->count) : 0;
}

size_t pm_adapter_workspace(const pm_op *op, int capacity) { return row_count(op, capacity) * row_bytes(op); }

size_t pm_adapter_scratch(const pm_op *op) {
    const int floats = rank_of(op) + PM_PANEL_ROWS + op->matrices->columns;
    return rank_of(op) ? sizeof(room) + (size_t)floats * sizeof(float) : 0;
}

void pm_prepare_adapters(const pm_op *op, const pm_worker *worker, size_t used) {
    batch_list *list = workspace_of(op, worker);
    list->narrow_rows = (char *)list + used;
    for (size_t i = 0, count = row_count(op, scope_size(op, worker->step)); i < count; i++)
        atomic_init(&((narrow_row *)(list->narrow_rows + i * row_bytes(op)))->state, MISSING);
}

static void multiply_floats(const pm_worker *worker, const float *weights, int rows, int columns, int tokens,
                            const void *const *inputs, float *sums) {
    const uint8_t *panel = (const uint8_t *)weights;
    const size_t stride = (size_t)columns * sizeof(float);
    const uint8_t *next = panel + (size_t)rows * stride;
    worker->kernels->formats[F32_FORMAT].multiply(&(pm_product){
        panel, {next, next}, &(size_t){0}, stride, stride, rows, columns, tokens, inputs, sums, worker->fetching});
}

/* Make sure that `narrow` holds a x. Threads that meet here work it out side by side, and get the same numbers. */
static void project(const pm_worker *worker, const pm_matrix *matrix, const pm_factors *factors, const void *x,
                    narrow_row *narrow, float *floats) {
    if (atomic_load_explicit(&narrow->state, memory_order_acquire) == READY) return;
    const int rank = (int)factors->rank, columns = matrix->columns;
    if (worker->kernels->formats[matrix->format].block > 1) {
        float *plain = floats + rank + PM_PANEL_ROWS;
        for (const pm_block *block = x; block < (const pm_block *)x + columns / PM_GROUP; block++)
            for (int i = 0; i < PM_GROUP; i++) *plain++ = block->scale * block->codes[i];
        x = plain - columns;
    }
    for (int row = 0; row < rank; row += PM_PANEL_ROWS)
        multiply_floats(worker, factors->a + (size_t)row * columns, min_int(PM_PANEL_ROWS, rank - row), columns, 1, &x,
                        floats + row);
    if (atomic_compare_exchange_strong(&narrow->state, &(int){MISSING}, ARRIVING)) {
        memcpy(narrow->values, floats, (size_t)rank * sizeof(float));
        atomic_store(&narrow->state, READY);
    }
    while (atomic_load(&narrow->state) != READY) cpu_relax();
}

void pm_add_adapters(const pm_op *op, const pm_worker *worker, const pm_matrix *matrix, batch b, int row,
                     const pm_product *product, void *scratch) {
    const batch_list *list = workspace_of(op, worker);
    const int32_t *tokens = list->tokens + b.first;
    const size_t first_pick = (size_t)b.first + (op->max_k ? 0 : (size_t)b.slice * scope_size(op, worker->step));
    room *r = scratch;
    for (int begin = 0, end; begin < b.count; begin = end) { /* runs of tokens with one adapter */
        const int adapter = sequence_of(worker->step, tokens[begin])->adapter;
        for (end = begin + 1; end < b.count && sequence_of(worker->step, tokens[end])->adapter == adapter;) end++;
        const pm_factors *factors = adapter ? matrix->adapters + (adapter - 1) * matrix->count + b.slice : NULL;
        if (!factors || !factors->rank) continue;
        for (int t = begin; t < end; t++) {
            const size_t number = 2 * (first_pick + (size_t)t) + (size_t)(matrix - op->matrices);
            narrow_row *narrow = (narrow_row *)(list->narrow_rows + number * row_bytes(op));
            project(worker, matrix, factors, product->inputs[t], narrow, r->floats);
            r->inputs[t - begin] = narrow->values;
        }
        multiply_floats(worker, factors->b + row * factors->rank, product->rows, (int)factors->rank, end - begin,
                        r->inputs, r->sums);
        float *sums = product->sums + begin * PM_PANEL_ROWS;
        worker->kernels->rows.add(sums, r->sums, sums, (end - begin) * PM_PANEL_ROWS);
    }
}
