/* Choose a format's encoder, and keep from it the values that the format cannot hold. */
#include "quantize.h"

#include <stdbool.h>

#include "blocks.h"
#include "numbers.h"

enum { TYPE_F32 = 0, TYPE_F16 = 1, TYPE_BF16 = 30 };

/* `reach` is the largest magnitude, in units of the largest half, for which every scale is sure to be finite. */
static const struct {
    int type, block, block_bytes;
    float reach;
    EncodeBlock *encode;
} ENCODERS[] = {
    {2, 32, 18, 8, encode_q4_0},     {3, 32, 20, 1, encode_q4_1},       {6, 32, 22, 16, encode_q5_0},
    {7, 32, 24, 1, encode_q5_1},     {8, 32, 34, 127, encode_q8_0},     {12, 256, 144, 32, encode_q4_k},
    {13, 256, 176, 32, encode_q5_k}, {14, 256, 210, 2048, encode_q6_k},
};

/* Magnitudes order as their bits do, with NaN above infinity. */
static bool all_within(const float *values, int count, float limit) {
    int32_t outside = 0;
    for (int i = 0; i < count; i++) outside |= (int32_t)(bits_of(values[i]) & 0x7FFFFFFF) > (int32_t)bits_of(limit);
    return !outside;
}

QuantizeStatus quantize_values(int type, const float *values, size_t count, uint8_t *out) {
    switch (type) {
    case TYPE_F32: memcpy(out, values, count * sizeof *values); return QUANTIZE_DONE;
    case TYPE_F16:
        for (size_t i = 0; i < count; i++) store_16(out + 2 * i, to_half(values[i]));
        return QUANTIZE_DONE;
    case TYPE_BF16:
        for (size_t i = 0; i < count; i++) store_16(out + 2 * i, to_bfloat(values[i]));
        return QUANTIZE_DONE;
    }
    for (size_t e = 0; e < sizeof ENCODERS / sizeof *ENCODERS; e++) {
        if (ENCODERS[e].type != type) continue;
        int block = ENCODERS[e].block;
        for (size_t start = 0; start < count; start += (size_t)block, out += ENCODERS[e].block_bytes) {
            if (!all_within(values + start, block, ENCODERS[e].reach * LARGEST_HALF)) return QUANTIZE_OUT_OF_RANGE;
            ENCODERS[e].encode(values + start, out);
        }
        return QUANTIZE_DONE;
    }
    return QUANTIZE_UNKNOWN_TYPE;
}
