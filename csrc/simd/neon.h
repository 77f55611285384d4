/* NEON on AArch64: plain ARMv8, with the dot-product instructions, or with i8mm too. The contract is in simd.h. */
#pragma once

#include <arm_neon.h>

#define LANES 4
#define BYTE_SHIFTS true
#include "vectors.h"

/* 2 row vectors x 4 tokens, each with an integer and a float sum, take 16 of the 32 registers. Activations stay in
 * registers too, so more tokens would spill. */
enum { TILE_VECTORS = 2, TILE_TOKENS = 4 };
/* 4 vectors x 3 queries, each with two sums, and 4 rows x 6 tokens: both fill 24 of the 32 registers. */
enum { PAIR_VECTORS = 4, PAIR_QUERIES = 3, FLOAT_ROWS = 4, FLOAT_TOKENS = 6 };

INLINE vf fused(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf larger(vf a, vf b) { return vmaxq_f32(a, b); }
INLINE vf smaller(vf a, vf b) { return vminq_f32(a, b); }
INLINE vi nearest(vf values) { return vcvtnq_s32_f32(values); }
INLINE vi larger_ints(vi a, vi b) { return vmaxq_s32(a, b); }
INLINE float sum_lanes(vf values) { return vaddvq_f32(values); }
INLINE float max_lanes(vf values) { return vmaxvq_f32(values); }
INLINE int32_t sum_int_lanes(vi values) { return vaddvq_s32(values); }
INLINE int32_t max_int_lanes(vi values) { return vmaxvq_s32(values); }

INLINE uint16x4_t load_u16(const void *from) { return (uint16x4_t)vld1_u8(from); }
INLINE vf low_halves(vu words) { return vcvt_f32_f16((float16x4_t)vmovn_u32(words)); }
INLINE vf load_f16(const void *from) { return vcvt_f32_f16((float16x4_t)load_u16(from)); }
INLINE vf load_bf16(const void *from) { return (vf)vshll_n_u16(load_u16(from), 16); }
INLINE vi load_i8(const void *from) { return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(load_word(from))))); }
INLINE void store_f16(void *to, vf values) { vst1_u8(to, (uint8x8_t)vcvt_f16_f32(values)); }
INLINE void store_i16(void *to, vi values) { vst1_u8(to, (uint8x8_t)vmovn_s32(values)); }

INLINE void store_i8(void *to, vi values) {
    const uint8x8_t bytes = vqtbl1_u8((vb)values, vcreate_u8(0x0c080400));
    memcpy(to, &bytes, LANES);
}

INLINE vu first_halves(vu a, vu b) { return (vu)vzip1q_u64((uint64x2_t)a, (uint64x2_t)b); }
INLINE vu second_halves(vu a, vu b) { return (vu)vzip2q_u64((uint64x2_t)a, (uint64x2_t)b); }

INLINE void load_rows(const uint8_t *first, size_t stride, vu words[4]) {
    const vu a = (vu)load(first), b = (vu)load(first + stride);
    const vu c = (vu)load(first + 2 * stride), d = (vu)load(first + 3 * stride);
    words[0] = first_halves(vzip1q_u32(a, b), vzip1q_u32(c, d));
    words[1] = second_halves(vzip1q_u32(a, b), vzip1q_u32(c, d));
    words[2] = first_halves(vzip2q_u32(a, b), vzip2q_u32(c, d));
    words[3] = second_halves(vzip2q_u32(a, b), vzip2q_u32(c, d));
}

INLINE vu shuffle_bytes(vu table, vu indices) { return (vu)vqtbl1q_u8((vb)table, (vb)indices); }

INLINE vu add_where(vu bytes, vu flags, uint32_t pattern, uint8_t amount) {
    return (vu)((vb)bytes + (vtstq_u8((vb)flags, (vb)vdupq_n_u32(pattern)) & amount));
}

/* The two products of a pair stay apart until the end: `low` has lanes 0 and 1, and `high` lanes 2 and 3. */
typedef struct {
    vi low, high;
} pair_sums;

INLINE vi pair_total(pair_sums sums) { return vpaddq_s32(sums.low, sums.high); }

INLINE pair_sums pair_dot(pair_sums sums, vi pairs, int32_t pair) {
    const int16x8_t a = (int16x8_t)pairs, b = (int16x8_t)vdupq_n_s32(pair);
    return (pair_sums){vmlal_s16(sums.low, vget_low_s16(a), vget_low_s16(b)), vmlal_high_s16(sums.high, a, b)};
}

enum { SIGNED_ZERO = 0 };
INLINE vu signed_codes(vu codes) { return codes; }

#include "neon_dots.h"
