"""Print grid_tables.h from the gguf package's grids: `python csrc/kernels/grid_tables.py > csrc/kernels/grid_tables.h`."""

import textwrap

import numpy as np
from gguf import quants

HEADER = """\
/* The grids of the IQ formats, which ggml defines. Written by grid_tables.py from the gguf package's copies.
 *
 * An entry is 16 bits of level numbers. From the lowest bit, eight weights take two bits each in the order
 * 0 2 4 6 1 3 5 7, and four weights take four bits each in the order 0 2 1 3. */
#pragma once

#include <stdint.h>

/* clang-format off */"""
ORDERS = {8: [0, 2, 4, 6, 1, 3, 5, 7], 4: [0, 2, 1, 3]}


def table(name: str) -> str:
    format = getattr(quants, name)
    format.init_grid()
    entries, weights = format.grid_shape
    levels = np.searchsorted(format.grid_map, format.grid.reshape(entries, weights))
    packed = (levels[:, ORDERS[weights]] << np.arange(0, 16, 16 // weights)).sum(axis=1)
    lines = textwrap.indent(textwrap.fill(" ".join(f"0x{entry:04x}," for entry in packed), 116), "    ")
    return f"static _Alignas(64) const uint16_t {name.lower()}_grid[{entries}] = {{\n{lines}\n}};"


if __name__ == "__main__":
    print(HEADER, *map(table, ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]), sep="\n\n")
