/* One instruction set's kernels. Each family's contract is in its header under kernels/. */
#pragma once

#include "kernels/attention.h"
#include "kernels/products.h"
#include "kernels/recurrent.h"
#include "kernels/rows.h"

typedef struct {
    pm_format formats[PM_FORMAT_LIMIT]; /* by GGML type id */
    pm_row_kernels rows;
    pm_attention_kernels attention;
    pm_recurrent_kernels recurrent;
} pm_kernels;

/* Instruction sets are numbered from 0, slowest first. The name is NULL past the last. */
const char *pm_isa_name(int isa);
bool pm_isa_supported(int isa);
void pm_isa_install(int isa, pm_kernels *kernels);
