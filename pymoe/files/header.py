"""The header of one GGUF file. Every count is compared with the bytes that remain before anything is done with it."""

import math
import mmap
import struct
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from pymoe.errors import ModelError
from pymoe.files.formats import FORMATS, Format
from pymoe.files.metadata import ARRAY, NUMBER_TYPES, STRING, StringArray, describe, read_length

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32

# Real models have about 100 keys, a million strings, 16 MB of header and, at one tensor per expert, 100,000 tensors.
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 18
MAX_STRINGS = 1 << 23
MAX_HEADER_BYTES = 1 << 28
MAX_NAME_BYTES = 1 << 10
MAX_INNER_ARRAYS = 1 << 16
MAX_NESTING = 4
MAX_RANK = 4
MAX_DIMENSION = (1 << 31) - 1
MAX_ALIGNMENT = 1 << 30

_OTHER_FILES: list[tuple[tuple[bytes, ...], str]] = [
    ((b"<!doctype", b"<html", b"<?xml"), "it is an HTML page, as a failed download leaves; download it again"),
    ((b"version https://git-lfs",), "it is a Git LFS pointer; run `git lfs pull` to get the model"),
    ((b"{",), "it is JSON, perhaps the error message of a failed download"),
    ((b"pk\x03\x04",), "it is a zip archive or a PyTorch checkpoint"),
    ((b"\x1f\x8b",), "it is compressed with gzip; unpack it first"),
    ((b"lmgg", b"fmgg", b"tjgg"), "it is in a GGML format that came before GGUF"),
    ((bytes(16),), "it starts with zeros, as a download that never finished does"),
]


@dataclass(frozen=True)
class Entry:
    """Where a tensor lies. `shape` is in NumPy order, and `offset` counts from the start of the file."""

    name: str
    format: Format
    shape: tuple[int, ...]
    offset: int
    nbytes: int


def parse_header(content: mmap.mmap | bytes) -> tuple[dict[str, Any], list[Entry]]:
    """The metadata (numbers as NumPy scalars) and the tensors. The caller adds the file's name to a ModelError."""
    if content[:4] != MAGIC:
        raise ModelError(f"not a GGUF file: {_recognise(content[:64])}")
    reader = _Reader(content)
    _check_version(reader.numbers("4xI", "the version")[0])
    # The smallest tensor entry has 24 bytes, and the smallest key 13.
    tensor_count = reader.count("the tensor count", 24, MAX_TENSORS)
    key_count = reader.count("the key count", 13, MAX_KEYS)

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = reader.name("a key")
        if key in metadata:
            raise ModelError(f"the key {key} appears twice")
        metadata[key] = reader.value(reader.numbers("I", key)[0], key)
    listed = [reader.tensor() for _ in range(tensor_count)]
    return metadata, _place(listed, reader.position, _alignment(metadata), len(content))


def _recognise(start: bytes) -> str:
    if start[4:10] == b'\0\0\0\0{"':
        return "it is a safetensors file; give the checkpoint's folder instead"
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    found = (meaning for signs, meaning in _OTHER_FILES if text.startswith(signs))
    return next(found, f"it starts with {start[:4]!r} instead of {MAGIC!r}")


def _check_version(version: int) -> None:
    if version in (1 << 24, 2 << 24, 3 << 24):
        raise ModelError("the file is big-endian; only little-endian GGUF files can be read")
    if version not in (2, 3):
        raise ModelError(f"the file has GGUF version {version}; versions 2 and 3 can be read")


def _alignment(metadata: dict[str, Any]) -> int:
    stored = metadata.get("general.alignment", np.uint32(DEFAULT_ALIGNMENT))
    value = stored.item() if isinstance(stored, np.generic) else stored
    if type(value) is not int or not 0 < value <= MAX_ALIGNMENT or value & (value - 1):
        raise ModelError(f"general.alignment is {describe(value)}; expected a power of two up to {MAX_ALIGNMENT}")
    return value


def _place(listed: list[Entry], header_end: int, alignment: int, size: int) -> list[Entry]:
    """Make offsets absolute, and check that the tensors lie apart and inside the file."""
    start = header_end + -header_end % alignment
    for entry in listed:
        if entry.offset % alignment:
            raise ModelError(f"{entry.name} is at offset {entry.offset}; expected a multiple of {alignment}")
    ordered = sorted(listed, key=lambda entry: entry.offset)
    for first, second in pairwise(ordered):
        if first.offset + first.nbytes > second.offset:
            raise ModelError(f"the data of {first.name} overlaps that of {second.name}")
    if ordered and (end := start + ordered[-1].offset + ordered[-1].nbytes) > size:
        raise ModelError(f"the file is cut off: it has {size:,} bytes, but {ordered[-1].name} ends at {end:,}")
    return [Entry(each.name, each.format, each.shape, start + each.offset, each.nbytes) for each in listed]


