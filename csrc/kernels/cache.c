/* Keys and values on their way into the cache, and out of it as tiles. */
#include <math.h>

#include "kernels/attention.h"
#include "kernels/functions.h"

/* Scales stop here, so that a row of zeros has a finite inverse. A NaN stays. */
INLINE float usable(float scale) { return scale < 1e-30f ? 1e-30f : scale; }
INLINE vf load_padded(const float *row, int at, int width) {
    return at < width ? load_some(row + at, width - at) : (vf){0};
}

static float key_scale(const float *key, int width) {
    vf squares = {0};
    for (int at = 0; at < width; at += LANES)
        squares = fused(load_padded(key, at, width), load_padded(key, at, width), squares);
    return usable(sqrtf(sum_lanes(squares)) * (1.0f / 32700));
}

static float largest_magnitude(const float *row, int width) {
    vi bits = {0};
    for (int at = 0; at < width; at += LANES) bits = larger_ints(bits, magnitude_bits(load_padded(row, at, width)));
    return ((vf)splat_int(max_int_lanes(bits)))[0];
}

static void round_row(const float *row, int width, float scale, int16_t *codes) {
    const float inverse = 1.0f / scale;
    for (int at = 0; at < pm_padded(width); at += LANES)
        store_i16(codes + at, nearest(load_padded(row, at, width) * inverse));
}

static float encode(const float *query, int width, int16_t *codes) {
    const float scale = key_scale(query, width);
    round_row(query, width, scale, codes);
    return scale;
}

INLINE float block_scale(const uint8_t *block) { return low_halves((vu)splat_int(load_word(block)))[0]; }

/* Values `at` to `at + LANES` of a row in the cache. */
INLINE vf load_stored(const uint8_t *row, pm_cache_type type, int at) {
    if (type == PM_CACHE_F16) return load_f16(row + 2 * at);
    return to_floats(load_i8(row + at / 32 * 34 + 2 + at % 32)) * block_scale(row + at / 32 * 34);
}

/* Store a row, and give back what a reader will find: scales must bound the rounded values. */
static void store_row(const float *row, int width, pm_cache_type type, uint8_t *to, float *rounded) {
    for (int at = 0; at < pm_padded(width); at += LANES) {
        const vf values = load_padded(row, at, width);
        uint8_t *block = to + at / 32 * 34, halves[2 * LANES];
        if (type == PM_CACHE_F16) {
            store_f16(to + 2 * at, smaller(splat(65504), larger(splat(-65504), values)));
        } else {
            const float scale = usable(largest_magnitude(row + at / 32 * 32, at_most(32, width - at / 32 * 32)) / 127);
            store_f16(halves, splat(scale));
            memcpy(block, halves, 2);
            store_i8(block + 2 + at % 32, nearest(values / scale));
        }
        store(rounded + at, load_stored(to, type, at));
    }
}

static void store_position(const pm_cache_shape *shape, pm_span *span, int position, const float *key,
                           const float *value) {
    int16_t codes[PM_HEAD_LIMIT];
    float rounded[PM_HEAD_LIMIT];
    const int key_width = shape->key_width, value_width = shape->value_width;
    if (shape->key_type == PM_CACHE_I16) {
        span->key_scales[position] = encode(key, key_width, codes);
        uint8_t *lane = span->keys + (position / PM_TILE * pm_padded(key_width) / 2 * PM_TILE + position % PM_TILE) * 4;
        for (int at = 0; at < key_width; at += 2) memcpy(lane + at * 2 * PM_TILE, codes + at, 4);
    } else {
        store_row(key, key_width, shape->key_type,
                  span->keys + (size_t)position * pm_cache_row_bytes(shape->key_type, key_width), rounded);
        span->key_scales[position] = key_scale(rounded, key_width);
    }

    uint8_t *values = span->keys + pm_key_bytes(shape);
    if (shape->value_type == PM_CACHE_F16 || shape->value_type == PM_CACHE_Q8_0)
        store_row(value, value_width, shape->value_type,
                  values + (size_t)position * pm_cache_row_bytes(shape->value_type, value_width), rounded);
    const float scale =
        usable(largest_magnitude(shape->value_type == PM_CACHE_I16 ? value : rounded, value_width) / 8191);
    span->value_scales[position] = scale;
    if (shape->value_type != PM_CACHE_I16) return;
    /* One half of each pair, by 16-bit stores: another thread may be writing the other half. */
    round_row(value, value_width, scale, codes);
    int16_t *half = (int16_t *)values + position / 2 * 2 * PM_TILE + position % 2;
    for (int at = 0; at < value_width; at += PM_TILE)
        UNROLLED for (int i = 0; i < PM_TILE; i++) ((volatile int16_t *)half)[at * PM_SPAN + 2 * i] = codes[at + i];
}

