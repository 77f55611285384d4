/* LoRA: each token adds b(a x) to a product, with the factors of its own sequence's adapter.
 *
 * This is part of the product's own items, and so adds no stage. Whichever item first needs a token's a x works it out,
 * and leaves it in the workspace for the others. */
#pragma once

#include "ops/batches.h"

/* What an op with adapters needs besides its own workspace and scratch. */
size_t pm_adapter_workspace(const pm_op *op, int capacity);
size_t pm_adapter_scratch(const pm_op *op);

/* Forget the last step's a x. The op's own workspace takes `used` bytes in this step. */
void pm_prepare_adapters(const pm_op *op, const pm_worker *worker, size_t used);

/* Add to the sums of a batch's product with the rows from `row` on of `matrix`, which is one of the op's. */
void pm_add_adapters(const pm_op *op, const pm_worker *worker, const pm_matrix *matrix, batch b, int row,
                     const pm_product *product, void *scratch);
