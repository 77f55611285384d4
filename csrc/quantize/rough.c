/* Two-bit copies of rows, for ranking. */
#include "numbers.h"
#include "quantize.h"

enum { BLOCK = 256, BLOCK_BYTES = 66, SUMS = 16 }; /* several sums, since a compiler may not reorder a single one */

static float total_of(const float sums[SUMS]) {
    float total = 0;
    for (int lane = 0; lane < SUMS; lane++) total += sums[lane];
    return total;
}

RoughRow round_roughly(float *restrict values, int count, const float *restrict factors,
                       const float *restrict directions, const float *restrict amounts, uint8_t *restrict out) {
    float squares[SUMS] = {0}, products[SUMS] = {0}, levels[SUMS] = {0};
    for (int i = 0; i < count; i++) {
        float value = values[i] * factors[i];
        for (int k = 0; k < ROUGH_DIRECTIONS; k++) value -= amounts[k] * directions[k * count + i];
        values[i] = value;
    }
    for (int i = 0; i < count; i += SUMS)
        for (int lane = 0; lane < SUMS; lane++) squares[lane] += values[i + lane] * values[i + lane];
    const float energy = total_of(squares), step = sqrtf(energy / (float)count); /* the best step for normal values */

    const int blocks = (count + BLOCK - 1) / BLOCK;
    memset(out, 0, (size_t)blocks * BLOCK_BYTES);
    for (int group = 0; group < count / 32; group++) {
        uint8_t *bytes = out + group / 8 * BLOCK_BYTES + group / 4 % 2 * 32;
        int32_t codes[32];
        const float *some = values + 32 * group;
        for (int j = 0; j < 32; j++) codes[j] = (some[j] >= -step) + (some[j] >= 0) + (some[j] >= step);
        for (int j = 0; j < 32; j++) bytes[j] |= (uint8_t)(codes[j] << group % 4 * 2);
        for (int j = 0; j < 32; j += SUMS)
            for (int lane = 0; lane < SUMS; lane++) {
                const float level = (float)codes[j + lane] - 1.5f;
                products[lane] += level * some[j + lane], levels[lane] += level * level;
            }
    }
    /* Least squares would shrink every score, and the best ones most. This scale leaves the error orthogonal. */
    const uint16_t half = to_half(lesser(energy * reciprocal(total_of(products)), LARGEST_HALF));
    for (int block = 0; block < blocks; block++) store_16(out + block * BLOCK_BYTES + 64, half);
    const float scale = from_half(half), error = scale * (scale * total_of(levels) - 2 * total_of(products)) + energy;
    return (RoughRow){scale, sqrtf(greater(0, error) / (float)count)};
}
