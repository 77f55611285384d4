/* Rounding one block of many rows, where columns differ in weight and later ones can make up for earlier ones. */
#ifndef PYMOE_QUANTIZE_FEEDBACK_H
#define PYMOE_QUANTIZE_FEEDBACK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* value = level * step + origin. A group's step and origin are multiples of two halves that its block stores. */
typedef struct {
    int block, group; /* at most 256 values in at most 16 groups */
    float first, last, first_multiple, last_multiple;
    bool is_shifted, is_uneven; /* whether it has origins, and whether its levels are IQ4's */
} GridFormat;

typedef struct {
    size_t rows, stride;
    float *values;         /* [rows][block], finite. They become the errors. */
    const float *targets;  /* the values, with what earlier blocks have fed to them */
    const float *weights;  /* [block], near 1 */
    const float *feedback; /* [block][stride] or NULL: how much of each earlier column's error a column takes on */
    int8_t *levels;        /* [rows][block] */
    int8_t *multiples;     /* [rows][steps, origins][groups] */
    uint16_t *units;       /* [rows][steps, origins] */
} Rounding;

void round_blocks(const GridFormat *format, const Rounding *job);

#endif
