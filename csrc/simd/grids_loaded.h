/* Grids looked up by a load for each index, on any instruction set. The contract is in grids.h.
 *
 * A table holds the codes themselves. Gather instructions are no faster, and on many CPUs far slower. */
#pragma once

#define LEVEL_CODE(level, byte) (GRID_CODES >> 8 * (level) & 0xff) << 8 * (byte)
#define FOUR_CODES(bits, width, byte)                                                                                  \
    LEVEL_CODE(bits & ((1 << width) - 1), byte) | LEVEL_CODE(bits >> width & ((1 << width) - 1), byte + 1) |           \
        LEVEL_CODE(bits >> 2 * width & ((1 << width) - 1), byte + 2) |                                                 \
        LEVEL_CODE(bits >> 3 * width & ((1 << width) - 1), byte + 3)
#define OCTET_CODES(bits) FOUR_CODES(bits, 2, 0) | FOUR_CODES(bits >> 8, 2, 4),
#define QUARTET_CODES(bits) FOUR_CODES(bits, 4, 0),
#define OCTET_TYPE uint64_t
#define QUARTET_TYPE uint32_t
#define GRID_TABLE(name, list, shape) static const shape##_TYPE name[] = {list(shape##_CODES)};

/* In the next two, lane i takes the entry that `indices[2 * i]` names. */
#if LANES > 4

INLINE __m256i eight_quartets(const uint32_t *table, const uint16_t *indices) {
#define QUARTET(lane) _mm256_set1_epi32((int)table[indices[2 * (lane)]])
#define TWO(lane) _mm256_blend_epi32(QUARTET(lane), QUARTET(lane + 1), 0xaa)
    return _mm256_blend_epi32(_mm256_blend_epi32(TWO(0), TWO(2), 0xcc), _mm256_blend_epi32(TWO(4), TWO(6), 0xcc), 0xf0);
#undef TWO
#undef QUARTET
}

/* Those of lanes 0, 1, 4 and 5. */
INLINE __m256i four_octets(const uint64_t *table, const uint16_t *indices) {
#define OCTET(lane) _mm256_set1_epi64x((int64_t)table[indices[2 * (lane)]])
    return _mm256_blend_epi32(_mm256_blend_epi32(OCTET(0), OCTET(1), 0xcc),
                              _mm256_blend_epi32(OCTET(4), OCTET(5), 0xcc), 0xf0);
#undef OCTET
}

#if LANES == 16
#define ALL_LANES(part, table, indices)                                                                                \
    (vu) _mm512_inserti64x4(_mm512_castsi256_si512(part(table, indices)), part(table, indices + 16), 1)
#define SHUFFLE_LANES _mm512_shuffle_ps
#else
#define ALL_LANES(part, table, indices) (vu) part(table, indices)
#define SHUFFLE_LANES _mm256_shuffle_ps
#endif

/* Finish a vector here. The optimiser otherwise loads all of a group's indices first, and spills them. */
INLINE vu finished(vu codes) {
    __asm__ volatile("" : "+v"(codes) : : "memory");
    return codes;
}

INLINE vu load_quartets(const uint32_t *table, const uint16_t *indices) {
    return finished(ALL_LANES(eight_quartets, table, indices));
}

INLINE void load_octets(const uint64_t *table, const uint16_t *indices, vu codes[2]) {
    const vf a = (vf)finished(ALL_LANES(four_octets, table, indices)),
             b = (vf)finished(ALL_LANES(four_octets, table, indices + 4));
    codes[0] = (vu)SHUFFLE_LANES(a, b, 0x88), codes[1] = (vu)SHUFFLE_LANES(a, b, 0xdd);
}

#else

INLINE vu load_quartets(const uint32_t *table, const uint16_t *indices) {
    return (vu){table[indices[0]], table[indices[2]], table[indices[4]], table[indices[6]]};
}

INLINE void load_octets(const uint64_t *table, const uint16_t *indices, vu codes[2]) {
    typedef uint64_t two_octets __attribute__((vector_size(16)));
    const vu a = (vu)(two_octets){table[indices[0]], table[indices[2]]},
             b = (vu)(two_octets){table[indices[4]], table[indices[6]]};
    codes[0] = (vu){a[0], a[2], b[0], b[2]}, codes[1] = (vu){a[1], a[3], b[1], b[3]};
}

