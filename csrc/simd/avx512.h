/* AVX-512 F, BW, DQ and VL, with or without VNNI. The contract is in simd.h. */
#pragma once

#include <immintrin.h>

#define LANES 16
#include "vectors.h"

/* 2 row vectors x 6 tokens, each with an integer and a float sum: 24 of the 32 registers. The others use 24 too. */
enum { TILE_VECTORS = 2, TILE_TOKENS = 6, PAIR_VECTORS = 4, PAIR_QUERIES = 6, FLOAT_ROWS = 4, FLOAT_TOKENS = 6 };

INLINE vf fused(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf larger(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vf smaller(vf a, vf b) { return _mm512_min_ps(a, b); }
INLINE vi nearest(vf values) { return (vi)_mm512_cvtps_epi32(values); }
INLINE vi larger_ints(vi a, vi b) { return (vi)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE float sum_lanes(vf values) { return _mm512_reduce_add_ps(values); }
INLINE float max_lanes(vf values) { return _mm512_reduce_max_ps(values); }
INLINE int32_t max_int_lanes(vi values) { return _mm512_reduce_max_epi32((__m512i)values); }

INLINE int32_t sum_int_lanes(vi values) {
    __m256i half =
        _mm256_add_epi32(_mm512_castsi512_si256((__m512i)values), _mm512_extracti64x4_epi64((__m512i)values, 1));
    __m128i sums = _mm_add_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
    sums = _mm_add_epi32(sums, _mm_shuffle_epi32(sums, 0x4e));
    return _mm_cvtsi128_si32(_mm_add_epi32(sums, _mm_shuffle_epi32(sums, 0xb1)));
}

INLINE vf low_halves(vu words) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)words)); }
INLINE vf load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE vf load_bf16(const void *from) { return (vf)((vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16); }
INLINE vi load_i8(const void *from) { return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE void store_f16(void *to, vf values) { _mm256_storeu_si256(to, _mm512_cvtps_ph(values, 0)); }
INLINE void store_i8(void *to, vi values) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)values)); }
INLINE void store_i16(void *to, vi values) { _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)values)); }

INLINE __m512i load_four_rows(const uint8_t *first, size_t apart) {
    __m512i rows = _mm512_castsi128_si512(_mm_loadu_si128((const void *)first));
    rows = _mm512_inserti32x4(rows, _mm_loadu_si128((const void *)(first + apart)), 1);
    rows = _mm512_inserti32x4(rows, _mm_loadu_si128((const void *)(first + 2 * apart)), 2);
    return _mm512_inserti32x4(rows, _mm_loadu_si128((const void *)(first + 3 * apart)), 3);
}

INLINE void load_rows(const uint8_t *first, size_t stride, vu words[4]) {
    /* Hidden from the optimiser, which otherwise keeps sixteen row pointers on the stack. */
    __asm__("" : "+r"(first));
    __m512i a = load_four_rows(first, 4 * stride), b = load_four_rows(first + stride, 4 * stride);
    __m512i c = load_four_rows(first + 2 * stride, 4 * stride), d = load_four_rows(first + 3 * stride, 4 * stride);
    __m512i ab_low = _mm512_unpacklo_epi32(a, b), ab_high = _mm512_unpackhi_epi32(a, b);
    __m512i cd_low = _mm512_unpacklo_epi32(c, d), cd_high = _mm512_unpackhi_epi32(c, d);
    words[0] = (vu)_mm512_unpacklo_epi64(ab_low, cd_low);
    words[1] = (vu)_mm512_unpackhi_epi64(ab_low, cd_low);
    words[2] = (vu)_mm512_unpacklo_epi64(ab_high, cd_high);
    words[3] = (vu)_mm512_unpackhi_epi64(ab_high, cd_high);
}

INLINE vu shuffle_bytes(vu table, vu indices) { return (vu)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices); }

INLINE vu add_where(vu bytes, vu flags, uint32_t pattern, uint8_t amount) {
    __mmask64 chosen = _mm512_test_epi8_mask((__m512i)flags, _mm512_set1_epi32((int)pattern));
    return (vu)_mm512_mask_add_epi8((__m512i)bytes, chosen, (__m512i)bytes, _mm512_set1_epi8((char)amount));
}

typedef vi pair_sums;
INLINE vi pair_total(pair_sums sums) { return sums; }
INLINE vi widen(vi sums, int bits) {
    return bits == 8 ? sums : (vi)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1));
}

#ifdef __AVX512VNNI__

#define VNNI(instruction) instruction
#define VECTOR_REGISTER "v"
#include "vnni.h"

#else

enum { SIGNED_ZERO = 0 };
INLINE vu signed_codes(vu codes) { return codes; }
/* A step adds at most 2 * 127 * (2^bits - 1) to a 16-bit sum. */
#define dot_steps(bits) ((bits) <= 4 || (bits) == 8 ? 8 : 128 >> (bits))

INLINE vi dot(vi sums, vu codes, const int8_t *x, int step, int bits) {
    __m512i inputs = _mm512_set1_epi32(load_word(x + 4 * step));
    if (bits < 8) {
        sums = (vi)_mm512_add_epi16((__m512i)sums, _mm512_maddubs_epi16((__m512i)codes, inputs));
    } else {
        inputs = _mm512_mask_sub_epi8(inputs, _mm512_movepi8_mask((__m512i)codes), _mm512_setzero_si512(), inputs);
        sums += widen((vi)_mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)codes), inputs), 4);
    }
    __asm__("" : "+v"(sums)); /* or the optimiser regroups the sums and spills the products */
    return sums;
}

INLINE pair_sums pair_dot(pair_sums sums, vi pairs, int32_t pair) {
    return (vi)_mm512_add_epi32((__m512i)sums, _mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi32(pair)));
}

#endif
