/* The one matrix kernel for integer formats.
 *
 * A format supplies only an `unpack` function, which hands each group of 32 weights in a block of LANES rows to `emit`,
 * in order. For a token or two, `emit` multiplies at once. For more, it fills a panel in the first-level cache, which tiles
 * then multiply. */
#pragma once

#include "kernels/dense_codes.h"
#include "kernels/tiles.h"

enum {
    DIRECT_TOKENS = 2,   /* the most that skip the panel: a token and its draft */
    UNPACK_COST = 2,     /* unpacking takes about as long as multiplying this many tokens */
    TURN_COLUMNS = 256,  /* of one stream, before the next has its turn */
    STREAM_BYTES = 4096, /* the least: the hardware's prefetchers learn a stream anew in each page */
};

typedef struct {
    code_layout layout;
    bool direct, paired; /* whether a token is multiplied at once, and a second too */
    bool packed, has_factors;
    vf *block_scale;                       /* see `common_scale` */
    vu factors[2];                         /* see `set_scale` */
    const pm_block *inputs[DIRECT_TOKENS]; /* direct: each token's next block, the rows' totals, and what to fetch */
    vf totals[DIRECT_TOKENS];
    uintptr_t fetch_from[FETCH_PASSES];
    code_group *unpacked; /* otherwise: the next group of a panel */
    fetcher *ahead;
} code_sink;

/* Give a run the scale `common` times one byte of each lane. Where sums are widened by a multiplication anyway, the
 * byte joins that. Both products with it are exact, so the result is the same. */
INLINE void set_scale(code_sink *sink, code_group *group, int run, vf common, vu words, int byte, bool is_signed) {
#ifdef HALF_SUMS
    if ((sink->has_factors = sink->direct)) {
        if (run) sink->factors[1] = byte_as_factor(words, byte, is_signed);
        else sink->factors[0] = byte_as_factor(words, byte, is_signed);
        group->scale[run] = is_signed ? common * (1.0f / 256) : common;
        return;
    }
#endif
    (void)sink;
    group->scale[run] = common * (is_signed ? signed_byte(words, byte) : unsigned_byte(words, byte));
}

INLINE void multiply_directly(code_sink *sink, const code_group *group, int token) {
    const code_layout layout = sink->layout;
    const pm_block *x = sink->inputs[token]++;
    vf totals[1][TILE_VECTORS] = {{sink->totals[token]}};
    const vu factors[2] = {sink->factors[0], sink->factors[1]}; /* a variable index would keep the sink in memory */
    multiply_group(group, sink->has_factors, factors, &x, totals, zero_shift(layout), 1, 1, layout.bits,
                   bias_of(layout), layout.runs);
    sink->totals[token] = totals[0][0];
}

