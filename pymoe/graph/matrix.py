"""Weights as a graph names them: views of a file's bytes. The store says where the kernels find them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymoe.files.formats import Format


class Key(NamedTuple):
    type: int
    rows: int
    columns: int
    stride: int
    addresses: bytes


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

    def row_range(self, start: int, stop: int) -> "Matrix":
        whole = self.slices
        slices = whole[:, start:stop] if isinstance(whole, np.ndarray) else [part[start:stop] for part in whole]
        bias = None if self.bias is None else np.ascontiguousarray(self.bias[:, start:stop])
        return replace(self, slices=slices, bias=bias)

    def times(self, factor: float) -> "Matrix":
        scales = np.full(self.count, factor, np.float32) * (1 if self.scales is None else self.scales)
        return replace(self, scales=scales, bias=None if self.bias is None else self.bias * np.float32(factor))
