/* The two things that threads need of the CPU itself: a pause while spinning, and the denormal mode. */
#pragma once

#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>

static inline void cpu_relax(void) { _mm_pause(); }
static inline uint64_t float_mode(void) { return _mm_getcsr(); }
static inline void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
enum { KERNEL_FLOAT_MODE = 0x9fc0 }; /* round to nearest, no traps, denormals are zero */

#elif defined(__aarch64__)

static inline void cpu_relax(void) { __asm__ volatile("isb"); }
static inline void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static inline uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
enum { KERNEL_FLOAT_MODE = 1 << 24 };

#else

static inline void cpu_relax(void) {}
static inline uint64_t float_mode(void) { return 0; }
static inline void set_float_mode(uint64_t mode) { (void)mode; }
enum { KERNEL_FLOAT_MODE = 0 };

#endif
