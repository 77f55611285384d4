/* Kernels on rows of floats. */
#include "kernels/rows.h"

#include <math.h>

#include "kernels/functions.h"

enum { GROUP_VECTORS = PM_GROUP / LANES };

/* The largest magnitude is found on the bits, where NaN is largest: it then spoils the scale, and is not lost. */
INLINE void quantize_group(const vf x[GROUP_VECTORS], pm_block *block) {
    vi bits = magnitude_bits(x[0]);
    UNROLLED for (int v = 1; v < GROUP_VECTORS; v++) bits = larger_ints(bits, magnitude_bits(x[v]));
    const vf largest = (vf)splat_int(at_least(max_int_lanes(bits), 20 << 23)); /* 2^-107: the inverse is finite */
    const float inverse = 127.0f / largest[0];
    vu halves = {0}; /* both halves' sums at once, the second 16 bits up */
    UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) {
        const vi codes = nearest(x[v] * inverse);
        store_i8(block->codes + v * LANES, codes);
        halves += (vu)codes << (v < GROUP_VECTORS / 2 ? 0 : 16);
    }
    const uint32_t both = (uint32_t)sum_int_lanes((vi)halves);
    const int first = (int16_t)both, sum = first + (int16_t)((both - (uint32_t)first) >> 16);
    block->scale = largest[0] * (1.0f / 127);
    block->sum = (float)sum;
#ifdef HALF_SUMS
    sum_halves(block->codes, &block->minus_first, &block->minus_sum);
#else
    block->minus_sum = -sum;
    block->minus_first = -first;
#endif
}

static void quantize(const float *x, pm_block *blocks, int count) {
    for (int at = 0; at < count; at += PM_GROUP) {
        vf group[GROUP_VECTORS];
        UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) group[v] = load(x + at + v * LANES);
        quantize_group(group, blocks++);
    }
}

/* Run a statement for each vector of a row, with `some` a constant in all but a ragged last one. */
#define ALONG(count, ...)                                                                                              \
    do {                                                                                                               \
        int at = 0;                                                                                                    \
        for (const int some = LANES; at + LANES <= (count); at += LANES) {                                             \
            __VA_ARGS__;                                                                                               \
        }                                                                                                              \
        const int some = (count) - at;                                                                                 \
        if (some) {                                                                                                    \
            __VA_ARGS__;                                                                                               \
        }                                                                                                              \
    } while (0)
#define GET(row) load_some((row) + at, some)
#define PUT(row, values) store_some((row) + at, values, some)

static void add(const float *a, const float *b, float *out, int count) { ALONG(count, PUT(out, GET(a) + GET(b))); }
static void multiply(const float *a, const float *b, float *out, int count) { ALONG(count, PUT(out, GET(a) * GET(b))); }
static void scale(const float *x, float factor, float *out, int count) { ALONG(count, PUT(out, GET(x) * factor)); }

static float sum(const float *x, int count) {
    vf total = {0};
    ALONG(count, total += GET(x));
    return sum_lanes(total);
}

static void centre(const float *x, float *out, int count) {
    const float mean = sum(x, count) / (float)count;
    ALONG(count, PUT(out, GET(x) - mean));
}

static void clamp(const float *x, float low, float high, float *out, int count) {
    ALONG(count, PUT(out, larger(splat(low), smaller(splat(high), GET(x)))));
}

static void normalize(const float *x, const float *weight, float *out, int count, float divisor, float epsilon) {
    vf squares = {0}, other = {0}; /* two sums in turn, to halve the chain of waits */
    ALONG(count, const vf next = fused(GET(x), GET(x), other); other = squares; squares = next);
    const float factor = 1.0f / sqrtf(sum_lanes(squares + other) / divisor + epsilon);
    if (weight) ALONG(count, PUT(out, GET(x) * factor * GET(weight)));
    else scale(x, factor, out, count);
}

static void apply(pm_function function, const float *x, float *out, int count) {
    switch (function) {
    case PM_SILU: ALONG(count, PUT(out, silu(GET(x)))); break;
    case PM_GELU: ALONG(count, PUT(out, gelu(GET(x)))); break;
    case PM_EXACT_GELU: ALONG(count, PUT(out, exact_gelu(GET(x)))); break;
    case PM_SIGMOID: ALONG(count, PUT(out, sigmoid(GET(x)))); break;
    case PM_SOFTPLUS: ALONG(count, PUT(out, softplus(GET(x)))); break;
    case PM_EXP: ALONG(count, PUT(out, exponential(GET(x)))); break;
    case PM_ROOT:
        for (int i = 0; i < count; i++) out[i] = copysignf(sqrtf(fabsf(x[i])), x[i]);
    }
}

