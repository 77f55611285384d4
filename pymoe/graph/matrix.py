"""Weights as a graph names them: views of a file's bytes. The store says where the kernels find them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymoe.errors import ModelError
from pymoe.files.formats import Format


class Key(NamedTuple):
    type: int
    rows: int
    columns: int
    stride: int
    addresses: bytes


class Factors(NamedTuple):
    """A LoRA adapter's change to a matrix: `b @ a` for each slice. The adapter's scale is part of `b`."""

    #: Of the tensor that the adapter changes.
    name: str
    #: float32 [slices, rank, columns] and [slices, rows, rank]. Each slice is contiguous.
    a: np.ndarray
    b: np.ndarray


@dataclass(frozen=True, eq=False)
class Matrix:
    """One or more slices of one shape: a plain matrix, a layer's experts, or a matrix for each head."""

    name: str
    format: Format
    #: Each is uint8 [rows, row bytes], with the same distance between rows.
    slices: np.ndarray | Sequence[np.ndarray] = field(repr=False)
    #: float32 [slices], a factor on the product, and float32 [slices, rows], added after it.
    scales: np.ndarray | None = field(default=None, repr=False)
    bias: np.ndarray | None = field(default=None, repr=False)
    #: The slices that another rank computes. They stand in the list only to keep the others' numbers.
    absent: frozenset[int] = frozenset()
    #: One entry for each of the model's adapters, or none at all.
    adapters: tuple[Factors | None, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        for name, a, b in filter(None, self.adapters):
            found, shape = (len(b), b.shape[1], a.shape[2]), (self.count, self.rows, self.columns)
            if found != shape or (len(a), a.shape[1]) != (len(b), b.shape[2]):
                raise ModelError(f"the adapter is for another model: it takes {name} to be {found}, and it is {shape}")

    @property
    def count(self) -> int:
        return len(self.slices)

    @cached_property
    def rows(self) -> int:
        return self.slices[0].shape[0]

    @cached_property
    def columns(self) -> int:
        return self.slices[0].shape[1] // self.format.block_bytes * self.format.block

    @property
    def slice_bytes(self) -> int:
        return self.slices[0].nbytes

    @property
    def quantized(self) -> bool:
        return self.format.block > 1

    @property
    def stride(self) -> int:
        return self.slices[0].strides[0]

    @property
    def present(self) -> list[int]:
        return [index for index in range(self.count) if index not in self.absent]

    @cached_property
    def addresses(self) -> np.ndarray:
        """Where each slice begins, or 0 if it is absent."""
        if isinstance(self.slices, np.ndarray):
            found = (self.slices.ctypes.data + np.arange(self.count) * self.slices.strides[0]).astype(np.uintp)
        else:
            found = np.array([part.ctypes.data for part in self.slices], np.uintp)
        found[list(self.absent)] = 0
        return found

    @cached_property
    def key(self) -> Key:
        """Equal for matrices that view the same bytes alike, whatever their scales and biases."""
        return Key(self.format.id, self.rows, self.columns, self.stride, self.addresses.tobytes())

    @cached_property
    def adapter_table(self) -> np.ndarray:
        """int64 [adapters, slices, 3]: `pm_factors` in csrc/plan.h."""
        table = np.zeros((len(self.adapters), self.count, 3), np.int64)
        for entries, factors in zip(table, self.adapters, strict=True):
            if factors:
                entries[:] = [(a.ctypes.data, b.ctypes.data, len(a)) for a, b in zip(*factors[1:], strict=True)]
        return table

    def adapters_after(self, change: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]) -> tuple:
        """The adapters for a part or another view of the matrix. `change` gives their new `a` and `b`."""
        return tuple(each and Factors(each.name, *change(each.a, each.b)) for each in self.adapters)

    def row_range(self, start: int, stop: int) -> "Matrix":
        whole = self.slices
        slices = whole[:, start:stop] if isinstance(whole, np.ndarray) else [part[start:stop] for part in whole]
        bias = None if self.bias is None else np.ascontiguousarray(self.bias[:, start:stop])
        return replace(self, slices=slices, bias=bias, adapters=self.adapters_after(lambda a, b: (a, b[:, start:stop])))

    def in_groups(self, count: int) -> "Matrix":
        """A plain matrix without a bias, as that many slices of its rows."""
        scales = None if self.scales is None else np.resize(self.scales, count)
        adapters = self.adapters_after(lambda a, b: (a.repeat(count, 0), b.reshape(count, -1, b.shape[2])))
        slices = self.slices[0].reshape(count, self.rows // count, -1)
        return replace(self, slices=slices, scales=scales, adapters=adapters)

    def times(self, factor: float) -> "Matrix":
        scales = np.full(self.count, factor, np.float32) * (1 if self.scales is None else self.scales)
        return replace(self, scales=scales, bias=None if self.bias is None else self.bias * np.float32(factor))
