"""The choice of instruction set, and decoding with it."""

import os
from functools import cache

import numpy as np

from pymoe.errors import InputError
from pymoe.files.formats import Format
from pymoe.kernels._kernels import Kernels, supported


def chosen_kernels() -> Kernels:
    """The best kernels that the CPU has, or those that PYMOE_ISA names."""
    return _kernels_named(os.environ.get("PYMOE_ISA", "").strip().lower())


@cache
def _kernels_named(name: str) -> Kernels:
    if name and name not in supported():
        raise InputError(f"PYMOE_ISA is {name!r}; this CPU runs {', '.join(supported())}")
    return Kernels(name or supported()[-1])


def has_kernels(format: Format) -> bool:
    return chosen_kernels().handles(format.id)


def dequantize(data: np.ndarray, format: Format) -> np.ndarray:
    """uint8 [..., row bytes] -> float32 [..., columns]."""
    values = np.empty((*data.shape[:-1], data.shape[-1] // format.block_bytes * format.block), np.float32)
    chosen_kernels().dequantize(format.id, np.ascontiguousarray(data).reshape(-1), values.reshape(-1))
    return values
