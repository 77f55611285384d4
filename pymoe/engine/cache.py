"""A sequence's memory: pages of keys and values, and recurrent state. Forks share both until one writes."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pymoe.engine.buffers import Buffer, BufferPool
from pymoe.engine.layout import PAGE_POSITIONS, TENTATIVE, CacheLayout
from pymoe.engine.picks import Picks
from pymoe.engine.policy import Policy
from pymoe.engine.stretches import Stretches
from pymoe.graph.window import Window
from pymoe.system import reserve

# Fresh memory costs a fault for each of the system's pages, which only a small model notices in its cache.
SPARE_PAGE_BYTES = 16 << 20


class Storage:
    """The memory from which one model's sequences take theirs."""

    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self.page_pools = [BufferPool(size, SPARE_PAGE_BYTES // size) for size in layout.page_bytes]
        self.state_pool = BufferPool(layout.state_bytes + layout.journal_bytes, 1)
        self.empty_state = Buffer(reserve(layout.state_bytes)) if layout.state_bytes else None

    def next_states(self, count: int) -> list[Buffer | None]:
        """Room for the states that a step writes. The states that they replace are kept for the step after it."""
        self.state_pool.most_spare = count
        return [self.state_pool.take() if self.empty_state else None for _ in range(count)]


class _Reach(NamedTuple):
    """How far a context has come. It is replaced whole, so no interruption can leave half of a change."""

    length: int
    #: Never written again once it is here: a step writes its successor.
    state: Buffer | None
    #: The last tokens, which are in the state's journal and not yet in the state.
    tentative: int = 0


class Context:
    """The tokens that a sequence has seen, and what the model remembers of them."""

    def __init__(self, storage: Storage, policy: Policy) -> None:
        self.storage, self.policy = storage, policy
        #: Set by `Runner.steer`, where the policy is not all: each step then takes its own from these.
        self.stretches: Stretches | None = None
        #: The experts that its tokens ran. To have them recorded, give an empty context an empty record.
        self.picks: Picks | None = None
        #: For each group of layers, pages by their number. Those that a window has left behind are gone.
        self.pages: list[dict[int, Buffer]] = [{} for _ in storage.page_pools]
        #: For a placement that keeps copies of contexts elsewhere. Forks inherit it.
        self.ticket: Any = None
        #: A drafting network's context, for some of the same tokens. A fork gets a fork of it.
        self.companion: Context | None = None
        self.reach = _Reach(0, storage.empty_state)
        self._ids: list[int] = []  # may run on past the reach
        self._shared = 0  # no other context has the positions from here on
        self._table = np.zeros((0, len(self.pages)), np.uintp)
        self.table_address = 0

    def __len__(self) -> int:
        return self.reach.length

    @property
    def tokens(self) -> list[int]:
        return self._ids[: len(self)]

    @property
    def state(self) -> Buffer | None:
        return self.reach.state

    def latest(self, count: int) -> list[int]:
        return self._ids[max(len(self) - count, 0) : len(self)]

    def buffers(self) -> list[Buffer]:
        own = [page for group in self.pages for page in group.values()] + ([self.state] if self.state else [])
        own += [buffer for _, buffer in self.picks.steps()] if self.picks else []
        return own + (self.companion.buffers() if self.companion else [])

    def fork(self, length: int | None = None) -> "Context":
        """A sequence that goes its own way from here, or from `length`. No keys or values are copied yet."""
        self._shared = len(self)
        other = copy.copy(self)
        other._ids, other.pages, other._table = self.tokens, [dict(group) for group in self.pages], self._table[:0]
        if self.companion is not None:  # whose drafter goes on writing
            other.companion = self.companion.fork()
        if length is not None:
            other.rewind(length)
        return other

    def can_rewind(self, length: int) -> bool:
        """Recurrent state gives back only its tentative tokens, and a window only the pages that it still has."""
        if length in (0, len(self)):
            return True
        has_pages = all(
            not window.pages(length) or window.pages(length)[0] in group for window, group in self._groups()
        )
        return 0 < len(self) - length <= (self.reach.tentative if self.state else len(self)) and has_pages

    def rewind(self, length: int) -> None:
        """Keep the first `length` tokens, where `can_rewind` allows."""
        if not (dropped := len(self) - length):
            return
        tentative = max(self.reach.tentative - dropped, 0)
        self.reach = _Reach(length, self.state if length else self.storage.empty_state, tentative)
        self.pages = [
            {n: page for n, page in group.items() if n * window.page < length} for window, group in self._groups()
        ]
        if length >= self._shared:  # nobody else has what was dropped, so it can be written over with no copy
            for window, group in self._groups():
                if page := group.get(length // window.page):
                    page.filled = length % window.page

    def return_to(self, reach: _Reach) -> None:
        """Undo the steps since it had that reach, which together had at most TENTATIVE tokens."""
        self.rewind(reach.length)
        self.reach = reach

    def make_room(self, count: int) -> int:
        """Make the next `count` positions writable, and return the address of the page table.

        Forks must not do this at the same time: they may both claim a page that they share.
        """
        start, end = len(self), len(self) + count
        self._shared = min(self._shared, start)
        if (needed := -(-end // PAGE_POSITIONS)) > len(self._table):
            table = np.zeros((2 * needed, len(self.pages)), np.uintp)
            for column, group in enumerate(self.pages):
                table[list(group), column] = [page.address for page in group.values()]
            self.table_address, self._table = table.ctypes.data, table
        for column, (window, group) in enumerate(self._groups()):
            size = window.page
            for number in range(start // size, -(-end // size)):
                used, page = max(start - number * size, 0), group.get(number)
                if page is None or page.filled != used:
                    theirs, page = page, self.storage.page_pools[column].take()
                    if theirs and used:
                        page.data[:] = theirs.data
                page.filled = min(end - number * size, size)
                self._table[number, column], group[number] = page.address, page
        return self.table_address

    def commit(self, ids: Sequence[int], state: Buffer | None, tentative: int = 0) -> None:
        """Record a step that has run. `rewind` can then take back its `tentative` last tokens."""
        self._ids[len(self) :] = ids
        self.reach = _Reach(len(self._ids), state, tentative)
        for window, group in self._groups():
            if window.size:
                first = window.first_seen(max(len(self) - TENTATIVE, 0)) // window.page
                for number in [number for number in group if number < first]:
                    del group[number]

    def _groups(self) -> Iterator[tuple[Window, dict[int, Buffer]]]:
        return zip(self.storage.layout.windows, self.pages, strict=True)