INLINE void tile_keys(const pm_span *span, const pm_entry *entries, pm_cache_type type, int key_width, int first,
                      int last, uint8_t *tiles) {
    int16_t codes[LANES][PM_HEAD_LIMIT + 32]; /* not a power of two apart, which would share cache sets */
    const int width = pm_padded(key_width);
    for (int position = first / LANES * LANES; position < last; position += LANES) {
        for (int lane = 0; lane < LANES; lane++) {
            const int seen = at_most(at_least(position + lane, first), last - 1);
            const uint8_t *row = entries[seen].key;
            const float inverse = 1.0f / span->key_scales[seen];
            for (int at = 0; at < width; at += LANES)
                store_i16(codes[lane] + at, nearest(load_stored(row, type, at) * inverse));
        }
        uint8_t *lanes = tiles + (position / PM_TILE * width / 2 * PM_TILE + position % PM_TILE) * 4;
        for (int at = 0; at < width; at += 8) {
            vu pairs[4];
            load_rows((const uint8_t *)(codes[0] + at), sizeof codes[0], pairs);
            UNROLLED for (int j = 0; j < 4; j++) store_ints(lanes + (at / 2 + j) * PM_TILE * 4, (vi)pairs[j]);
        }
    }
}

INLINE void tile_values(const pm_span *span, const pm_entry *entries, pm_cache_type type, int width, int first,
                        int last, uint8_t *tiles) {
    for (int position = first / 2 * 2; position < last; position += 2) {
        const int even = at_least(position, first), odd = at_most(position + 1, last - 1);
        const float even_inverse = 1.0f / span->value_scales[even], odd_inverse = 1.0f / span->value_scales[odd];
        const uint8_t *even_row = entries[even].value, *odd_row = entries[odd].value;
        for (int at = 0; at < width; at += LANES) {
            const vu low = (vu)nearest(load_stored(even_row, type, at) * even_inverse);
            const vu high = (vu)nearest(load_stored(odd_row, type, at) * odd_inverse);
            store_ints(tiles + ((at / PM_TILE * PM_SPAN + position) / 2 * PM_TILE + at % PM_TILE) * 4,
                       (vi)((low & 0xffff) | high << 16));
        }
    }
}

static void open_span(pm_attention *work, const pm_entry *entries, int first, int last, void *room) {
    const pm_cache_shape *shape = work->shape;
    const pm_span *span = work->span;
    work->keys = shape->key_type == PM_CACHE_I16 ? span->keys : room;
    if (shape->key_type == PM_CACHE_F16) tile_keys(span, entries, PM_CACHE_F16, shape->key_width, first, last, room);
    if (shape->key_type == PM_CACHE_Q8_0) tile_keys(span, entries, PM_CACHE_Q8_0, shape->key_width, first, last, room);

    uint8_t *tiles = (uint8_t *)room + PM_SPAN * pm_cache_row_bytes(PM_CACHE_I16, shape->key_width);
    work->values = shape->value_type == PM_CACHE_I16 ? span->keys + pm_key_bytes(shape) : tiles;
    const pm_cache_type type = shape->value_type == PM_CACHE_KEYS ? shape->key_type : shape->value_type;
    if (type == PM_CACHE_F16) tile_values(span, entries, PM_CACHE_F16, shape->value_width, first, last, tiles);
    if (type == PM_CACHE_Q8_0) tile_values(span, entries, PM_CACHE_Q8_0, shape->value_width, first, last, tiles);
}

INLINE vf gate_of(const pm_pooled *member, int at, int width) {
    return member->bias ? load_f16(member->entry.value + 2 * at) + load_padded(member->bias, at, width) : (vf){0};
}

static void pool(const pm_pooled *members, int count, int width, float *out) {
    for (int at = 0; at < width; at += LANES) {
        vf largest = splat(PM_NO_SCORE), total = {0}, sum = {0};
        for (int i = 0; i < count; i++) largest = larger(largest, gate_of(members + i, at, width));
        for (int i = 0; i < count; i++) {
            const vf odds = exponential(gate_of(members + i, at, width) - largest);
            total += odds;
            sum = fused(odds, load_f16(members[i].entry.key + 2 * at), sum);
        }
        store_some(out + at, sum / total, at_most(LANES, width - at));
    }
}

void PER_ISA(pm_install_cache)(pm_attention_kernels *kernels) {
    kernels->store = store_position;
    kernels->encode = encode;
    kernels->open = open_span;
    kernels->pool = pool;
}
