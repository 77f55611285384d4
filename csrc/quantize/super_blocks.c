/* K-quants: 256 values in groups, whose steps and origins are small multiples of units that the block stores as halves.
 * Each group's grid is fitted freely; then the multiples on either side of it are tried against the values. */
#include "blocks.h"
#include "grids.h"
#include "numbers.h"

enum { BLOCK = 256 };

/* A half with which `multiples` units reach `value`. Rounding up matters once the half is subnormal. */
static float unit_for(float value, float multiples) {
    float exact = lesser(fabsf(value / multiples), LARGEST_HALF);
    uint16_t half = to_half(exact);
    return copysignf(from_half((uint16_t)(half + (from_half(half) < exact))), value / multiples);
}

/* step = step_unit * steps and origin = -origin_unit * origins, with multiples from `first` to `last`. */
typedef struct {
    float step_unit, origin_unit, first, last;
} Units;

typedef struct {
    int steps[LANES], origins[LANES];
} Multiples;

static Grids grids_of(Units units, const Multiples *multiples) {
    Grids grids;
    for (int lane = 0; lane < LANES; lane++) {
        grids.step[lane] = units.step_unit * (float)multiples->steps[lane];
        grids.origin[lane] = -units.origin_unit * (float)multiples->origins[lane];
    }
    return grids;
}

/* The multiple of `unit` below `value`, or with `above` the next. */
static int multiple_near(float value, float unit, int above, Units units) {
    return (int)nearest(lesser(greater(value * reciprocal(unit) + (float)above - 0.5f, units.first), units.last));
}

/* Write the codes of the best stored grids around `fitted`, and return their multiples. */
static Multiples snap(const Groups *groups, const Grids *fitted, Units units, uint8_t *codes) {
    Multiples best = {0};
    float least_cost[LANES] = {0};
    for (int corner = 0; corner < (units.origin_unit > 0 ? 4 : 2); corner++) {
        Multiples trial;
        for (int lane = 0; lane < LANES; lane++) {
            trial.steps[lane] = multiple_near(fitted->step[lane], units.step_unit, corner & 1, units);
            trial.origins[lane] = multiple_near(-fitted->origin[lane], units.origin_unit, corner >> 1, units);
        }
        Grids grids = grids_of(units, &trial);
        Tally tally = tally_codes(groups, &grids);
        for (int lane = 0; lane < LANES; lane++) {
            float cost = grid_cost(groups, &tally, lane, grids.step[lane], grids.origin[lane]);
            int wins = cost < least_cost[lane];
            best.steps[lane] += wins * (trial.steps[lane] - best.steps[lane]);
            best.origins[lane] += wins * (trial.origins[lane] - best.origins[lane]);
            least_cost[lane] = lesser(cost, least_cost[lane]);
        }
    }
    Grids grids = grids_of(units, &best);
    write_codes(groups, &grids, codes);
    return best;
}

/* Q4_K and Q5_K: the two units; eight pairs of six-bit multiples in 12 bytes; for Q5_K 32 bytes in which bit g is the
 * top bit of group g; then 32 bytes for each two groups, the first in the low nibbles. */
static inline void encode_shifted(const float *values, int bits, uint8_t *restrict out) {
    enum { GROUP = BLOCK / LANES };
    Groups groups;
    gather_groups(&groups, values, GROUP, 0, (1 << bits) - 1);
    Grids fitted = fit_shifted_grids(&groups);
    float widest = 0, deepest = 0;
    for (int g = 0; g < LANES; g++) {
        widest = greater(fitted.step[g], widest);
        deepest = greater(-fitted.origin[g], deepest);
    }
    Units units = {unit_for(widest, 63), unit_for(deepest, 63), 0, 63};
    uint8_t codes[BLOCK];
    Multiples chosen = snap(&groups, &fitted, units, codes);

    store_16(out, to_half(units.step_unit));
    store_16(out + 2, to_half(units.origin_unit));
    /* The first four groups have a byte for each multiple, whose two spare bits top the nibbles of the last four. */
    for (int g = 0; g < 4; g++) {
        out[4 + g] = (uint8_t)(chosen.steps[g] | chosen.steps[g + 4] >> 4 << 6);
        out[8 + g] = (uint8_t)(chosen.origins[g] | chosen.origins[g + 4] >> 4 << 6);
        out[12 + g] = (uint8_t)((chosen.steps[g + 4] & 15) | (chosen.origins[g + 4] & 15) << 4);
    }
    out += 16;
    if (bits == 5) {
        memset(out, 0, GROUP);
        for (int g = 0; g < LANES; g++)
            for (int i = 0; i < GROUP; i++) out[i] |= (uint8_t)(codes[g * GROUP + i] >> 4 << g);
        out += GROUP;
    }
    for (const uint8_t *pair = codes; pair < codes + BLOCK; pair += 2 * GROUP, out += GROUP)
        for (int i = 0; i < GROUP; i++) out[i] = (uint8_t)((pair[i] & 15) | (pair[GROUP + i] & 15) << 4);
}

void encode_q4_k(const float *restrict values, uint8_t *restrict out) { encode_shifted(values, 4, out); }
void encode_q5_k(const float *restrict values, uint8_t *restrict out) { encode_shifted(values, 5, out); }

/* 64 bytes of low nibbles for each half of the block, 32 of top bit pairs for each, 16 signed multiples, the unit. */
void encode_q6_k(const float *restrict values, uint8_t *restrict out) {
    enum { GROUP = 16, HALF = LANES * GROUP, TOPS = 128, MULTIPLES = 192, UNIT = 208 };
    Groups groups[2];
    Grids fitted[2];
    float widest = 0;
    for (int half = 0; half < 2; half++) {
        gather_groups(&groups[half], values + half * HALF, GROUP, -32, 31);
        fitted[half] = fit_centred_grids(&groups[half]);
        for (int g = 0; g < LANES; g++)
            if (fabsf(fitted[half].step[g]) > fabsf(widest)) widest = fitted[half].step[g];
    }
    Units units = {unit_for(widest, -128), 0, -128, 127};
    store_16(out + UNIT, to_half(units.step_unit));

    for (int half = 0; half < 2; half++) {
        uint8_t codes[HALF], *nibbles = out + half * 64, *tops = out + TOPS + half * 32;
        Multiples chosen = snap(&groups[half], &fitted[half], units, codes);
        for (int g = 0; g < LANES; g++) out[MULTIPLES + half * LANES + g] = (uint8_t)chosen.steps[g];
        for (int i = 0; i < 64; i++) nibbles[i] = (uint8_t)((codes[i] & 15) | (codes[64 + i] & 15) << 4);
        memset(tops, 0, 32);
        for (int run = 0; run < 4; run++)
            for (int i = 0; i < 32; i++) tops[i] |= (uint8_t)(codes[32 * run + i] >> 4 << 2 * run);
    }
}
