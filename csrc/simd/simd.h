/* The vector layer that every kernel is written on. The compiler's flags choose the instruction set.
 *
 * An instruction set's header defines LANES (32-bit lanes in a vector), includes vectors.h, and supplies:
 *
 *   fused, larger, smaller, nearest    a * b + c; maximum; minimum; conversion to the nearest integer
 *   larger_ints                        maximum of integers
 *   sum_lanes, max_lanes               across a vector, in a fixed order; sum_int_lanes and max_int_lanes likewise
 *   low_halves                         the F16 in the low 16 bits of each lane, subnormals included
 *   load_f16, store_f16, load_bf16     LANES values in memory; load_i8, store_i8 and store_i16 likewise
 *   load_rows                          16 bytes from each of LANES rows, as four vectors with a row in each lane
 *   shuffle_bytes                      within each 16 bytes, by indices below 16
 *   add_where                          add an amount to the bytes that have a bit in common with a pattern
 *   dot, dot_steps, widen              four codes in each lane times four activations (see below)
 *   signed_codes, SIGNED_ZERO          signed bytes in the form that `dot` wants, and the zero of that form
 *   pair_sums, pair_dot, pair_total    two int16 in each lane times two broadcast int16, summed without loss
 *   BYTE_SHIFTS                        optional: true where shifting each byte is one instruction
 *   HALF_SUMS                          optional: true where small codes are summed in 16 bits; see avx2_dots.h
 *   TILE_*, PAIR_*, FLOAT_*            tile sizes that fit the registers
 *
 * `dot(sums, codes, x, step, bits)` adds codes times x[4 * step ...] to sums. Codes are unsigned and below
 * 2^bits, or for 8 bits come from `signed_codes`. Where `dot_steps(bits)` is 0 the sums are 32-bit. Otherwise they
 * start at zero, hold that many steps at most, and pass through `widen`.
 *
 * Instead of `dot` and `widen`, a set may define OWN_DOT_RUN and supply:
 *
 *   dot_run        steps [begin, end) of some vectors times some tokens, added to 32-bit sums that start the same
 *                  in every lane. TILE_VECTORS vectors come from a panel; a single one is as it was unpacked
 *   panel_codes    vector j of a group's codes as a panel holds them. Applied twice, it changes nothing */
#pragma once

#if defined(PM_PORTABLE)
#include "scalar.h"
#elif defined(__AVX512F__)
#include "avx512.h"
#elif defined(__AVX2__)
#include "avx2.h"
#elif defined(__aarch64__)
#include "neon.h"
#else
#error "no vector layer for these compiler flags"
#endif

#ifndef BYTE_SHIFTS
#define BYTE_SHIFTS false
#endif
#ifndef OWN_DOT_RUN
INLINE vu panel_codes(const vu codes[8], int j) { return codes[j]; }
#endif

/* Each kernel file is compiled once per instruction set, and names its one export after the set. */
#define PM_JOIN_(a, b) a##_##b
#define PM_JOIN(a, b) PM_JOIN_(a, b)
#define PER_ISA(name) PM_JOIN(name, PM_ISA)

/* The first `count` values, or all LANES where there are that many; other lanes are zero. */
INLINE vf load_some(const float *from, int count) {
    if (count >= LANES) return load(from);
    vf values = {0};
    memcpy(&values, from, (size_t)count * sizeof(float));
    return values;
}

INLINE void store_some(float *to, vf values, int count) {
    if (count >= LANES) store(to, values);
    else memcpy(to, &values, (size_t)count * sizeof(float));
}
