"""Contexts kept after use, so that a prompt which begins like an earlier one need not be evaluated again."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from pymoe.engine.cache import Buffer, Context
from pymoe.engine.engine import Engine
from pymoe.system import available_memory


@dataclass(eq=False)
class _Entry:
    key: str
    tokens: np.ndarray
    context: Context


class PrefixCache:
    """The least recently used go first. Pages that entries share count once. One thread uses it."""

    def __init__(self, max_bytes: int, max_entries: int = 64) -> None:
        self.max_bytes, self.max_entries = max_bytes, max_entries
        self.bytes = 0
        self._entries: list[_Entry] = []  # oldest first
        self._holders: Counter[Buffer] = Counter()

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, key: str, tokens: np.ndarray) -> Context | None:
        """A context of its own for the longest start of `tokens` that was evaluated under the schedule `key`."""
        best, length = 0, 0
        for index, entry in enumerate(self._entries):
            shared = shared_length(entry.tokens, tokens) if entry.key == key else 0
            if shared > length and entry.context.can_rewind(shared):
                best, length = index, shared
        if not length:
            return None
        self._entries.append(self._entries.pop(best))
        return self._entries[-1].context.fork(length)

    def keep(self, key: str, context: Context, prompt: np.ndarray, marks: Collection[int]) -> None:
        """Remember the context as it is now. Its owner may go on with it.

        Of the entries that lie along its `prompt`, those that serve `marks` will go last. The rest, such as the steps
        of a tool loop, have been outgrown and will go first.
        """
        buffers = context.buffers()
        if not len(context) or sum(buffer.data.nbytes for buffer in buffers) > self.max_bytes:
            return
        new = _Entry(key, np.array(context.tokens, np.int32), context.fork())
        for index in reversed(range(len(self._entries))):
            if _covers(self._entries[index], new):
                new = self._entries.pop(index)
                break
            if _covers(new, self._entries[index]):
                self._drop(index)
        else:
            self.bytes += sum(buffer.data.nbytes for buffer in buffers if buffer not in self._holders)
            self._holders.update(buffers)
        self._entries.append(new)

        def worth(entry: _Entry) -> int:
            shared = shared_length(entry.tokens, prompt) if entry.key == key else 0
            served = [mark for mark in marks if 0 < mark <= shared and entry.context.can_rewind(mark)]
            return max(served, default=-(entry is not new and shared >= len(entry.tokens) - 1 > 0))

        if context.storage.layout.forgets:
            self._entries.sort(key=worth)
        while self.bytes > self.max_bytes or len(self._entries) > self.max_entries:
            self._drop(0)

    def clear(self) -> None:
        self._entries, self._holders, self.bytes = [], Counter(), 0

    def _drop(self, index: int) -> None:
        for buffer in self._entries.pop(index).context.buffers():
            self._holders[buffer] -= 1
            if not self._holders[buffer]:
                del self._holders[buffer]
                self.bytes -= buffer.data.nbytes


def default_cache_bytes(engine: Engine) -> int:
    """A quarter of the memory that the weights leave. The system counts mapped weights as available."""
    reads, available = engine.placement.reads, available_memory()
    weights = reads.budget if reads else sum(tensor.nbytes for tensor in engine.file.tensors.values())
    return max(available - weights, available // 8) // 4


def _covers(longer: _Entry, shorter: _Entry) -> bool:
    """Whether `longer` can serve every prompt that `shorter` can."""
    length = len(shorter.tokens)
    if longer.key != shorter.key or shared_length(longer.tokens, shorter.tokens) < length:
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
