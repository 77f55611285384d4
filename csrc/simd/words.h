/* Primitives on 16-bit words, two to a lane, for the grid formats. Each has a plain form for any instruction set.
 *
 *   select_bits     the bits of `yes` where a mask is set, and of `no` elsewhere
 *   look_up_words   replace every word of some vectors by the entry that its low bits name in a table of 2^n words */
#pragma once

#include "simd/simd.h"

#if LANES == 16

INLINE vu select_bits(uint32_t mask, vu yes, vu no) {
    return (vu)_mm512_ternarylogic_epi32((__m512i)yes, (__m512i)no, _mm512_set1_epi32((int)mask), 0xe4);
}

INLINE __mmask32 words_with(__m512i words, int bit) { return _mm512_test_epi16_mask(words, _mm512_set1_epi16((short)bit)); }

/* A permutation reaches 64 entries. Masked, it leaves the other indices in place for a second. */
INLINE __m512i among_128(const uint16_t *table, __m512i indices, __mmask32 upper) {
    indices = _mm512_mask2_permutex2var_epi16(_mm512_loadu_si512(table), indices, (__mmask32)~upper, _mm512_loadu_si512(table + 32));
    return _mm512_mask2_permutex2var_epi16(_mm512_loadu_si512(table + 64), indices, upper, _mm512_loadu_si512(table + 96));
}

INLINE void look_up_words(const uint16_t *table, int entries, vu *vectors, int count) {
    ROLLED for (int v = 0; v < count; v++) {
        const __m512i indices = (__m512i)vectors[v];
        __m512i found[16];
        UNROLLED for (int part = 0; part < entries / 128; part++)
            found[part] = among_128(table + 128 * part, indices, words_with(indices, 64));
        UNROLLED for (int level = 0; level < 4; level++)
            UNROLLED for (int part = 0; part < entries / 256 >> level; part++)
                found[part] = _mm512_mask_blend_epi16(words_with(indices, 128 << level), found[2 * part], found[2 * part + 1]);
        vectors[v] = (vu)found[0];
    }
}

#else

INLINE vu select_bits(uint32_t mask, vu yes, vu no) { return (yes & mask) | (no & ~mask); }

/* Through memory, in the scalar units: gathers are slower on most CPUs. */
INLINE void look_up_words(const uint16_t *table, int entries, vu *vectors, int count) {
    typedef uint16_t __attribute__((may_alias)) word;
    for (int v = 0; v < count; v++) vectors[v] &= 0x10001u * (unsigned)(entries - 1);
    ROLLED for (volatile word *words = (word *)vectors; words < (word *)(vectors + count); words += 16)
        UNROLLED for (int at = 0; at < 16; at++) words[at] = table[words[at]];
}

#endif
