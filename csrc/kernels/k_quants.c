/* The K formats: blocks of 256 weights, with small integer scales under one F16 scale. */
#include "kernels/fields.h"
#include "kernels/lanes.h"

/* The 16 bytes that open Q4_K and Q5_K: two F16 factors, then 6-bit scales and minimums for eight groups. */
typedef struct {
    vf scale, minus_minimum;
    vu scales[2], minimums[2]; /* a byte for each group */
} six_bit_head;

INLINE six_bit_head load_six_bit_head(row_blocks block) {
    vu words[4];
    load_field(block, 0, words);
    return (six_bit_head){
        .scale = low_halves(words[0]),
        .minus_minimum = -low_halves(words[0] >> 16),
        .scales = {byte_bits(words[1], 0, 6, 0), byte_bits(words[3], 0, 4, 0) | byte_bits(words[1], 6, 2, 4)},
        .minimums = {byte_bits(words[2], 0, 6, 0), byte_bits(words[3], 4, 4, 0) | byte_bits(words[2], 6, 2, 4)},
    };
}

/* Each 32 bytes of nibbles hold two groups, low nibbles first. Any 32 bytes between the head and the nibbles have
 * the fifth bits: bit g belongs to group g. */
INLINE void unpack_nibble_pairs(row_blocks block, int nibbles, code_sink *sink) {
    const six_bit_head head = load_six_bit_head(block);
    vu packed[8], fifth_bits[8];
    UNROLLED for (int g = 0; g < 8; g++) {
        code_group group = {.offset = {head.minus_minimum * unsigned_byte(head.minimums[g / 4], g % 4)}};
        set_scale(sink, &group, 0, head.scale, head.scales[g / 4], g % 4, false);
        if (!load_if_dense(block, sink, g, group.codes)) {
            if (g == 0 && nibbles > 16) load_wide_field(block, 16, fifth_bits);
            if (g % 2 == 0) load_wide_field(block, nibbles + 16 * g, packed);
            UNROLLED for (int j = 0; j < 8; j++) {
                group.codes[j] = byte_bits(packed[j], g % 2 * 4, 4, 0);
                if (nibbles > 16) group.codes[j] |= byte_bits(fifth_bits[j], g, 1, 4);
            }
        }
        emit(sink, &group);
    }
}

INLINE void unpack_q4_k(row_blocks block, code_sink *sink) { unpack_nibble_pairs(block, 16, sink); }
LANE_FORMAT(q4_k, .block = 256, .block_bytes = 144, .bits = 4, .offsets = true, .runs = 1)

INLINE void unpack_q5_k(row_blocks block, code_sink *sink) { unpack_nibble_pairs(block, 48, sink); }
LANE_FORMAT(q5_k, .block = 256, .block_bytes = 176, .bits = 5, .offsets = true, .runs = 1, .dense = true,
            .codes_at = 16)

/* 128 bytes of low nibbles, 64 of high bit pairs, 16 signed scales, F16 scale. Each half stands alone. */
INLINE void unpack_q6_k(row_blocks block, code_sink *sink) {
    vu scales[4], low[16], high[8];
    load_field(block, 192, scales);
    const vf scale = closing_half(block);
    UNROLLED for (int g = 0; g < 8; g++) {
        const int half = g / 4, quarter = g % 4;
        code_group group;
        UNROLLED for (int run = 0; run < 2; run++) set_scale(sink, &group, run, scale, scales[g / 2], g % 2 * 2 + run, true);
        if (!load_if_dense(block, sink, g, group.codes)) {
            if (quarter == 0) load_wide_field(block, 128 + 32 * half, high);
            if (quarter < 2) load_wide_field(block, 64 * half + 32 * quarter, low + 8 * quarter);
            UNROLLED for (int j = 0; j < 8; j++)
                group.codes[j] =
                    byte_bits(low[g % 2 * 8 + j], quarter / 2 * 4, 4, 0) | byte_bits(high[j], 2 * quarter, 2, 4);
        }
        emit(sink, &group);
    }
}
LANE_FORMAT(q6_k, .block = 256, .block_bytes = 210, .bits = 6, .zero = 32, .runs = 2, .ends_odd = true, .dense = true)

void PER_ISA(pm_install_k_quants)(pm_format formats[PM_FORMAT_LIMIT]) {
    install_q4_k(formats + 12);
    install_q5_k(formats + 13);
    install_q6_k(formats + 14);
}
