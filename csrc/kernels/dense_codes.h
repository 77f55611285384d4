/* How a packed copy holds a group's 32 codes of 3 to 6 bits: in as many words, and in the way that is quickest to read.
 *
 * Word j has codes[j] in the low bits of its bytes. The other codes lie end to end in the bits above those. Where one
 * spans several words, they are shifted into place and joined by exclusive or, with no mask for each: what spills in
 * from the low bits is known when packing, and is cancelled then. Six bits take 18 operations, and 34 in a file. */
#pragma once

#include "kernels/fields.h"

/* How far right word j must move for its part of a later code to be in place; or 0 if it has no part of it. */
INLINE int dense_shift(int bits, int code, int j) {
    const int spare = 8 - bits, start = (code - bits) * bits - j * spare;
    return -bits < start && start < spare ? bits + start : 0;
}

INLINE vu dense_code(const vu words[], int bits, int code) {
    vu joined = code < bits ? words[code] : (vu){0};
    UNROLLED for (int j = 0; j < bits; j++)
        if (code >= bits && dense_shift(bits, code, j)) joined ^= words[j] >> dense_shift(bits, code, j);
    return joined & EACH_BYTE((1u << bits) - 1);
}

/* From a packed block's bytes at `first`. */
INLINE void load_dense_codes(row_blocks block, int first, int bits, vu codes[8]) {
    vu words[8];
    UNROLLED for (int j = 0; j < bits; j++) words[j] = (vu)load(block.start + (first + 4 * j) * LANES);
    UNROLLED for (int code = 0; code < 8; code++) codes[code] = dense_code(words, bits, code);
}

INLINE void store_dense_codes(uint8_t *to, int bits, const vu codes[8]) {
    UNROLLED for (int j = 0; j < bits; j++) {
        vu word = codes[j];
        UNROLLED for (int code = bits; code < 8; code++) {
            const int shift = dense_shift(bits, code, j);
            const unsigned place = ((1u << bits) - 1) << shift & 0xffu << bits & 0xff;
            if (shift) word |= (codes[code] ^ dense_code(codes, bits, code)) << shift & EACH_BYTE(place);
        }
        store_ints(to + (size_t)j * sizeof(vu), (vi)word);
    }
}
