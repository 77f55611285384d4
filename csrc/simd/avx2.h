/* AVX2 with FMA and F16C, with or without AVX-VNNI. The contract is in simd.h. */
#pragma once

#include <immintrin.h>

#define LANES 8
#include "vectors.h"

/* 16 registers: 8 to 12 hold integer sums, and the float sums of a matrix tile wait in memory. */
#ifdef PM_AVX_VNNI
enum { TILE_TOKENS = 4 };
#else
enum { TILE_TOKENS = 6 };
#endif
enum { TILE_VECTORS = 2, PAIR_VECTORS = 2, PAIR_QUERIES = 6, FLOAT_ROWS = 4, FLOAT_TOKENS = 3 };

INLINE vf fused(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf larger(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf smaller(vf a, vf b) { return _mm256_min_ps(a, b); }
INLINE vi nearest(vf values) { return (vi)_mm256_cvtps_epi32(values); }
INLINE vi larger_ints(vi a, vi b) { return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b); }

INLINE __m128i low_part(vi values) { return _mm256_castsi256_si128((__m256i)values); }
INLINE __m128i high_part(vi values) { return _mm256_extracti128_si256((__m256i)values, 1); }

#define ACROSS_LANES(name, vector, scalar, part, combine)                                                              \
    INLINE scalar name(vector values) {                                                                                \
        part folded = combine((part)low_part((vi)values), (part)high_part((vi)values));                                \
        folded = combine(folded, (part)_mm_shuffle_epi32((__m128i)folded, 0x4e));                                      \
        folded = combine(folded, (part)_mm_shuffle_epi32((__m128i)folded, 0xb1));                                      \
        return ((vector)_mm256_castsi128_si256((__m128i)folded))[0];                                                   \
    }
ACROSS_LANES(sum_lanes, vf, float, __m128, _mm_add_ps)
ACROSS_LANES(max_lanes, vf, float, __m128, _mm_max_ps)
ACROSS_LANES(sum_int_lanes, vi, int32_t, __m128i, _mm_add_epi32)
ACROSS_LANES(max_int_lanes, vi, int32_t, __m128i, _mm_max_epi32)

INLINE __m128i to_i16(vi values) { return _mm_packs_epi32(low_part(values), high_part(values)); }

INLINE vf low_halves(vu words) { return _mm256_cvtph_ps(to_i16((vi)(words << 16) >> 16)); }
INLINE vf load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE vf load_bf16(const void *from) { return (vf)((vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16); }
INLINE vi load_i8(const void *from) { return (vi)_mm256_cvtepi8_epi32(_mm_loadu_si64(from)); }
INLINE void store_f16(void *to, vf values) { _mm_storeu_si128(to, _mm256_cvtps_ph(values, 0)); }
INLINE void store_i8(void *to, vi values) { _mm_storeu_si64(to, _mm_packs_epi16(to_i16(values), to_i16(values))); }
INLINE void store_i16(void *to, vi values) { _mm_storeu_si128(to, to_i16(values)); }

INLINE __m256i load_two_rows(const uint8_t *first, size_t apart) {
    return _mm256_loadu2_m128i((const void *)(first + apart), (const void *)first);
}

INLINE void load_rows(const uint8_t *first, size_t stride, vu words[4]) {
    __m256i a = load_two_rows(first, 4 * stride), b = load_two_rows(first + stride, 4 * stride);
    __m256i c = load_two_rows(first + 2 * stride, 4 * stride), d = load_two_rows(first + 3 * stride, 4 * stride);
    __m256i ab_low = _mm256_unpacklo_epi32(a, b), ab_high = _mm256_unpackhi_epi32(a, b);
    __m256i cd_low = _mm256_unpacklo_epi32(c, d), cd_high = _mm256_unpackhi_epi32(c, d);
    words[0] = (vu)_mm256_unpacklo_epi64(ab_low, cd_low);
    words[1] = (vu)_mm256_unpackhi_epi64(ab_low, cd_low);
    words[2] = (vu)_mm256_unpacklo_epi64(ab_high, cd_high);
    words[3] = (vu)_mm256_unpackhi_epi64(ab_high, cd_high);
}

INLINE vu shuffle_bytes(vu table, vu indices) { return (vu)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices); }

INLINE vu add_where(vu bytes, vu flags, uint32_t pattern, uint8_t amount) {
    return (vu)((vb)bytes + (~(vb)((vb)(flags & pattern) == 0) & amount));
}

typedef vi pair_sums;
INLINE vi pair_total(pair_sums sums) { return sums; }
INLINE vi widen(vi sums, int bits) {
    return bits == 8 ? sums : (vi)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

#ifdef PM_AVX_VNNI

#define VNNI(instruction) "%{vex%} " instruction
#define VECTOR_REGISTER "x"
#include "vnni.h"

#else

#include "avx2_dots.h"

INLINE pair_sums pair_dot(pair_sums sums, vi pairs, int32_t pair) {
    return (vi)_mm256_add_epi32((__m256i)sums, _mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi32(pair)));
}

#endif
