"""The time and memory that one rendering of a chat template may take.

Memory is bounded by three rules. No value is longer than `MAX_LENGTH` when written out. No operation starts if its
result could be (`costs.py`). And all the values that are alive together take at most `MAX_BYTES`.
"""

import sys
import time
from collections.abc import ItemsView, Iterable, KeysView, ValuesView
from itertools import chain
from typing import Any

from jinja2 import Undefined

from pymoe.errors import InputError

MAX_LENGTH = 1 << 25  # characters: several times the text of a million tokens
MAX_BYTES = 1 << 27
#: What an item of a list counts for beside its text, in characters of four bytes: an object and a pointer to it.
ITEM = 24
_SHORT = 32  # texts below this length are counted only as items
_RECORD_BYTES = 512  # our record of a value, and what a small object hides from `getsizeof`
_FIRST_SWEEP = 1 << 23
_COLLECTIONS = (list, tuple, set, KeysView, ValuesView, ItemsView)
_INERT: tuple[type, ...] = (Undefined, range, type(iter([])))


class Allowance:
    def __init__(self, seconds: float, given: Iterable[Any]) -> None:
        """The `given` values cost no memory, and may not be changed."""
        self._seconds, self._end, self._look_at = seconds, time.thread_time() + seconds, time.monotonic() + seconds
        #: By its id: a value, its length and its bytes. Members come before their container.
        self._records: dict[int, tuple[Any, int, int]] = {}
        self._frozen: set[int] = set()
        self._bytes, self._most_bytes, self._sweep_at = 0, sys.maxsize, sys.maxsize
        for value in given:
            self._member_length(value)
        self._most_bytes, self._sweep_at = self._bytes + MAX_BYTES, self._bytes + _FIRST_SWEEP

    def check(self, length: float = 0) -> None:
        """Raise if a value of this length is too large, or if time is up."""
        if length > MAX_LENGTH:
            raise InputError(
                f"the chat template needs a value that is too large; expected at most {MAX_LENGTH} characters"
            )
        # The processor's clock is slow to read, and cannot have run out before the wall's.
        if time.monotonic() >= self._look_at:
            left = self._end - time.thread_time()
            self._look_at = time.monotonic() + left
            if left <= 0:
                raise InputError(f"the chat template did not finish in {round(self._seconds, 2):g} seconds")

    def kept(self, value: Any) -> Any:
        """Count a value that the template has made, and return it."""
        self.check(self.length(value))
        return value

    def length(self, value: Any) -> int:
        """About how many characters `value` takes when written out. A part that it holds twice counts twice."""
        if isinstance(value, str) and len(value) < _SHORT:
            return len(value)
        if value is None or isinstance(value, float) or (isinstance(value, int) and value.bit_length() <= 64):
            return ITEM
        if record := self._records.get(id(value)):
            return record[1]
        size = sys.getsizeof(value) + _RECORD_BYTES
        if isinstance(value, (str, bytes)):
            length = len(value)
        elif isinstance(value, int):
            length = value.bit_length()
        elif isinstance(value, (dict, *_COLLECTIONS)):
            members = chain(value, value.values()) if isinstance(value, dict) else value
            length, size = ITEM + sum(map(self._member_length, members)), size + 4 * ITEM * len(value)
        else:  # a namespace or a loop can lead to anything, so it may be neither written out nor put in a list
            length = ITEM if isinstance(value, _INERT) else MAX_LENGTH
        self._records[id(value)] = value, length, size
        self.spend(size)
        return length

    def change(self, items: list[Any], *added: Any) -> None:
        """Count what is about to be added to a list. One inside another is frozen, since that one's length is fixed."""
        more, length = sum(map(self._member_length, added)), self.length(items)
        if id(items) in self._frozen:
            raise InputError("the chat template changes a list that is given to it or lies in another, which is unsafe")
        self.check(length + more)
        self._records[id(items)] = items, length + more, self._records[id(items)][2] + 4 * ITEM * len(added)
        self.spend(4 * ITEM * len(added))

    def spend(self, size: int) -> None:
        self._bytes += size
        if self._bytes > self._sweep_at:
            self._forget_unused()
            if self._bytes > self._most_bytes:
                raise InputError(f"the chat template holds too much; expected at most {MAX_BYTES >> 20} MiB")
            self._sweep_at = min(2 * self._bytes, self._most_bytes) + _FIRST_SWEEP

    def _member_length(self, member: Any) -> int:
        if isinstance(member, list):
            self._frozen.add(id(member))
        return ITEM + self.length(member)

    def _forget_unused(self) -> None:
        """Free the values that only their records refer to."""
        for key in reversed(list(self._records)):
            if sys.getrefcount(self._records[key][0]) <= 2:  # the record's reference, and the argument's
                self._bytes -= self._records.pop(key)[2]
                self._frozen.discard(key)
