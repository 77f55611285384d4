/* Cutting a matrix product into batches (a slice of the weights and the tokens that meet it), and those into items. */
#pragma once

#include "ops/ops.h"

enum { BATCH_TOKENS = 192 }; /* the most; unpacking is then a hundredth of the work */

typedef struct {
    int slice, first, count; /* picks [first, first + count) */
} batch;

/* The start of a product's workspace. A pick is a token meeting a slice. With a routing, picks are sorted by
 * expert, whether or not the expert is here, so `glu` and `down` agree on them. */
typedef struct {
    int count;
    int panel_rows;
    int panels, item_panels; /* of a slice; in an item */
    int units, unit_items;   /* pieces of work that each span all panels; the items that one gives each node */
    batch *batches;
    const int32_t *tokens; /* [picks] */
    int32_t *places;       /* [picks], with a routing only: the place in it, and the weight there */
    float *weights;
    char *narrow_rows; /* for adapters.c */
} batch_list;

size_t pm_batch_workspace(const pm_op *op, int capacity);

/* `routing` may be absent: then every slice meets every token. Batches are in ascending order of slice. */
batch_list *pm_list_batches(const pm_op *op, const pm_worker *worker, const pm_value *routing);

/* Choose the panels in an item, so that the items of `units` pieces of work keep every thread busy. Returns the
 * items, which are numbered by node, then by unit, then by place in the node's panels. */
int pm_cut_panels(batch_list *list, const pm_worker *worker, int units, int fewest_items, int most_panels);
