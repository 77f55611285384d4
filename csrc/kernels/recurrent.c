/* The plain recurrence and the short causal convolution of Mamba-2 and the delta nets. */
#include "kernels/recurrent.h"

#include "kernels/functions.h"

/* Columns of the state do not interact, so four vectors of them go through both passes together. */
enum { STRIP_VECTORS = 4 };

INLINE void recur_strip(const pm_recurrence *s, int column, int vectors) {
    const int stride = pm_state_stride(s->value_width);
    vf update[STRIP_VECTORS] = {0}, answer[STRIP_VECTORS] = {0};
    if (s->corrects)
        for (int n = 0; n < s->key_width; n++) {
            const vf key = splat(s->key[n] * s->decay[n * s->decay_step]);
            UNROLLED for (int v = 0; v < vectors; v++)
                update[v] = fused(key, load(s->before + n * stride + column + v * LANES), update[v]);
        }
    UNROLLED for (int v = 0; v < vectors; v++)
        update[v] =
            (load_some(s->value + column + v * LANES, s->value_width - column - v * LANES) - update[v]) * s->strength;
    for (int n = 0; n < s->key_width; n++) {
        const vf decay = splat(s->decay[n * s->decay_step]), key = splat(s->key[n]), query = splat(s->query[n]);
        UNROLLED for (int v = 0; v < vectors; v++) {
            const int at = n * stride + column + v * LANES;
            const vf state = fused(key, update[v], load(s->before + at) * decay);
            store(s->after + at, state);
            answer[v] = fused(query, state, answer[v]);
        }
    }
    UNROLLED for (int v = 0; v < vectors; v++)
        store_some(s->out + column + v * LANES, answer[v], s->value_width - column - v * LANES);
}

static void recur(const pm_recurrence *step) {
    const pm_recurrence s = *step;
    int column = 0;
    for (; column + STRIP_VECTORS * LANES <= s.value_width; column += STRIP_VECTORS * LANES)
        recur_strip(&s, column, STRIP_VECTORS);
    for (; column < s.value_width; column += LANES) recur_strip(&s, column, 1);
}

static void convolve(const float *const *rows, const float *kernel, size_t kernel_stride, int taps, const float *bias,
                     float *out, int count) {
    for (int at = 0; at < count; at += LANES) {
        vf sum = bias ? load_some(bias + at, count - at) : (vf){0};
        for (int j = 0; j < taps; j++)
            sum = fused(load_some(kernel + (size_t)j * kernel_stride + at, count - at),
                        load_some(rows[j] + at, count - at), sum);
        store_some(out + at, silu(sum), count - at);
    }
}

void PER_ISA(pm_install_recurrent)(pm_recurrent_kernels *kernels) {
    *kernels = (pm_recurrent_kernels){recur, convolve};
}
