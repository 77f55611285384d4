/* Reading one block of each of LANES rows, with a row in each lane; and the packed layout, which is stored that way.
 *
 * In a file, the rows lie apart and are transposed as they are read, which is a quarter of one token's work. A *packed*
 * copy has that done, and is read in address order. It is a row of *cells* for each strip of LANES rows. A cell holds
 * one block of every row: the `lead` bytes that come before a row's first word, for all rows; each word, for all rows;
 * and any bytes after the last word, for all rows. */
#pragma once

#include "kernels/products.h"
#include "simd/simd.h"

enum { PACKS = LANES >= 8 }; /* on x86; nobody has measured Arm */

/* All but the first two are compile-time constants. */
typedef struct {
    const uint8_t *start;
    size_t stride;
    int bytes, lead;
    bool packed;
} row_blocks;

/* Word -1 has the leading bytes at its top, and a last half is at the bottom of its word. */
INLINE vu packed_word(row_blocks block, int word) {
    if (word < 0) return block.lead == 1 ? (vu)load_i8(block.start) << 24 : (vu)load_bf16(block.start);
    const int at = block.lead + 4 * word;
    return at + 4 <= block.bytes ? (vu)load(block.start + at * LANES)
           : at < block.bytes    ? (vu)load_bf16(block.start + at * LANES) >> 16
                                 : (vu){0};
}

/* The 16 bytes from `first` on. */
INLINE void load_field(row_blocks block, int first, vu words[4]) {
    if (!block.packed) {
        load_rows(block.start + first, block.stride, words);
        return;
    }
    const int word = ((first - block.lead + 4) >> 2) - 1, skipped = 8 * ((first - block.lead + 4) & 3);
    UNROLLED for (int j = 0; j < 4; j++) {
        words[j] = packed_word(block, word + j);
        if (skipped) words[j] = words[j] >> skipped | packed_word(block, word + j + 1) << (32 - skipped);
    }
}

/* Make the cell of a block whose format keeps its size. */
INLINE void transpose_block(row_blocks block, uint8_t *cell) {
    const int end = block.bytes - (block.bytes - block.lead) % 4;
    for (int row = 0; row < LANES; row++) {
        const uint8_t *own = block.start + (size_t)row * block.stride;
        memcpy(cell + row * block.lead, own, (size_t)block.lead);
        memcpy(cell + end * LANES + row * (block.bytes - end), own + end, (size_t)(block.bytes - end));
    }
    ROLLED for (int at = block.lead; at < end; at += 16) {
        const int first = at_most(at, end - 16); /* the last field overlaps the one before */
        vu words[4];
        load_field(block, first, words);
        UNROLLED for (int j = 0; j < 4; j++) store_ints(cell + (first + 4 * j) * LANES, (vi)words[j]);
    }
}

/* Make the cell of one block of LANES rows. */
typedef void cell_function(const uint8_t *rows, size_t stride, uint8_t *cell);

/* Pack a panel of `count` rows. The rows that it lacks become zeros. No block takes more than 256 bytes. */
INLINE void pack_panel(const uint8_t *rows, size_t stride, int count, int blocks, uint8_t *panel, size_t block_bytes,
                       size_t packed_bytes, cell_function *make) {
    for (int first = 0; first < PM_PANEL_ROWS; first += LANES)
        for (size_t b = 0; b < (size_t)blocks; b++, panel += LANES * packed_bytes) {
            if (first + LANES <= count) {
                make(rows + (size_t)first * stride + b * block_bytes, stride, panel);
                continue;
            }
            uint8_t padded[LANES][256] = {0};
            for (int row = first; row < count; row++)
                memcpy(padded[row - first], rows + (size_t)row * stride + b * block_bytes, block_bytes);
            make(padded[0], sizeof *padded, panel);
        }
}
