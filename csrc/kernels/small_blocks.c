/* Formats whose blocks hold 32 weights. */
#include "kernels/fields.h"
#include "kernels/lanes.h"

/* F16 scale, 16 bytes of nibbles. */
INLINE void unpack_q4_0(row_blocks block, code_sink *sink) {
    code_group group = {.scale = {opening_half(block)}};
    load_nibbles(block, 2, group.codes);
    emit(sink, &group);
}
LANE_FORMAT(q4_0, .block = 32, .block_bytes = 18, .bits = 4, .zero = 8, .runs = 1)

/* F16 scale, F16 offset, 16 bytes of nibbles. */
INLINE void unpack_q4_1(row_blocks block, code_sink *sink) {
    vu head[4];
    load_field(block, 0, head);
    code_group group = {.scale = {low_halves(head[0])}, .offset = {low_halves(head[0] >> 16)}};
    load_nibbles(block, 4, group.codes);
    emit(sink, &group);
}
LANE_FORMAT(q4_1, .block = 32, .block_bytes = 20, .bits = 4, .offsets = true, .runs = 1)

/* Bit i of the four bytes from `first` in `head` is the fifth bit of weight i. Nibbles follow. */
INLINE void load_five_bits(row_blocks block, const vu head[2], int first, vu codes[8]) {
    load_nibbles(block, first + 4, codes);
    UNROLLED for (int j = 0; j < 8; j++) {
        const int byte = first + j / 2;
        codes[j] = add_where(codes[j], repeat_byte(head[byte / 4], byte % 4), 0x08040201u << j % 2 * 4, 16);
    }
}

/* F16 scale, 32 fifth bits, 16 bytes of nibbles. */
INLINE void unpack_q5_0(row_blocks block, code_sink *sink) {
    vu head[4];
    load_field(block, 0, head);
    code_group group = {.scale = {opening_half(block)}};
    if (!load_if_dense(block, sink, 0, group.codes)) load_five_bits(block, head, 2, group.codes);
    emit(sink, &group);
}
LANE_FORMAT(q5_0, .block = 32, .block_bytes = 22, .bits = 5, .zero = 16, .runs = 1, .dense = true, .codes_at = 2)

/* F16 scale, F16 offset, 32 fifth bits, 16 bytes of nibbles. */
INLINE void unpack_q5_1(row_blocks block, code_sink *sink) {
    vu head[4];
    load_field(block, 0, head);
    code_group group = {.scale = {low_halves(head[0])}, .offset = {low_halves(head[0] >> 16)}};
    if (!load_if_dense(block, sink, 0, group.codes)) load_five_bits(block, head, 4, group.codes);
    emit(sink, &group);
}
LANE_FORMAT(q5_1, .block = 32, .block_bytes = 24, .bits = 5, .offsets = true, .runs = 1, .dense = true, .codes_at = 4)

/* F16 scale, 32 signed bytes. */
INLINE void unpack_q8_0(row_blocks block, code_sink *sink) {
    code_group group = {.scale = {opening_half(block)}};
    load_wide_field(block, 2, group.codes);
    emit(sink, &group);
}
LANE_FORMAT(q8_0, .block = 32, .block_bytes = 34, .bits = 8, .runs = 1)

/* A byte e for the scale 2^(e - 127), then 16 bytes of E2M1 nibbles. */
INLINE void unpack_mxfp4(row_blocks block, code_sink *sink) {
    vu head[4];
    load_field(block, 0, head);
    const vi exponent = (vi)(head[0] & 0xff);
    code_group group = {.scale = {choose(exponent < 2, (vf)((exponent + 1) << 21), (vf)((vu)(exponent - 1) << 23))}};
    load_nibbles(block, 1, group.codes);
    double_e2m1(group.codes);
    emit(sink, &group);
}
LANE_FORMAT(mxfp4, .block = 32, .block_bytes = 17, .bits = 5, .zero = 16, .runs = 1)

void PER_ISA(pm_install_small_blocks)(pm_format formats[PM_FORMAT_LIMIT]) {
    install_q4_0(formats + 2);
    install_q4_1(formats + 3);
    install_q5_0(formats + 6);
    install_q5_1(formats + 7);
    install_q8_0(formats + 8);
    install_mxfp4(formats + 39);
}
