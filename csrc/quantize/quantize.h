/* From float32 to stored formats. Portable C, with loops shaped so that compilers vectorise them. */
#ifndef PYMOE_QUANTIZE_H
#define PYMOE_QUANTIZE_H

#include <stddef.h>
#include <stdint.h>

typedef enum {
    QUANTIZE_DONE,
    QUANTIZE_UNKNOWN_TYPE,
    QUANTIZE_OUT_OF_RANGE, /* a value is NaN or infinite, or needs a scale that a half cannot hold */
} QuantizeStatus;

/* Encode `count` values, a whole number of blocks, as the GGML type `type`. `out` needs no alignment.
 * Float formats round to nearest and take any value. */
QuantizeStatus quantize_values(int type, const float *values, size_t count, uint8_t *out);

enum { ROUGH_DIRECTIONS = 5 };
typedef struct {
    float scale, error; /* the error's root mean square */
} RoughRow;

/* Rounds values * factors - amounts @ directions[ROUGH_DIRECTIONS][count] to (code - 1.5) * scale, as TQ2_0 blocks.
 * `count` is a multiple of 32, and `values` are overwritten. */
RoughRow round_roughly(float *restrict values, int count, const float *restrict factors,
                       const float *restrict directions, const float *restrict amounts, uint8_t *restrict out);

#endif
