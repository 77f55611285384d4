/* One block of each integer format. The values are finite, and small enough for the format's scales. */
#ifndef PYMOE_QUANTIZE_BLOCKS_H
#define PYMOE_QUANTIZE_BLOCKS_H

#include <stdint.h>

typedef void EncodeBlock(const float *restrict values, uint8_t *restrict out);

/* 32 values: small_blocks.c */
EncodeBlock encode_q4_0, encode_q4_1, encode_q5_0, encode_q5_1, encode_q8_0;
/* 256 values: super_blocks.c */
EncodeBlock encode_q4_k, encode_q5_k, encode_q6_k;

#endif
