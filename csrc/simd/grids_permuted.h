/* Grids looked up 64 indices at a time, with AVX-512 VBMI and GFNI. The contract is in grids.h.
 *
 * A table is two planes of bytes. A quartet has its weights 0 and 1 in the nibbles of the first plane, and 2 and 3 in
 * the second. An octet has its second quartet two bits above its first. */
#pragma once

#define OCTET_FRONT(bits) ((bits) & 3) | ((bits) << 2 & 0x30) | ((bits) >> 6 & 0x0c) | ((bits) >> 4 & 0xc0),
#define OCTET_BACK(bits) OCTET_FRONT(bits >> 4)
#define QUARTET_FRONT(bits) bits & 0xff,
#define QUARTET_BACK(bits) bits >> 8,
#define GRID_TABLE(name, list, shape)                                                                                  \
    static _Alignas(64) const uint8_t name[] = {list(shape##_FRONT) list(shape##_BACK)};

INLINE vu pick_bytes(vu a, vu b, uint32_t picks) {
    const vu from = lane_starts(LANES) + ((picks & 0x03030303) | (picks & 0x04040404) << 4);
    return (vu)_mm512_permutex2var_epi8((__m512i)a, (__m512i)from, (__m512i)b);
}

INLINE vu spread_fields(vu words, int first, int step) {
    const vu from = lane_starts(2) * 8 + (0x01010101u * (unsigned)first + 0x03020100u * (unsigned)step);
    return (vu)_mm512_multishift_epi64_epi8((__m512i)from, (__m512i)words);
}

typedef struct {
    vu low, high;
} grid_indices;

INLINE grid_indices indices_of_bytes(vu low, vu high, int first, int step) {
    return (grid_indices){low, spread_fields(high, first, step)};
}

INLINE grid_indices indices_of_words(vu a, vu b) {
    return (grid_indices){pick_bytes(a, b, 0x06040200), pick_bytes(a, b, 0x07050301)};
}

/* A permutation reaches 128 entries; bit 7 and the high bits then choose among the results. */
INLINE vu look_up_plane(grid kind, int plane, grid_indices indices) {
    const __m512i *table = (const __m512i *)((const uint8_t *)kind.table + plane * kind.entries);
    __m512i found[16];
    UNROLLED for (int part = 0; part < kind.entries / 128; part++)
        found[part] = _mm512_permutex2var_epi8(_mm512_loadu_si512(table + 2 * part), (__m512i)indices.low,
                                               _mm512_loadu_si512(table + 2 * part + 1));
    UNROLLED for (int bit = 0; bit < 4; bit++) {
        const __mmask64 upper =
            bit ? _mm512_test_epi8_mask((__m512i)indices.high, _mm512_set1_epi8((char)(1 << bit >> 1)))
                : _mm512_movepi8_mask((__m512i)indices.low);
        UNROLLED for (int part = 0; part < kind.entries / 256 >> bit; part++)
            found[part] = _mm512_mask_blend_epi8(upper, found[2 * part], found[2 * part + 1]);
    }
    return (vu)found[0];
}

/* The bits of a sign byte whose parity is one weight's sign. */
INLINE uint64_t sign_bits(grid kind, int weight) {
    return kind.signs == ONE_NUDGE ? 1 : kind.signs == SEVEN_SIGNS && weight == 7 ? 0x7f : 1u << weight;
}

/* Put the signs of two weights in the top bits of their nibbles. Byte 7 - i of a GF(2) matrix makes bit i. */
INLINE vu with_signs(grid kind, vu levels, vu signs, int weight) {
    const uint64_t matrix = sign_bits(kind, weight) << 32 | sign_bits(kind, weight + 1);
    return (levels & 0x77777777) |
           (vu)_mm512_gf2p8affine_epi64_epi8((__m512i)signs, _mm512_set1_epi64((int64_t)matrix), 0);
}

/* The first or the second quartet of four octets, from its two planes. */
INLINE void expand_quartets(grid kind, vu front, vu back, vu signs, int quartet, vu codes[8]) {
    const vb plain = (vb)_mm512_set1_epi64((int64_t)kind.codes);
    const vb changed = kind.signs == ONE_NUDGE ? plain - 2 : (uint8_t)(2 * kind.zero) - plain;
    const __m512i table = _mm512_unpacklo_epi64((__m512i)plain, (__m512i)changed);
    front = with_signs(kind, front, signs, 4 * quartet), back = with_signs(kind, back, signs, 4 * quartet + 2);
    const vu pairs[2] = {pick_bytes(front, back, 0x05010400), pick_bytes(front, back, 0x07030602)};
    UNROLLED for (int octet = 0; octet < 4; octet++)
        codes[2 * octet + quartet] =
            (vu)_mm512_permutexvar_epi8((__m512i)spread_fields(pairs[octet / 2], octet % 2 * 16, 4), table);
}

typedef grid_indices held_octets;
typedef struct {
    grid_indices quartets[2]; /* the first and the second of each octet */
} held_quartets;

INLINE void hold_octets(grid kind, grid_indices indices, held_octets *held) { (void)kind, *held = indices; }

INLINE void hold_quartets(grid kind, const vu low[2], vu high, held_quartets *held) {
    (void)kind;
    UNROLLED for (int quartet = 0; quartet < 2; quartet++)
        held->quartets[quartet] =
            indices_of_bytes(pick_bytes(low[0], low[1], quartet ? 0x07050301 : 0x06040200), high, quartet, 2);
}

INLINE void octet_codes(grid kind, const held_octets *held, vu signs, vu codes[8]) {
    const vu front = look_up_plane(kind, 0, *held), back = look_up_plane(kind, 1, *held);
    kind.codes = (kind.codes & 0xffffffff) * 0x100000001; /* bit 2 of a nibble is another weight's */
    UNROLLED for (int quartet = 0; quartet < 2; quartet++)
        expand_quartets(kind, front >> 2 * quartet, back >> 2 * quartet, signs, quartet, codes);
}

INLINE void quartet_codes(grid kind, const held_quartets *held, vu signs, vu codes[8]) {
    UNROLLED for (int quartet = 0; quartet < 2; quartet++) {
        const grid_indices indices = held->quartets[quartet];
        expand_quartets(kind, look_up_plane(kind, 0, indices), look_up_plane(kind, 1, indices), signs, quartet, codes);
    }
}
