/* Plain C for any CPU, in whatever the compiler makes of four-lane vectors. The contract is in simd.h. */
#pragma once

#include <math.h>

#define LANES 4
#include "vectors.h"

enum { TILE_VECTORS = 2, TILE_TOKENS = 2, PAIR_VECTORS = 4, PAIR_QUERIES = 2, FLOAT_ROWS = 4, FLOAT_TOKENS = 2 };

typedef int16_t shorts __attribute__((vector_size(16)));
typedef uint16_t unsigned_shorts __attribute__((vector_size(16)));

INLINE vf fused(vf a, vf b, vf c) { return a * b + c; }
INLINE vf larger(vf a, vf b) { return choose(a > b, a, b); }
INLINE vf smaller(vf a, vf b) { return choose(a < b, a, b); }
INLINE vi larger_ints(vi a, vi b) { return (vi)choose(a > b, (vf)a, (vf)b); }

/* Adding 1.5 * 2^23 leaves the rounded integer in the low bits; kernels round nothing beyond 2^22. */
INLINE vi nearest(vf values) { return (vi)((vu)(values + 12582912.0f) - 0x4b400000u); }

INLINE float sum_lanes(vf v) { return (v[0] + v[2]) + (v[1] + v[3]); }
INLINE float max_lanes(vf v) { return fmaxf(fmaxf(v[0], v[2]), fmaxf(v[1], v[3])); }
INLINE int32_t max_int_lanes(vi v) { return at_least(at_least(v[0], v[2]), at_least(v[1], v[3])); }
INLINE int32_t sum_int_lanes(vi v) { return (int32_t)(((vu)v)[0] + ((vu)v)[1] + ((vu)v)[2] + ((vu)v)[3]); }

INLINE vf low_halves(vu words) {
    vi size = (vi)(words & 0x7fff);
    vi normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & (112 << 23));
    vf value = choose(size < 0x400, to_floats(size) * 0x1p-24f, (vf)normal);
    return (vf)((vu)value | (words & 0x8000) << 16);
}

INLINE vu load_u16(const void *from) {
    uint16_t values[LANES];
    memcpy(values, from, sizeof values);
    return (vu){values[0], values[1], values[2], values[3]};
}

INLINE vf load_f16(const void *from) { return low_halves(load_u16(from)); }
INLINE vf load_bf16(const void *from) { return (vf)(load_u16(from) << 16); }

INLINE vi load_i8(const void *from) {
    const int8_t *values = from;
    return (vi){values[0], values[1], values[2], values[3]};
}

INLINE void store_i8(void *to, vi values) {
    for (int lane = 0; lane < LANES; lane++) ((int8_t *)to)[lane] = (int8_t)values[lane];
}

INLINE void store_i16(void *to, vi values) {
    int16_t narrow[LANES] = {(int16_t)values[0], (int16_t)values[1], (int16_t)values[2], (int16_t)values[3]};
    memcpy(to, narrow, sizeof narrow);
}

INLINE void store_f16(void *to, vf values) {
    vi size = magnitude_bits(values);
    vi normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13; /* to nearest, ties to even */
    vf bits = choose(size < 113 << 23, (vf)nearest((vf)size * 0x1p24f), (vf)normal);
    bits = choose(size >= 143 << 23, (vf)(0x7c00 | ((size > 0x7f800000) & 0x200)), bits);
    store_i16(to, (vi)bits | ((vi)values >> 16 & 0x8000));
}

INLINE void load_rows(const uint8_t *first, size_t stride, vu words[4]) {
    vu a = (vu)load(first), b = (vu)load(first + stride), c = (vu)load(first + 2 * stride),
       d = (vu)load(first + 3 * stride);
    UNROLLED for (int word = 0; word < 4; word++) words[word] = (vu){a[word], b[word], c[word], d[word]};
}

static __attribute__((noinline, unused)) vu shuffle_bytes(vu table, vu indices) {
    /* Gathered in integers: setting a vector's bytes one by one goes through memory, and stalls each time. */
    typedef uint64_t halves __attribute__((vector_size(16)));
    uint8_t entries[16], places[16];
    store_ints(entries, (vi)table);
    store_ints(places, (vi)(indices & 0x0f0f0f0f));
    uint64_t picked[2] = {0};
    UNROLLED for (int byte = 0; byte < 16; byte++) picked[byte / 8] |= (uint64_t)entries[places[byte]] << byte % 8 * 8;
    return (vu)(halves){picked[0], picked[1]};
}

INLINE vu add_where(vu bytes, vu flags, uint32_t pattern, uint8_t amount) {
    return (vu)((vb)bytes + (~(vb)((vb)(flags & pattern) == 0) & amount));
}

enum { SIGNED_ZERO = 0 };
INLINE vu signed_codes(vu codes) { return codes; }
#define dot_steps(bits) ((bits) <= 4 ? 8 : (bits) == 8 ? 1 : 128 >> (bits))

INLINE vi widen(vi sums, int bits) {
    (void)bits;
    return (sums >> 16) + ((vi)((vu)sums << 16) >> 16);
}

INLINE shorts even_bytes(vu bytes) { return (shorts)((unsigned_shorts)bytes << 8) >> 8; }

INLINE vi dot(vi sums, vu codes, const int8_t *x, int step, int bits) {
    (void)bits;
    vu inputs = (vu)splat_int(load_word(x + 4 * step));
    return (vi)((shorts)sums + even_bytes(codes) * even_bytes(inputs) + ((shorts)codes >> 8) * ((shorts)inputs >> 8));
}

/* Unsigned, because positions that are not in use hold anything and their sums may wrap. */
typedef vu pair_sums;
INLINE vi pair_total(pair_sums sums) { return (vi)sums; }

INLINE pair_sums pair_dot(pair_sums sums, vi pairs, int32_t pair) {
    return sums + (vu)(((vi)((vu)pairs << 16) >> 16) * (int16_t)pair) + (vu)((pairs >> 16) * (pair >> 16));
}
