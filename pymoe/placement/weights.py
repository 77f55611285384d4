"""The matrices that a model's graphs read, and where in its files their bytes lie."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymoe import system
from pymoe.engine.store import Weights
from pymoe.files.reader import Extent, Locator, Reader
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Op
from pymoe.kernels._runtime import Kind


class Experts(NamedTuple):
    """The two ops that run a layer's routed experts, or one rank's part of them."""

    glu: Op
    down: Op

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.glu.matrices + self.down.matrices

    @property
    def expert_bytes(self) -> int:
        return sum(matrix.slice_bytes for matrix in self.matrices)


class Inventory:
    """A model's matrices and its drafters', by the way in which they are read.

    Those that were decoded at load are in no file. They are tiny, stay where they are, and are not listed.
    """

    def __init__(self, parts: Sequence[Weights]) -> None:
        self.files = list(dict.fromkeys(part.file for part in parts))
        self._locators = [Locator(file) for file in self.files]
        ops = [op for part in parts for op in part.ops if op.matrices]
        layers = (Experts(op.sources[0], op) for op in ops if op.kind == Kind.DOWN)
        #: A token reads a few experts of each layer.
        self.layers = [layer for layer in layers if all(map(self._is_in_file, layer.matrices))]
        routed = {op for layer in self.layers for op in layer}
        #: Every token reads these whole.
        self.dense = self._distinct([op for op in ops if op.kind != Kind.EMBED and op not in routed])
        #: Embeddings: a token reads a row.
        self.tables = self._distinct([op for op in ops if op.kind == Kind.EMBED])

    @property
    def multiplied(self) -> list[Matrix]:
        """All but the tables, those whose bytes are read most often first."""
        return self.dense + [matrix for layer in self.layers for matrix in layer.matrices]

    def extent(self, view: np.ndarray) -> Extent:
        """From the first byte of [rows, row bytes] to the last. Its rows may lie apart."""
        first = next(extent for locator in self._locators if (extent := locator.extent(view[0])))
        return first._replace(size=(len(view) - 1) * view.strides[0] + view.shape[1])

    def _is_in_file(self, matrix: Matrix) -> bool:
        return any(locator.tensor_at(matrix.slices[0].ctypes.data) for locator in self._locators)

    def _distinct(self, ops: Sequence[Op]) -> list[Matrix]:
        return list({matrix.key: matrix for op in ops for matrix in op.matrices if self._is_in_file(matrix)}.values())


class Files:
    """Reads an inventory's files without touching their maps. With `direct`, that leaves nothing in the page cache."""

    def __init__(self, inventory: Inventory, direct: bool) -> None:
        self._inventory, self._readers = inventory, [Reader(file, direct) for file in inventory.files]
        pairs = zip(inventory.files, self._readers, strict=True)
        self._reader_of = {path: reader for file, reader in pairs for path in file.paths}

    def read(self, extent: Extent, memory: np.ndarray) -> None:
        self._reader_of[extent.path].read(extent, memory)

    def copy_of(self, view: np.ndarray) -> np.ndarray:
        """The same [rows, row bytes], in fresh memory."""
        extent = self._inventory.extent(view)
        self.read(extent, memory := system.reserve(extent.span))
        return np.ndarray(view.shape, np.uint8, memory, extent.lead, view.strides)

    def check_unchanged(self) -> None:
        for reader in self._readers:
            reader.check_unchanged()


def stored_bytes(matrix: Matrix) -> int:
    return (matrix.count - len(matrix.absent)) * matrix.slice_bytes
