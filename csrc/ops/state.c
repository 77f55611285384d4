/* The ops of recurrent layers, which carry a state along each sequence. An item is a sequence and a part of the row. */
#include "ops/ops.h"

enum {
    THREAD_ITEMS = 4,      /* with fewer for each thread, an item takes a smaller part of the row */
    CONV_CHANNELS = 512,   /* the most in an item */
    FEWEST_CHANNELS = 32,  /* of a convolution or a state: two cache lines, which are fetched together */
    CHUNK_TOKENS = 64,     /* that pass over a strip of the state together: their inputs stay in the second-level cache */
};

typedef struct {
    int channels, parts; /* in an item; items that cover a head */
    int starts[];        /* where each sequence's tokens start in the step, and after the last, where they end */
} layout;

static size_t workspace(const pm_op *op, int capacity) {
    return (void)op, sizeof(layout) + (size_t)(capacity + 1) * sizeof(int);
}

/* Find the sequences, and cut each of their `heads` into parts of up to `channels`. Returns the items. */
static int cut_items(const pm_op *op, const pm_worker *worker, int heads, int channels) {
    const pm_step *step = worker->step;
    layout *l = workspace_of(op, worker);
    int count = 0;
    for (int token = 0; token < step->tokens; token++)
        if (token == 0 || step->owners[token] != step->owners[token - 1]) l->starts[count++] = token;
    l->starts[count] = step->tokens;
    while (channels > FEWEST_CHANNELS && count * heads * pieces(op->width, channels) < THREAD_ITEMS * worker->threads)
        channels = pieces(channels / 2, FEWEST_CHANNELS) * FEWEST_CHANNELS;
    l->channels = channels, l->parts = pieces(op->width, channels);
    return count * heads * l->parts;
}

static int prepare_conv(const pm_op *op, const pm_worker *worker) { return cut_items(op, worker, 1, CONV_CHANNELS); }
static size_t conv_scratch(const pm_op *op) { return (size_t)op->state.taps * sizeof(float *); }

static const float **slide(const float **rows, int taps, const float *newest) {
    memmove(rows, rows + 1, (size_t)(taps - 1) * sizeof *rows);
    rows[taps - 1] = newest;
    return rows;
}

/* Operands: x, a kernel [taps][width], and an optional bias. The state is the last taps - 1 rows of x, and an entry
 * in the journal is one more. */
static void conv(const pm_op *op, const pm_worker *worker, int item, pm_ahead *ahead) {
    (void)ahead;
    const layout *l = workspace_of(op, worker);
    const int *starts = l->starts + item / l->parts, taps = op->state.taps;
    const int channel = item % l->parts * l->channels, count = min_int(l->channels, op->width - channel);
    const size_t width = (size_t)op->width, bytes = (size_t)count * sizeof(float);
    const pm_sequence *sequence = sequence_of(worker->step, starts[0]);
    const float *before = (const float *)(sequence->state_before + op->state.offset) + channel;
    const float *kept = (const float *)(sequence->state_before + op->state.journal) + channel;
    float *after = (float *)(sequence->state_after + op->state.offset) + channel;
    float *journal = (float *)(sequence->state_after + op->state.journal) + channel;
    const float *kernel = row_of(worker, &op->in[1], 0), *bias = row_of(worker, &op->in[2], 0);

    const float **rows = worker->scratch;
    for (int j = 1; j < taps; j++) rows[j] = before + (j - 1) * width;
    for (int entry = 0; entry < sequence->replayed; entry++) slide(rows, taps, kept + entry * width);
    for (int token = starts[0], certain = starts[1] - sequence->tentative;; token++) {
        if (token == certain)
            for (int j = 1; j < taps; j++) memcpy(after + (j - 1) * width, rows[j], bytes);
        if (token == starts[1]) return;
        const float *x = (const float *)row_of(worker, &op->in[0], token) + channel;
        if (token >= certain) memcpy(journal + (token - certain) * width, x, bytes);
        worker->kernels->recurrent.convolve(slide(rows, taps, x), kernel + channel, width, taps,
                                            bias ? bias + channel : NULL,
                                            (float *)row_of(worker, &op->out, token) + channel, count);
    }
}

static int prepare_scan(const pm_op *op, const pm_worker *worker) { return cut_items(op, worker, op->heads, op->width); }

static size_t strip_floats(const pm_op *op) { return (size_t)op->state.key_width * PM_STATE_COLUMNS; }

