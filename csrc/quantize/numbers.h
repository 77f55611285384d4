/* Halves and rounding, without help from the CPU. Stored numbers are little-endian. */
#ifndef PYMOE_QUANTIZE_NUMBERS_H
#define PYMOE_QUANTIZE_NUMBERS_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#define LARGEST_HALF 65504.0f

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float lesser(float a, float b) { return a < b ? a : b; }
static inline float greater(float a, float b) { return a > b ? a : b; }

/* Ties to even, for magnitudes below 2^22: next to 1.5 * 2^23 a float has no bits left for a fraction. */
static inline float nearest(float value) { return (value + 0x1.8p23f) - 0x1.8p23f; }

/* A step this small is zero as a half, and its reciprocal could overflow. */
static inline float reciprocal(float step) { return fabsf(step) > 1e-30f ? 1.0f / step : 0.0f; }

static inline uint16_t to_half(float value) {
    uint32_t magnitude = bits_of(value) & 0x7FFFFFFF, sign = bits_of(value) >> 16 & 0x8000;
    /* Move the exponent's bias from 127 to 15, and round away 13 bits, ties to even. */
    uint32_t half = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    /* Subnormal halves count units of 2^-24, which is the last place of 0.5f. */
    if (magnitude < bits_of(0x1p-14f)) half = bits_of(fabsf(value) + 0.5f) - bits_of(0.5f);
    if (magnitude >= bits_of(0x1p16f)) half = magnitude > bits_of(INFINITY) ? 0x7E00 : 0x7C00;
    return (uint16_t)(sign | half);
}

/* For finite halves. */
static inline float from_half(uint16_t half) {
    int exponent = half >> 10 & 31, fraction = half & 1023;
    float magnitude = (float)(exponent ? (int64_t)(fraction + 1024) << (exponent - 1) : fraction) * 0x1p-24f;
    return half & 0x8000 ? -magnitude : magnitude;
}

static inline uint16_t to_bfloat(float value) {
    uint32_t bits = bits_of(value);
    if ((bits & 0x7FFFFFFF) > bits_of(INFINITY)) return (uint16_t)(bits >> 16 | 0x40); /* stays a NaN */
    return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

static inline void store_16(uint8_t *out, uint16_t bits) {
    out[0] = (uint8_t)bits;
    out[1] = (uint8_t)(bits >> 8);
}

#endif
