/* Integer products of codes and activations on AVX2 without VNNI. Part of avx2.h.
 *
 * A lane holds two 16-bit sums: of the first two products of each step, and of the last two. They wrap, so only their
 * final values must fit. Starting from minus `zero` times the like sums of activations, those are centred, and twice
 * as many steps fit as would of unsigned codes. */
#pragma once

#define HALF_SUMS

enum { SIGNED_ZERO = 0 };
INLINE vu signed_codes(vu codes) { return codes; }
/* A step adds at most 2 * 127 * 2^(bits - 1) to a centred sum. */
#define centred_steps(bits) (256 >> (bits))
#define dot_steps(bits) ((bits) <= 4 || (bits) == 8 ? 8 : 128 >> (bits))

typedef uint16_t halves __attribute__((vector_size(LANES * 4)));
INLINE vi add_halves(vi a, vi b) { return (vi)((halves)a + (halves)b); }
INLINE vi subtract_halves(vi a, vi b) { return (vi)((halves)a - (halves)b); }
INLINE vi shift_halves(vi a, vu shift) { return (vi)_mm256_sll_epi16((__m256i)a, _mm_cvtsi32_si128((int)shift[0])); }

/* `widen`, times the factors that `byte_as_factor` made. */
INLINE vi widen_by(vi sums, vu factors) { return (vi)_mm256_madd_epi16((__m256i)sums, (__m256i)factors); }

/* One byte of each lane, copied to those of its bytes that `places` marks with 1. The others are zero. */
INLINE vu copy_byte(vu words, int byte, uint32_t places) {
    const vu first = (vu)(lane_numbers() & 3) * 4 + (unsigned)byte;
    return shuffle_bytes(words, first * places | (0x01010101u ^ places) << 7);
}

/* A signed byte comes out 256 times too large. */
INLINE vu byte_as_factor(vu words, int byte, bool is_signed) {
    return copy_byte(words, byte, is_signed ? 0x01000100 : 0x00010001);
}

/* The two sums of 16 activations and of 32, negated, as `minus_first` and `minus_sum`. */
INLINE void sum_halves(const int8_t *codes, int32_t *first, int32_t *all) {
    __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), (__m256i)load(codes));
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0x4e));
    sums = _mm256_sub_epi16(_mm256_setzero_si256(), _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xb1)));
    *first = ((vi)sums)[0];
    *all = _mm_cvtsi128_si32(_mm_add_epi16(low_part((vi)sums), high_part((vi)sums)));
}

INLINE vi dot(vi sums, vu codes, const int8_t *x, int step, int bits) {
    __m256i inputs = _mm256_set1_epi32(load_word(x + 4 * step)), weights = (__m256i)codes;
    if (bits < 8) sums = add_halves(sums, (vi)_mm256_maddubs_epi16(weights, inputs));
    else sums += widen((vi)_mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights)), 4);
    __asm__("" : "+x"(sums)); /* or the optimiser regroups the sums and spills the products */
    return sums;
}
