/* Cutting a matrix product into batches (one slice of the weights and the tokens that meet it), and those into items.
 */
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
    int panels, item_panels, batch_items; /* of a slice; in an item; items that cover a slice */
    batch *batches;
    const int32_t *tokens; /* [picks] */
    int32_t *slots;        /* [picks], with a routing only: the place in it, and the weight there */
    float *weights;
} batch_list;

size_t pm_batch_workspace(const pm_op *op, int capacity);

/* `routing` may be absent: then every slice meets every token. Batches are in ascending order of slice. */
batch_list *pm_list_batches(const pm_op *op, const pm_worker *worker, const pm_value *routing);

/* Choose the panels in an item, so that `units` times a slice's items keep every thread busy. Returns the items. */
int pm_cut_panels(batch_list *list, const pm_worker *worker, int units, int fewest_items, int most_panels);
