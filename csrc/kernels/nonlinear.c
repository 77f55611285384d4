/* Formats whose nibbles name one of 16 unevenly spaced levels. */
#include "kernels/fields.h"
#include "kernels/lanes.h"

INLINE void load_iq4_levels(row_blocks block, int first, vu codes[8]) {
    static const int8_t levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    /* `signed_codes` undoes itself, so the outer one cancels that in `emit` and only the table is converted. */
    const vu table = signed_codes(repeat_table(levels));
    load_nibbles(block, first, codes);
    UNROLLED for (int j = 0; j < 8; j++) codes[j] = signed_codes(shuffle_bytes(table, codes[j]));
}

/* F16 scale, 16 bytes of nibbles. */
INLINE void unpack_iq4_nl(row_blocks block, code_sink *sink) {
    code_group group = {.scale = {opening_half(block)}};
    load_iq4_levels(block, 2, group.codes);
    emit(sink, &group);
}
LANE_FORMAT(iq4_nl, .block = 32, .block_bytes = 18, .bits = 8, .runs = 1)

/* F16 scale, the high two bits of eight scales, their low nibbles, then 16 bytes of nibbles for each group. */
INLINE void unpack_iq4_xs(row_blocks block, code_sink *sink) {
    vu head[4];
    load_field(block, 0, head);
    const vf scale = low_halves(head[0]);
    vu low = head[1], high = head[0] >> 12;
    ROLLED for (int g = 0; g < 8; g++, low >>= 4, high >>= 2) {
        code_group group = {.scale = {scale * to_floats((vi)((low & 15) | (high & 48)) - 32)}};
        load_iq4_levels(block, 8 + 16 * g, group.codes);
        emit(sink, &group);
    }
}
LANE_FORMAT(iq4_xs, .block = 256, .block_bytes = 136, .bits = 8, .runs = 1)

/* Half of an unsigned E4M3, whose bits are those of an F16 that is 256 times smaller. Its NaN counts as zero. */
INLINE vf half_of_e4m3(vu words, int byte) {
    const vu bits = words >> 8 * byte & 0xff;
    return low_halves((bits & 0x7f & (vu)(bits != 0x7f)) << 7) * 128.0f;
}

/* Four E4M3 scales, then for each 8 bytes of E2M1 nibbles, low ones first. */
INLINE void unpack_nvfp4(row_blocks block, code_sink *sink) {
    vu head[4], packed[4];
    load_field(block, 0, head);
    UNROLLED for (int g = 0; g < 2; g++) {
        load_field(block, 4 + 16 * g, packed);
        code_group group = {.scale = {half_of_e4m3(head[0], 2 * g), half_of_e4m3(head[0], 2 * g + 1)}};
        UNROLLED for (int j = 0; j < 8; j++) group.codes[j] = byte_bits(packed[j / 4 * 2 + j % 2], j / 2 % 2 * 4, 4, 0);
        double_e2m1(group.codes);
        emit(sink, &group);
    }
}
LANE_FORMAT(nvfp4, .block = 64, .block_bytes = 36, .bits = 5, .zero = 16, .runs = 2)

void PER_ISA(pm_install_nonlinear)(pm_format formats[PM_FORMAT_LIMIT]) {
    install_iq4_nl(formats + 20);
    install_iq4_xs(formats + 23);
    install_nvfp4(formats + 40);
}
