#include "run.h"

#include "ops/ops.h"

enum {
    RETURN_NS = 50000000,
    CHAIN_THREAD_ITEMS = 16,
};

static const pm_op_class *const classes[] = {
    [PM_EMBED] = &pm_embed,
    [PM_NORM] = &pm_norm,
    [PM_ADD] = &pm_add,
    [PM_MULTIPLY] = &pm_multiply,
    [PM_SCALE] = &pm_scale,
    [PM_APPLY] = &pm_apply,
    [PM_CLAMP] = &pm_clamp,
    [PM_JOIN] = &pm_join,
    [PM_QUANTIZE] = &pm_quantize,
    [PM_ANGLES] = &pm_angles,
    [PM_ROPE] = &pm_rope,
    [PM_TEMPERATURE] = &pm_temperature,
    [PM_SUM] = &pm_sum,
    [PM_BALANCE] = &pm_balance,
    [PM_ROUTE] = &pm_route,
    [PM_STORE] = &pm_store,
    [PM_MATMUL] = &pm_matmul,
    [PM_GLU] = &pm_glu,
    [PM_DOWN] = &pm_down,
    [PM_ATTEND] = &pm_attend,
    [PM_POOL] = &pm_pooling,
    [PM_RANK] = &pm_rank,
    [PM_CONV] = &pm_conv,
    [PM_SCAN] = &pm_scan,
};

size_t pm_op_workspace(const pm_op *op, int capacity) {
    return classes[op->kind]->workspace ? classes[op->kind]->workspace(op, capacity) : 0;
}
size_t pm_op_scratch(const pm_op *op) { return classes[op->kind]->scratch ? classes[op->kind]->scratch(op) : 0; }

/* The head of a thread's room. */
typedef struct {
    pm_worker worker;
    pm_ahead ahead; /* as its last item left it */
} seat;
_Static_assert(sizeof(seat) <= PM_ROOM_HEAD, "a seat fits the head of a room");

typedef struct {
    const pm_program *program;
    const pm_step *step;
    int next_stage, stop;
    pm_stage *stage; /* the one under way, if any */
    const pm_op *ops;
    const int32_t *chain_tokens;
    int chain_size, item_tokens, node_items;
    int64_t started, stage_started;
    atomic_int bad_router;
} walk;

static seat *seat_of(const pm_program *program, int thread) {
    return (seat *)(program->rooms + (size_t)thread * program->room_bytes);
}

static void run_chain(const walk *w, const pm_worker *worker, int item) {
    for (int i = item * w->item_tokens; i < min_int((item + 1) * w->item_tokens, w->chain_size); i++) {
        const int token = w->chain_tokens[i];
        for (const pm_op *op = w->ops; op < w->ops + w->stage->count; op++)
            if (!op->tail || w->step->output_rows[token] >= 0) classes[op->kind]->row(op, worker, token);
    }
}

/* The op that one of a stage's items belongs to, or NULL where an op's items did not fill the last node's run.
 * The item becomes that op's own number for it. */
static const pm_op *find_op(const walk *w, int *item) {
    const pm_numbering *numberings = w->program->numberings;
    const int node = *item / w->node_items, in_node = *item % w->node_items;
    int i = 0;
    while (in_node >= numberings[i].node_end) i++;
    const int begin = i ? numberings[i - 1].node_end : 0;
    *item = node * (numberings[i].node_end - begin) + in_node - begin;
    return *item < numberings[i].items ? w->ops + i : NULL;
}

static const uint8_t *read_of(const pm_op *op, const pm_worker *worker, int item, int number) {
    return op && classes[op->kind]->read ? classes[op->kind]->read(op, worker, item, number) : NULL;
}

static void run_item(void *context, int thread, int item, int next) {
    const walk *w = context;
    seat *mine = seat_of(w->program, thread);
    if (classes[w->ops->kind]->row) {
        run_chain(w, &mine->worker, item);
        return;
    }
    const pm_op *op = find_op(w, &item), *next_op = next == PM_NO_ITEM ? NULL : find_op(w, &next);
    if (read_of(op, &mine->worker, item, 0) != mine->ahead.next[0]) mine->ahead.fetched = 0;
    for (int number = 0; number < 2; number++) mine->ahead.next[number] = read_of(next_op, &mine->worker, next, number);
    if (op) classes[op->kind]->run(op, &mine->worker, item, &mine->ahead);
}

static int prepare_stage(walk *w, const pm_worker *worker) {
    if (!classes[w->ops->kind]->row) {
        w->node_items = 0;
        for (int i = 0; i < w->stage->count; i++) {
            const int items = classes[w->ops[i].kind]->prepare(w->ops + i, worker);
            w->program->numberings[i] = (pm_numbering){items, w->node_items += pieces(items, worker->nodes)};
        }
        return w->node_items * worker->nodes;
    }
    const pm_op *widest = w->ops;
    while (widest->tail && widest + 1 < w->ops + w->stage->count) widest++;
    w->chain_tokens = scope_of(widest, w->step);
    w->chain_size = scope_size(widest, w->step);
    w->item_tokens = max_int(1, w->chain_size / (worker->threads * CHAIN_THREAD_ITEMS));
    return pieces(w->chain_size, w->item_tokens);
}

/* A stage of one item is run here and now: handing it over would only add a wait. */
static int advance(void *context, int thread) {
    walk *w = context;
    for (int64_t now = pm_nanoseconds();;) {
        if (w->stage) w->stage->nanoseconds += now - w->stage_started;
        if (w->next_stage == w->stop || atomic_load(&w->bad_router) != PM_NO_LAYER) return 0;
        if (w->stage && now - w->started > RETURN_NS) return 0;
        w->stage = w->program->stages + w->next_stage++;
        w->stage_started = now;
        w->ops = w->program->ops + w->stage->first;
        const int items = prepare_stage(w, &seat_of(w->program, thread)->worker);
        if (items == 1) run_item(w, thread, 0, PM_NO_ITEM);
        now = pm_nanoseconds();
        w->stage->serial_nanoseconds += now - w->stage_started;
        if (items > 1) return w->stage->barriers++, items;
    }
}

pm_progress pm_run(const pm_program *program, pm_pool *pool, const pm_step *step, int start, int stop) {
    walk w = {program, step, start, stop, .started = pm_nanoseconds(), .bad_router = PM_NO_LAYER};
    for (int thread = 0; thread < program->threads; thread++) {
        seat *theirs = seat_of(program, thread);
        char *locals = (char *)theirs + PM_ROOM_HEAD;
        *theirs = (seat){.worker = {program->kernels,
                                    step,
                                    {0, (uintptr_t)program->arena, (uintptr_t)locals, (uintptr_t)step->output},
                                    locals + program->local_bytes,
                                    program->threads,
                                    program->nodes,
                                    program->fetching,
                                    &w.bad_router}};
    }
    pm_pool_run(pool, (pm_job){&w, advance, run_item});
    return (pm_progress){w.next_stage, atomic_load(&w.bad_router)};
}
