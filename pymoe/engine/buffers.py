"""Counted references to the memory that sequences hold, and pools that reuse it."""

import numpy as np

from pymoe.system import reserve


class Buffer:
    """Goes back to its pool when the last sequence lets go of it."""

    def __init__(self, data: np.ndarray, pool: "BufferPool | None" = None) -> None:
        self.data, self.address, self._pool = data, data.ctypes.data, pool
        #: In a page, the end of what has been written. Only a sequence that ends there may write on without a copy.
        self.filled = 0

    def __del__(self) -> None:
        if self._pool and len(self._pool.spare) < self._pool.most_spare:
            self._pool.spare.append(self.data)


class BufferPool:
    def __init__(self, size: int, most_spare: int) -> None:
        self.size, self.most_spare = size, most_spare
        self.spare: list[np.ndarray] = []

    def take(self) -> Buffer:
        """Its content is whatever was left there."""
        try:
            return Buffer(self.spare.pop(), self)
        except IndexError:
            return Buffer(reserve(self.size), self)
