/* Vector types of LANES 32-bit lanes, and what needs no intrinsics. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
/* Instrumented kernels would take minutes to specialise. */
#define INLINE static inline
#define UNROLLED
#elif defined(__clang__)
#define INLINE static inline __attribute__((always_inline, unused))
/* Given a count, clang unrolls before inlining has made the bounds constant, and the sums end up in memory. */
#define UNROLLED _Pragma("clang loop unroll(full)")
#ifdef PM_PORTABLE /* without intrinsics some loops are too long for that, which costs only speed */
#pragma clang diagnostic ignored "-Wpass-failed"
#endif
#else
#define INLINE static inline __attribute__((always_inline, unused))
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define ROLLED _Pragma("GCC unroll 1")

typedef float vf __attribute__((vector_size(LANES * 4)));
typedef int32_t vi __attribute__((vector_size(LANES * 4)));
typedef uint32_t vu __attribute__((vector_size(LANES * 4)));
typedef uint8_t vb __attribute__((vector_size(LANES * 4)));

enum { CACHE_LINE = 64 };

INLINE vf splat(float value) { return value - (vf){0}; }
INLINE vi splat_int(int32_t value) { return value + (vi){0}; }
INLINE vf to_floats(vi values) { return __builtin_convertvector(values, vf); }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
INLINE vi magnitude_bits(vf values) { return (vi)values & 0x7fffffff; }
INLINE int at_most(int a, int b) { return a < b ? a : b; }
INLINE int at_least(int a, int b) { return a > b ? a : b; }

INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 3); }

/* Memory is never assumed to be aligned. */
INLINE vf load(const void *from) {
    vf values;
    memcpy(&values, from, sizeof values);
    return values;
}

INLINE vi load_ints(const void *from) { return (vi)load(from); }
INLINE void store(void *to, vf values) { memcpy(to, &values, sizeof values); }
INLINE void store_ints(void *to, vi values) { store(to, (vf)values); }

INLINE int32_t load_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return word;
}

INLINE vi lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load_ints(numbers);
}

/* 16 bytes repeated across a vector, as `shuffle_bytes` wants its table. */
INLINE vu repeat_table(const void *table) {
    vu repeated;
    UNROLLED for (int lane = 0; lane < LANES; lane++)
        repeated[lane] = (uint32_t)load_word((const char *)table + lane % 4 * 4);
    return repeated;
}
