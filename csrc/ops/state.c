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

/* Operands: x, a kernel [taps][width], and an optional bias. The state is the last taps - 1 rows of x. */
static void conv(const pm_op *op, const pm_worker *worker, int item, pm_ahead *ahead) {
    (void)ahead;
    const int parts = pieces(op->width, CONV_CHANNELS), taps = op->state.taps;
    const int *starts = (const int *)workspace_of(op, worker) + item / parts;
    const int channel = item % parts * CONV_CHANNELS, count = min_int(CONV_CHANNELS, op->width - channel);
    const pm_sequence *sequence = sequence_of(worker->step, starts[0]);
    const float *before = (const float *)(sequence->state_before + op->state.offset) + channel;
    const float *kernel = row_of(worker, &op->in[1], 0), *bias = row_of(worker, &op->in[2], 0);

    const float **rows = worker->scratch;
    for (int j = 1; j < taps; j++) rows[j] = before + (size_t)(j - 1) * op->width;
    for (int token = starts[0]; token < starts[1]; token++) {
        memmove(rows, rows + 1, (size_t)(taps - 1) * sizeof *rows);
        rows[taps - 1] = (const float *)row_of(worker, &op->in[0], token) + channel;
        worker->kernels->recurrent.convolve(rows, kernel + channel, (size_t)op->width, taps,
                                            bias ? bias + channel : NULL,
                                            (float *)row_of(worker, &op->out, token) + channel, count);
    }
    float *after = (float *)(sequence->state_after + op->state.offset) + channel;
    for (int j = 1; j < taps; j++) memcpy(after + (size_t)(j - 1) * op->width, rows[j], (size_t)count * sizeof(float));
}

static int prepare_scan(const pm_op *op, const pm_worker *worker) { return find_sequences(op, worker) * op->heads; }

/* Operands: queries and keys (`key_heads` of them), values, decays and strengths. */
static void scan(const pm_op *op, const pm_worker *worker, int item, pm_ahead *ahead) {
    (void)ahead;
    const pm_state_options options = op->state;
    const int *starts = (const int *)workspace_of(op, worker) + item / op->heads;
    const int head = item % op->heads;
    const int key_head = options.keys_alternate ? head % options.key_heads : head / (op->heads / options.key_heads);
    const pm_sequence *sequence = sequence_of(worker->step, starts[0]);
    const size_t offset =
        options.offset + (size_t)head * options.key_width * pm_state_stride(op->width) * sizeof(float);
    pm_recurrence step = {.before = (const float *)(sequence->state_before + offset),
                          .after = (float *)(sequence->state_after + offset),
                          .key_width = options.key_width,
                          .value_width = op->width,
                          .decay_step = options.decay_per_key,
                          .corrects = options.corrects};
    for (int token = starts[0]; token < starts[1]; token++, step.before = step.after) {
        step.query = head_of(worker, &op->in[0], token, key_head);
        step.key = head_of(worker, &op->in[1], token, key_head);
        step.value = head_of(worker, &op->in[2], token, head);
        step.decay = head_of(worker, &op->in[3], token, head);
        step.strength = *(const float *)head_of(worker, &op->in[4], token, head);
        step.out = head_of(worker, &op->out, token, head);
        worker->kernels->recurrent.recur(&step);
    }
}

const pm_op_class pm_conv = {NULL, prepare_conv, NULL, conv, workspace, conv_scratch};
const pm_op_class pm_scan = {NULL, prepare_scan, NULL, scan, workspace, NULL};
