/* Integer products of codes and activations, for each kind of NEON. Part of neon.h. */
#pragma once

#define OWN_DOT_RUN

#ifdef __ARM_FEATURE_DOTPROD

#define dot_steps(bits) 0

/* Sixteen activations are loaded once, and serve four steps. */
INLINE vi dot_by_lane(vi sums, vu codes, const int8_t *x, int step) {
    const int8x16_t weights = (int8x16_t)codes, inputs = vld1q_s8(x + step / 4 * 16);
    switch (step % 4) {
    case 0: return vdotq_laneq_s32(sums, weights, inputs, 0);
    case 1: return vdotq_laneq_s32(sums, weights, inputs, 1);
    case 2: return vdotq_laneq_s32(sums, weights, inputs, 2);
    default: return vdotq_laneq_s32(sums, weights, inputs, 3);
    }
}

INLINE void dot_lanes(vi sums[][TILE_VECTORS], const vu *const *codes, const int8_t *const *x, int vectors, int tokens,
                      int begin, int end, int bits) {
    (void)bits;
    UNROLLED for (int step = begin; step < end; step++)
        UNROLLED for (int v = 0; v < vectors; v++)
            UNROLLED for (int t = 0; t < tokens; t++) sums[t][v] = dot_by_lane(sums[t][v], codes[v][step], x[t], step);
}

#else

/* A step adds at most 127 * (2^bits - 1) to a 16-bit sum, and two of those are added before they are widened. */
#define dot_steps(bits) ((bits) <= 4 ? 8 : (bits) == 8 ? 1 : 128 >> (bits))

INLINE void dot_lanes(vi sums[][TILE_VECTORS], const vu *const *codes, const int8_t *const *x, int vectors, int tokens,
                      int begin, int end, int bits) {
    const int stretch = at_most(dot_steps(bits), end - begin);
    UNROLLED for (int first = begin; first < end; first += stretch)
        UNROLLED for (int t = 0; t < tokens; t++) {
            int16x8_t low[TILE_VECTORS], high[TILE_VECTORS]; /* rows 0 and 1; rows 2 and 3 */
            UNROLLED for (int i = 0; i < stretch; i++)
                UNROLLED for (int v = 0; v < vectors; v++) {
                    const int step = first + i;
                    const int8x16_t a = (int8x16_t)codes[v][step],
                                    b = (int8x16_t)vdupq_n_s32(load_word(x[t] + 4 * step));
                    low[v] = step == first ? vmull_s8(vget_low_s8(a), vget_low_s8(b))
                                           : vmlal_s8(low[v], vget_low_s8(a), vget_low_s8(b));
                    high[v] = step == first ? vmull_high_s8(a, b) : vmlal_high_s8(high[v], a, b);
                }
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[t][v] = vpadalq_s16(sums[t][v], vpaddq_s16(low[v], high[v]));
        }
}

#endif

#ifdef __ARM_FEATURE_MATMUL_INT8

/* For two steps, one vector has eight codes of rows 0 and 2, and the next those of rows 1 and 3. */
INLINE vu panel_codes(const vu codes[8], int j) {
    return j % 2 ? vtrn2q_u32(codes[j - 1], codes[j]) : vtrn1q_u32(codes[j], codes[j + 1]);
}

/* One instruction multiplies eight activations of two tokens by eight codes of two rows. An odd token goes twice. */
INLINE void dot_pairs(vi sums[][TILE_VECTORS], const vu *const *codes, const int8_t *const *x, int tokens, int begin,
                      int end) {
    vi corners[TILE_TOKENS / 2][TILE_VECTORS][2]; /* [token pair][vector][row parity] */
    UNROLLED for (int t = 0; t < tokens; t += 2)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) /* a sum starts the same in every row */
            corners[t / 2][v][0] = corners[t / 2][v][1] =
                (vi)first_halves((vu)sums[t][v], (vu)sums[at_most(t + 1, tokens - 1)][v]);
    UNROLLED for (int step = begin; step < end; step += 2)
        UNROLLED for (int t = 0; t < tokens; t += 2) {
            const vu a = (vu)load(x[t] + step / 4 * 16), b = (vu)load(x[at_most(t + 1, tokens - 1)] + step / 4 * 16);
            const int8x16_t inputs = (int8x16_t)(step % 4 ? second_halves(a, b) : first_halves(a, b));
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                UNROLLED for (int odd = 0; odd < 2; odd++)
                    corners[t / 2][v][odd] =
                        vmmlaq_s32(corners[t / 2][v][odd], inputs, (int8x16_t)codes[v][step + odd]);
        }
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            const vi *found = corners[t / 2][v];
            sums[t][v] = t % 2 ? vzip2q_s32(found[0], found[1]) : vzip1q_s32(found[0], found[1]);
        }
}

INLINE void dot_run(vi sums[][TILE_VECTORS], const vu *const *codes, const int8_t *const *x, int vectors, int tokens,
                    int begin, int end, int bits) {
    if (vectors == TILE_VECTORS) dot_pairs(sums, codes, x, tokens, begin, end);
    else dot_lanes(sums, codes, x, vectors, tokens, begin, end, bits);
}

#else

INLINE vu panel_codes(const vu codes[8], int j) { return codes[j]; }
#define dot_run dot_lanes

#endif
