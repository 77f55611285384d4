"""What the penalties remember of a sequence's tokens."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence

import numpy as np

#: A longer run counts as this long. At the usual base of 1.75, its penalty has long passed the range of float32.
_LONGEST_RUN = 1024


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


class Repeats:
    """For the DRY penalty: which tokens would extend a run that has occurred before, among the last `window` tokens.

    A run never reaches back past one of the `breakers`. Those are sought in the text, which `spell` gives by token.
    """

    def __init__(self, window: int, breakers: Sequence[str], spell: Callable[[int], bytes], ids: Sequence[int]) -> None:
        self._window, self._spell = len(ids) + (1 << 31) if window < 0 else window, spell
        self._breakers = [breaker.encode(errors="replace") for breaker in breakers]
        self._longest_breaker = max(map(len, self._breakers), default=0)
        self._ids = np.array(ids[max(len(ids) - self._window, 0) :], np.int64)
        #: The end of the text, where a breaker may have begun.
        self._tail = b""
        #: For each earlier token, how many before it equal the last tokens.
        self._runs = np.zeros(len(self._ids), np.int64)
        unbroken = 0
        for token in self._ids.tolist():
            unbroken = 0 if self._completes_breaker(token) else unbroken + 1
        ends = np.arange(len(self._ids))
        for back in range(1, min(unbroken, _LONGEST_RUN) + 1):
            ends = ends[ends >= back]
            ends = ends[self._ids[ends - back] == self._ids[-back]]
            self._runs[ends] = back

    def add(self, token: int) -> None:
        longer = (self._runs + 1) * (self._ids == token) * (not self._completes_breaker(token))
        self._ids, self._runs = np.append(self._ids, token)[-self._window :], np.append(0, longer)[-self._window :]
        np.minimum(self._runs, np.arange(len(self._runs)).clip(max=_LONGEST_RUN), out=self._runs)

    def longest(self, least: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that would extend a run of at least that length, and the longest for each. Breakers are spared."""
        found = self._runs >= least
        ids, which = np.unique(self._ids[found], return_inverse=True)
        lengths = np.zeros(len(ids), np.int64)
        np.maximum.at(lengths, which, self._runs[found])
        kept = [not any(breaker in self._spell(token) for breaker in self._breakers) for token in ids.tolist()]
        return ids[kept], lengths[kept]

    def _completes_breaker(self, token: int) -> bool:
        start, text = len(self._tail), self._tail + self._spell(token)
        self._tail = text[-self._longest_breaker :] if self._breakers else b""
        return any(breaker in text[max(start - len(breaker) + 1, 0) :] for breaker in self._breakers)
