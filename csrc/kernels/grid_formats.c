/* The IQ1, IQ2 and IQ3 formats: blocks of 256 weights, whose indices name four or eight levels at once in a grid.
 *
 * An octet is eight weights. Here a lane is two 16-bit words, which belong to two octets of a group. A block's
 * indices are all looked up first; then each group's entries meet their signs and become codes. */
#include "kernels/fields.h"
#include "kernels/grid_tables.h"
#include "kernels/lanes.h"
#include "simd/words.h"

#define EACH_WORD(value) (0x00010001u * (value))

/* The codes for a level number in bits 0 to 2 and a sign in bit 3. Grids of three levels ignore bit 2. */
#define EIGHT_LEVELS(zero, a, b, c, d, e, f, g, h)                                                                     \
    {zero + a, zero + b, zero + c, zero + d, zero + e, zero + f, zero + g, zero + h,                                   \
     zero - a, zero - b, zero - c, zero - d, zero - e, zero - f, zero - g, zero - h}
static const uint8_t iq3_s_codes[16] = EIGHT_LEVELS(16, 1, 3, 5, 7, 9, 11, 13, 15);
static const uint8_t iq3_xxs_codes[16] = EIGHT_LEVELS(32, 2, 6, 10, 14, 18, 22, 26, 31); /* halved */
static const uint8_t iq2_codes[16] = EIGHT_LEVELS(64, 8, 25, 43, 0, 8, 25, 43, 0);
/* In eighths, about a zero of 16. The levels are -1, 0 and 1, and the sign is that of an added eighth. */
static const uint8_t iq1_codes[16] = {9, 17, 25, 0, 9, 17, 25, 0, 7, 15, 23, 0, 7, 15, 23, 0};

INLINE vu moved(vu words, int from, int to) { return from >= to ? words >> (from - to) : words << (to - from); }

/* The fields at bits `first` and `second`, moved to bit `to` of the low and the high word. Other bits hold anything. */
INLINE vu two_fields(vu words, int first, int second, int to) {
    if (second - first == 16) return moved(words, first, to);
    return select_bits(0xffff, moved(words, first, to), moved(words, second, 16 + to));
}

