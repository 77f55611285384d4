/* The vector layer's byte multiply-add and nothing else, for kernels.py. */
#include "simd/simd.h"

enum { CHAINS = 12 }; /* independent sums: enough to hide the latency, and few enough for 16 registers */

/* Returns the number of multiply-adds done. */
double multiply_add(long rounds) {
    static volatile int32_t unknown = 0x01020304;
    const int32_t x = unknown;
    vi sums[CHAINS] = {0};
    vu codes = (vu)splat_int(unknown);
    for (long round = 0; round < rounds; round++) UNROLLED for (int chain = 0; chain < CHAINS; chain++) {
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
