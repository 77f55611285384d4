/* Formats whose weights are -1, 0 or 1 (or in two bits, 2) times one F16 scale for the block. */
#include "kernels/fields.h"
#include "kernels/lanes.h"

/* A byte is a fraction in base three: this takes its first digit, and leaves the others. */
INLINE vu take_digit(vu *fractions) {
    const vb bytes = (vb)*fractions;
    *fractions = (vu)(bytes + bytes + bytes);
    return (vu)(-(vb)(bytes > 85) - (vb)(bytes > 170));
}

/* 32 bytes of five digits, 16 bytes of five, 4 bytes of four, F16 scale. Each run gives all its first digits first. */
INLINE void unpack_tq1_0(row_blocks block, code_sink *sink) {
    vu wide[8], narrow[4], tail[4];
    load_wide_field(block, 0, wide);
    load_field(block, 32, narrow);
    load_field(block, 38, tail);
    vu last = tail[2] >> 16 | tail[3] << 16;
    code_group group = {.scale = {closing_half(block)}};
    ROLLED for (int g = 0; g < 5; g++) {
        UNROLLED for (int j = 0; j < 8; j++) group.codes[j] = take_digit(&wide[j]);
        emit(sink, &group);
    }
    UNROLLED for (int g = 5; g < 8; g++) {
        UNROLLED for (int j = 0; j < 8; j++) group.codes[j] = take_digit(g == 7 && j >= 4 ? &last : &narrow[j % 4]);
        emit(sink, &group);
    }
}
LANE_FORMAT(tq1_0, .block = 256, .block_bytes = 54, .bits = 2, .zero = 1, .runs = 1, .ends_odd = true)

/* 64 bytes of bit pairs, F16 scale. Each 32 bytes hold four groups, lowest pair first. */
INLINE void unpack_tq2_0(row_blocks block, code_sink *sink) {
    vu pairs[8];
    code_group group = {.scale = {closing_half(block)}};
    ROLLED for (int half = 0; half < 2; half++) {
        load_wide_field(block, 32 * half, pairs);
        UNROLLED for (int g = 0; g < 4; g++) {
            UNROLLED for (int j = 0; j < 8; j++) group.codes[j] = byte_bits(pairs[j], 2 * g, 2, 0);
            emit(sink, &group);
        }
    }
}
LANE_FORMAT(tq2_0, .block = 256, .block_bytes = 66, .bits = 2, .zero = 1, .runs = 1, .ends_odd = true)

/* F16 scale, then a bit for each of 128 weights, set for 1 and clear for -1. */
INLINE void unpack_q1_0(row_blocks block, code_sink *sink) {
    vu bits[4];
    load_field(block, 2, bits);
    code_group group = {.scale = {opening_half(block)}};
    UNROLLED for (int g = 0; g < 4; g++) {
        UNROLLED for (int j = 0; j < 8; j++)
            group.codes[j] = add_where((vu){0}, repeat_byte(bits[g], j / 2), 0x08040201u << j % 2 * 4, 2);
        emit(sink, &group);
    }
}
LANE_FORMAT(q1_0, .block = 128, .block_bytes = 18, .bits = 2, .zero = 1, .runs = 1)

/* F16 scale, then a bit pair for each of 64 weights. */
INLINE void unpack_q2_0(row_blocks block, code_sink *sink) {
    vu pairs[4];
    load_field(block, 2, pairs);
    code_group group = {.scale = {opening_half(block)}};
    UNROLLED for (int g = 0; g < 2; g++) {
        UNROLLED for (int j = 0; j < 8; j++) {
            const vu byte = pairs[2 * g + j / 4] >> j % 4 * 8 & 0xff, nibbles = byte | byte << 12;
            group.codes[j] = (nibbles | nibbles << 6) & EACH_BYTE(3);
        }
        emit(sink, &group);
    }
}
LANE_FORMAT(q2_0, .block = 64, .block_bytes = 18, .bits = 2, .zero = 1, .runs = 1)

void PER_ISA(pm_install_ternary)(pm_format formats[PM_FORMAT_LIMIT]) {
    install_tq1_0(formats + 34);
    install_tq2_0(formats + 35);
    install_q1_0(formats + 41);
    install_q2_0(formats + 42);
}
