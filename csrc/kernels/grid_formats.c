/* The IQ1, IQ2 and IQ3 formats: blocks of 256 weights, whose indices name four or eight levels at once in a grid. */
#include "kernels/grid_tables.h"
#include "kernels/widening.h"
#include "simd/grids.h"

/* Make `grid_NAME()`, from GRID_CODES as it stands: a byte for each level, with the first level lowest. */
#define GRID(name, list, shape, entries, zero)                                                                         \
    GRID_TABLE(table_##name, list, shape)                                                                              \
    INLINE grid grid_##name(sign_kind signs) { return (grid){table_##name, entries, GRID_CODES, zero, signs}; }

#define GRID_CODES UINT64_C(0x191109) /* 16 + eighths: -1, 0 and 1, each with an eighth added */
GRID(iq1, IQ1_S_GRID, OCTET, 2048, 16)
#undef GRID_CODES

#define GRID_CODES UINT64_C(0x6b5948) /* 64 + 8, 25 and 43 */
GRID(iq2_xxs, IQ2_XXS_GRID, OCTET, 256, 64)
GRID(iq2_xs, IQ2_XS_GRID, OCTET, 512, 64)
GRID(iq2_s, IQ2_S_GRID, OCTET, 1024, 64)
#undef GRID_CODES

#define GRID_CODES UINT64_C(0x3f3a36322e2a2622) /* 32 + the halves of 4, 12, ... 52 and 62 */
GRID(iq3_xxs, IQ3_XXS_GRID, QUARTET, 256, 32)
#undef GRID_CODES

#define GRID_CODES UINT64_C(0x1f1d1b1917151311) /* 16 + 1, 3, ... 15 */
GRID(iq3_s, IQ3_S_GRID, QUARTET, 512, 16)
#undef GRID_CODES

#if GRIDS_ARE_QUICK
#define GRID_FORMAT(name, levels, ...) LANE_FORMAT(name, __VA_ARGS__)
#else
#define GRID_FORMAT WIDENED_FORMAT
/* The codes above, with each sign. */
static const level_table
    iq1_levels = {3, {7, 9, 15, 17, 23, 25, 25, 25}},
    iq2_levels = {3, {21, 39, 56, 72, 89, 107, 107, 107}},
    iq3_xxs_levels = {4, {1, 6, 10, 14, 18, 22, 26, 30, 34, 38, 42, 46, 50, 54, 58, 63}},
    iq3_s_levels = {4, {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31}};
#endif

INLINE void load_long_field(row_blocks block, int first, vu *words, int count) {
    UNROLLED for (int word = 0; word < count; word += 8) load_wide_field(block, first + 4 * word, words + word);
}

/* Field g in the low bits, where fields of `width` bits fill some words. */
INLINE vu field_of(const vu *words, int g, unsigned width) {
    return words[(unsigned)g * width / 32] >> (unsigned)g * width % 32;
}

/* 2s + 1, for the scale s in some bits. */
INLINE vf odd_scale(vu words, int first, int count) {
    return to_floats((vi)((moved(words, first, 1) & ((2u << count) - 1)) | 1));
}

/* F16 scale, then for each group four index bytes and a word of 4 x 7 signs and a 4-bit scale. */
INLINE void unpack_iq2_xxs(row_blocks block, code_sink *sink) {
    vu words[16];
    const vf scale = common_scale(sink, opening_half(block) * 0.125f);
    load_long_field(block, 2, words, 16);
    held_octets held[8];
    UNROLLED for (int g = 0; g < 8; g++)
        hold_octets(grid_iq2_xxs(SEVEN_SIGNS), indices_of_bytes(words[2 * g], (vu){0}, 0, 0), held + g);
    ROLLED for (int g = 0; g < 8; g++) {
        const vu rest = words[2 * g + 1];
        code_group group = {.scale = {scale * odd_scale(rest, 28, 4)}};
        octet_codes(grid_iq2_xxs(SEVEN_SIGNS), held + g, spread_fields(rest, 0, 7), group.codes);
        emit(sink, &group);
    }
}
GRID_FORMAT(iq2_xxs, iq2_levels, .block = 256, .block_bytes = 66, .bits = 7, .zero = 64, .runs = 1)

/* F16 scale, for each octet 9 bits of index and 7 signs, then sixteen 4-bit scales. */
INLINE void unpack_iq2_xs(row_blocks block, code_sink *sink) {
    vu words[16], tail[4];
    const vf scale = common_scale(sink, opening_half(block) * 0.125f);
    load_field(block, 58, tail);
    load_long_field(block, 2, words, 16);
    held_octets held[8];
    UNROLLED for (int g = 0; g < 8; g++)
        hold_octets(grid_iq2_xs(SEVEN_SIGNS), indices_of_words(words[2 * g], words[2 * g + 1]), held + g);
    ROLLED for (int g = 0; g < 8; g++) {
        const vu a = words[2 * g], b = words[2 * g + 1], scales = field_of(tail + 2, g, 8);
        code_group group = {.scale = {scale * odd_scale(scales, 0, 4), scale * odd_scale(scales, 4, 4)}};
        octet_codes(grid_iq2_xs(SEVEN_SIGNS), held + g, pick_bytes(a, b, 0x07050301) >> 1, group.codes);
        emit(sink, &group);
    }
}
GRID_FORMAT(iq2_xs, iq2_levels, .block = 256, .block_bytes = 74, .bits = 7, .zero = 64, .runs = 2)

/* F16 scale, 32 index bytes, 32 sign bytes, two high bits for each index, sixteen 4-bit scales. */
INLINE void unpack_iq2_s(row_blocks block, code_sink *sink) {
    vu words[16], tail[4];
    const vf scale = common_scale(sink, opening_half(block) * 0.125f);
    load_field(block, 66, tail);
    load_long_field(block, 2, words, 16);
    held_octets held[8];
    UNROLLED for (int g = 0; g < 8; g++)
        hold_octets(grid_iq2_s(EIGHT_SIGNS), indices_of_bytes(words[g], field_of(tail, g, 8), 0, 2), held + g);
    ROLLED for (int g = 0; g < 8; g++) {
        const vu scales = field_of(tail + 2, g, 8);
        code_group group = {.scale = {scale * odd_scale(scales, 0, 4), scale * odd_scale(scales, 4, 4)}};
        octet_codes(grid_iq2_s(EIGHT_SIGNS), held + g, words[8 + g], group.codes);
        emit(sink, &group);
    }
}
GRID_FORMAT(iq2_s, iq2_levels, .block = 256, .block_bytes = 82, .bits = 7, .zero = 64, .runs = 2)

/* F16 scale, 64 index bytes, then for each group a word of 4 x 7 signs and a 4-bit scale. */
INLINE void unpack_iq3_xxs(row_blocks block, code_sink *sink) {
    vu words[24];
    const vf scale = common_scale(sink, opening_half(block) * 0.5f);
    load_long_field(block, 2, words, 24);
    held_quartets held[8];
    UNROLLED for (int g = 0; g < 8; g++)
        hold_quartets(grid_iq3_xxs(SEVEN_SIGNS), words + 2 * g, (vu){0}, held + g);
    ROLLED for (int g = 0; g < 8; g++) {
        const vu rest = words[16 + g];
        code_group group = {.scale = {scale * odd_scale(rest, 28, 4)}};
        quartet_codes(grid_iq3_xxs(SEVEN_SIGNS), held + g, spread_fields(rest, 0, 7), group.codes);
        emit(sink, &group);
    }
}
GRID_FORMAT(iq3_xxs, iq3_xxs_levels, .block = 256, .block_bytes = 98, .bits = 6, .zero = 32, .runs = 1)

/* F16 scale, 64 index bytes, a high bit for each, 32 sign bytes, eight 4-bit scales. */
INLINE void unpack_iq3_s(row_blocks block, code_sink *sink) {
    vu words[27];
    const vf scale = common_scale(sink, opening_half(block));
    load_long_field(block, 2, words, 24);
    load_field(block, 94, words + 23);
    vu scales = words[26];
    held_quartets held[8];
    UNROLLED for (int g = 0; g < 8; g++)
        hold_quartets(grid_iq3_s(EIGHT_SIGNS), words + 2 * g, field_of(words + 16, g, 8), held + g);
    ROLLED for (int g = 0; g < 8; g++, scales >>= 4) {
        code_group group = {.scale = {scale * odd_scale(scales, 0, 4)}};
        quartet_codes(grid_iq3_s(EIGHT_SIGNS), held + g, words[18 + g], group.codes);
        emit(sink, &group);
    }
}
GRID_FORMAT(iq3_s, iq3_s_levels, .block = 256, .block_bytes = 110, .bits = 5, .zero = 16, .runs = 1)

/* F16 scale, 32 index bytes, then for each group 4 x 3 high bits, a 3-bit scale and the sign of the added eighth. */
INLINE void unpack_iq1_s(row_blocks block, code_sink *sink) {
    vu words[8], tail[4];
    const vf scale = common_scale(sink, opening_half(block) * 0.125f);
    load_wide_field(block, 2, words);
    load_field(block, 34, tail);
    held_octets held[8];
    UNROLLED for (int g = 0; g < 8; g++)
        hold_octets(grid_iq1(ONE_NUDGE), indices_of_bytes(words[g], field_of(tail, g, 16), 0, 3), held + g);
    ROLLED for (int g = 0; g < 8; g++) {
        const vu rest = field_of(tail, g, 16);
        code_group group = {.scale = {scale * odd_scale(rest, 12, 3)}};
        octet_codes(grid_iq1(ONE_NUDGE), held + g, (vu)((vi)(rest << 16) >> 31), group.codes);
        emit(sink, &group);
    }
}
GRID_FORMAT(iq1_s, iq1_levels, .block = 256, .block_bytes = 50, .bits = 5, .zero = 16, .runs = 1)

/* 32 index bytes, for each 3 high bits and the sign of the added eighth, then four 16-bit words of 4 x 3-bit scales
 * and a nibble of the F16 scale. */
INLINE void unpack_iq1_m(row_blocks block, code_sink *sink) {
    vu words[8], high[4], tail[4], half = {0};
    load_wide_field(block, 0, words);
    load_field(block, 32, high);
    load_field(block, 40, tail);
    UNROLLED for (int i = 0; i < 4; i++) half |= moved(tail[2 + i / 2], i % 2 * 16 + 12, 4 * i) & 15u << 4 * i;
    const vf scale = common_scale(sink, low_halves(half) * 0.125f);
    held_octets held[8];
    UNROLLED for (int g = 0; g < 8; g++)
        hold_octets(grid_iq1(ONE_NUDGE), indices_of_bytes(words[g], field_of(high, g, 16), 0, 4), held + g);
    ROLLED for (int g = 0; g < 8; g++) {
        const vu rest = field_of(high, g, 16), scales = tail[2 + g / 4] >> (g / 2 % 2 * 16 + g % 2 * 6);
        code_group group = {.scale = {scale * odd_scale(scales, 0, 3), scale * odd_scale(scales, 3, 3)}};
        octet_codes(grid_iq1(ONE_NUDGE), held + g, spread_fields(rest, 3, 4), group.codes);
        emit(sink, &group);
    }
}
GRID_FORMAT(iq1_m, iq1_levels, .block = 256, .block_bytes = 56, .bits = 5, .zero = 16, .runs = 2)

void PER_ISA(pm_install_grid_formats)(pm_format formats[PM_FORMAT_LIMIT]) {
    install_iq2_xxs(formats + 16);
    install_iq2_xs(formats + 17);
    install_iq3_xxs(formats + 18);
    install_iq1_s(formats + 19);
    install_iq3_s(formats + 21);
    install_iq2_s(formats + 22);
    install_iq1_m(formats + 29);
}
