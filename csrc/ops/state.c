/* The ops of recurrent layers, which carry a state along each sequence. An item is a sequence and a part of the row. */
#include "ops/ops.h"

enum { CONV_CHANNELS = 512 };

/* Where each sequence's tokens start in the step, and after the last, where they end. */
static size_t workspace(const pm_op *op, int capacity) { return (void)op, (size_t)(capacity + 1) * sizeof(int); }

static int find_sequences(const pm_op *op, const pm_worker *worker) {
    const pm_step *step = worker->step;
    int *starts = workspace_of(op, worker), count = 0;
    for (int token = 0; token < step->tokens; token++)
        if (token == 0 || step->owners[token] != step->owners[token - 1]) starts[count++] = token;
    starts[count] = step->tokens;
    return count;
}

static int prepare_conv(const pm_op *op, const pm_worker *worker) {
    return find_sequences(op, worker) * pieces(op->width, CONV_CHANNELS);
}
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
    const int parts = pieces(op->width, CONV_CHANNELS), taps = op->state.taps;
    const int *starts = (const int *)workspace_of(op, worker) + item / parts;
    const int channel = item % parts * CONV_CHANNELS, count = min_int(CONV_CHANNELS, op->width - channel);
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

static int prepare_scan(const pm_op *op, const pm_worker *worker) { return find_sequences(op, worker) * op->heads; }

static size_t head_floats(const pm_op *op) { return (size_t)op->state.key_width * pm_state_stride(op->width); }

/* A head's state for tentative tokens, and an answer that nobody reads. */
static size_t scan_scratch(const pm_op *op) { return (head_floats(op) + (size_t)op->width) * sizeof(float); }

/* Operands: queries and keys (`key_heads` of them), values, decays and strengths. A head's entry in the journal is
 * its key, value, decays and strength. */
static void scan(const pm_op *op, const pm_worker *worker, int item, pm_ahead *ahead) {
    (void)ahead;
    const pm_state_options options = op->state;
    const int *starts = (const int *)workspace_of(op, worker) + item / op->heads;
    const int head = item % op->heads, decays = options.decay_per_key ? options.key_width : 1;
    const int key_head = options.keys_alternate ? head % options.key_heads : head / (op->heads / options.key_heads);
    const int value_at = options.key_width, decay_at = value_at + op->width, strength_at = decay_at + decays;
    const size_t entry_floats = (size_t)strength_at + 1, entries_apart = op->heads * entry_floats;
    const pm_sequence *sequence = sequence_of(worker->step, starts[0]);
    float *spare = worker->scratch;
    pm_recurrence step = {.before = (const float *)(sequence->state_before + options.offset) + head * head_floats(op),
                          .after = (float *)(sequence->state_after + options.offset) + head * head_floats(op),
                          .out = spare + head_floats(op),
                          .key_width = options.key_width,
                          .value_width = op->width,
                          .decay_step = options.decay_per_key,
                          .corrects = options.corrects};

    const float *kept = (const float *)(sequence->state_before + options.journal) + head * entry_floats;
    for (int entry = 0; entry < sequence->replayed; entry++, kept += entries_apart, step.before = step.after) {
        step.query = step.key = kept;
        step.value = kept + value_at, step.decay = kept + decay_at, step.strength = kept[strength_at];
        worker->kernels->recurrent.recur(&step);
    }
    float *entry = (float *)(sequence->state_after + options.journal) + head * entry_floats;
    const int certain = starts[1] - sequence->tentative;
    for (int token = starts[0]; token < starts[1]; token++, step.before = step.after) {
        step.query = head_of(worker, &op->in[0], token, key_head);
        step.key = head_of(worker, &op->in[1], token, key_head);
        step.value = head_of(worker, &op->in[2], token, head);
        step.decay = head_of(worker, &op->in[3], token, head);
        step.strength = *(const float *)head_of(worker, &op->in[4], token, head);
        step.out = head_of(worker, &op->out, token, head);
        if (token == certain) {
            if (step.before != step.after) memcpy(step.after, step.before, head_floats(op) * sizeof(float));
            step.after = spare;
        }
        if (token >= certain) {
            memcpy(entry, step.key, (size_t)options.key_width * sizeof(float));
            memcpy(entry + value_at, step.value, (size_t)op->width * sizeof(float));
            memcpy(entry + decay_at, step.decay, (size_t)decays * sizeof(float));
            entry[strength_at] = step.strength;
            entry += entries_apart;
        }
        worker->kernels->recurrent.recur(&step);
    }
}

const pm_op_class pm_conv = {NULL, prepare_conv, NULL, conv, workspace, conv_scratch};
const pm_op_class pm_scan = {NULL, prepare_scan, NULL, scan, workspace, scan_scratch};
