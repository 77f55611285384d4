"""GGUF's metadata values as Python holds them."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np

STRING, ARRAY = 8, 9
NUMBER_TYPES: dict[int, np.dtype] = {
    kind: np.dtype(code)
    for kind, code in {
        0: "u1", 1: "i1", 2: "<u2", 3: "<i2", 4: "<u4", 5: "<i4", 6: "<f4", 7: "?", 10: "<u8", 11: "<i8", 12: "<f8",
    }.items()
}  # fmt: skip
read_length = struct.Struct("<Q").unpack_from


class StringArray(Sequence[str]):
    """Strings that stay encoded, each after its 64-bit length, until they are asked for."""

    def __init__(self, encoded: bytes, count: int) -> None:
        self.encoded = encoded
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        encoded, end = self.encoded, 0
        for _ in range(self._count):
            start = end + 8
            end = start + read_length(encoded, end)[0]
            yield encoded[start:end].decode("utf-8", "replace")

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [self[each] for each in range(self._count)[index]]
        position = int(self._positions[index])
        start = position + 8
        return self.encoded[start : start + read_length(self.encoded, position)[0]].decode("utf-8", "replace")

    def __repr__(self) -> str:
        return f"<{self._count} strings>"

    @cached_property
    def _positions(self) -> np.ndarray:
        positions, position = [], 0
        for _ in range(self._count):
            positions.append(position)
            position += 8 + read_length(self.encoded, position)[0]
        return np.array(positions, np.int64)


class Metadata(Mapping[str, Any]):
    """Full key to value: int, float, bool, str, a NumPy array of numbers, or a sequence of strings or of arrays."""

    def __init__(self, typed: Mapping[str, Any]) -> None:
        #: The same with NumPy scalars for numbers. llama.cpp insists on each key's width, so a copy must keep it.
        self.typed = dict(typed)
        #: Every key that has been looked up, present or not.
        self.asked: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        value = self.typed[key]
        return value.item() if isinstance(value, np.generic) else value

    def __iter__(self) -> Iterator[str]:
        return iter(self.typed)

    def __len__(self) -> int:
        return len(self.typed)


def describe(value: object) -> str:
    """A value of any size, short enough for an error message."""
    if isinstance(value, np.ndarray | Sequence) and not isinstance(value, str):
        return f"an array of {len(value)} entries"
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
