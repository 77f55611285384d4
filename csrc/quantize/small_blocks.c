/* Formats with 32 values to a block. The block's extremes fix the scale, so every writer gives the same bytes. */
#include "blocks.h"
#include "numbers.h"

enum { BLOCK = 32, HALF_BLOCK = BLOCK / 2 };

typedef struct {
    float least, most;
} Range;

/* Four running extremes, since a compiler may not reorder a single one into a vector. */
static inline Range range_of(const float *values) {
    float least[4], most[4];
    for (int lane = 0; lane < 4; lane++) least[lane] = most[lane] = values[lane];
    for (int i = 4; i < BLOCK; i += 4)
        for (int lane = 0; lane < 4; lane++) {
            least[lane] = lesser(least[lane], values[i + lane]);
            most[lane] = greater(most[lane], values[i + lane]);
        }
    return (Range){lesser(lesser(least[0], least[1]), lesser(least[2], least[3])),
                   greater(greater(most[0], most[1]), greater(most[2], most[3]))};
}

/* The first value of the largest magnitude. */
static inline float peak_of(const float *values) {
    Range range = range_of(values);
    if (range.most != -range.least) return range.most > -range.least ? range.most : range.least;
    while (fabsf(*values) != range.most) values++;
    return *values;
}

/* With five bits, first a word of the 32 top bits. Then byte j has code j low and code j + 16 high. */
static inline void pack(const int32_t *codes, int bits, uint8_t *out) {
    if (bits == 5) {
        uint32_t top = 0;
        for (int i = 0; i < BLOCK; i++) top |= (uint32_t)(codes[i] >> 4) << i;
        store_16(out, (uint16_t)top);
        store_16(out + 2, (uint16_t)(top >> 16));
        out += 4;
    }
    for (int j = 0; j < HALF_BLOCK; j++) out[j] = (uint8_t)((codes[j] & 15) | (codes[j + HALF_BLOCK] & 15) << 4);
}

/* value = step * (code - zero) + origin */
static inline void encode_codes(const float *values, float step, float origin, int zero, int bits, uint8_t *out) {
    int32_t codes[BLOCK], last = (1 << bits) - 1;
    float inverse = reciprocal(step);
    for (int i = 0; i < BLOCK; i++) {
        int32_t code = (int32_t)((values[i] - origin) * inverse + ((float)zero + 0.5f));
        codes[i] = code < last ? code : last;
    }
    pack(codes, bits, out);
}

/* Codes reach one step further below zero than above, so the step's sign puts the peak on that side. */
static inline void encode_centred(const float *values, int bits, uint8_t *out) {
    int zero = 1 << (bits - 1);
    float step = peak_of(values) / (float)-zero;
    store_16(out, to_half(step));
    encode_codes(values, step, 0, zero, bits, out + 2);
}

static inline void encode_from_least(const float *values, int bits, uint8_t *out) {
    Range range = range_of(values);
    float step = (range.most - range.least) / (float)((1 << bits) - 1);
    store_16(out, to_half(step));
    store_16(out + 2, to_half(range.least));
    encode_codes(values, step, range.least, 0, bits, out + 4);
}

void encode_q4_0(const float *restrict values, uint8_t *restrict out) { encode_centred(values, 4, out); }
void encode_q5_0(const float *restrict values, uint8_t *restrict out) { encode_centred(values, 5, out); }
void encode_q4_1(const float *restrict values, uint8_t *restrict out) { encode_from_least(values, 4, out); }
void encode_q5_1(const float *restrict values, uint8_t *restrict out) { encode_from_least(values, 5, out); }

void encode_q8_0(const float *restrict values, uint8_t *restrict out) {
    float step = fabsf(peak_of(values)) / 127, inverse = reciprocal(step);
    store_16(out, to_half(step));
    /* Ties go away from zero. Adding the float just below a half keeps 0.49999997 from reaching 1. */
    for (int i = 0; i < BLOCK; i++) {
        float steps = values[i] * inverse;
        out[2 + i] = (uint8_t)(int32_t)(steps + copysignf(0x1.fffffep-2f, steps));
    }
}
