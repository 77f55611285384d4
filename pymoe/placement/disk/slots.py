"""Which experts are in a bounded cache, and which leave it. Bookkeeping only: nothing here reads or computes."""

from collections.abc import Sequence

import numpy as np

ABSENT = -1
#: A pick counts half after this many tokens. Plain recency would fail whenever the cache is smaller than one token's
#: experts: layers take turns, so the expert that was used longest ago is the one that comes next.
HALF_LIFE = 16


class Slots:
    """`count` places for experts, numbered through all the layers that share them."""

    def __init__(self, count: int, experts: int) -> None:
        self.count = count
        self.slot_of = np.full(experts, ABSENT, np.intp)
        self._owners = np.full(count, ABSENT, np.intp)
        self._held = np.zeros(count, bool)
        # One more, which ABSENT indexes: an empty slot is the first to be taken.
        self._worth = np.append(np.zeros(experts), -1)

    def note_picks(self, experts: slice, picks: np.ndarray, tokens: int) -> None:
        """`picks` is how often each of a layer's experts was picked by the step's tokens."""
        kept = 0.5 ** (tokens / HALF_LIFE)
        self._worth[experts] = self._worth[experts] * kept + picks * ((1 - kept) / tokens)

    def hold(self, experts: np.ndarray, free: int) -> np.ndarray:
        """Hold those of the experts that are here, but leave `free` slots. Returns a mask of those that it holds."""
        slots = self.slot_of[experts]
        here = slots != ABSENT
        excess = int(here.sum()) + min(free, len(experts) - int(here.sum())) - self.count
        if excess > 0:
            least = np.flatnonzero(here)[np.argsort(self._worth[experts[here]])[:excess]]
            self._empty(slots[least])
            here[least] = False
        self._held[:] = False
        self._held[slots[here]] = True
        return here

    def take(self, most: int) -> list[int]:
        """Empty and hold up to `most` slots, those of the least worth that are not held."""
        count = min(most, self.count - int(self._held.sum()))
        if count < 1:
            return []
        slots = np.argpartition(np.where(self._held, np.inf, self._worth[self._owners]), count - 1)[:count]
        self._empty(slots)
        self._held[slots] = True
        return slots.tolist()

    def fill(self, slot: int, expert: int) -> None:
        """The expert has arrived, whole."""
        self._owners[slot], self.slot_of[expert] = expert, slot

    def release(self, experts: Sequence[int] | np.ndarray) -> None:
        self._held[self.slot_of[experts]] = False

    def _empty(self, slots: np.ndarray) -> None:
        owners = self._owners[slots]
        self.slot_of[owners[owners != ABSENT]] = ABSENT
        self._owners[slots] = ABSENT
