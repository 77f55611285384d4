/* Row ops that need only their operands. Each works head by head, on `width` values. */
#include "ops/ops.h"

#define EACH_HEAD for (int head = 0; head < op->heads; head++)
#define IN(n) head_of(worker, &op->in[n], token, head)
#define OUT head_of(worker, &op->out, token, head)
#define ROW_OP(name)                                                                                                   \
    static void name(const pm_op *op, const pm_worker *worker, int token);                                             \
    const pm_op_class pm_##name = {.row = name};                                                                       \
    static void name(const pm_op *op, const pm_worker *worker, int token)

/* The row of the matrix that the token's id names. */
ROW_OP(embed) {
    const pm_matrix *table = op->matrices;
    float *out = row_of(worker, &op->out, token);
    const uint8_t *row = table->slices[0] + (size_t)worker->step->ids[token] * table->stride;
    worker->kernels->formats[table->format].dequantize(row, out, (size_t)table->columns);
    if (table->scales) worker->kernels->rows.scale(out, table->scales[0], out, table->columns);
}

/* Operands: x, and an optional weight. */
ROW_OP(norm) {
    EACH_HEAD worker->kernels->rows.normalize(IN(0), IN(1), OUT, op->width, op->norm.divisor, op->norm.epsilon);
}
ROW_OP(add) { EACH_HEAD worker->kernels->rows.add(IN(0), IN(1), OUT, op->width); }
ROW_OP(multiply) { EACH_HEAD worker->kernels->rows.multiply(IN(0), IN(1), OUT, op->width); }
/* Operands: x, and one factor for each head. */
ROW_OP(scale) { EACH_HEAD worker->kernels->rows.scale(IN(0), *(const float *)IN(1), OUT, op->width); }
ROW_OP(apply) { EACH_HEAD worker->kernels->rows.apply(op->apply.function, IN(0), OUT, op->width); }
ROW_OP(quantize) { EACH_HEAD worker->kernels->rows.quantize(IN(0), OUT, op->width); }

/* Each head is the first operand's, then the second's if there is room left. */
ROW_OP(join) {
    const size_t first = (size_t)op->join.first_width, second = (size_t)op->width - first;
    EACH_HEAD {
        memcpy(OUT, IN(0), first * sizeof(float));
        if (second) memcpy((float *)OUT + first, IN(1), second * sizeof(float));
    }
}