/* Seven signs in each word, and the eighth that makes their number even. */
INLINE vu with_parity(vu words) {
    static const uint8_t parities[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    const vu signs = words & EACH_WORD(0x7f);
    return signs | shuffle_bytes(repeat_table(parities), (signs ^ signs >> 4) & EACH_WORD(15));
}

/* From its lowest nibble, a word of `front` has the level numbers of weights 0 4 1 5, and one of `back` has 2 6 3 7.
 * Bit i of a word of `signs`, which is below 256, belongs to weight i. The octets are `first` and `second`. */
INLINE void expand_octets(vu front, vu back, vu signs, const uint8_t *table, vu codes[8], int first, int second) {
    const vu spread = signs | signs << 7; /* every second bit, in the order 0 2 4 6 1 3 5 7 */
    front = select_bits(EACH_BYTE(0x88), spread << 3, front);
    back = select_bits(EACH_BYTE(0x88), spread << 1, back);
    const vu nibbles[2] = {select_bits(0xffff, front, back << 16), select_bits(0xffff, front >> 16, back)};
    UNROLLED for (int j = 0; j < 4; j++)
        codes[2 * (j < 2 ? first : second) + j % 2] = shuffle_bytes(repeat_table(table), byte_bits(nibbles[j / 2], j % 2 * 4, 4, 0));
}

/* For grids whose entry is a whole octet. */
INLINE void expand_entries(vu entries, vu signs, const uint8_t *table, vu codes[8], int first, int second) {
    expand_octets(entries, entries >> 2, signs, table, codes, first, second);
}

/* For grids whose entry is half an octet: one half of a group, from the entries for weights 0 to 3 and 4 to 7. */
INLINE void expand_halves(const vu entries[2], vu signs, const uint8_t *table, vu codes[8], int half) {
    expand_octets(select_bits(EACH_BYTE(15), entries[0], entries[1] << 4), select_bits(EACH_BYTE(15), entries[0] >> 4, entries[1]),
                  signs, table, codes, 2 * half, 2 * half + 1);
}

INLINE void load_many_rows(const uint8_t *first, size_t stride, vu *words, int count) {
    UNROLLED for (int word = 0; word < count; word += 8) load_wide_rows(first + 4 * word, stride, words + word);
}

INLINE vf opening_half(const uint8_t *block, size_t stride) {
    vu head[4];
    load_rows(block, stride, head);
    return low_halves(head[0]);
}

/* 2s + 1, for the scale s in some bits. */
INLINE vf odd_scale(vu words, int first, int count) { return to_floats((vi)((moved(words, first, 1) & ((2u << count) - 1)) | 1)); }

/* F16 scale, then for each group four index bytes and a word of 4 x 7 signs and a 4-bit scale. */
INLINE void unpack_iq2_xxs(const uint8_t *block, size_t stride, code_sink *sink) {
    vu words[16], entries[8][2];
    const vf scale = opening_half(block, stride) * 0.125f;
    load_many_rows(block + 2, stride, words, 16);
    UNROLLED for (int g = 0; g < 8; g++) entries[g][0] = words[2 * g], entries[g][1] = words[2 * g] >> 8;
    look_up_words(iq2_xxs_grid, 256, (vu *)entries, 16);
    ROLLED for (int g = 0; g < 8; g++) {
        const vu rest = words[2 * g + 1];
        code_group group = {.scale = {scale * odd_scale(rest, 28, 4)}};
        UNROLLED for (int i = 0; i < 2; i++)
            expand_entries(entries[g][i], with_parity(two_fields(rest, 7 * i, 7 * i + 14, 0)), iq2_codes, group.codes, i, i + 2);
        emit(sink, &group);
    }
}
LANE_FORMAT(iq2_xxs, .block = 256, .block_bytes = 66, .bits = 7, .zero = 64, .runs = 1)

/* Move on by a byte in eight bytes of each row. */
INLINE void drop_byte(vu words[2]) {
    words[0] = words[0] >> 8 | words[1] << 24;
    words[1] >>= 8;
}

/* F16 scale, for each octet 9 bits of index and 7 signs, then sixteen 4-bit scales. */
INLINE void unpack_iq2_xs(const uint8_t *block, size_t stride, code_sink *sink) {
    vu words[16], entries[16], tail[4];
    const vf scale = opening_half(block, stride) * 0.125f;
    load_rows(block + 58, stride, tail);
    load_many_rows(block + 2, stride, words, 16);
    UNROLLED for (int i = 0; i < 16; i++) entries[i] = words[i];
    look_up_words(iq2_xs_grid, 512, entries, 16);
    ROLLED for (int g = 0; g < 8; g++, drop_byte(tail + 2)) {
        code_group group = {.scale = {scale * odd_scale(tail[2], 0, 4), scale * odd_scale(tail[2], 4, 4)}};
        UNROLLED for (int i = 0; i < 2; i++)
            expand_entries(entries[2 * g + i], with_parity(words[2 * g + i] >> 9), iq2_codes, group.codes, 2 * i, 2 * i + 1);
        emit(sink, &group);
    }
}
LANE_FORMAT(iq2_xs, .block = 256, .block_bytes = 74, .bits = 7, .zero = 64, .runs = 2)

/* Four index bytes for octets 0 and 2, or 1 and 3, under their high bits, which lie `apart` from bit `first`. */
INLINE void join_indices(vu entries[2], vu low, vu high, int first, int apart) {
    UNROLLED for (int i = 0; i < 2; i++)
        entries[i] = select_bits(EACH_WORD(0xff), low >> 8 * i, two_fields(high, first + i * apart, first + (i + 2) * apart, 8));
}

/* F16 scale, 32 index bytes, 32 sign bytes, two high bits for each index, sixteen 4-bit scales. */
INLINE void unpack_iq2_s(const uint8_t *block, size_t stride, code_sink *sink) {
    vu words[16], entries[8][2], tail[4];
    const vf scale = opening_half(block, stride) * 0.125f;
    load_rows(block + 66, stride, tail);
    load_many_rows(block + 2, stride, words, 16);
    UNROLLED for (int g = 0; g < 8; g++) join_indices(entries[g], words[g], tail[g / 4], g % 4 * 8, 2);
    look_up_words(iq2_s_grid, 1024, (vu *)entries, 16);
    ROLLED for (int g = 0; g < 8; g++, drop_byte(tail + 2)) {
        code_group group = {.scale = {scale * odd_scale(tail[2], 0, 4), scale * odd_scale(tail[2], 4, 4)}};
        UNROLLED for (int i = 0; i < 2; i++)
            expand_entries(entries[g][i], words[8 + g] >> 8 * i & EACH_WORD(0xff), iq2_codes, group.codes, i, i + 2);
        emit(sink, &group);
    }
}
LANE_FORMAT(iq2_s, .block = 256, .block_bytes = 82, .bits = 7, .zero = 64, .runs = 2)

/* F16 scale, 64 index bytes, then for each group a word of 4 x 7 signs and a 4-bit scale. */
INLINE void unpack_iq3_xxs(const uint8_t *block, size_t stride, code_sink *sink) {
    vu words[24], entries[16][2];
    const vf scale = opening_half(block, stride) * 0.5f;
    load_many_rows(block + 2, stride, words, 24);
    UNROLLED for (int i = 0; i < 16; i++) entries[i][0] = words[i], entries[i][1] = words[i] >> 8;
    look_up_words(iq3_xxs_grid, 256, (vu *)entries, 32);
    ROLLED for (int g = 0; g < 8; g++) {
        const vu rest = words[16 + g];
        code_group group = {.scale = {scale * odd_scale(rest, 28, 4)}};
        UNROLLED for (int i = 0; i < 2; i++)
            expand_halves(entries[2 * g + i], with_parity(two_fields(rest, 14 * i, 14 * i + 7, 0)), iq3_xxs_codes, group.codes, i);
        emit(sink, &group);
    }
}
LANE_FORMAT(iq3_xxs, .block = 256, .block_bytes = 98, .bits = 6, .zero = 32, .runs = 1)

/* F16 scale, 64 index bytes, a high bit for each, 32 sign bytes, eight 4-bit scales. */
INLINE void unpack_iq3_s(const uint8_t *block, size_t stride, code_sink *sink) {
    vu words[24], entries[16][2], tail[4];
    const vf scale = opening_half(block, stride);
    load_many_rows(block + 2, stride, words, 24);
    load_rows(block + 94, stride, tail);
    UNROLLED for (int i = 0; i < 16; i++) join_indices(entries[i], words[i], words[16 + i / 8], i % 8 * 4, 1);
    look_up_words(iq3_s_grid, 512, (vu *)entries, 32);
    vu signs[8] = {words[18], words[19], words[20], words[21], words[22], tail[0], tail[1], tail[2]}, scales = tail[3];
    ROLLED for (int g = 0; g < 8; g++, scales >>= 4) {
        code_group group = {.scale = {scale * odd_scale(scales, 0, 4)}};
        UNROLLED for (int i = 0; i < 2; i++)
            expand_halves(entries[2 * g + i], two_fields(signs[g], 16 * i, 16 * i + 8, 0) & EACH_WORD(0xff), iq3_s_codes, group.codes, i);
        emit(sink, &group);
    }
}
LANE_FORMAT(iq3_s, .block = 256, .block_bytes = 110, .bits = 5, .zero = 16, .runs = 1)

/* Move on by 16 bits in sixteen bytes of each row. */
INLINE void drop_word(vu words[4]) {
    UNROLLED for (int i = 0; i < 3; i++) words[i] = words[i] >> 16 | words[i + 1] << 16;
    words[3] >>= 16;
}

/* Bit 0 of each word, in all of its low byte. */
INLINE vu all_or_none(vu words) { return ((words & EACH_WORD(1)) << 8) - (words & EACH_WORD(1)); }

/* F16 scale, 32 index bytes, then for each group 4 x 3 high bits, a 3-bit scale and the sign of the eighth. */
INLINE void unpack_iq1_s(const uint8_t *block, size_t stride, code_sink *sink) {
    vu words[8], entries[8][2], tail[4];
    const vf scale = opening_half(block, stride) * 0.125f;
    load_wide_rows(block + 2, stride, words);
    load_rows(block + 34, stride, tail);
    UNROLLED for (int g = 0; g < 8; g++) join_indices(entries[g], words[g], tail[g / 2], g % 2 * 16, 3);
    look_up_words(iq1_s_grid, 2048, (vu *)entries, 16);
    ROLLED for (int g = 0; g < 8; g++, drop_word(tail)) {
        code_group group = {.scale = {scale * odd_scale(tail[0], 12, 3)}};
        const vu signs = (vu)((vi)(tail[0] << 16) >> 31) & EACH_WORD(0xff);
        UNROLLED for (int i = 0; i < 2; i++) expand_entries(entries[g][i], signs, iq1_codes, group.codes, i, i + 2);
        emit(sink, &group);
    }
}
LANE_FORMAT(iq1_s, .block = 256, .block_bytes = 50, .bits = 5, .zero = 16, .runs = 1)

/* 32 index bytes, for each 3 high bits and the sign of the eighth, then four words of 4 x 3-bit scales and a nibble
 * of the F16 scale. */
INLINE void unpack_iq1_m(const uint8_t *block, size_t stride, code_sink *sink) {
    vu words[8], entries[8][2], high[4], tail[4], scales[8];
    load_wide_rows(block, stride, words);
    load_rows(block + 32, stride, high);
    load_rows(block + 40, stride, tail);
    vu half = {0};
    UNROLLED for (int i = 0; i < 4; i++) half |= moved(tail[2 + i / 2], i % 2 * 16 + 12, 4 * i) & 15u << 4 * i;
    const vf scale = low_halves(half) * 0.125f;
    UNROLLED for (int g = 0; g < 8; g++) {
        join_indices(entries[g], words[g], high[g / 2], g % 2 * 16, 4);
        scales[g] = tail[2 + g / 4] >> (g / 2 % 2 * 16 + g % 2 * 6);
    }
    look_up_words(iq1_s_grid, 2048, (vu *)entries, 16);
    ROLLED for (int g = 0; g < 8; g++, drop_word(high)) {
        code_group group = {.scale = {scale * odd_scale(scales[g], 0, 3), scale * odd_scale(scales[g], 3, 3)}};
        UNROLLED for (int i = 0; i < 2; i++)
            expand_entries(entries[g][i], all_or_none(two_fields(high[0], 4 * i + 3, 4 * i + 11, 0)), iq1_codes, group.codes, i, i + 2);
        emit(sink, &group);
    }
}
LANE_FORMAT(iq1_m, .block = 256, .block_bytes = 56, .bits = 5, .zero = 16, .runs = 2)

void PER_ISA(pm_install_grid_formats)(pm_format formats[PM_FORMAT_LIMIT]) {
    formats[16] = format_iq2_xxs();
    formats[17] = format_iq2_xs();
    formats[18] = format_iq3_xxs();
    formats[19] = format_iq1_s();
    formats[21] = format_iq3_s();
    formats[22] = format_iq2_s();
    formats[29] = format_iq1_m();
}
