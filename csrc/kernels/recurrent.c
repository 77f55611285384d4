/* The plain recurrence and the short causal convolution of Mamba-2 and the delta nets. */
#include "kernels/recurrent.h"

#include "kernels/functions.h"

/* Each vector of a strip has a sum for this token's answer and one for the next token's correction: 8 chains of
 * multiply-adds, which is their latency times their rate. */
enum { STRIP_VECTORS = 4 };
_Static_assert(STRIP_VECTORS * LANES <= PM_STATE_COLUMNS, "a strip fits the scratch");

/* Rows of a strip of the state. */
typedef struct {
    float *first;
    int stride;
} strip;

INLINE vf decayed_key(const pm_recurrence *s, const pm_recurrent_token *token, int n) {
    return splat(token->key[n] * token->decay[n * s->decay_step]);
}

/* One pass over the state takes a token in and answers it. It also finds what the `next` token's key recalls. */
INLINE void take_token(const pm_recurrence *s, pm_recurrent_token token, const pm_recurrent_token *next, strip from,
                       strip to, vf recalled[], int column, int vectors) {
    vf update[STRIP_VECTORS], answer[STRIP_VECTORS] = {0};
    UNROLLED for (int v = 0; v < vectors; v++) {
        const int at = column + v * LANES;
        update[v] = (load_some(token.value + at, s->columns - at) - recalled[v]) * token.strength;
        recalled[v] = (vf){0};
    }
    const pm_recurrent_token following = next ? *next : token;
    for (int n = 0; n < s->key_width; n++) {
        const vf decay = splat(token.decay[n * s->decay_step]), key = splat(token.key[n]), query = splat(token.query[n]);
        const vf next_key = decayed_key(s, &following, n);
        UNROLLED for (int v = 0; v < vectors; v++) {
            const vf state = fused(key, update[v], load(from.first + n * from.stride + v * LANES) * decay);
            store(to.first + n * to.stride + v * LANES, state);
            answer[v] = fused(query, state, answer[v]);
            if (next) recalled[v] = fused(next_key, state, recalled[v]);
        }
    }
    UNROLLED for (int v = 0; v < vectors; v++)
        store_some(token.out + column + v * LANES, answer[v], s->columns - column - v * LANES);
}

/* Between the first token and the last, the strip is in the scratch, where it fits the first-level cache. */
INLINE void recur_strip(const pm_recurrence *s, int column, int vectors) {
    const strip near = {s->scratch, vectors * LANES};
    strip from = {(float *)s->before + column, s->stride};
    vf recalled[STRIP_VECTORS] = {0};
    for (int n = 0; s->corrects && n < s->key_width; n++)
        UNROLLED for (int v = 0; v < vectors; v++)
            recalled[v] = fused(decayed_key(s, s->tokens, n), load(from.first + n * from.stride + v * LANES), recalled[v]);
    for (int t = 0; t < s->count; t++, from = near) {
        const bool is_last = t + 1 == s->count;
        if (s->corrects && !is_last) take_token(s, s->tokens[t], s->tokens + t + 1, from, near, recalled, column, vectors);
        else
            take_token(s, s->tokens[t], NULL, from, is_last && s->after ? (strip){s->after + column, s->stride} : near,
                       recalled, column, vectors);
    }
}

static void recur(const pm_recurrence *step) {
    const pm_recurrence s = *step;
    int column = 0;
    for (; column + STRIP_VECTORS * LANES <= s.columns; column += STRIP_VECTORS * LANES)
        recur_strip(&s, column, STRIP_VECTORS);
    for (; column + 2 * LANES <= s.columns; column += 2 * LANES) recur_strip(&s, column, 2);
    for (; column < s.columns; column += LANES) recur_strip(&s, column, 1);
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
