"""Writing GGUF files, with only a piece of one tensor in memory at a time.

The gguf package's writer takes each tensor whole, which for a layer's experts is gigabytes, and writes in place.
"""

import math
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymoe.errors import InputError, PymoeError
from pymoe.files.atomic import refuse_replacing, write_whole
from pymoe.files.formats import Format
from pymoe.files.header import DEFAULT_ALIGNMENT, MAGIC
from pymoe.files.metadata import ARRAY, NUMBER_TYPES, STRING, StringArray, describe
from pymoe.files.model_file import ModelFile, Tensor

VERSION = 3
_KINDS = {dtype: kind for kind, dtype in NUMBER_TYPES.items()}
_COPY_BYTES = 16 << 20


@dataclass(frozen=True)
class PendingTensor:
    """A tensor whose bytes are made when its turn comes: `pieces()` gives arrays that follow each other in the file."""

    format: Format
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[np.ndarray]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.format.row_bytes(self.shape[-1])


def write_gguf(
    path: str | os.PathLike[str],
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Tensor | PendingTensor],
    advance: Callable[[int], object] | None = None,
) -> None:
    """Write one unsplit file, whole or not at all. `advance` hears of each run of tensor bytes written.

    NumPy values keep their type. Python's get what llama.cpp expects: u32 for a count, i32 for a list of integers
    and f32 for reals.
    """
    with write_whole(path) as file:
        file.write(_header(metadata, tensors))
        for name, tensor in tensors.items():
            written = 0
            for piece in _pieces(tensor):
                file.write(np.ascontiguousarray(piece).data)
                written += piece.nbytes
                if advance:
                    advance(piece.nbytes)
            if written != tensor.nbytes:
                raise PymoeError(f"{name} came to {written} bytes; its shape {tensor.shape} implies {tensor.nbytes}")
            file.write(bytes(-written % DEFAULT_ALIGNMENT))


def rewrite(
    model_file: ModelFile,
    out: str | os.PathLike[str],
    metadata: Mapping[str, Any] | None = None,
    tensors: Mapping[str, Tensor | PendingTensor | None] | None = None,
    advance: Callable[[int], object] | None = None,
) -> None:
    """Write a copy with keys and tensors replaced, added or (by None) removed. `out` may be the model's path."""
    refuse_replacing(out, *model_file.paths[1:])  # the copy may take the place of the model, or of its first shard
    keys = {**model_file.metadata.typed, **(metadata or {})}
    changed = {**model_file.tensors, **(tensors or {})}
    write_gguf(
        out,
        {key: value for key, value in keys.items() if value is not None},
        {name: tensor for name, tensor in changed.items() if tensor is not None},
        advance,
    )


def _pieces(tensor: Tensor | PendingTensor) -> Iterator[np.ndarray]:
    if isinstance(tensor, PendingTensor):
        yield from tensor.pieces()
    else:
        for start in range(0, tensor.nbytes, _COPY_BYTES):
            yield tensor.data.reshape(-1)[start : start + _COPY_BYTES]


def _header(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor | PendingTensor]) -> bytes:
    # These keys describe the file that the metadata came from, not this one.
    keys = [key for key in metadata if key != "general.alignment" and not key.startswith("split.")]
    parts = [MAGIC, struct.pack("<IQQ", VERSION, len(tensors), len(keys))]
    for key in keys:
        kind, encoded = _encode(key, metadata[key])
        parts += [_string(key), struct.pack("<I", kind), encoded]
    offset = 0
    for name, tensor in tensors.items():
        rank = len(tensor.shape)
        parts += [_string(name), struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), tensor.format.id, offset)]
        offset += tensor.nbytes + -tensor.nbytes % DEFAULT_ALIGNMENT
    header = b"".join(parts)
    return header + bytes(-len(header) % DEFAULT_ALIGNMENT)


def _string(text: str) -> bytes:
    encoded = text.encode("utf-8", "replace")
    return struct.pack("<Q", len(encoded)) + encoded


def _encode(key: str, value: Any) -> tuple[int, bytes]:
    """A value's type and its bytes."""
    if isinstance(value, str):
        return STRING, _string(value)
    if isinstance(value, StringArray):
        return ARRAY, struct.pack("<IQ", STRING, len(value)) + value.encoded
    if isinstance(value, list | tuple) and not (value and np.isscalar(value[0]) and not isinstance(value[0], str)):
        entries = [_encode(key, entry) for entry in value]
        kind = entries[0][0] if entries else STRING
        if all(entry_kind == kind for entry_kind, _ in entries):
            return ARRAY, struct.pack("<IQ", kind, len(value)) + b"".join(encoded for _, encoded in entries)
    numbers = value if isinstance(value, np.ndarray | np.generic) else _narrowed(np.array(value))
    if numbers.dtype not in _KINDS or numbers.ndim > 1:
        raise InputError(f"{key} is {describe(value)}, which GGUF metadata cannot hold")
    if numbers.ndim == 0:
        return _KINDS[numbers.dtype], numbers.tobytes()
    return ARRAY, struct.pack("<IQ", _KINDS[numbers.dtype], numbers.size) + numbers.tobytes()


def _narrowed(numbers: np.ndarray) -> np.ndarray:
    if numbers.dtype.kind == "f":
        return numbers.astype(np.float32)
    if numbers.dtype.kind == "i":
        for dtype in (np.int32,) if numbers.ndim else (np.uint32, np.int32):
            if np.array_equal(narrow := numbers.astype(dtype), numbers):
                return narrow
    return numbers
