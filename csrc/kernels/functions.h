/* Elementary functions on vectors. They are our own, so that results do not depend on the C library. */
#pragma once

#include "kernels/rows.h"
#include "simd/simd.h"

/* 2^whole * 2^fraction for |fraction| <= 1/2. The series stops at `degree`: 6 is good to 2e-7, 4 to 6e-5. */
INLINE vf scaled_power(vi whole, vf fraction, int degree) {
    static const float terms[] = {1.0f,           0.693147181f,   0.240226507f,   0.0555041087f,
                                  0.00961812911f, 0.00133335581f, 0.000154035304f};
    vf power = splat(terms[degree]);
    UNROLLED for (int i = degree - 1; i >= 0; i--) power = fused(power, fraction, splat(terms[i]));
    return power * (vf)(((vu)whole + 127) << 23);
}

/* 2^x for x <= 0; exactly 1 at 0, and 0 below -127. */
INLINE vf decay_exp2(vf x, int degree) {
    x = larger(splat(-127.0f), x);
    const vi whole = nearest(x);
    return scaled_power(whole, x - to_floats(whole), degree);
}

INLINE vf exponential(vf x) {
    x = smaller(splat(88.0f), larger(splat(-88.0f), x));
    const vi whole = nearest(x * LOG2_E);
    /* ln 2 in two parts, so that the remainder keeps its precision. */
    const vf rest = fused(to_floats(whole), splat(2.12194440e-4f), fused(to_floats(whole), splat(-0.693359375f), x));
    return scaled_power(whole, rest * LOG2_E, 6);
}

INLINE vf sigmoid(vf x) { return 1.0f / (1.0f + exponential(-x)); }
INLINE vf silu(vf x) { return x / (1.0f + exponential(-x)); }
INLINE vf hyperbolic_tangent(vf x) { return 1.0f - 2.0f / (1.0f + exponential(x + x)); }
INLINE vf gelu(vf x) { return x / (1.0f + exponential(x * fused(x * x, splat(-0.0713548163f), splat(-1.59576912f)))); }

/* x times the normal distribution's share below x. Its tail is Abramowitz and Stegun's 26.2.17, good to 1e-7. */
INLINE vf exact_gelu(vf x) {
    static const float terms[] = {0.319381530f, -0.356563782f, 1.781477937f, -1.821255978f, 1.330274429f};
    const vf size = (vf)magnitude_bits(x), t = 1.0f / fused(size, splat(0.2316419f), splat(1));
    vf series = splat(terms[4]);
    UNROLLED for (int i = 3; i >= 0; i--) series = fused(series, t, splat(terms[i]));
    const vf density = decay_exp2(x * x * (-LOG2_E / 2), 6) * 0.398942280f;
    return fused(-size, series * t * density, larger((vf){0}, x));
}

/* ln(1 + e^x) = max(x, 0) + 2 atanh(z), with z = t / (2 + t) <= 1/3 and t = e^-|x|. */
INLINE vf softplus(vf x) {
    const vf t = exponential(-(vf)magnitude_bits(x)), z = t / (2.0f + t);
    vf series = splat(1.0f / 13);
    UNROLLED for (int odd = 11; odd >= 1; odd -= 2) series = fused(series, z * z, splat(1.0f / (float)odd));
    return fused(z + z, series, larger((vf){0}, x));
}
