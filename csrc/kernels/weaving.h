/* Reading one block of each of LANES rows, with a row in each lane.
 *
 * In a file, the rows lie apart and are transposed as they are read, which is a quarter of one token's work. A *woven*
 * copy has that done. Each block of LANES rows is then in one piece: the `lead` bytes that come before a row's first
 * word, for all rows; each word, for all rows; and any bytes after the last word, for all rows. */
#pragma once

#include "simd/simd.h"

/* Wider vectors wait for memory whatever they save. Arm has not been measured. */
enum { WEAVES = LANES == 8 };

/* All but the first two are compile-time constants. */
typedef struct {
    const uint8_t *start;
    size_t stride;
    int bytes, lead;
    bool woven;
} row_blocks;

/* Word -1 has the leading bytes at its top, and a last half is at the bottom of its word. */
INLINE vu woven_word(row_blocks block, int word) {
    if (word < 0) return block.lead == 1 ? (vu)load_i8(block.start) << 24 : (vu)load_bf16(block.start);
    const int at = block.lead + 4 * word;
    return at + 4 <= block.bytes ? (vu)load(block.start + at * LANES)
           : at < block.bytes    ? (vu)load_bf16(block.start + at * LANES) >> 16
                                 : (vu){0};
}

/* The 16 bytes from `first` on. */
INLINE void load_field(row_blocks block, int first, vu words[4]) {
    if (!block.woven) {
        load_rows(block.start + first, block.stride, words);
        return;
    }
    const int word = ((first - block.lead + 4) >> 2) - 1, skipped = 8 * ((first - block.lead + 4) & 3);
    UNROLLED for (int j = 0; j < 4; j++) {
        words[j] = woven_word(block, word + j);
        if (skipped) words[j] = words[j] >> skipped | woven_word(block, word + j + 1) << (32 - skipped);
    }
}
