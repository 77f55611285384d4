"""Print grid_tables.h from the grids in the gguf package."""

import textwrap

import numpy as np
from gguf import quants

HEADER = """\
/* The grids of the IQ formats, which ggml defines. `python grid_tables.py > grid_tables.h` writes this file.
 *
 * An entry is 16 bits of level numbers, first weight lowest: two bits each for eight weights, or four each for four. */
#pragma once"""


def table(name: str) -> str:
    format = getattr(quants, name)
    format.init_grid()
    entries, weights = format.grid_shape
    levels = np.searchsorted(format.grid_map, format.grid.reshape(entries, weights))
    packed = (levels << np.arange(0, 16, 16 // weights)).sum(axis=1)
    lines = textwrap.wrap(" ".join(f"E(0x{entry:04x})" for entry in packed), 114)
    return " \\\n    ".join([f"#define {name}_GRID(E)", *lines])


if __name__ == "__main__":
    print(HEADER, *map(table, ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]), sep="\n\n")