static void rotate(const float *x, const float *turns, float *out, int pairs, bool adjacent) {
    const float *cosines = turns, *sines = turns + pairs;
    if (adjacent) {
        for (int j = 0; j < pairs; j++) {
            const float a = x[2 * j], b = x[2 * j + 1];
            out[2 * j] = a * cosines[j] - b * sines[j];
            out[2 * j + 1] = a * sines[j] + b * cosines[j];
        }
        return;
    }
    ALONG(pairs, const vf a = GET(x), b = GET(x + pairs); PUT(out, a * GET(cosines) - b * GET(sines));
          PUT(out + pairs, a * GET(sines) + b * GET(cosines)));
}

INLINE vf sums_at(const pm_sums *sums, int token, int at, int some, float factor) {
    const vf scaled = load(sums->sums + token * PM_PANEL_ROWS + at) * (sums->scale * factor);
    return sums->bias ? scaled + GET(sums->bias) : scaled;
}

INLINE vf softly_within(vf x, float limit) { return limit ? hyperbolic_tangent(x * (1 / limit)) * limit : x; }

static void write_sums(const pm_sums *panel, float cap, void *const *targets, int row) {
    const pm_sums sums = *panel;
    for (int t = 0; t < sums.tokens; t++) {
        float *out = (float *)targets[t] + row;
        if (cap) ALONG(sums.rows, PUT(out, softly_within(sums_at(&sums, t, at, some, 1), cap)));
        else ALONG(sums.rows, PUT(out, sums_at(&sums, t, at, some, 1)));
    }
}

static void add_sums(const pm_sums *panel, const float *weights, void *const *targets, int row) {
    const pm_sums sums = *panel;
    for (int t = 0; t < sums.tokens; t++) {
        float *out = (float *)targets[t] + row;
        const vf weight = splat(weights[t]);
        ALONG(sums.rows, PUT(out, fused(sums_at(&sums, t, at, some, 1), weight, GET(out))));
    }
}

INLINE vf join(const pm_gating *how, vf gate, vf up) {
    const float limit = how->limit;
    const vf most = splat(limit ? limit : INFINITY), clamped = larger(-most, smaller(most, up));
    switch (how->activation) {
    case PM_SWIGLU: return limit ? smaller(most, silu(gate)) * clamped : silu(gate) * up;
    case PM_CLAMPED_GLU: return limit ? silu(smaller(most, gate)) * clamped : silu(gate) * up;
    case PM_SOFT_GLU: return softly_within(gate, 4) * sigmoid(gate) * softly_within(up, limit);
    case PM_GEGLU: return gelu(gate) * up;
    case PM_SHIFTED_GLU: return smaller(most, gate) * sigmoid(smaller(most, gate) * 1.702f) * (clamped + 1.0f);
    case PM_GELU_ALONE: return gelu(up);
    case PM_EXACT_GELU_ALONE: return exact_gelu(up);
    default: return larger((vf){0}, up) * larger((vf){0}, up);
    }
}

static void gate_sums(const pm_gating *work, void *const *targets, int row) {
    const pm_gating g = *work;
    for (int t = 0; t < g.up.tokens; t++) {
        const float factor = g.input_weights ? g.input_weights[t] : 1;
#define JOINED join(&g, sums_at(&g.gate, t, at, some, factor), sums_at(&g.up, t, at, some, factor))
        if (g.quantized) {
            vf hidden[GROUP_VECTORS];
            const int some = LANES;
            UNROLLED for (int at = 0; at < PM_GROUP; at += LANES) hidden[at / LANES] = JOINED;
            quantize_group(hidden, (pm_block *)targets[t] + row / PM_GROUP);
        } else {
            ALONG(g.up.rows, PUT((float *)targets[t] + row, JOINED));
        }
    }
}

void PER_ISA(pm_install_rows)(pm_row_kernels *kernels) {
    *kernels = (pm_row_kernels){quantize, normalize, add,    multiply,   scale,    sum,      centre,
                                clamp,    apply,     rotate, write_sums, add_sums, gate_sums};
}