/* The kernel's, and an answer that nobody reads. */
static size_t scan_scratch(const pm_op *op) { return (strip_floats(op) + (size_t)op->width) * sizeof(float); }

static pm_recurrent_token token_of(const pm_op *op, const pm_worker *worker, int token, int head, int column) {
    const int key_heads = op->state.key_heads;
    const int key_head = op->state.keys_alternate ? head % key_heads : head / (op->heads / key_heads);
    return (pm_recurrent_token){head_of(worker, &op->in[0], token, key_head),
                                head_of(worker, &op->in[1], token, key_head),
                                (const float *)head_of(worker, &op->in[2], token, head) + column,
                                head_of(worker, &op->in[3], token, head),
                                (float *)head_of(worker, &op->out, token, head) + column,
                                *(const float *)head_of(worker, &op->in[4], token, head)};
}

/* Put the tokens that were gathered through the state, and go on from where they leave it. */
static void take_chunk(const pm_worker *worker, pm_recurrence *chunk) {
    if (!chunk->count) return;
    worker->kernels->recurrent.recur(chunk);
    chunk->before = chunk->after, chunk->count = 0;
}

/* Operands: queries and keys (`key_heads` of them), values, decays and strengths. A head's entry in the journal is
 * its key, value, decays and strength. */
static void scan(const pm_op *op, const pm_worker *worker, int item, pm_ahead *ahead) {
    (void)ahead;
    const pm_state_options options = op->state;
    const layout *l = workspace_of(op, worker);
    const int *starts = l->starts + item / l->parts / op->heads;
    const int head = item / l->parts % op->heads, column = item % l->parts * l->channels;
    const int decays = options.decay_per_key ? options.key_width : 1, stride = pm_state_stride(op->width);
    const int value_at = options.key_width, decay_at = value_at + op->width, strength_at = decay_at + decays;
    const size_t entry_floats = (size_t)strength_at + 1, entries_apart = op->heads * entry_floats;
    const size_t state_at = (size_t)head * options.key_width * stride + column;
    const pm_sequence *sequence = sequence_of(worker->step, starts[0]);

    _Static_assert((int)PM_JOURNAL < CHUNK_TOKENS, "a journal is one chunk");
    pm_recurrent_token tokens[CHUNK_TOKENS];
    float *after = (float *)(sequence->state_after + options.offset) + state_at;
    pm_recurrence chunk = {.before = (const float *)(sequence->state_before + options.offset) + state_at,
                           .after = after,
                           .scratch = worker->scratch,
                           .tokens = tokens,
                           .key_width = options.key_width,
                           .columns = min_int(l->channels, op->width - column),
                           .stride = stride,
                           .decay_step = options.decay_per_key,
                           .corrects = options.corrects};

    const float *kept = (const float *)(sequence->state_before + options.journal) + head * entry_floats;
    for (; chunk.count < sequence->replayed; kept += entries_apart)
        tokens[chunk.count++] = (pm_recurrent_token){
            kept, kept, kept + value_at + column, kept + decay_at, chunk.scratch + strip_floats(op), kept[strength_at]};
    const int certain = starts[1] - sequence->tentative;
    for (int token = starts[0]; token < certain; token++) {
        tokens[chunk.count++] = token_of(op, worker, token, head, column);
        if (chunk.count == CHUNK_TOKENS) take_chunk(worker, &chunk);
    }
    take_chunk(worker, &chunk);
    for (int n = 0; chunk.before != after && n < options.key_width; n++)
        memcpy(after + n * stride, chunk.before + n * stride, (size_t)pm_state_stride(chunk.columns) * sizeof(float));

    float *entry = (float *)(sequence->state_after + options.journal) + head * entry_floats;
    for (int token = certain; token < starts[1]; token++, entry += entries_apart) {
        const pm_recurrent_token given = tokens[chunk.count++] = token_of(op, worker, token, head, column);
        if (column) continue; /* the head's first item writes the whole entry */
        memcpy(entry, given.key, (size_t)options.key_width * sizeof(float));
        memcpy(entry + value_at, given.value, (size_t)op->width * sizeof(float));
        memcpy(entry + decay_at, given.decay, (size_t)decays * sizeof(float));
        entry[strength_at] = given.strength;
    }
    chunk.after = NULL;
    take_chunk(worker, &chunk);
}

const pm_op_class pm_conv = {NULL, prepare_conv, NULL, conv, workspace, conv_scratch};
const pm_op_class pm_scan = {NULL, prepare_scan, NULL, scan, workspace, scan_scratch};
