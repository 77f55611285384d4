/* Row ops that depend on the token's position. */
#include <math.h>

#include "ops/ops.h"

/* Where a position lies for RoPE: in time, in an image's rows, and in its columns. For text, the three are the same. */
static void locate(const pm_sequence *sequence, int position, int place[3]) {
    int skipped = 0, row = 0, column = 0;
    for (int i = 0; i < sequence->grid_count; i++) {
        const pm_grid *grid = sequence->grids + i;
        const int inside = position - grid->start, tokens = grid->rows * grid->columns;
        if (inside >= tokens) skipped += tokens - max_int(grid->rows, grid->columns);
        else if (inside >= 0) skipped += inside, row = inside / grid->columns, column = inside % grid->columns;
    }
    place[0] = position - skipped, place[1] = place[0] + row, place[2] = place[0] + column;
}

/* Operands: a double frequency for each pair, and optionally its axis. Gives their cosines, then their sines. */
static void angles(const pm_op *op, const pm_worker *worker, int token) {
    const double *frequencies = row_of(worker, &op->in[0], token);
    float *turns = row_of(worker, &op->out, token);
    const int32_t *axes = row_of(worker, &op->in[1], token);
    int place[3] = {worker->step->positions[token] + op->rope.shift};
    if (axes) locate(sequence_of(worker->step, token), place[0], place);
    for (int pair = 0; pair < op->rope.pairs; pair++) {
        const double angle = place[axes ? axes[pair] : 0] * frequencies[pair];
        turns[pair] = (float)(cos(angle) * op->rope.magnitude);
        turns[op->rope.pairs + pair] = (float)(sin(angle) * op->rope.magnitude);
    }
}

/* Operands: x and its angles. Values outside the pairs that turn are copied. */
static void rope(const pm_op *op, const pm_worker *worker, int token) {
    const pm_rope_options options = op->rope;
    const float *turns = row_of(worker, &op->in[1], token);
    for (int head = 0; head < op->heads; head++) {
        const float *x = head_of(worker, &op->in[0], token, head);
        float *out = head_of(worker, &op->out, token, head);
        if (2 * options.pairs < op->width) memcpy(out, x, (size_t)op->width * sizeof(float));
        worker->kernels->rows.rotate(x + options.start, turns, out + options.start, options.pairs, options.adjacent);
    }
}

/* One factor, which grows with the position as a power or in logarithmic steps. */
static void temperature(const pm_op *op, const pm_worker *worker, int token) {
    const pm_temperature_options options = op->temperature;
    const double lengths = ((double)worker->step->positions[token] + options.shift) / options.length;
    const double factor =
        options.power ? pow(1 + lengths, options.strength) : 1 + options.strength * log1p(floor(lengths));
    *(float *)row_of(worker, &op->out, token) = (float)factor;
}

const pm_op_class pm_angles = {.row = angles}, pm_rope = {.row = rope}, pm_temperature = {.row = temperature};
