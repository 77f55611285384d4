/* The K formats of two and three bits. Each 32 bytes of bit pairs hold four groups, lowest pair first. */
#include "kernels/fields.h"
#include "kernels/lanes.h"

/* 16 bytes with a scale in the low nibble and a minimum in the high, 64 of bit pairs, two F16 factors. */
INLINE void unpack_q2_k(row_blocks block, code_sink *sink) {
    vu scales[4], tail[4], pairs[8];
    load_field(block, 0, scales);
    load_field(block, 68, tail);
    const vf scale = low_halves(tail[3]), minus_minimum = -low_halves(tail[3] >> 16);
    UNROLLED for (int g = 0; g < 8; g++) {
        if (g % 4 == 0) load_wide_field(block, 16 + 8 * g, pairs);
        code_group group;
        /* Odd groups stay two bits up, under a quarter of the scale: that spares their shifts. */
        UNROLLED for (int j = 0; j < 8; j++) group.codes[j] = byte_bits(pairs[j], g % 4 * 2, 2, g % 2 * 2);
        UNROLLED for (int run = 0; run < 2; run++) {
            const int byte = g % 2 * 2 + run;
            set_scale(sink, &group, run, g % 2 ? scale * 0.25f : scale, byte_bits(scales[g / 2], 0, 4, 0), byte, false);
            group.offset[run] = minus_minimum * unsigned_byte(byte_bits(scales[g / 2], 4, 4, 0), byte);
        }
        emit(sink, &group);
    }
}
LANE_FORMAT(q2_k, .block = 256, .block_bytes = 84, .bits = 4, .offsets = true, .runs = 2)

/* 32 bytes whose bit g is the third bit for group g, 64 of bit pairs, sixteen 6-bit scales, F16 scale. */
INLINE void unpack_q3_k(row_blocks block, code_sink *sink) {
    vu tail[4], third_bits[8], pairs[8], scales[4];
    load_field(block, 94, tail);
    const vf scale = closing_half(block);
    UNROLLED for (int word = 0; word < 3; word++) tail[word] = tail[word] >> 16 | tail[word + 1] << 16;
    UNROLLED for (int word = 0; word < 4; word++)
        scales[word] =
            (vu)((vb)(byte_bits(tail[word % 2], word / 2 * 4, 4, 0) | byte_bits(tail[2], 2 * word, 2, 4)) - 32);
    UNROLLED for (int g = 0; g < 8; g++) {
        code_group group;
        UNROLLED for (int run = 0; run < 2; run++) set_scale(sink, &group, run, scale, scales[g / 2], g % 2 * 2 + run, true);
        if (!load_if_dense(block, sink, g, group.codes)) {
            if (g == 0) load_wide_field(block, 0, third_bits);
            if (g % 4 == 0) load_wide_field(block, 32 + 8 * g, pairs);
            UNROLLED for (int j = 0; j < 8; j++)
                group.codes[j] = byte_bits(pairs[j], g % 4 * 2, 2, 0) | byte_bits(third_bits[j], g, 1, 2);
        }
        emit(sink, &group);
    }
}
LANE_FORMAT(q3_k, .block = 256, .block_bytes = 110, .bits = 3, .zero = 4, .runs = 2, .ends_odd = true, .dense = true)

void PER_ISA(pm_install_narrow_k_quants)(pm_format formats[PM_FORMAT_LIMIT]) {
    install_q2_k(formats + 10);
    install_q3_k(formats + 11);
}
