/* Picking fields out of blocks, for unpacking routines. Every vector has a row in each lane. */
#pragma once

#include "kernels/packing.h"

#define EACH_BYTE(value) (0x01010101u * (value))

/* `count` bits from bit `first` of every byte, moved to bit `to`. */
INLINE vu byte_bits(vu words, int first, int count, int to) {
    if (BYTE_SHIFTS && first + count == 8 && to == 0) return (vu)((vb)words >> first);
    return (first >= to ? words >> (first - to) : words << (to - first)) & EACH_BYTE(((1u << count) - 1) << to);
}

INLINE vf unsigned_byte(vu words, int byte) {
#ifdef HALF_SUMS
    if (byte == 1 || byte == 2) return to_floats((vi)copy_byte(words, byte, 1));
#endif
    return to_floats((vi)(words >> 8 * byte & 0xff));
}
INLINE vf signed_byte(vu words, int byte) { return to_floats((vi)(words << (24 - 8 * byte)) >> 24); }

/* The F16 that a block starts with. */
INLINE vf opening_half(row_blocks block) {
    if (block.packed && block.lead == 2) return load_f16(block.start);
    vu head[4];
    load_field(block, 0, head);
    return low_halves(head[0]);
}

/* The F16 that a block ends with, after its last whole word. */
INLINE vf closing_half(row_blocks block) {
    if (block.packed) return load_f16(block.start + (block.bytes - 2) * LANES);
    vu tail[4];
    load_field(block, block.bytes - 16, tail);
    return low_halves(tail[3] >> 16);
}

/* 32 bytes of each row. */
INLINE void load_wide_field(row_blocks block, int first, vu words[8]) {
    load_field(block, first, words);
    load_field(block, first + 16, words + 4);
}

/* 16 bytes that hold weights 0 to 15 in their low nibbles and 16 to 31 in their high ones. */
INLINE void load_nibbles(row_blocks block, int first, vu codes[8]) {
    vu packed[4];
    load_field(block, first, packed);
    UNROLLED for (int j = 0; j < 4; j++) {
        codes[j] = byte_bits(packed[j], 0, 4, 0);
        codes[j + 4] = byte_bits(packed[j], 4, 4, 0);
    }
}

/* One byte of each lane, in all four of its bytes. */
INLINE vu repeat_byte(vu words, int byte) {
    return shuffle_bytes(words, (vu)(lane_numbers() & 3) * EACH_BYTE(4) + EACH_BYTE((unsigned)byte));
}

/* Replace E2M1 nibbles by twice their values, plus 16. */
INLINE void double_e2m1(vu codes[8]) {
    static const uint8_t doubled[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};
    UNROLLED for (int j = 0; j < 8; j++) codes[j] = shuffle_bytes(repeat_table(doubled), codes[j]);
}
