/* Float weights times F32 activations: tiles of dot products along the row, with nothing packed. */
#include "kernels/fetching.h"

enum { FETCH_COLUMNS = 32 }; /* columns between calls of fetch_some */

typedef enum { F32, F16, BF16, F8 } float_kind;

INLINE size_t bytes_of(float_kind kind) { return kind == F32 ? 4 : kind == F8 ? 1 : 2; }

/* E4M3, moved up to a half's exponent, is that half times 256, subnormals included. Its NaN reads as 480. */
INLINE vf load_f8(const void *from) {
    const vu bytes = (vu)load_i8(from);
    return low_halves((bytes & 0x7f) << 7 | (bytes & 0x8000)) * 256.0f;
}

INLINE vf load_weights(const uint8_t *from, float_kind kind, int count) {
    uint8_t padded[sizeof(vf)] = {0};
    if (count < LANES) from = memcpy(padded, from, (size_t)count * bytes_of(kind));
    return kind == F32 ? load(from) : kind == F16 ? load_f16(from) : kind == F8 ? load_f8(from) : load_bf16(from);
}

INLINE void add_columns(vf sums[][FLOAT_ROWS], const uint8_t *const *rows, const float *const *inputs, int column,
                        int count, int tokens, float_kind kind) {
    if (tokens < FLOAT_ROWS) { /* whichever are fewer stay in registers beside the sums */
        vf x[FLOAT_TOKENS];
        UNROLLED for (int t = 0; t < tokens; t++) x[t] = load_some(inputs[t] + column, count);
        UNROLLED for (int r = 0; r < FLOAT_ROWS; r++) {
            const vf weights = load_weights(rows[r] + (size_t)column * bytes_of(kind), kind, count);
            UNROLLED for (int t = 0; t < tokens; t++) sums[t][r] = fused(weights, x[t], sums[t][r]);
        }
        return;
    }
    vf weights[FLOAT_ROWS];
    UNROLLED for (int r = 0; r < FLOAT_ROWS; r++)
        weights[r] = load_weights(rows[r] + (size_t)column * bytes_of(kind), kind, count);
    UNROLLED for (int t = 0; t < tokens; t++) {
        const vf x = load_some(inputs[t] + column, count);
        UNROLLED for (int r = 0; r < FLOAT_ROWS; r++) sums[t][r] = fused(weights[r], x, sums[t][r]);
    }
}

INLINE void multiply_tile(const pm_product *product, int row, int token, int tokens, float_kind kind, fetcher *ahead) {
    const uint8_t *rows[FLOAT_ROWS]; /* past the end, the last row again */
    UNROLLED for (int r = 0; r < FLOAT_ROWS; r++)
        rows[r] = product->weights + (size_t)at_most(row + r, product->rows - 1) * product->stride;

    const float *inputs[FLOAT_TOKENS];
    UNROLLED for (int t = 0; t < tokens; t++) inputs[t] = product->inputs[token + t];

    vf sums[FLOAT_TOKENS][FLOAT_ROWS] = {0};
    const int columns = product->columns;
    int column = 0;
    if (token == 0) /* the first tokens do all the fetching */
        ROLLED for (; column + LANES <= columns; column += LANES) {
            if (column % FETCH_COLUMNS == 0) fetch_some(ahead);
            add_columns(sums, rows, inputs, column, LANES, tokens, kind);
        }
    ROLLED for (; column + LANES <= columns; column += LANES)
        add_columns(sums, rows, inputs, column, LANES, tokens, kind);
    if (column < columns) add_columns(sums, rows, inputs, column, columns - column, tokens, kind);
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int r = 0; r < FLOAT_ROWS; r++)
            product->sums[(token + t) * PM_PANEL_ROWS + row + r] = sum_lanes(sums[t][r]);
}

INLINE void multiply_rows(const pm_product *product, int token, int tokens, float_kind kind, fetcher *ahead) {
    ROLLED for (int row = 0; row < product->rows; row += FLOAT_ROWS)
        multiply_tile(product, row, token, tokens, kind, ahead);
}

INLINE void multiply(const pm_product *product, float_kind kind) {
    fetcher ahead = start_fetching(product, FLOAT_ROWS, CACHE_LINE);
    ahead.pace = FLOAT_ROWS * FETCH_COLUMNS * (int)bytes_of(kind) / CACHE_LINE;
    int token = 0;
    for (; token + FLOAT_TOKENS <= product->tokens; token += FLOAT_TOKENS)
        multiply_rows(product, token, FLOAT_TOKENS, kind, &ahead);
    for (; token + 2 <= product->tokens; token += 2) multiply_rows(product, token, 2, kind, &ahead);
    if (token < product->tokens) multiply_rows(product, token, 1, kind, &ahead);
}

INLINE void dequantize(const uint8_t *weights, float *values, size_t count, float_kind kind) {
    for (size_t at = 0; at < count; at += LANES) {
        const int some = count - at < LANES ? (int)(count - at) : LANES;
        store_some(values + at, load_weights(weights + at * bytes_of(kind), kind, some), some);
    }
}

#define FLOAT_FORMAT(kind)                                                                                             \
    static void multiply_##kind(const pm_product *product) { multiply(product, kind); }                                \
    static void dequantize_##kind(const uint8_t *from, float *to, size_t count) { dequantize(from, to, count, kind); }
FLOAT_FORMAT(F32)
FLOAT_FORMAT(F16)
FLOAT_FORMAT(BF16)
FLOAT_FORMAT(F8)

void PER_ISA(pm_install_floats)(pm_format formats[PM_FORMAT_LIMIT]) {
    formats[0] = (pm_format){1, 4, multiply_F32, .dequantize = dequantize_F32};
    formats[1] = (pm_format){1, 2, multiply_F16, .dequantize = dequantize_F16};
    formats[30] = (pm_format){1, 2, multiply_BF16, .dequantize = dequantize_BF16};
    formats[43] = (pm_format){1, 1, multiply_F8, .dequantize = dequantize_F8};
}
