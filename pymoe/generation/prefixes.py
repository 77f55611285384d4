"""The prefix cache: contexts kept in memory, so that a prompt which begins like an earlier one is not read again."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pymoe.engine.buffers import Buffer
from pymoe.engine.cache import Context
from pymoe.engine.engine import Engine
from pymoe.system import available_memory


class Prefix(NamedTuple):
    """The key of a context: everything that made it, on one model."""

    #: The client's salt, the key of the first stretch, and whether experts are recorded.
    scope: str
    #: int32 [positions].
    ids: np.ndarray
    #: The start and the key of each further stretch.
    changes: tuple[tuple[int, str], ...] = ()

    def shared(self, other: "Prefix") -> int:
        """The number of positions for which the two contexts are the same."""
        if self.scope != other.scope:
            return 0
        rerouted = [start for start, _ in {*self.changes} ^ {*other.changes}]
        return min([shared_length(self.ids, other.ids), *rerouted])

    def cut(self, length: int) -> "Prefix":
        return Prefix(self.scope, self.ids[:length], tuple(change for change in self.changes if change[0] < length))


@dataclass(eq=False)
class Checkpoints:
    """The lengths at which later prompts may resume along one prompt. Only caches that forget need them."""

    #: As much of the prompt as may come from other contexts.
    prompt: Prefix
    #: Where the same conversation goes on.
    next_turn: set[int]
    #: Those, and where the template or an earlier prompt shows that prompts part.
    likely: set[int]
    guessed: set[int] = field(default_factory=set)
    #: The length of the reply at its next guessed checkpoint.
    in_reply: int = sys.maxsize


@dataclass(eq=False)
class _Entry:
    prefix: Prefix
    context: Context
    buffers: list[Buffer]
    kept_for: Checkpoints
    is_guess: bool


class PrefixCache:
    """The least recently used go first. Pages that entries share count once. One thread uses it."""

    def __init__(self, max_bytes: int, max_entries: int = 64) -> None:
        self.max_bytes, self.max_entries = max_bytes, max_entries
        self.bytes = 0
        self._entries: list[_Entry] = []  # the next to go is first
        self._holders: Counter[Buffer] = Counter()

    def prefixes(self) -> list[Prefix]:
        return [entry.prefix for entry in self._entries]

    def find(self, prompt: Prefix) -> Context | None:
        """A context of its own for the longest start of the prompt at which an entry can resume."""
        best, length = 0, 0
        for index, entry in enumerate(self._entries):
            if (shared := prompt.shared(entry.prefix)) > length and entry.context.can_rewind(shared):
                best, length = index, shared
        if not length:
            return None
        self._entries.append(self._entries.pop(best))
        return self._entries[-1].context.fork(length)

    def keep(self, prefix: Prefix, context: Context, places: Checkpoints, is_guess: bool = False) -> None:
        """Remember the context as it is now. Its owner may go on with it.

        What the conversation's next turn needs stays even beyond `max_bytes`: that memory was in use a moment ago.
        A guess enters halfway along the entries that are none, so that it displaces only the older half of those.
        """
        kept = context.fork()
        kept.stretches = None  # whose arrays nobody counts; a job that resumes here brings its own
        new = self._merged(_Entry(prefix, kept, kept.buffers(), places, is_guess))
        sure = [at for at, entry in enumerate(self._entries) if not entry.is_guess]
        self._entries.insert(sure[len(sure) // 2] if is_guess and sure else len(self._entries), new)
        needed = set() if is_guess else {new}
        if context.storage.layout.forgets:
            needed |= self._rank(places)
        for entry in [entry for entry in self._entries if entry not in needed]:
            if self.bytes > self.max_bytes or len(self._entries) > self.max_entries:
                self._drop(entry)

    def clear(self) -> None:
        self._entries, self._holders, self.bytes = [], Counter(), 0

    def _merged(self, new: _Entry) -> _Entry:
        """An entry that covers the new one, taken out of the queue; or else the new one, with its memory counted."""
        for entry in self._entries[::-1]:
            if _covers(entry, new):
                self._entries.remove(entry)
                entry.kept_for, entry.is_guess = new.kept_for, entry.is_guess and new.is_guess
                return entry
            if _covers(new, entry):
                self._drop(entry)
        self.bytes += sum(buffer.data.nbytes for buffer in new.buffers if buffer not in self._holders)
        self._holders.update(new.buffers)
        return new

    def _rank(self, places: Checkpoints) -> set[_Entry]:
        """Reorder the entries that lie along a prompt, and return those that its next turn will need.

        Those at its likely checkpoints will go last. What earlier prompts left elsewhere along it, such as the steps
        of a tool loop, has been outgrown and will go first.
        """
        worth: dict[_Entry, int] = {}
        needed: dict[int, _Entry] = {}
        for entry in self._entries:
            shared = places.prompt.shared(entry.prefix)
            served = {place for place in places.likely if 0 < place <= shared and entry.context.can_rewind(place)}
            is_outgrown = entry.kept_for is not places and shared >= len(entry.context) - 1 > 0
            worth[entry] = max(served, default=-is_outgrown)
            needed |= dict.fromkeys(served & places.next_turn, entry)
        self._entries.sort(key=worth.__getitem__)
        return set(needed.values())

    def _drop(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        for buffer in entry.buffers:
            self._holders[buffer] -= 1
            if not self._holders[buffer]:
                del self._holders[buffer]
                self.bytes -= buffer.data.nbytes


def default_cache_bytes(engine: Engine) -> int:
    """A quarter of the memory that the weights leave. The system counts mapped weights as available."""
    weights, available = engine.store.weight_bytes, available_memory()
    return max(available - weights, available // 8) // 4


def _covers(longer: _Entry, shorter: _Entry) -> bool:
    """Whether `longer` can serve every prompt that `shorter` can."""
    length = len(shorter.context)
    if len(longer.context) < length or longer.prefix.shared(shorter.prefix) < length:
        return False
    groups = zip(longer.context.pages, shorter.context.pages, strict=True)
    earliest = length - shorter.context.reach.tentative * bool(shorter.context.state)
    return longer.context.can_rewind(earliest or length) and all(
        theirs.keys() <= ours.keys() for ours, theirs in groups
    )


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if differences.size else length