INLINE void emit(code_sink *sink, code_group *group) {
    const code_layout layout = sink->layout;
    if (layout.bits == 8)
        UNROLLED for (int j = 0; j < 8; j++) group->codes[j] = signed_codes(group->codes[j]);
    if (sink->direct) {
        const int bytes = LANES * layout.block_bytes * PM_GROUP / layout.block;
        fetch_here(&sink->fetch_from[0], bytes);
        multiply_directly(sink, group, 0);
        if (sink->paired) multiply_directly(sink, group, 1);
        if (!sink->packed) fetch_here(&sink->fetch_from[1], bytes);
        /* Q8_0 has the least work for each byte, so it asks fastest and has the most requests dropped.
         * Narrower vectors ask more slowly, and there a third pass costs more instructions than it saves waits. */
        if (!sink->packed && LANES == 16 && layout.block_bytes > layout.block) fetch_here(&sink->fetch_from[2], bytes);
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
                               tile_function *tile, bool packed) {
    code_panel panel;
    panel.zero_shift = zero_shift(layout);
    const int block_groups = layout.block / PM_GROUP, groups = product->columns / PM_GROUP;
    const int most = tile_tokens(layout.bits, bias_of(layout), layout.runs);
    const int tiles = (product->tokens + most - 1) / most;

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
                product->weights + work.first_group / block_groups * layout.block_bytes * (packed ? LANES : 1);
            for (int v = 0; v < TILE_VECTORS; v++) {
                const int count = packed ? LANES : product->rows - row - v * LANES, blocks = work.groups / block_groups;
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
    return (row_blocks){rows + block * bytes * (sink->packed ? LANES : 1), stride, bytes, lead_of(sink->layout),
                        sink->packed};
}

typedef void unpack_function(row_blocks block, code_sink *sink);

/* One token times whole strips of a file's rows. */
INLINE void multiply_stored(const pm_product *product, code_layout layout, unpack_function *unpack) {
    code_sink sink = {.layout = layout, .direct = true};
    const size_t step = (size_t)(LANES * layout.block_bytes), stride = product->stride;
    fetcher ahead = start_fetching(product, LANES, step);
    const int blocks = product->columns / layout.block;
    ROLLED for (int row = 0; row < product->rows; row += LANES) {
        const uint8_t *rows = product->weights + (size_t)row * stride;
        sink.inputs[0] = product->inputs[0];
        sink.totals[0] = (vf){0};
        ROLLED for (int b = 0; b < blocks; b++) {
            UNROLLED for (int pass = 0; pass < FETCH_PASSES; pass++)
                sink.fetch_from[pass] = take_bytes(ahead.passes + pass, step);
            unpack(blocks_at(rows, stride, b, &sink), &sink);
        }
        store(product->sums + row, sink.totals[0]);
    }
}

/* A token or two times a packed panel. Each stream is an equal part of the panel, and they take turns. */
INLINE void multiply_packed(const pm_product *product, code_layout layout, unpack_function *unpack, int tokens) {
    code_sink sink = {.layout = layout, .direct = true, .paired = tokens == 2, .packed = true};
    const size_t cell = (size_t)(LANES * layout.block_bytes), stride = product->stride;
    int streams = at_most(product->fetching.streams, PM_PANEL_ROWS / LANES);
    while (streams > 1 && PM_PANEL_ROWS * stride < (size_t)streams * STREAM_BYTES) streams /= 2;
    const int rows = PM_PANEL_ROWS / streams, blocks = product->columns / layout.block;
    const int turn = streams > 1 ? TURN_COLUMNS / layout.block : blocks;
    const size_t part = (size_t)rows * stride, lead = ((size_t)(product->fetching.lead / streams) + cell - 1) / cell * cell;
    const size_t distance = lead < 2 * part ? lead : 2 * part;
    catch_up(product, *product->fetched, distance, part, streams);
    fetch_pass next = pass_at(product, distance, part);

    ROLLED for (int row = 0; row < rows; row += LANES)
        ROLLED for (int first = 0; first < blocks; first += turn) {
            const fetch_pass before = next;
            ROLLED for (int s = 0, last = at_most(first + turn, blocks); s < streams; s++) {
                const uint8_t *cells = product->weights + (size_t)(s * rows + row) * stride;
                float *sums = product->sums + s * rows + row;
                UNROLLED for (int t = 0; t < tokens; t++) {
                    sink.inputs[t] = (const pm_block *)product->inputs[t] + first * (layout.block / PM_GROUP);
                    sink.totals[t] = first ? load(sums + t * PM_PANEL_ROWS) : (vf){0};
                }
                next = before;
                ROLLED for (int b = first; b < last; b++) {
                    sink.fetch_from[0] = take_bytes(&next, cell) + (size_t)s * part;
                    unpack(blocks_at(cells, stride, b, &sink), &sink);
                }
                UNROLLED for (int t = 0; t < tokens; t++) store(sums + t * PM_PANEL_ROWS, sink.totals[t]);
            }
        }
}

/* The cell of a format that keeps its size when packed. */
INLINE void make_cell(const uint8_t *rows, size_t stride, uint8_t *cell, code_layout layout, fill_function *fill) {
    transpose_block(blocks_at(rows, stride, 0, &(code_sink){.layout = layout}), cell);
    if (!layout.dense) return;
    code_group groups[8][TILE_VECTORS];
    fill(rows, stride, 1, groups[0], &(fetcher){0});
    ROLLED for (int g = 0; g < layout.block / PM_GROUP; g++)
        store_dense_codes(cell + (layout.codes_at + 4 * layout.bits * g) * LANES, layout.bits, groups[g]->codes);
}

/* Whether the block is packed, with dense codes. If so, these are group g's. */
INLINE bool load_if_dense(row_blocks block, const code_sink *sink, int g, vu codes[8]) {
    const code_layout layout = sink->layout;
    if (block.packed && layout.dense) load_dense_codes(block, layout.codes_at + 4 * layout.bits * g, layout.bits, codes);
    return block.packed && layout.dense;
}

/* Make `fill_FORM_NAME` and `multiply_FORM_NAME`, where the form is `stored` or `packed`. */
#define LANE_PRODUCT(name, form, is_packed, layout_of, unpack)                                                         \
    static void fill_##form##_##name(const uint8_t *rows, size_t stride, int blocks, code_group *groups,               \
                                     fetcher *ahead) {                                                                 \
        code_sink sink = {.layout = layout_of(), .packed = is_packed, .ahead = ahead, .unpacked = groups};             \
        ROLLED for (int b = 0; b < blocks; b++) unpack(blocks_at(rows, stride, b, &sink), &sink);                      \
    }                                                                                                                  \
    static void multiply_##form##_##name(const pm_product *product) {                                                  \
        if (is_packed && product->tokens == 1) multiply_packed(product, layout_of(), unpack, 1);                       \
        else if (is_packed && product->tokens == 2) multiply_packed(product, layout_of(), unpack, 2);                  \
        else if (product->tokens == 1 && product->rows % LANES == 0) multiply_stored(product, layout_of(), unpack);    \
        else multiply_by_panels(product, layout_of(), fill_##form##_##name, tile_for(layout_of()), is_packed);         \
    }

/* The kernels for a file's own bytes, from `unpack_NAME(row_blocks block, code_sink *sink)` and a code_layout. */
#define STORED_KERNELS(name, ...)                                                                                      \
    INLINE code_layout layout_##name(void) { return (code_layout){__VA_ARGS__}; }                                      \
    LANE_PRODUCT(name, stored, false, layout_##name, unpack_##name)                                                    \
    static void dequantize_##name(const uint8_t *blocks, float *values, size_t count) {                                \
        dequantize_by_panels(blocks, values, count, layout_##name(), fill_stored_##name);                              \
    }

/* Those for the packed copy that `cell_NAME` makes and `unpack` reads; and `install_NAME`, for both kinds. */
#define PACKED_KERNELS(name, layout_of, unpack)                                                                        \
    LANE_PRODUCT(name, packed, true, layout_of, unpack)                                                                \
    static void pack_##name(const uint8_t *rows, size_t stride, int count, int blocks, uint8_t *panel) {               \
        pack_panel(rows, stride, count, blocks, panel, (size_t)layout_##name().block_bytes,                            \
                   (size_t)layout_of().block_bytes, cell_##name);                                                      \
    }                                                                                                                  \
    INLINE void install_##name(pm_format *format) {                                                                    \
        const code_layout stored = layout_##name();                                                                    \
        *format = (pm_format){stored.block, stored.block_bytes, multiply_stored_##name, dequantize_##name, NULL};      \
        if (PACKS)                                                                                                     \
            format[PM_PACKED] =                                                                                        \
                (pm_format){stored.block, layout_of().block_bytes, multiply_packed_##name, NULL, pack_##name};         \
    }

/* Make `install_NAME` for a format whose packed layout holds the file's own blocks. */
#define LANE_FORMAT(name, ...)                                                                                         \
    STORED_KERNELS(name, __VA_ARGS__)                                                                                  \
    static void cell_##name(const uint8_t *rows, size_t stride, uint8_t *cell) {                                       \
        make_cell(rows, stride, cell, layout_##name(), fill_stored_##name);                                            \
    }                                                                                                                  \
    PACKED_KERNELS(name, layout_##name, unpack_##name)
