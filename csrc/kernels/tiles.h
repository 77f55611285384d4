/* Multiplying unpacked codes, with a weight row in each vector lane, by int8 activations.
 *
 * A weight is `scale * (code - zero) + offset`. One token and a tile of several round alike, run by run:
 *
 *     total = fused(fused(offset, sum of x, dot(code - zero, x) * scale), scale of x, total) */
#pragma once

#include "kernels/fetching.h"

typedef enum { PLAIN, ZEROED, OFFSET } code_bias;

/* What a format's codes are like. Always a compile-time constant. */
typedef struct {
    int block, block_bytes;
    int bits;     /* codes are below 2^bits; 8 means signed bytes */
    int zero;     /* 0 or a power of two */
    bool offsets; /* never together with a zero */
    int runs;     /* scales in a group: 1 or 2 */
    bool ends_odd; /* bytes that make no whole word come last, and not first */
    bool dense;    /* a packed copy has the codes as in dense_codes.h, from byte `codes_at` on */
    int codes_at;
} code_layout;

typedef struct {
    vu codes[8]; /* codes[j] holds weights 4j to 4j + 3 of each row */
    vf scale[2], offset[2];
} code_group;

enum {
    TILE_ROWS = TILE_VECTORS * LANES,
    PANEL_GROUPS = 16, /* 512 columns: at most 24 KB unpacked */
};

typedef struct {
    code_group groups[PANEL_GROUPS][TILE_VECTORS];
    vu zero_shift;
} code_panel;

INLINE int zero_of(code_layout layout) { return layout.bits == 8 ? SIGNED_ZERO : layout.zero; }
INLINE code_bias bias_of(code_layout layout) { return layout.offsets ? OFFSET : zero_of(layout) ? ZEROED : PLAIN; }
INLINE vu zero_shift(code_layout layout) {
    return (vu)splat_int(__builtin_ctz((unsigned)at_least(zero_of(layout), 1)));
}

#ifdef HALF_SUMS
INLINE vi minus_sums(const pm_block *x, int runs, int run) {
    if (runs == 1) return splat_int(x->minus_sum);
    return run == 0 ? splat_int(x->minus_first) : subtract_halves(splat_int(x->minus_sum), splat_int(x->minus_first));
}
INLINE vi minus_run_sum(const pm_block *x, int runs, int run) { return widen(minus_sums(x, runs, run), 4); }
/* Whether each stretch of steps starts from its share of the zero. A stretch is then a half or the whole of a group. */
INLINE bool is_centred(int bits, code_bias bias) { return bias == ZEROED && centred_steps(bits) >= 4; }
INLINE int stretch_of(int bits, code_bias bias) {
    return is_centred(bits, bias) ? centred_steps(bits) : dot_steps(bits);
}
INLINE vi centre(const pm_block *x, int first, int stretch, vu shift) {
    return shift_halves(minus_sums(x, 8 / stretch, first / stretch), shift);
}
#else
INLINE vi minus_run_sum(const pm_block *x, int runs, int run) {
    if (runs == 1) return splat_int(x->minus_sum);
    return run == 0 ? splat_int(x->minus_first) : splat_int(x->minus_sum) - splat_int(x->minus_first);
}
#define widen_by(sums, factors) ((void)(factors), (sums))
#define is_centred(bits, bias) false
#define stretch_of(bits, bias) dot_steps(bits)
#define centre(x, first, stretch, shift) ((vi){0})
#endif

INLINE vf add_run(vf total, vi sums, const code_group *group, const pm_block *x, code_bias bias, int runs, int run) {
    vf term = to_floats(sums) * group->scale[run];
    if (bias == OFFSET) {
        const vf minus_first = runs == 1 ? (vf){0} : to_floats(minus_run_sum(x, runs, 0));
        term = fused(group->offset[run], runs == 1 ? splat(x->sum) : run ? x->sum + minus_first : -minus_first, term);
    }
    return fused(term, splat(x->scale), total);
}

/* Add one group of `vectors` x `tokens` to the totals. Every loop here unrolls, so that the sums are registers.
 * Any `factors` multiply each run's integer sums: see `set_scale`. */
