"""Tensors that are rearranged on paper, and read only a few rows at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pymoe.errors import ModelError
from pymoe.files.formats import Format, format_named
from pymoe.kernels.isa import dequantize, has_kernels

F32 = format_named("F32")
#: How `read` holds the formats that have an element for each value. It holds any other as the bytes of each row.
_ELEMENTS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}

Rows = slice | np.ndarray


@dataclass(frozen=True)
class Weight:
    """`count` matrices of `height` rows: one per expert or head, or else just one. A vector has a value in each row.

    `read(matrix, rows)` gives those rows as they are stored.
    """

    format: Format
    shape: tuple[int, ...]
    read: Callable[[int, Rows], np.ndarray]
    count: int = 1

    @property
    def width(self) -> int:
        return 1 if len(self.shape) == 1 and self.format.block == 1 else self.shape[-1]

    @property
    def height(self) -> int:
        return math.prod(self.shape) // (self.count * self.width)

    def values(self, matrix: int = 0, rows: Rows = slice(None)) -> np.ndarray:
        """Rows of one matrix, as float32 [rows, width]."""
        stored = self.read(matrix, rows)
        if self.format.name == "BF16":
            return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        if self.format.name in _ELEMENTS:
            return stored.astype(np.float32, copy=False)
        if not has_kernels(self.format):
            raise ModelError(f"a tensor is stored as {self.format.name}, which pymoe cannot decode")
        return dequantize(stored, self.format)

    def rows(self, chosen: Rows) -> "Weight":
        """Some rows of each matrix."""
        kept = np.arange(self.height)[chosen]
        shape = (len(kept),) if len(self.shape) == 1 else (*self.shape[:-2], len(kept), self.width)
        return replace(self, shape=shape, read=lambda matrix, rows: self.read(matrix, kept[rows]))

    def divided(self, count: int) -> "Weight":
        """The same rows as `count` matrices: either as many as there are, or equal parts of the only one."""
        if count == self.count:
            return self
        parts = np.arange(self.height).reshape(count, -1)
        return replace(self, count=count, read=lambda matrix, rows: self.read(0, parts[matrix, rows]))

    def columns(self, chosen: Rows) -> "Weight":
        self._require_elements()
        kept = np.arange(self.width)[chosen]
        shape = (*self.shape[:-1], len(kept))
        return replace(self, shape=shape, read=lambda matrix, rows: self.read(matrix, rows).take(kept, axis=1))

    def transposed(self) -> "Weight":
        self._require_elements()
        shape = (*self.shape[:-2], self.width, self.height)
        return replace(self, shape=shape, read=lambda matrix, rows: self.read(matrix, slice(None)).T[rows])

    def computed(self, function: Callable[[np.ndarray], np.ndarray]) -> "Weight":
        """A function of all the values, taken at once and in double precision: for small tensors only."""
        values = np.stack([self.values(matrix) for matrix in range(self.count)])
        return constant(function(values.reshape(self.shape).astype(np.float64)))

    def _require_elements(self) -> None:
        if self.format.name not in _ELEMENTS or len(self.shape) < 2:
            raise ValueError(f"expected a matrix of floats, not {self.format.name}")


def constant(values: np.ndarray) -> Weight:
    rows = values.astype(np.float32).reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
    return Weight(F32, values.shape, lambda _, chosen: rows[chosen])


def stack(matrices: Sequence[Weight]) -> Weight:
    first = matrices[0]
    if len(first.shape) != 2 or any((each.format, each.shape) != (first.format, first.shape) for each in matrices):
        raise ValueError("expected matrices of one shape and type")
    shape = (len(matrices), *first.shape)
    return Weight(first.format, shape, lambda matrix, rows: matrices[matrix].read(0, rows), len(matrices))


def joined(parts: Sequence[Weight], factor: float = 1) -> Weight:
    """One matrix from its runs of rows, times a factor."""
    first, starts = parts[0], np.cumsum([0, *(part.height for part in parts)])
    if any((part.format, part.shape[1:]) != (first.format, (first.width,)) for part in parts):
        raise ModelError("the shards of a table differ in type or width")
    is_plain = factor == 1 and first.format.name in _ELEMENTS

    def read(_: int, rows: Rows) -> np.ndarray:
        wanted = np.arange(*rows.indices(starts[-1])) if isinstance(rows, slice) else rows
        owners = np.searchsorted(starts, wanted, "right") - 1
        runs = zip(*(np.split(each, np.flatnonzero(np.diff(owners)) + 1) for each in (owners, wanted)), strict=True)
        found = [(parts[owner[0]], run - starts[owner[0]]) for owner, run in runs]
        return np.concatenate([part.read(0, run) if is_plain else part.values(0, run) * factor for part, run in found])

    return Weight(first.format if is_plain else F32, (int(starts[-1]), first.width), read)


def whole_numbers(weight: Weight) -> np.ndarray:
    if weight.format.name not in ("I32", "I64"):
        raise ModelError(f"a table of whole numbers is stored as {weight.format.name}; expected I32 or I64")
    return weight.read(0, slice(None)).view(f"<i{weight.format.block_bytes}")


def integers(weight: Weight) -> Weight:
    """In 32 bits."""
    rows = whole_numbers(weight).astype("<i4").view(np.uint8)
    return Weight(format_named("I32"), weight.shape, lambda _, chosen: rows[chosen])


def stored_weight(path: Path, offset: int, format: Format, shape: tuple[int, ...]) -> Weight:
    """A tensor in a file. Each read maps it anew, so pages leave the process as soon as their rows are done with."""

    def read(matrix: int, rows: Rows) -> np.ndarray:
        size = (weight.height, format.row_bytes(weight.width))
        try:
            mapped = np.memmap(path, np.uint8, "r", offset + matrix * math.prod(size), size)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', 'it has become shorter')}") from None
        return np.asarray(mapped).view(_ELEMENTS.get(format.name, "u1"))[rows]

    weight = Weight(format, shape, read, shape[0] if len(shape) == 3 and shape[1] > 1 else 1)
    return weight
