"""Which experts are in a bounded cache, and which leave it. Bookkeeping only: nothing here reads or computes."""

from collections.abc import Sequence

import numpy as np

ABSENT = -1
#: A pick counts half after this many tokens. Plain recency would fail whenever the cache is smaller than one token's
#: experts: layers take turns, so the expert that was used longest ago is the one that comes next.
HALF_LIFE = 16


class Frames:
    """`count` frames, each the room for one expert. Experts are numbered through all the layers that share them."""

    def __init__(self, count: int, experts: int) -> None:
        self.count = count
        self.frame_of = np.full(experts, ABSENT, np.intp)
        self._owners = np.full(count, ABSENT, np.intp)
        self._held = np.zeros(count, bool)
        # One more, which ABSENT indexes: an empty frame is the first to be taken.
        self._worth = np.append(np.zeros(experts), -1)

    def note_picks(self, experts: slice, picks: np.ndarray, tokens: int) -> None:
        """`picks` is how often each of a layer's experts was picked by the step's tokens."""
        kept = 0.5 ** (tokens / HALF_LIFE)
        self._worth[experts] = self._worth[experts] * kept + picks * ((1 - kept) / tokens)

    def hold(self, experts: np.ndarray, free: int) -> np.ndarray:
        """Hold those of the experts that are here, but leave `free` frames. Returns a mask of those that it holds."""
        frames = self.frame_of[experts]
        here = frames != ABSENT
        excess = int(here.sum()) + min(free, len(experts) - int(here.sum())) - self.count
        if excess > 0:
            least = np.flatnonzero(here)[np.argsort(self._worth[experts[here]])[:excess]]
            self._empty(frames[least])
            here[least] = False
        self._held[:] = False
        self._held[frames[here]] = True
        return here

    def take(self, most: int) -> list[int]:
        """Empty and hold up to `most` frames, those of the least worth that are not held."""
        count = min(most, self.count - int(self._held.sum()))
        if count < 1:
            return []
        frames = np.argpartition(np.where(self._held, np.inf, self._worth[self._owners]), count - 1)[:count]
        self._empty(frames)
        self._held[frames] = True
        return frames.tolist()

    def fill(self, frame: int, expert: int) -> None:
        """The expert has arrived, whole."""
        self._owners[frame], self.frame_of[expert] = expert, frame

    def release(self, experts: Sequence[int] | np.ndarray) -> None:
        self._held[self.frame_of[experts]] = False

    def _empty(self, frames: np.ndarray) -> None:
        owners = self._owners[frames]
        self.frame_of[owners[owners != ABSENT]] = ABSENT
        self._owners[frames] = ABSENT