INLINE void multiply_group(const code_group *group, bool has_factors, const vu *factors, const pm_block *const *x,
                           vf totals[][TILE_VECTORS], vu shift, int vectors, int tokens, int bits, code_bias bias,
                           int runs) {
    const int steps = 8 / runs;
    const bool centred = is_centred(bits, bias);
    UNROLLED for (int run = 0; run < runs; run++) {
        vi sums[TILE_TOKENS][TILE_VECTORS];
        UNROLLED for (int t = 0; t < tokens; t++) {
            vi seed = bias == ZEROED && !centred ? (vi)((vu)minus_run_sum(x[t], runs, run) << shift) : (vi){0};
            UNROLLED for (int v = 0; v < vectors; v++) sums[t][v] = seed;
        }
#ifdef OWN_DOT_RUN
        const vu *codes[TILE_VECTORS];
        const int8_t *inputs[TILE_TOKENS];
        UNROLLED for (int v = 0; v < vectors; v++) codes[v] = group[v].codes;
        UNROLLED for (int t = 0; t < tokens; t++) inputs[t] = x[t]->codes;
        (void)has_factors, (void)factors;
        dot_run(sums, codes, inputs, vectors, tokens, run * steps, (run + 1) * steps, bits);
#else
        const int stretch = dot_steps(bits) ? at_most(stretch_of(bits, bias), steps) : steps;
        UNROLLED for (int first = run * steps; first < (run + 1) * steps; first += stretch) {
            vi partial[TILE_TOKENS][TILE_VECTORS];
            UNROLLED for (int t = 0; t < tokens; t++) {
                const vi start = centred ? centre(x[t], first, stretch, shift) : (vi){0};
                UNROLLED for (int v = 0; v < vectors; v++) partial[t][v] = dot_steps(bits) ? start : sums[t][v];
            }
            UNROLLED for (int step = first; step < first + stretch; step++)
                UNROLLED for (int t = 0; t < tokens; t++)
                    UNROLLED for (int v = 0; v < vectors; v++)
                        partial[t][v] = dot(partial[t][v], group[v].codes[step], x[t]->codes, step, bits);
            UNROLLED for (int t = 0; t < tokens; t++)
                UNROLLED for (int v = 0; v < vectors; v++)
                    sums[t][v] = has_factors       ? sums[t][v] + widen_by(partial[t][v], factors[run])
                                 : dot_steps(bits) ? sums[t][v] + widen(partial[t][v], bits)
                                                   : partial[t][v];
        }
#endif
        UNROLLED for (int t = 0; t < tokens; t++)
            UNROLLED for (int v = 0; v < vectors; v++)
                totals[t][v] = add_run(totals[t][v], sums[t][v], group + v, x[t], bias, runs, run);
    }
}

/* A panel's groups times a few tokens. */
typedef struct {
    const code_panel *panel;
    int groups, first_group; /* the panel's extent, and its place in the row */
    const void *const *inputs;
    float *sums;
    fetcher ahead;
} tile_work;

#ifdef HALF_SUMS
#include "kernels/staged_tiles.h"
/* Wider codes, and groups of two runs, need more registers for each token. */
INLINE bool is_staged(int bits, code_bias bias, int runs) { return bits <= 4 + (bias == ZEROED) && runs == 1; }
INLINE int tile_tokens(int bits, code_bias bias, int runs) { return is_staged(bits, bias, runs) ? TILE_TOKENS : 4; }
#else
#define is_staged(bits, bias, runs) false
#define tile_tokens(bits, bias, runs) TILE_TOKENS
#define multiply_staged_tile(work, tokens, bias) (void)0
#endif

INLINE void multiply_tile(tile_work *work, int tokens, int bits, code_bias bias, int runs) {
    if (is_staged(bits, bias, runs)) {
        multiply_staged_tile(work, tokens, bias);
        return;
    }
    vf totals[TILE_TOKENS][TILE_VECTORS];
    const pm_block *rows[TILE_TOKENS];
    UNROLLED for (int t = 0; t < tokens; t++) {
        rows[t] = (const pm_block *)work->inputs[t] + work->first_group;
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            totals[t][v] = work->first_group ? load(work->sums + t * PM_PANEL_ROWS + v * LANES) : (vf){0};
    }
    const code_panel *panel = work->panel;
    ROLLED for (int g = 0, groups = work->groups; g < groups; g++) {
        const pm_block *x[TILE_TOKENS];
        UNROLLED for (int t = 0; t < tokens; t++) x[t] = rows[t] + g;
        fetch_some(&work->ahead);
        multiply_group(panel->groups[g], false, NULL, x, totals, panel->zero_shift, TILE_VECTORS, tokens, bits, bias, runs);
    }
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) store(work->sums + t * PM_PANEL_ROWS + v * LANES, totals[t][v]);
}

typedef void tile_function(tile_work *work, int tokens);

INLINE void multiply_any_tile(tile_work *work, int tokens, int bits, code_bias bias, int runs) {
#define TILE_OF(count)                                                                                                 \
    if (count <= tile_tokens(bits, bias, runs) && tokens == count) multiply_tile(work, count, bits, bias, runs);
    TILE_OF(1) else TILE_OF(2) else TILE_OF(3) else TILE_OF(4) else TILE_OF(5) else TILE_OF(6)
#undef TILE_OF
}

/* Formats with like codes share a tile, and the compiler drops the tiles that none uses. */
#define TILES_BY_BITS(each, bias, runs)                                                                                \
    each(4, bias, runs) each(5, bias, runs) each(6, bias, runs) each(7, bias, runs) each(8, bias, runs)
#define ALL_TILES(each)                                                                                                \
    TILES_BY_BITS(each, PLAIN, 1) TILES_BY_BITS(each, ZEROED, 1) TILES_BY_BITS(each, OFFSET, 1)                        \
    TILES_BY_BITS(each, PLAIN, 2) TILES_BY_BITS(each, ZEROED, 2) TILES_BY_BITS(each, OFFSET, 2)

#define DEFINE_TILE(bits, bias, runs)                                                                                  \
    static __attribute__((unused)) void tile_##bits##_##bias##_##runs(tile_work *work, int tokens) {                   \
        multiply_any_tile(work, tokens, bits, bias, runs);                                                             \
    }
ALL_TILES(DEFINE_TILE)

INLINE tile_function *tile_for(code_layout layout) {
    const int width = dot_steps(layout.bits) ? at_least(layout.bits, 4) : 4;
#define MATCH_TILE(bits, bias, count)                                                                                  \
    if (width == bits && bias_of(layout) == bias && layout.runs == count) return tile_##bits##_##bias##_##count;
    ALL_TILES(MATCH_TILE)
    return NULL;
}
