/* Row ops that need only their operands. Each works head by head, on `width` values. */
#include "ops/ops.h"

#define EACH_HEAD for (int head = 0; head < op->heads; head++)
#define IN(n) head_of(worker, &op->in[n], token, head)
#define OUT head_of(worker, &op->out, token, head)
#define ROW_OP(name)                                                                                                   \
    static void name(const pm_op *op, const pm_worker *worker, int token);                                             \
    const pm_op_class pm_##name = {.row = name};                                                                       \
    static void name(const pm_op *op, const pm_worker *worker, int token)

/* `rule` is an n-gram's length, and the count and the first of the rows that its hashes fall on. */
static size_t hashed_row(const pm_op *op, const pm_step *step, int token, const uint64_t *rule,
                         const uint64_t *multipliers) {
    const pm_sequence *sequence = sequence_of(step, token);
    const int position = step->positions[token], in_step = position - sequence->start;
    uint64_t hash = (uint64_t)step->ids[token] * multipliers[0];
    for (int back = 1, id = -1; back < (int)rule[0]; back++) {
        if (back > position) id = op->embed.boundary;
        else if (id != op->embed.boundary)
            id = back <= in_step ? step->ids[token - back] : sequence->earlier[back - in_step - 1];
        hash ^= (uint64_t)id * multipliers[back];
    }
    return (size_t)(hash % rule[1] + rule[2]);
}

/* The row of the matrix that the token's id names. With operands, each head's is named by a hash of the last tokens. */
ROW_OP(embed) {
    const pm_matrix *table = op->matrices;
    const int32_t *plain_rows = op->embed.by_position ? worker->step->positions : worker->step->ids;
    EACH_HEAD {
        const size_t row = IN(0) ? hashed_row(op, worker->step, token, IN(0), IN(1)) : (size_t)plain_rows[token];
        worker->kernels->formats[table->format].dequantize(table->slices[0] + row * table->stride, OUT,
                                                           (size_t)table->columns);
        if (table->scales) worker->kernels->rows.scale(OUT, table->scales[0], OUT, table->columns);
    }
}

/* Operands: x, an optional weight and an optional bias. */
ROW_OP(norm) {
    const pm_row_kernels *rows = &worker->kernels->rows;
    EACH_HEAD {
        if (op->norm.centres) rows->centre(IN(0), OUT, op->width);
        rows->normalize(op->norm.centres ? OUT : IN(0), IN(1), OUT, op->width, op->norm.divisor, op->norm.epsilon);
        if (IN(2)) rows->add(OUT, IN(2), OUT, op->width);
    }
}
ROW_OP(add) { EACH_HEAD worker->kernels->rows.add(IN(0), IN(1), OUT, op->width); }
ROW_OP(multiply) { EACH_HEAD worker->kernels->rows.multiply(IN(0), IN(1), OUT, op->width); }
/* Operands: x, and one factor for each head. */
ROW_OP(scale) { EACH_HEAD worker->kernels->rows.scale(IN(0), *(const float *)IN(1), OUT, op->width); }
ROW_OP(apply) { EACH_HEAD worker->kernels->rows.apply(op->apply.function, IN(0), OUT, op->width); }
ROW_OP(clamp) { EACH_HEAD worker->kernels->rows.clamp(IN(0), op->clamp.low, op->clamp.high, OUT, op->width); }
ROW_OP(quantize) { EACH_HEAD worker->kernels->rows.quantize(IN(0), OUT, op->width); }

/* Each head is the first operand's, then the second's if there is room left. */
ROW_OP(join) {
    const size_t first = (size_t)op->join.first_width, second = (size_t)op->width - first;
    EACH_HEAD {
        memcpy(OUT, IN(0), first * sizeof(float));
        if (second) memcpy((float *)OUT + first, IN(1), second * sizeof(float));
    }
}

ROW_OP(sum) { EACH_HEAD *(float *)OUT = worker->kernels->rows.sum(IN(0), op->sum.width); }

/* Divide each line of a square by its sum. Its values are `along` apart, and the lines `across`. */
static void normalize_lines(float *square, int size, int along, int across, float epsilon) {
    for (float *line = square; line < square + size * across; line += across) {
        float total = epsilon;
        for (int i = 0; i < size; i++) total += line[i * along];
        for (int i = 0; i < size; i++) line[i * along] /= total;
    }
}

/* A softmax of each row of a small square, and then Sinkhorn's rounds, after which its columns sum to 1 as well. */
ROW_OP(balance) {
    const int size = op->width;
    float *square = row_of(worker, &op->out, token);
    EACH_HEAD {
        const float *logits = IN(0);
        float largest = logits[0];
        for (int i = 1; i < size; i++) largest = logits[i] > largest ? logits[i] : largest;
        for (int i = 0; i < size; i++) square[head * size + i] = logits[i] - largest;
    }
    worker->kernels->rows.apply(PM_EXP, square, square, size * size);
    normalize_lines(square, size, 1, size, 0);
    for (int i = 0; i < size * size; i++) square[i] += op->balance.epsilon;
    for (int round = 0; round < op->balance.rounds; round++) {
        if (round) normalize_lines(square, size, 1, size, op->balance.epsilon);
        normalize_lines(square, size, size, 1, op->balance.epsilon);
    }
}
