/* Row ops that depend on the token's position. */
#include <math.h>

#include "ops/ops.h"

/* Operand: a double frequency for each pair. Gives their cosines, then their sines. */
static void angles(const pm_op *op, const pm_worker *worker, int token) {
    const double *frequencies = row_of(worker, &op->in[0], token);
    float *turns = row_of(worker, &op->out, token);
    for (int pair = 0; pair < op->rope.pairs; pair++) {
        const double angle = (worker->step->positions[token] + op->rope.shift) * frequencies[pair];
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
