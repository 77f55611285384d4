"""Placing things of known size and lifetime in one stretch of memory."""

from bisect import insort
from collections.abc import Mapping
from typing import TypeVar

Key = TypeVar("Key")

CACHE_LINE = 64


def whole_lines(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


def place(things: Mapping[Key, tuple[int, int, int]]) -> tuple[dict[Key, int], int]:
    """Give each (first time, last time, bytes) the lowest offset that is free then. Returns those and the extent."""
    offsets: dict[Key, int] = {}
    alive: list[tuple[int, int, int]] = []  # start, end, last time; by start
    extent = 0
    for key, (first, last, size) in sorted(things.items(), key=lambda thing: thing[1][0]):
        alive = [other for other in alive if other[2] >= first]
        size, offset = whole_lines(size), 0
        for start, end, _ in alive:
            if start - offset >= size:
                break
            offset = max(offset, end)
        insort(alive, (offset, offset + size, last))
        offsets[key], extent = offset, max(extent, offset + size)
    return offsets, extent
