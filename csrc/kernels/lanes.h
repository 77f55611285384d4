/* The one matrix kernel for integer formats.
 *
 * A format supplies only an `unpack` function, which hands each group of 32 weights in a block of LANES rows to `emit`,
 * in order. For one token, `emit` multiplies at once. For more, it fills a panel in the first-level cache, which tiles
 * then multiply. */
#pragma once

#include "kernels/tiles.h"
#include "kernels/weaving.h"

enum { UNPACK_COST = 2 }; /* unpacking takes about as long as multiplying this many tokens */

typedef struct {
    code_layout layout;
    bool direct, woven;
    const pm_block *input; /* direct: the token's next block, the rows' totals, and what to fetch */
    vf total;
    uintptr_t fetch_from[FETCH_PASSES];
    code_group *unpacked; /* otherwise: the next group of a panel */
    fetcher *ahead;
} code_sink;

INLINE void emit(code_sink *sink, code_group *group) {
    const code_layout layout = sink->layout;
    if (layout.bits == 8)
        UNROLLED for (int j = 0; j < 8; j++) group->codes[j] = signed_codes(group->codes[j]);
    if (sink->direct) {
        const int bytes = LANES * layout.block_bytes * PM_GROUP / layout.block;
        fetch_here(&sink->fetch_from[0], bytes);
        vf totals[1][TILE_VECTORS] = {{sink->total}};
        multiply_group(group, &sink->input, totals, zero_shift(layout), 1, 1, layout.bits, bias_of(layout),
                       layout.runs);
        sink->total = totals[0][0];
        if (!sink->woven) fetch_here(&sink->fetch_from[1], bytes);
        /* Q8_0 has the least work for each byte, so it asks fastest and has the most requests dropped.
         * Narrower vectors ask more slowly, and there a third pass costs more instructions than it saves waits. */
        if (LANES == 16 && layout.block_bytes > layout.block) fetch_here(&sink->fetch_from[2], bytes);
        sink->input++;
        return;
    }
    fetch_some(sink->ahead);
    UNROLLED for (int j = 0; j < 8; j++) sink->unpacked->codes[j] = panel_codes(group->codes, j);
    UNROLLED for (int run = 0; run < layout.runs; run++) {
        sink->unpacked->scale[run] = group->scale[run];
        if (layout.offsets) sink->unpacked->offset[run] = group->offset[run];
    }
    sink->unpacked += TILE_VECTORS;
}

/* Unpack some blocks of LANES rows into one of a panel's vectors. */
typedef void fill_function(const uint8_t *rows, size_t stride, int blocks, code_group *groups, fetcher *ahead);

/* As `fill`, for fewer rows than lanes: the others are zero. No format takes two bytes for a weight. */
static void fill_ragged(fill_function *fill, const uint8_t *rows, size_t stride, int count, int blocks, int block_bytes,
                        code_group *groups) {
    uint8_t padded[LANES * PANEL_GROUPS * PM_GROUP * 2];
    const size_t bytes = (size_t)blocks * (size_t)block_bytes;
    memset(padded, 0, LANES * bytes);
    for (int row = 0; row < count; row++) memcpy(padded + (size_t)row * bytes, rows + (size_t)row * stride, bytes);
    fill(padded, bytes, blocks, groups, &(fetcher){0});
}

static void multiply_by_panels(const pm_product *product, code_layout layout, fill_function *fill,
                               tile_function *tile, bool woven) {
    code_panel panel;
    panel.zero_shift = zero_shift(layout);
    const int block_groups = layout.block / PM_GROUP, groups = product->columns / PM_GROUP;
    const int tiles = (product->tokens + TILE_TOKENS - 1) / TILE_TOKENS;

    /* The next panel's lines are shared between unpacking and tiles by the time that each takes. */
    const int group_lines = (TILE_ROWS * layout.block_bytes / block_groups + CACHE_LINE - 1) / CACHE_LINE;
    const int fill_pace = group_lines * UNPACK_COST / (product->tokens + UNPACK_COST) / TILE_VECTORS;
    const int tile_pace = (group_lines - fill_pace * TILE_VECTORS + tiles - 1) / tiles;
    tile_work work = {.panel = &panel, .ahead = start_fetching(product, TILE_ROWS, CACHE_LINE)};

    for (int row = 0; row < product->rows; row += TILE_ROWS)
        for (work.first_group = 0; work.first_group < groups; work.first_group += PANEL_GROUPS) {
            work.groups = at_most(PANEL_GROUPS, groups - work.first_group);
            work.ahead.pace = fill_pace;
            const uint8_t *columns =
                product->weights + work.first_group / block_groups * layout.block_bytes * (woven ? LANES : 1);
            for (int v = 0; v < TILE_VECTORS; v++) {
                const int count = product->rows - row - v * LANES, blocks = work.groups / block_groups;
                const uint8_t *rows = count > 0 ? columns + (size_t)(row + v * LANES) * product->stride : columns;
                if (count >= LANES) fill(rows, product->stride, blocks, &panel.groups[0][v], &work.ahead);
                else fill_ragged(fill, rows, product->stride, count, blocks, layout.block_bytes, &panel.groups[0][v]);
            }
            work.ahead.pace = tile_pace;
            /* Tiles of even size: a last tile of one token would wait on its own sums. */
            for (int done = 0, left = tiles; left; left--) {
                const int tokens = (product->tokens - done + left - 1) / left;
                work.inputs = product->inputs + done;
                work.sums = product->sums + done * PM_PANEL_ROWS + row;
                tile(&work, tokens);
                done += tokens;
            }
        }
}

