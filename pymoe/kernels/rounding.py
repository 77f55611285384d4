"""Quantising a matrix so that its products change least, given what its inputs are like."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymoe.errors import InputError
from pymoe.files.formats import Format
from pymoe.kernels import _quantize

_IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
_IQ4_CODES = np.zeros(256, np.uint8)
_IQ4_CODES[_IQ4_LEVELS.view(np.uint8)] = range(16)
#: Every format's scales can reach this, with room for what feedback adds.
_LARGEST = 6e4


class Importance(NamedTuple):
    """The inputs' second moments as (I + feedback).T @ diag(weights) @ (I + feedback)."""

    #: float32 [columns]: the mean square of what later columns cannot stand in for.
    weights: np.ndarray
    #: float32 [columns, columns], zero from the diagonal on: how much of each earlier error a column takes on.
    feedback: np.ndarray | None = None

    @classmethod
    def of(cls, moments: np.ndarray) -> "Importance":
        upper = np.linalg.cholesky(moments[::-1, ::-1])[::-1, ::-1]
        feedback = np.ascontiguousarray((upper / upper.diagonal()).T, np.float32)
        np.fill_diagonal(feedback, 0)
        return cls(np.square(upper.diagonal(), dtype=np.float32), feedback)


class _Block(NamedTuple):
    """One block of each row, as uint8 [rows, ...]. Codes and multiples count from their lowest."""

    codes: np.ndarray
    steps: np.ndarray
    origins: np.ndarray
    step_unit: np.ndarray
    origin_unit: np.ndarray


def _fields(values: np.ndarray, bits: int, run: int, shift: int = 0) -> np.ndarray:
    """Some bits of each value. Consecutive runs of `run` values share bytes, the first run in the lowest bits."""
    runs = (values >> shift & (1 << bits) - 1).reshape(len(values), -1, 8 // bits, run)
    return sum(runs[:, :, index] << bits * index for index in range(8 // bits)).reshape(len(values), -1)  # type: ignore[union-attr]


def _k_scales(b: _Block) -> list[np.ndarray]:
    firsts = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (b.steps, b.origins)]
    return [b.step_unit, b.origin_unit, *firsts, b.steps[:, 4:] & 15 | b.origins[:, 4:] << 4]


class _Grid(NamedTuple):
    group: int
    levels: tuple[int, int]
    multiples: tuple[int, int]
    pack: Callable[[_Block], list[np.ndarray]]


_GRIDS = {
    "Q2_K": _Grid(16, (0, 3), (0, 15), lambda b: [b.steps | b.origins << 4, _fields(b.codes, 2, 32), *b[3:]]),
    "Q3_K": _Grid(
        16,
        (-4, 3),
        (-32, 31),
        lambda b: [
            *(_fields(b.codes, 1, 32, 2), _fields(b.codes, 2, 32)),
            *(_fields(b.steps, 4, 8), _fields(b.steps, 2, 4, 4), b.step_unit),
        ],
    ),
    "Q4_K": _Grid(32, (0, 15), (0, 63), lambda b: [*_k_scales(b), _fields(b.codes, 4, 32)]),
    "Q5_K": _Grid(32, (0, 31), (0, 63), lambda b: [*_k_scales(b), _fields(b.codes, 1, 32, 4), _fields(b.codes, 4, 32)]),
    "Q6_K": _Grid(
        16,
        (-32, 31),
        (-128, 127),
        lambda b: [_fields(b.codes, 4, 64), _fields(b.codes, 2, 32, 4), b.steps ^ 128, b.step_unit],
    ),
    "IQ4_XS": _Grid(
        32,
        (-127, 113),
        (-32, 31),
        lambda b: [b.step_unit, _fields(b.steps, 2, 1, 4), _fields(b.steps, 4, 1), _fields(b.codes, 4, 16)],
    ),
    "IQ4_NL": _Grid(32, (-127, 113), (1, 1), lambda b: [b.step_unit, _fields(b.codes, 4, 16)]),
    "Q4_0": _Grid(32, (-8, 7), (1, 1), lambda b: [b.step_unit, _fields(b.codes, 4, 16)]),
    "Q5_0": _Grid(32, (-16, 15), (1, 1), lambda b: [b.step_unit, _fields(b.codes, 1, 1, 4), _fields(b.codes, 4, 16)]),
}
ROUNDED = tuple(_GRIDS)


def round_matrix(values: np.ndarray, format: Format, importance: Importance | None = None) -> np.ndarray:
    """float32 [rows, columns] as uint8 [rows, row bytes], in any of the formats that are `ROUNDED`."""
    if not (largest := max(values.max(), -values.min())) <= _LARGEST:
        raise InputError(f"{format.name} cannot hold a value of magnitude {largest:g}")
    grid, (rows, columns), is_uneven = _GRIDS[format.name], values.shape, format.name.startswith("IQ4")
    weights, feedback = importance or Importance(np.ones(columns, np.float32))
    weights = np.maximum(weights / (weights.mean() + np.float32(1e-30)), 1e-4, dtype=np.float32)
    shape = format.block, grid.group, *grid.levels, *grid.multiples, grid.levels[0] == 0, is_uneven
    errors = None if feedback is None else np.empty_like(values, order="C")
    out = np.empty((rows, columns // format.block, format.block_bytes), np.uint8)
    for start in range(0, columns, format.block):
        own = slice(start, start + format.block)
        block = values[:, own].copy()
        targets = block if feedback is None or errors is None else block + errors[:, :start] @ feedback[own, :start].T
        within = None if feedback is None else np.ascontiguousarray(feedback[own, own])
        levels, multiples, units = _quantize.round_block(shape, block, targets, weights[own], within)
        if errors is not None:
            errors[:, own] = block
        codes = _IQ4_CODES[levels.view(np.uint8)] if is_uneven else (levels - np.int8(grid.levels[0])).view(np.uint8)
        steps, origins = (multiples - np.int8(grid.multiples[0])).view(np.uint8).swapaxes(0, 1)
        units[:, 1] ^= 0x8000  # origins are stored as what to subtract
        parts = grid.pack(_Block(codes, steps, origins, units.view(np.uint8)[:, :2], units.view(np.uint8)[:, 2:]))
        np.concatenate(parts, axis=1, out=out[:, start // format.block])
    return out.reshape(rows, -1)
