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

#endif