/* Consecutive blocks stand in for rows, so the same unpacking serves. */
static void dequantize_by_panels(const uint8_t *blocks, float *values, size_t count, code_layout layout,
                                 fill_function *fill) {
    code_group groups[8][TILE_VECTORS] = {0};
    const size_t bytes = (size_t)layout.block_bytes, block = (size_t)layout.block;
    for (size_t left = count / block; left;) {
        const int rows = left < LANES ? (int)left : LANES;
        if (rows == LANES) fill(blocks, bytes, 1, groups[0], &(fetcher){0});
        else fill_ragged(fill, blocks, bytes, rows, 1, layout.block_bytes, groups[0]);
        for (int g = 0; g < layout.block / PM_GROUP; g++) {
            const code_group *group = groups[g];
            uint32_t codes[LANES][8];
            for (int j = 0; j < 8; j++) {
                const vu centred = (vu)((vb)panel_codes(group->codes, j) - (uint8_t)zero_of(layout));
                for (int row = 0; row < LANES; row++) codes[row][j] = centred[row];
            }
            for (int row = 0; row < rows; row++)
                for (int at = 0; at < PM_GROUP; at += LANES) {
                    const int run = at * layout.runs / PM_GROUP;
                    vf weights = to_floats(load_i8((const int8_t *)codes[row] + at)) * group->scale[run][row];
                    if (layout.offsets) weights += group->offset[run][row];
                    store(values + (size_t)row * block + g * PM_GROUP + at, weights);
                }
        }
        blocks += (size_t)rows * bytes, values += (size_t)rows * block, left -= (size_t)rows;
    }
}

INLINE int lead_of(code_layout layout) { return layout.ends_odd ? 0 : layout.block_bytes % 4; }

INLINE row_blocks blocks_at(const uint8_t *rows, size_t stride, int block, const code_sink *sink) {
    const int bytes = sink->layout.block_bytes;
    return (row_blocks){rows + block * bytes * (sink->woven ? LANES : 1), stride, bytes, lead_of(sink->layout),
                        sink->woven};
}

#define LANE_PRODUCT(name, form, is_woven)                                                                             \
    static void fill_##form##_##name(const uint8_t *rows, size_t stride, int blocks, code_group *groups,               \
                                     fetcher *ahead) {                                                                 \
        code_sink sink = {.layout = layout_##name(), .woven = is_woven, .ahead = ahead, .unpacked = groups};           \
        ROLLED for (int b = 0; b < blocks; b++) unpack_##name(blocks_at(rows, stride, b, &sink), &sink);               \
    }                                                                                                                  \
    static void multiply_##form##_##name(const pm_product *product) {                                                  \
        if (product->tokens > 1 || product->rows % LANES) {                                                            \
            multiply_by_panels(product, layout_##name(), fill_##form##_##name, tile_for(layout_##name()), is_woven);   \
            return;                                                                                                    \
        }                                                                                                              \
        code_sink sink = {.layout = layout_##name(), .direct = true, .woven = is_woven};                               \
        const size_t step = (size_t)(LANES * sink.layout.block_bytes);                                                 \
        fetcher ahead = start_fetching(product, is_woven ? 0 : LANES, step);                                           \
        const size_t stride = product->stride;                                                                         \
        const int blocks = product->columns / sink.layout.block;                                                       \
        ROLLED for (int row = 0; row < product->rows; row += LANES) {                                                  \
            const uint8_t *rows = product->weights + (size_t)row * stride;                                             \
            sink.input = product->inputs[0];                                                                           \
            sink.total = (vf){0};                                                                                      \
            ROLLED for (int b = 0; b < blocks; b++) {                                                                  \
                take_bytes(&ahead, step, sink.fetch_from);                                                             \
                unpack_##name(blocks_at(rows, stride, b, &sink), &sink);                                               \
            }                                                                                                          \
            store(product->sums + row, sink.total);                                                                    \
        }                                                                                                              \
    }

/* Make `format_NAME` from `unpack_NAME(row_blocks block, code_sink *sink)` and a code_layout. */
#define LANE_FORMAT(name, ...)                                                                                         \
    INLINE code_layout layout_##name(void) { return (code_layout){__VA_ARGS__}; }                                      \
    LANE_PRODUCT(name, stored, false)                                                                                  \
    LANE_PRODUCT(name, woven, true)                                                                                    \
    static void dequantize_##name(const uint8_t *blocks, float *values, size_t count) {                                \
        dequantize_by_panels(blocks, values, count, layout_##name(), fill_stored_##name);                              \
    }                                                                                                                  \
    INLINE pm_format format_##name(void) {                                                                             \
        const code_layout layout = layout_##name();                                                                    \
        return (pm_format){layout.block, layout.block_bytes, multiply_stored_##name, dequantize_##name,                \
                           {WEAVES ? multiply_woven_##name : NULL, LANES, lead_of(layout)}};                           \
    }
