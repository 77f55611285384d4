"""Reading weights into memory of our own. Unlike a map, a read reports a file that has shrunk instead of crashing."""

import mmap
import os
import weakref
from bisect import bisect_right
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pymoe import system
from pymoe.errors import ModelError
from pymoe.files.model_file import ModelFile, Tensor

#: Direct reads start and end on multiples of this, in the file and in memory.
SECTOR = max(4096, mmap.PAGESIZE)


def whole_sectors(size: int) -> int:
    return -(-size // SECTOR) * SECTOR


class Extent(NamedTuple):
    path: Path
    offset: int
    size: int

    @property
    def lead(self) -> int:
        """The bytes that come before it in its first sector."""
        return self.offset % SECTOR

    @property
    def span(self) -> int:
        return whole_sectors(self.lead + self.size)


class Locator:
    """Finds views of a mapped model in its files, without touching their bytes."""

    def __init__(self, file: ModelFile) -> None:
        self._tensors = sorted(file.tensors.values(), key=lambda tensor: (tensor.data.ctypes.data, tensor.nbytes))
        self._starts = [tensor.data.ctypes.data for tensor in self._tensors]

    def tensor_at(self, address: int) -> Tensor | None:
        """None for memory that is no part of a file, such as a tensor that was decoded at load."""
        index = bisect_right(self._starts, address) - 1
        return (
            self._tensors[index] if index >= 0 and address < self._starts[index] + self._tensors[index].nbytes else None
        )

    def extent(self, view: np.ndarray) -> Extent | None:
        """The view must be contiguous."""
        address = view.ctypes.data
        if (tensor := self.tensor_at(address)) is None:
            return None
        return Extent(tensor.path, tensor.offset + address - tensor.data.ctypes.data, view.nbytes)


class Reader:
    """Any number of threads may read at once. With `direct`, reads leave nothing in the system's page cache."""

    def __init__(self, file: ModelFile, direct: bool) -> None:
        self._descriptors: dict[Path, int] = {}
        weakref.finalize(self, _close, self._descriptors)
        for path in file.paths:
            try:
                self._descriptors[path] = system.open_for_reads(path, uncached=direct)
            except OSError as error:
                raise ModelError(f"{path}: cannot open the file: {error.strerror}") from None
        self._opened = {path: os.fstat(descriptor) for path, descriptor in self._descriptors.items()}

    def read(self, extent: Extent, memory: np.ndarray) -> None:
        """Fill `memory`, which starts on a sector, with the extent's sectors. The extent then begins at its `lead`."""
        path, lead, done = extent.path, extent.lead, 0
        target = memory[: extent.span]
        while done < lead + extent.size:
            try:
                count = system.read_at(self._descriptors[path], target[done:], extent.offset - lead + done)
            except OSError as error:
                self.check_unchanged()
                raise ModelError(f"{path}: cannot read the file: {error.strerror}") from None
            if not count:
                self.check_unchanged()
                raise ModelError(f"{path}: the file ends before byte {extent.offset + extent.size:,}")
            done += count

    def check_unchanged(self) -> None:
        """Weights that are read now must belong with those that were read before."""
        for path, descriptor in self._descriptors.items():
            try:
                now, before = os.fstat(descriptor), self._opened[path]
            except OSError as error:
                raise ModelError(f"{path}: cannot read the file: {error.strerror}") from None
            if now.st_size < before.st_size:
                change = f"has shrunk from {before.st_size:,} to {now.st_size:,} bytes"
            elif now.st_mtime_ns != before.st_mtime_ns:
                change = "was written to"
            elif before.st_nlink and not now.st_nlink:
                change = "was deleted or replaced"
            else:
                continue
            raise ModelError(f"{path}: the file {change} while the model was reading from it; load it again")


def _close(descriptors: dict[Path, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