class _Reader:
    """A position in the header. `what` always names the thing being read, for errors."""

    def __init__(self, content: mmap.mmap | bytes) -> None:
        self.content = content
        self.position = 0
        self.strings_left = MAX_STRINGS
        self.inner_arrays_left = MAX_INNER_ARRAYS

    def take(self, size: int, what: str) -> bytes:
        start, end = self.position, self.position + size
        if end > len(self.content):
            raise ModelError(f"the file is cut off or damaged: its {len(self.content):,} bytes end inside {what}")
        if end > MAX_HEADER_BYTES:
            raise ModelError(f"{what} takes the header past the limit of {MAX_HEADER_BYTES:,} bytes")
        self.position = end
        return self.content[start:end]

    def numbers(self, codes: str, what: str) -> tuple[int, ...]:
        return struct.unpack(f"<{codes}", self.take(struct.calcsize(f"<{codes}"), what))

    def count(self, what: str, least_bytes_each: int, limit: int) -> int:
        (count,) = self.numbers("Q", what)
        left = len(self.content) - self.position
        if count * least_bytes_each > left:
            raise ModelError(f"the file is cut off or damaged: {what} is {count:,}, but only {left:,} bytes remain")
        if count > limit:
            raise ModelError(f"{what} is {count:,}, past the limit of {limit:,}")
        return count

    def string(self, what: str, limit: int = MAX_HEADER_BYTES) -> str:
        return self.take(self.count(f"the length of {what}", 1, limit), what).decode("utf-8", "replace")

    def name(self, what: str) -> str:
        name = self.string(what, MAX_NAME_BYTES)
        if not name or not name.isprintable():
            raise ModelError(f"the header is damaged: {what} before byte {self.position:,} reads {describe(name)}")
        return name

    def value(self, kind: int, key: str) -> Any:
        if kind == STRING:
            return self.string(key)
        return self.array(key, 1) if kind == ARRAY else self.number_array(kind, 1, key)[0]

    def number_array(self, kind: int, count: int, key: str) -> np.ndarray:
        if kind not in NUMBER_TYPES:
            raise ModelError(f"{key} has the unknown value type {kind}")
        dtype = NUMBER_TYPES[kind]
        stored = self.take(count * dtype.itemsize, key)
        return np.frombuffer(stored, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(stored, dtype)

    def array(self, key: str, depth: int) -> Any:
        (kind,) = self.numbers("I", key)
        length = f"the length of {key}"
        if kind == STRING:
            count = self.count(length, 8, self.strings_left)
            self.strings_left -= count
            return StringArray(self.take(self.strings_size(count), key), count)
        if kind == ARRAY:
            if depth == MAX_NESTING:
                raise ModelError(f"{key} nests arrays past the limit of {MAX_NESTING} levels")
            count = self.count(length, 12, self.inner_arrays_left)
            self.inner_arrays_left -= count
            return [self.array(key, depth + 1) for _ in range(count)]
        return self.number_array(kind, self.count(length, 1, MAX_HEADER_BYTES), key)

    def strings_size(self, count: int) -> int:
        """Step over strings. Running off the end gives a size that `take` refuses."""
        content, position = self.content, self.position
        try:
            for _ in range(count):
                position += 8 + read_length(content, position)[0]
        except (struct.error, OverflowError):
            position = len(content) + 1
        return position - self.position

    def tensor(self) -> Entry:
        """The next tensor, with its offset as stored."""
        name = self.name("a tensor's name")
        (rank,) = self.numbers("I", name)
        if rank > MAX_RANK:
            raise ModelError(f"{name} has {rank} dimensions; expected at most {MAX_RANK}")
        *sizes, type_id, offset = self.numbers(f"{rank}QIQ", name)
        shape = tuple(reversed(sizes)) or (1,)
        if not all(0 < size <= MAX_DIMENSION for size in shape):
            raise ModelError(f"{name} has shape {shape}; expected sizes from 1 to {MAX_DIMENSION:,}")
        if type_id not in FORMATS:
            raise ModelError(f"{name} has the unknown tensor type {type_id}: a withdrawn type, or one from a fork")
        format = FORMATS[type_id]
        if shape[-1] % format.block:
            raise ModelError(f"{name} has rows of {shape[-1]} values; {format.name} needs a multiple of {format.block}")
        return Entry(name, format, shape, offset, math.prod(shape[:-1]) * format.row_bytes(shape[-1]))
