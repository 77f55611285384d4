/* AVX-512, VNNI, VBMI and GFNI in terms of AVX2: SIMDe's stand-ins, and the few that it lacks. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/x86/avx512.h>
#include <simde/x86/gfni.h>

typedef int32_t sixteen_i32 __attribute__((vector_size(64)));
typedef int16_t sixteen_i16 __attribute__((vector_size(32)));
typedef int8_t sixteen_i8 __attribute__((vector_size(16)));

#define _mm512_cvtepi32_epi16(a) ((__m256i) __builtin_convertvector((sixteen_i32)(a), sixteen_i16))
#define _mm512_cvtepi32_epi8(a) ((__m128i) __builtin_convertvector((sixteen_i32)(a), sixteen_i8))
#define _mm512_cvtepi8_epi32(a) ((__m512i) __builtin_convertvector((sixteen_i8)(a), sixteen_i32))

static inline __m256 half_of(__m512 values, int which) { return simde__m512_to_private(values).m256[which]; }

#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(a, rounding)                                                                                   \
    _mm256_set_m128i(_mm256_cvtps_ph(half_of(a, 1), rounding), _mm256_cvtps_ph(half_of(a, 0), rounding))

/* By halves, which is the order of rounding that compilers give it. */
static inline float sum_by_halves(__m512 values) {
    for (int width = 8; width; width /= 2)
        for (int lane = 0; lane < width; lane++) values[lane] += values[lane + width];
    return values[0];
}
#define _mm512_reduce_add_ps sum_by_halves

static inline __m256i byte_products(__m256i a, __m256i b) {
    const __m256i even_a = _mm256_srli_epi16(_mm256_slli_epi16(a, 8), 8), odd_a = _mm256_srli_epi16(a, 8);
    const __m256i even_b = _mm256_srai_epi16(_mm256_slli_epi16(b, 8), 8), odd_b = _mm256_srai_epi16(b, 8);
    return _mm256_add_epi32(_mm256_madd_epi16(even_a, even_b), _mm256_madd_epi16(odd_a, odd_b));
}

/* The instructions that the kernels spell in assembly, at either width, with their operands in Intel's order. */
#define ADD_PRODUCTS(products, sums, a, b)                                                                             \
    do {                                                                                                               \
        union {                                                                                                        \
            __typeof__(sums) whole;                                                                                    \
            __m256i part[sizeof(sums) / 32];                                                                           \
        } total = {sums}, left = {(__typeof__(sums))(a)}, right = {(__typeof__(sums))(b)};                             \
        for (size_t at = 0; at < sizeof(sums) / 32; at++)                                                              \
            total.part[at] = _mm256_add_epi32(total.part[at], products(left.part[at], right.part[at]));                \
        sums = total.whole;                                                                                            \
    } while (0)
#define vpdpbusd(sums, a, b) ADD_PRODUCTS(byte_products, sums, a, b)
#define vpdpwssd(sums, a, b) ADD_PRODUCTS(_mm256_madd_epi16, sums, a, b)
