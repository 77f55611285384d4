/* Integer products with VNNI, at either width. Part of avx2.h and avx512.h, which say how it is spelt. */
#pragma once

enum { SIGNED_ZERO = 128 };
INLINE vu signed_codes(vu codes) { return codes ^ 0x80808080u; }
#define dot_steps(bits) 0

/* Assembly, because gcc 12 copies the accumulator around these two intrinsics. */
INLINE vi dot(vi sums, vu codes, const int8_t *x, int step, int bits) {
    (void)bits;
    __asm__(VNNI("vpdpbusd %2, %1, %0")
            : "+" VECTOR_REGISTER(sums)
            : VECTOR_REGISTER(codes), VECTOR_REGISTER(splat_int(load_word(x + 4 * step))));
    return sums;
}

INLINE pair_sums pair_dot(pair_sums sums, vi pairs, int32_t pair) {
    __asm__(VNNI("vpdpwssd %2, %1, %0")
            : "+" VECTOR_REGISTER(sums)
            : VECTOR_REGISTER(pairs), VECTOR_REGISTER(splat_int(pair)));
    return sums;
}
