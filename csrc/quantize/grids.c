/* The error has many local minima in a grid's step and origin. From each of a few trial grids we take the codes, and
 * then the best grid for those codes, whose error follows from three sums without another pass over the values. */
#include "grids.h"

#include "numbers.h"

/* How far, in steps, a trial grid stops short of the group's least and greatest values. */
static const float TRIMS[][2] = {
    {0, 0},         {0.4f, 0},      {0, 0.4f},        {0.4f, 0.4f}, {-0.35f, 0},  {0, -0.35f},
    {-0.35f, 0.4f}, {0.4f, -0.35f}, {-0.35f, -0.35f}, {0.8f, 0.2f}, {0.2f, 0.8f},
};
/* Where a centred trial grid puts the group's largest magnitude, in steps beyond its first code. */
static const float OVERSHOOTS[] = {0, 0.4f, -0.4f, -0.8f, -1.2f, -1.7f, -2.2f, -2.8f, -3.4f, -4, -5};

void gather_groups(Groups *groups, const float *values, int size, int first_code, int last_code) {
    groups->size = size;
    groups->first_code = (float)first_code;
    groups->last_code = (float)last_code;
    float least[LANES] = {0}, most[LANES] = {0}, sum[LANES] = {0};
    for (int lane = 0; lane < LANES; lane++)
        for (int i = 0; i < size; i++) groups->values[i][lane] = values[lane * size + i];
    for (int i = 0; i < size; i++)
#pragma GCC unroll 1
        for (int lane = 0; lane < LANES; lane++) {
            least[lane] = lesser(least[lane], groups->values[i][lane]);
            most[lane] = greater(most[lane], groups->values[i][lane]);
            sum[lane] += groups->values[i][lane];
        }
    memcpy(groups->least, least, sizeof least);
    memcpy(groups->most, most, sizeof most);
    memcpy(groups->sum, sum, sizeof sum);
}

static inline float code_of(float value, float origin, float inverse_step, float first, float last) {
    return nearest(lesser(greater((value - origin) * inverse_step, first), last));
}

Tally tally_codes(const Groups *groups, const Grids *grids) {
    Tally tally = {0};
    float inverse[LANES], first = groups->first_code, last = groups->last_code;
    for (int lane = 0; lane < LANES; lane++) inverse[lane] = reciprocal(grids->step[lane]);
    for (int i = 0; i < groups->size; i++)
#pragma GCC unroll 2
        for (int lane = 0; lane < LANES; lane++) {
            float value = groups->values[i][lane];
            float code = code_of(value, grids->origin[lane], inverse[lane], first, last);
            tally.code[lane] += code;
            tally.code_code[lane] += code * code;
            tally.code_value[lane] += code * value;
        }
    return tally;
}

void write_codes(const Groups *groups, const Grids *grids, uint8_t *restrict codes) {
    float first = groups->first_code, last = groups->last_code;
    int size = groups->size;
    for (int lane = 0; lane < LANES; lane++) {
        float origin = grids->origin[lane], inverse = reciprocal(grids->step[lane]);
        for (int i = 0; i < size; i++)
            codes[lane * size + i] = (uint8_t)(code_of(groups->values[i][lane], origin, inverse, first, last) - first);
    }
}

typedef struct {
    Grids grids;
    float cost[LANES];
} Best;

/* Indexing, not branching: which trial wins is as good as random. */
static inline void keep_better(Best *best, int lane, float cost, float step, float origin) {
    int wins = cost < best->cost[lane];
    best->grids.step[lane] = (float[]){best->grids.step[lane], step}[wins];
    best->grids.origin[lane] = (float[]){best->grids.origin[lane], origin}[wins];
    best->cost[lane] = lesser(cost, best->cost[lane]);
}

static void try_shifted(const Groups *groups, Grids trial, Best *best) {
    Tally tally = tally_codes(groups, &trial);
    for (int lane = 0; lane < LANES; lane++) {
        /* Codes are integers, so `spread` is 0 or at least 1; at 0 they are all equal, and any origin will do. */
        float code = tally.code[lane], code_code = tally.code_code[lane], code_value = tally.code_value[lane];
        float spread = (float)groups->size * code_code - code * code;
        float free_origin = (code_code * groups->sum[lane] - code * code_value) / greater(spread, 1);
        float origin = lesser(spread > 0 ? free_origin : groups->least[lane], 0);
        float step = greater((code_value - origin * code) / greater(code_code, 1), 0);
        keep_better(best, lane, grid_cost(groups, &tally, lane, step, origin), step, origin);
    }
}

Grids fit_shifted_grids(const Groups *groups) {
    Best best = {0};
    for (size_t t = 0; t < sizeof TRIMS / sizeof *TRIMS; t++) {
        Grids trial;
        float share = 1 / (groups->last_code + TRIMS[t][0] + TRIMS[t][1]);
        for (int lane = 0; lane < LANES; lane++) {
            trial.step[lane] = (groups->most[lane] - groups->least[lane]) * share;
            trial.origin[lane] = groups->least[lane] + TRIMS[t][0] * trial.step[lane];
        }
        try_shifted(groups, trial, &best);
    }
    try_shifted(groups, best.grids, &best);
    return best.grids;
}

Grids fit_centred_grids(const Groups *groups) {
    Best best = {0};
    float peak[LANES];
    for (int lane = 0; lane < LANES; lane++)
        peak[lane] = groups->most[lane] > -groups->least[lane] ? groups->most[lane] : groups->least[lane];
    for (size_t t = 0; t < sizeof OVERSHOOTS / sizeof *OVERSHOOTS; t++) {
        Grids trial = {0};
        for (int lane = 0; lane < LANES; lane++) trial.step[lane] = peak[lane] / (groups->first_code - OVERSHOOTS[t]);
        Tally tally = tally_codes(groups, &trial);
        for (int lane = 0; lane < LANES; lane++) {
            float step = tally.code_value[lane] / greater(tally.code_code[lane], 1);
            keep_better(&best, lane, -step * tally.code_value[lane], step, 0);
        }
    }
    return best.grids;
}
