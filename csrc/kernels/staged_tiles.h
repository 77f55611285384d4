/* A tile for AVX2 without VNNI, with its instructions in a fixed order. Part of tiles.h, whose bits it gives.
 *
 * From a sum to its total is a chain of five slow instructions. Written one chain after another, as compilers leave
 * them, they fill the CPU's queue with instructions that must wait. Here they go stage by stage across the tile, each
 * in place, and the totals stay in memory, which leaves the registers to six tokens. */
#pragma once

#define EACH_TOKEN UNROLLED for (int t = 0; t < tokens; t++)
#define EACH_SUM EACH_TOKEN UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
/* One instruction that changes a sum, %0, and may read two more registers. */
#define IN_PLACE(instruction, first, second) __asm__ volatile(instruction : "+x"(sums[t][v]) : "x"(first), "x"(second))

/* Load a vector here and no earlier, since no register could keep it. */
INLINE vi load_now(const void *from) {
    vi value;
    __asm__ volatile("vmovdqu %1, %0" : "=x"(value) : "m"(*(const char (*)[sizeof value])from));
    return value;
}

/* Four activations times two vectors of codes: the start of a token's 16-bit sums, or a further step of them. */
INLINE void dot_step(vi sums[TILE_VECTORS], const vi codes[TILE_VECTORS], const int8_t *x, bool starts) {
    vi first, second;
#define PRODUCTS "vpbroadcastd %[x], %[b]; vpmaddubsw %[b], %[c], %[a]; vpmaddubsw %[b], %[d], %[b];"
#define FACTORS [x] "m"(*(const int8_t (*)[4])x), [c] "x"(codes[0]), [d] "x"(codes[1])
    if (starts) __asm__ volatile(PRODUCTS : [a] "=&x"(sums[0]), [b] "=&x"(sums[1]) : FACTORS);
    else
        __asm__ volatile(PRODUCTS "vpaddw %[a], %0, %0; vpaddw %[b], %1, %1"
                         : "+x"(sums[0]), "+x"(sums[1]), [a] "=&x"(first), [b] "=&x"(second)
                         : FACTORS);
}

/* As `multiply_group`, for one run whose sums fit in 16 bits. The totals are [tokens][PM_PANEL_ROWS]. */
INLINE void multiply_staged_group(const code_group *group, const pm_block *const *x, float *totals, const vu *shift,
                                  int tokens, code_bias bias) {
    static const vu ones = {0x10001, 0x10001, 0x10001, 0x10001, 0x10001, 0x10001, 0x10001, 0x10001};
    vi sums[TILE_TOKENS][TILE_VECTORS];
    if (bias == ZEROED) EACH_SUM sums[t][v] = centre(x[t], 0, 8, *shift);
    UNROLLED for (int step = 0; step < 8; step++) {
        const vi codes[] = {load_now(group[0].codes + step), load_now(group[1].codes + step)};
        EACH_TOKEN dot_step(sums[t], codes, x[t]->codes + 4 * step, step == 0 && bias != ZEROED);
    }
    const vi factors = load_now(&ones);
    EACH_SUM IN_PLACE("vpmaddwd %1, %0, %0", factors, factors);
    EACH_SUM __asm__ volatile("vcvtdq2ps %0, %0" : "+x"(sums[t][v]));
    const vi scales[] = {load_now(group[0].scale), load_now(group[1].scale)};
    EACH_SUM IN_PLACE("vmulps %1, %0, %0", scales[v], scales[v]);
    if (bias == OFFSET) {
        const vi offsets[] = {load_now(group[0].offset), load_now(group[1].offset)};
        EACH_TOKEN {
            const vf sum = splat(x[t]->sum);
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) IN_PLACE("vfmadd231ps %1, %2, %0", offsets[v], sum);
        }
    }
    EACH_TOKEN {
        const vf scale = splat(x[t]->scale);
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            __asm__ volatile("vfmadd213ps %1, %2, %0; vmovups %0, %1"
                             : "+x"(sums[t][v]), "+m"(*(float (*)[LANES])(totals + t * PM_PANEL_ROWS + v * LANES))
                             : "x"(scale));
    }
}

INLINE void multiply_staged_tile(tile_work *work, int tokens, code_bias bias) {
    float *totals = work->sums;
    const pm_block *rows[TILE_TOKENS];
    UNROLLED for (int t = 0; t < tokens; t++) rows[t] = (const pm_block *)work->inputs[t] + work->first_group;
    if (!work->first_group) EACH_SUM store(totals + t * PM_PANEL_ROWS + v * LANES, (vf){0});
    const code_panel *panel = work->panel;
    const int pace = work->ahead.pace, groups = work->groups;
    uintptr_t ahead = take_lines(&work->ahead, pace * groups);
    ROLLED for (int g = 0; g < groups; g++, ahead += (size_t)pace * CACHE_LINE) {
        const pm_block *x[TILE_TOKENS];
        UNROLLED for (int t = 0; t < tokens; t++) x[t] = rows[t] + g;
        prefetch(ahead);
        ROLLED for (int line = 1; __builtin_expect(line < pace, 0); line++) prefetch(ahead + (size_t)line * CACHE_LINE);
        multiply_staged_group(panel->groups[g], x, totals, &panel->zero_shift, tokens, bias);
    }
}
