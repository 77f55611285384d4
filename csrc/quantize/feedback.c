/* Rounding to any of the grid formats, by weighted least squares and with each error fed to the columns after it.
 * Rows share their weights and their feedback, so each takes one lane. */
#include "feedback.h"

#include "numbers.h"

enum { ROWS = 16, BLOCK = 256, GROUPS = 16, TRIALS = 7 };
typedef float lanes[ROWS];
/* Unrolled, these loops would no longer be vectorised. */
#define EACH _Pragma("GCC unroll 1") for (int r = 0; r < ROWS; r++)
#define INLINE static inline __attribute__((always_inline))
/* The same arithmetic in wider vectors, where the loader can choose. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#define WIDEST __attribute__((target_clones("avx2", "default")))
#else
#define WIDEST
#endif

static const float UNEVEN[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

/* The levels nearest to (x - origin) * inverse. */
INLINE void nearest_levels(const GridFormat *f, const lanes x, const lanes origin, const lanes inverse, lanes levels) {
    lanes scaled;
    EACH scaled[r] = (x[r] - origin[r]) * inverse[r];
    if (!f->is_uneven) {
        EACH levels[r] = nearest(lesser(greater(scaled[r], f->first), f->last));
        return;
    }
    EACH levels[r] = UNEVEN[0];
    for (int i = 1; i < 16; i++) EACH levels[r] = scaled[r] > (UNEVEN[i - 1] + UNEVEN[i]) / 2 ? UNEVEN[i] : levels[r];
}

/* Weighted sums over a group, from which the error of any grid under the same levels follows. */
typedef struct {
    float one;
    lanes value, level, level_level, level_value;
} Sums;

INLINE void tally(const GridFormat *f, lanes *x, const float *weights, const lanes step, const lanes origin, Sums *s) {
    lanes inverse, levels;
    EACH inverse[r] = reciprocal(step[r]), s->level[r] = s->level_level[r] = s->level_value[r] = 0;
    for (int i = 0; i < f->group; i++) {
        nearest_levels(f, x[i], origin, inverse, levels);
        EACH {
            const float weighted = weights[i] * levels[r];
            s->level[r] += weighted, s->level_level[r] += weighted * levels[r], s->level_value[r] += weighted * x[i][r];
        }
    }
}

INLINE Sums open_sums(const GridFormat *f, lanes *x, const float *weights) {
    Sums s = {0};
    for (int i = 0; i < f->group; i++) {
        s.one += weights[i];
        EACH s.value[r] += weights[i] * x[i][r];
    }
    return s;
}

/* The squared error, less what no grid changes. */
INLINE float cost_of(const Sums *s, int r, float step, float origin) {
    return step * (step * s->level_level[r] + 2 * (origin * s->level[r] - s->level_value[r])) +
           origin * (origin * s->one - 2 * s->value[r]);
}

/* Spreads the levels over the group's range in several ways, and refits each. Origins are at most 0.
 * The `spare` first and last ways are left out. */
INLINE void fit(const GridFormat *f, lanes *x, const float *weights, int spare, lanes best_step, lanes best_origin) {
    Sums s = open_sums(f, x, weights);
    lanes least = {0}, most = {0}, best = {0}, step, origin;
    for (int i = 0; i < f->group; i++) EACH least[r] = lesser(least[r], x[i][r]), most[r] = greater(most[r], x[i][r]);
    EACH best_step[r] = best_origin[r] = 0;
    const float reach = f->is_shifted ? f->last : f->first;
    const float nudge = f->is_uneven ? 0.04f : lesser(0.06f, 0.6f / (f->last - f->first));
    for (int trial = spare; trial < TRIALS - spare; trial++) {
        const float stretch = 1 + (float)(trial - 2) * nudge;
        EACH {
            const float range = most[r] - least[r], peak = most[r] > -least[r] ? most[r] : least[r];
            step[r] = (f->is_shifted ? range : peak) / (reach * stretch);
            origin[r] = f->is_shifted ? least[r] + (range - step[r] * reach) / 2 : 0;
        }
        tally(f, x, weights, step, origin, &s);
        EACH {
            const float spread = s.one * s.level_level[r] - s.level[r] * s.level[r];
            const float free = (s.level_level[r] * s.value[r] - s.level[r] * s.level_value[r]) * reciprocal(spread);
            const float shift = f->is_shifted ? lesser(spread > 1e-4f * s.one * s.one ? free : least[r], 0) : 0;
            const float slope = (s.level_value[r] - shift * s.level[r]) * reciprocal(s.level_level[r]);
            const float cost = cost_of(&s, r, slope, shift);
            const bool wins = cost < best[r];
            best[r] = wins ? cost : best[r];
            best_step[r] = wins ? slope : best_step[r], best_origin[r] = wins ? shift : best_origin[r];
        }
    }
}

