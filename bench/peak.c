/* The vector layer's byte multiply-add and nothing else, for kernels.py. */
#include "simd/simd.h"

enum { CHAINS = 12 }; /* independent sums: enough to hide the latency, and few enough for 16 registers */

#ifdef OWN_DOT_RUN

/* Returns the number of multiply-adds done, in whole tiles. */
double multiply_add(long rounds) {
    static volatile int32_t unknown;
    static vu panel[TILE_VECTORS][8];
    static int8_t activations[TILE_TOKENS][32];
    const vu *codes[TILE_VECTORS];
    const int8_t *x[TILE_TOKENS];
    vi sums[TILE_TOKENS][TILE_VECTORS] = {0};
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) codes[v] = panel[v];
    UNROLLED for (int t = 0; t < TILE_TOKENS; t++) x[t] = activations[t];
    for (long round = 0; round < rounds; round++) {
        __asm__ volatile("" : "+m"(panel), "+m"(activations));
        dot_run(sums, codes, x, TILE_VECTORS, TILE_TOKENS, 0, 8, 4);
    }
    UNROLLED for (int t = 0; t < TILE_TOKENS; t++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) unknown += sum_int_lanes(sums[t][v]);
    return (double)rounds * TILE_TOKENS * TILE_VECTORS * LANES * 32;
}

#else

/* Returns the number of multiply-adds done. */
double multiply_add(long rounds) {
    static volatile int32_t unknown = 0x01020304;
    const int32_t x = unknown;
    vi sums[CHAINS] = {0};
    vu codes = (vu)splat_int(unknown);
    for (long round = 0; round < rounds; round++)
        UNROLLED for (int chain = 0; chain < CHAINS; chain++) {
        /* Or the optimiser would multiply once for all chains. */
#ifdef __x86_64__
            __asm__ volatile("" : "+x"(codes));
#else
            __asm__ volatile("" : "+w"(codes));
#endif
            sums[chain] = dot(sums[chain], codes, (const int8_t *)&x, 0, 4);
        }
    UNROLLED for (int chain = 0; chain < CHAINS; chain++) unknown = sum_int_lanes(sums[chain]);
    return (double)rounds * CHAINS * LANES * 4;
}

#endif
