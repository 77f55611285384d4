/* Fitting evenly spaced grids to groups of values by least squares, with one group in each vector lane. */
#ifndef PYMOE_QUANTIZE_GRIDS_H
#define PYMOE_QUANTIZE_GRIDS_H

#include <stdint.h>

/* Eight lanes of three sums, with their inputs, about fill the 16 four-float registers of the plainest CPUs. */
enum { LANES = 8, MAX_GROUP = 32 };

typedef struct {
    int size;                    /* values in a group */
    float first_code, last_code; /* the codes are the integers between these */
    float values[MAX_GROUP][LANES];
    float least[LANES], most[LANES], sum[LANES];
} Groups;

/* value = origin + step * code */
typedef struct {
    float step[LANES], origin[LANES];
} Grids;

/* Sums over each group, from which the squared error of any grid under the same codes follows. */
typedef struct {
    float code[LANES], code_code[LANES], code_value[LANES];
} Tally;

/* values: [LANES, size] */
void gather_groups(Groups *groups, const float *values, int size, int first_code, int last_code);

/* Both give each value the code of the nearest grid point. codes: [LANES, size], counted from `first_code`. */
Tally tally_codes(const Groups *groups, const Grids *grids);
void write_codes(const Groups *groups, const Grids *grids, uint8_t *codes);

/* The squared error less the sum of the squared values, which no choice changes. */
static inline float grid_cost(const Groups *groups, const Tally *tally, int lane, float step, float origin) {
    return step * (step * tally->code_code[lane] + 2 * (origin * tally->code[lane] - tally->code_value[lane])) +
           origin * (origin * (float)groups->size - 2 * groups->sum[lane]);
}

/* Codes from 0, steps of at least 0 and origins of at most 0. */
Grids fit_shifted_grids(const Groups *groups);
/* Signed codes, steps of either sign and origins of 0. */
Grids fit_centred_grids(const Groups *groups);

#endif