/* Among the stored multiples near the fitted grid, those that suit the group as it now stands. */
INLINE void snap(const GridFormat *f, lanes *x, const float *weights, lanes *units, lanes *fitted, lanes *chosen) {
    Sums s = open_sums(f, x, weights);
    lanes best, tried[2], step, origin;
    EACH best[r] = INFINITY, chosen[0][r] = chosen[1][r] = 0;
    for (int trial = 0; trial < (f->is_shifted ? 9 : 3); trial++) {
        for (int part = 0; part < 2; part++)
            EACH {
                const float aside = (float)((part ? trial / 3 : trial % 3) - 1);
                const float wanted = fitted[part][r] * reciprocal(units[part][r]) + aside;
                tried[part][r] = nearest(lesser(greater(wanted, f->first_multiple), f->last_multiple));
            }
        EACH step[r] = tried[0][r] * units[0][r], origin[r] = tried[1][r] * units[1][r];
        tally(f, x, weights, step, origin, &s);
        EACH {
            const float cost = cost_of(&s, r, step[r], origin[r]);
            const bool wins = cost < best[r];
            best[r] = wins ? cost : best[r];
            for (int part = 0; part < 2; part++) chosen[part][r] = wins ? tried[part][r] : chosen[part][r];
        }
    }
}

/* A half. Subnormal ones are rounded away from zero, or a block of small values would be lost. */
static float as_unit(float value) {
    const float size = lesser(fabsf(value), LARGEST_HALF);
    const uint16_t half = to_half(size);
    return copysignf(from_half((uint16_t)(half + (size < 0x1p-14f && from_half(half) < size))), value);
}

INLINE void feed(lanes *targets, lanes *errors, const float *feedback, size_t stride, int column, int from, int to) {
    lanes sum = {0};
    for (int earlier = from; earlier < to; earlier++)
        EACH sum[r] += feedback[(size_t)column * stride + (size_t)earlier] * errors[earlier][r];
    EACH targets[column][r] += sum[r];
}

WIDEST static void round_rows(GridFormat format, const Rounding *job, size_t first_row, int rows) {
    const GridFormat *f = &format; /* a copy, which no store can change */
    lanes targets[BLOCK] = {{0}}, errors[BLOCK] = {{0}}, fitted[GROUPS][2], units[2] = {{0}};
    const int groups = f->block / f->group;
    for (int r = 0; r < rows; r++)
        for (int i = 0; i < f->block; i++) {
            const size_t at = (first_row + (size_t)r) * (size_t)f->block + (size_t)i;
            targets[i][r] = job->targets[at], errors[i][r] = job->values[at];
        }
    for (int g = 0; g < groups; g++) {
        fit(f, targets + g * f->group, job->weights + g * f->group, job->feedback ? 2 : 0, fitted[g][0], fitted[g][1]);
        for (int part = 0; part < 2; part++)
            EACH if (fabsf(fitted[g][part][r]) > fabsf(units[part][r])) units[part][r] = fitted[g][part][r];
    }
    const float widest = f->first_multiple < 0 ? f->first_multiple : f->last_multiple;
    for (int part = 0; part < 2; part++)
        EACH units[part][r] = as_unit(units[part][r] / widest);

    for (int g = 0, start = 0; g < groups; g++, start += f->group) {
        lanes chosen[2], step, origin, inverse, levels;
        for (int i = start; job->feedback && i < start + f->group; i++)
            feed(targets, errors, job->feedback, job->stride, i, 0, start);
        if (job->feedback) fit(f, targets + start, job->weights + start, 0, fitted[g][0], fitted[g][1]);
        snap(f, targets + start, job->weights + start, units, fitted[g], chosen);
        EACH step[r] = chosen[0][r] * units[0][r], origin[r] = chosen[1][r] * units[1][r];
        EACH inverse[r] = reciprocal(step[r]);
        for (int i = start; i < start + f->group; i++) {
            if (job->feedback) feed(targets, errors, job->feedback, job->stride, i, start, i);
            nearest_levels(f, targets[i], origin, inverse, levels);
            EACH errors[i][r] -= origin[r] + step[r] * levels[r], targets[i][r] = levels[r];
        }
        for (int r = 0; r < rows; r++)
            for (size_t part = 0, row = first_row + (size_t)r; part < 2; part++)
                job->multiples[(2 * row + part) * (size_t)groups + (size_t)g] = (int8_t)chosen[part][r];
    }
    for (int r = 0; r < rows; r++) {
        const size_t row = first_row + (size_t)r;
        for (int part = 0; part < 2; part++) job->units[2 * row + (size_t)part] = to_half(units[part][r]);
        for (int i = 0; i < f->block; i++) {
            job->levels[row * (size_t)f->block + (size_t)i] = (int8_t)targets[i][r];
            job->values[row * (size_t)f->block + (size_t)i] = errors[i][r];
        }
    }
}

void round_blocks(const GridFormat *format, const Rounding *job) {
    for (size_t row = 0; row < job->rows; row += ROWS)
        round_rows(*format, job, row, job->rows - row < ROWS ? (int)(job->rows - row) : ROWS);
}
