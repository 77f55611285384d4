"""What the penalties remember of a sequence's tokens."""

from collections import Counter, deque
from collections.abc import Iterable

import numpy as np


class Counts:
    """How often each token occurs among the last `window`, or among all if that is -1."""

    def __init__(self, window: int, ids: Iterable[int] = ()) -> None:
        self._recent = deque(map(int, ids) if window else (), maxlen=None if window < 0 else window)
        self._counts = Counter(self._recent)

    def add(self, token: int) -> None:
        if self._recent.maxlen == 0:
            return
        if len(self._recent) == self._recent.maxlen:
            oldest = self._recent[0]
            self._counts[oldest] -= 1
            if not self._counts[oldest]:
                del self._counts[oldest]
        self._recent.append(token)
        self._counts[token] += 1

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct tokens, and their counts as float32."""
        size = len(self._counts)
        return np.fromiter(self._counts, np.intp, size), np.fromiter(self._counts.values(), np.float32, size)