#endif

INLINE vu select_bits(uint32_t mask, vu yes, vu no) { return (yes & mask) | (no & ~mask); }

INLINE vu pick_bytes(vu a, vu b, uint32_t picks) {
    const vu from = lane_starts(4) + (picks & 0x03030303);
    return select_bits((picks >> 2 & 0x01010101) * 0xff, shuffle_bytes(b, from), shuffle_bytes(a, from));
}

/* The bits from `first` and from `second`, moved to bit `to` of the low and the high word. */
INLINE vu two_fields(vu words, int first, int second, int to) {
    return select_bits(0xffff, moved(words, first, to), moved(words, second, 16 + to));
}

INLINE vu spread_fields(vu words, int first, int step) {
    const vu pairs = two_fields(words, first, first + 2 * step, 0);
    return select_bits(0x00ff00ff, pairs, moved(pairs, step, 8));
}

typedef struct {
    vu words[2]; /* indices 0 and 2, then 1 and 3 */
} grid_indices;

INLINE grid_indices indices_of_bytes(vu low, vu high, int first, int step) {
    grid_indices indices;
    UNROLLED for (int i = 0; i < 2; i++)
        indices.words[i] =
            select_bits(0x00ff00ff, low >> 8 * i, two_fields(high, first + i * step, first + (i + 2) * step, 8));
    return indices;
}

INLINE grid_indices indices_of_words(vu a, vu b) {
    return (grid_indices){{select_bits(0xffff, a, b << 16), select_bits(0xffff, a >> 16, b)}};
}

/* Indices wait in memory for a whole block: a word that is loaded soon after its vector was stored comes slowly. */
typedef struct {
    uint16_t indices[2][2 * LANES];
} held_octets;
typedef struct {
    held_octets halves[2];
} held_quartets;

INLINE void hold_octets(grid kind, grid_indices indices, held_octets *held) {
    UNROLLED for (int i = 0; i < 2; i++)
        store_ints(held->indices[i], (vi)(indices.words[i] & 0x10001u * (unsigned)(kind.entries - 1)));
}

INLINE void hold_quartets(grid kind, const vu low[2], vu high, held_quartets *held) {
    UNROLLED for (int half = 0; half < 2; half++)
        hold_octets(kind, indices_of_bytes(low[half], high, 4 * half, 1), held->halves + half);
}

INLINE const uint16_t *held_index(const held_octets *held, int i) { return held->indices[i % 2] + i / 2; }

INLINE void apply_signs(grid kind, vu signs, vu codes[8]) {
    static const uint8_t parities[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    if (kind.signs == SEVEN_SIGNS) signs ^= shuffle_bytes(repeat_table(parities), (signs ^ signs >> 4) & 0x0f0f0f0f);
    UNROLLED for (int j = 0; j < 8; j++) {
        const vu flags = shuffle_bytes(signs, lane_starts(4) + 0x01010101u * (unsigned)(j / 2));
        const vu bits = (vu)splat_int((int32_t)(0x08040201u << j % 2 * 4));
        const vb negated = (vb)((vb)(flags & bits) == (vb)bits);
        if (kind.signs == ONE_NUDGE) codes[j] -= 2 * (flags & 0x01010101);
        else codes[j] = (vu)(((vb)codes[j] + negated) ^ (negated & (uint8_t)(2 * kind.zero - 1)));
    }
}

INLINE void octet_codes(grid kind, const held_octets *held, vu signs, vu codes[8]) {
    UNROLLED for (int i = 0; i < 4; i++) load_octets(kind.table, held_index(held, i), codes + 2 * i);
    apply_signs(kind, signs, codes);
}

INLINE void quartet_codes(grid kind, const held_quartets *held, vu signs, vu codes[8]) {
    UNROLLED for (int j = 0; j < 8; j++) codes[j] = load_quartets(kind.table, held_index(held->halves + j / 4, j % 4));
    apply_signs(kind, signs, codes);
}
