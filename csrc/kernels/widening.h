/* The packed layout of the grid formats, which holds each weight's level and so needs no look-ups in a grid.
 *
 * Their weights take 6 or 16 values, which three or four bits name and a byte shuffle expands. The codes and scales
 * come out as they were, so results keep their bits. A widened block is an F32 scale, a 4-bit s for each run, whose
 * factor is 2s + 1, and then each group's levels, as dense codes. */
#pragma once

#include "kernels/fields.h"
#include "kernels/lanes.h"

/* Always a compile-time constant. */
typedef struct {
    int bits;          /* 3 or 4 */
    uint8_t codes[16]; /* ascending; as many as the bits can name */
} level_table;

/* A block's scale, by which its unpacking multiplies each run's factor. Widening takes it, and sees bare factors. */
INLINE vf common_scale(code_sink *sink, vf scale) {
    if (!sink->block_scale) return scale;
    *sink->block_scale = scale;
    return splat(1);
}

INLINE code_layout widened(code_layout layout, const level_table *levels) {
    layout.block_bytes = 4 * (1 + layout.runs + 8 * levels->bits);
    return layout;
}

INLINE void unpack_widened(row_blocks block, code_sink *sink, const level_table *levels) {
    const int runs = sink->layout.runs;
    const vf scale = (vf)packed_word(block, 0);
    vu factors[2] = {packed_word(block, 1), packed_word(block, runs)};
    block.start += 4 * (1 + runs) * LANES;
    ROLLED for (int g = 0; g < 8; g++, block.start += 4 * levels->bits * LANES) {
        code_group group;
        UNROLLED for (int run = 0; run < runs; run++) {
            group.scale[run] = scale * fused(to_floats((vi)(factors[run] & 15)), splat(2), splat(1));
            factors[run] >>= 4;
        }
        load_dense_codes(block, 0, levels->bits, group.codes);
        UNROLLED for (int j = 0; j < 8; j++) group.codes[j] = shuffle_bytes(repeat_table(levels->codes), group.codes[j]);
        emit(sink, &group);
    }
}

/* Each code's place in the table. */
INLINE vu levels_of(vu codes, const level_table *levels) {
    typedef int8_t signed_bytes __attribute__((vector_size(LANES * 4)));
    signed_bytes places = {0};
    UNROLLED for (int i = 0; i + 1 < 1 << levels->bits; i++) places -= (signed_bytes)codes > (int8_t)levels->codes[i];
    return (vu)places;
}

INLINE void widen_block(const uint8_t *rows, size_t stride, uint8_t *cell, code_layout layout, unpack_function *unpack,
                        const level_table *levels) {
    code_group groups[8][TILE_VECTORS];
    vf scale;
    fetcher idle = {0};
    code_sink sink = {.layout = layout, .block_scale = &scale, .unpacked = groups[0], .ahead = &idle};
    unpack(blocks_at(rows, stride, 0, &sink), &sink);

    vu factors[2] = {0};
    uint8_t *next = cell + (size_t)(1 + layout.runs) * sizeof(vu);
    ROLLED for (int g = 0; g < 8; g++) {
        UNROLLED for (int run = 0; run < layout.runs; run++)
            factors[run] |= (vu)nearest(groups[g]->scale[run]) >> 1 << 4 * g;
        ROLLED for (int j = 0; j < 8; j++) groups[g]->codes[j] = levels_of(groups[g]->codes[j], levels);
        store_dense_codes(next, levels->bits, groups[g]->codes);
        next += (size_t)levels->bits * sizeof(vu);
    }
    store(cell, scale);
    UNROLLED for (int run = 0; run < layout.runs; run++)
        store_ints(cell + (size_t)(1 + run) * sizeof(vu), (vi)factors[run]);
}

/* As LANE_FORMAT, with a level_table that has every code of the format. */
#define WIDENED_FORMAT(name, levels, ...)                                                                              \
    STORED_KERNELS(name, __VA_ARGS__)                                                                                  \
    INLINE code_layout widened_##name(void) { return widened(layout_##name(), &levels); }                              \
    INLINE void unpack_widened_##name(row_blocks block, code_sink *sink) { unpack_widened(block, sink, &levels); }     \
    static void cell_##name(const uint8_t *rows, size_t stride, uint8_t *cell) {                                       \
        widen_block(rows, stride, cell, layout_##name(), unpack_##name, &levels);                                      \
    }                                                                                                                  \
    PACKED_KERNELS(name, widened_##name, unpack_widened_##name)
