"""A GGUF model, whole or in shards, mapped into memory."""

import errno
import hashlib
import mmap
import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pymoe.errors import ModelError
from pymoe.files.formats import Format
from pymoe.files.header import Entry, parse_header
from pymoe.files.metadata import Metadata, describe
from pymoe.files.overrides import checked_overrides

SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})\.gguf", re.DOTALL)
_BYTE_SPLIT_NAME = re.compile(r"\.part[0-9]+of[0-9]+$")
_COMPANIONS = {
    "clip": "the vision or audio half of a model",
    "mmproj": "the vision or audio half of a model",
    "adapter": "a LoRA adapter",
    "imatrix": "calibration data (an importance matrix)",
}
_FINGERPRINT_SAMPLE_BYTES = 512


@dataclass(frozen=True, eq=False)
class Tensor:
    """`shape` is in NumPy order. `data` is a read-only uint8 view [..., row bytes] that keeps the map alive."""

    name: str
    format: Format
    shape: tuple[int, ...]
    data: np.ndarray = field(repr=False)
    path: Path
    offset: int

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


@dataclass(frozen=True)
class _Shard:
    path: Path
    metadata: Metadata
    tensors: list[Tensor]

    def split_key(self, name: str, default: int) -> int:
        value = self.metadata.get(f"split.{name}", default)
        if type(value) is not int or value < 0:
            raise ModelError(f"{self.path}: split.{name} is {describe(value)}; expected a count")
        return value


class ModelFile:
    """The metadata and tensors of a model. Any shard opens the whole set; `path` is then the first.

    It must be a language model, or else the `companion` that is asked for.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        override_kv: Mapping[str, Any] | None = None,
        companion: Literal["adapter", "clip"] | None = None,
    ) -> None:
        overrides = checked_overrides(override_kv or {})
        shards = _whole_set(_open_shard(Path(path)))
        self.paths = [shard.path for shard in shards]
        self.path = self.paths[0]
        self.metadata = Metadata(shards[0].metadata.typed | overrides)
        self.tensors = _gather_tensors(shards)
        kinds = (str(self.metadata.get(key)) for key in ("general.architecture", "general.type"))
        if (kind := next((kind for kind in kinds if kind in _COMPANIONS), None)) != companion:
            found, expected = (
                _COMPANIONS.get(each or "", "the language model's own file") for each in (kind, companion)
            )
            raise ModelError(f"{self.path} is {found}; expected {expected}")

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the weights by each tensor's name, type, size and a sample of its bytes. Metadata has no part."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            digest.update(f"{name} {tensor.format.id} {tensor.nbytes}\n".encode())
            content = tensor.data.reshape(-1)
            for start in (0, tensor.nbytes // 2):
                digest.update(content[start : start + _FINGERPRINT_SAMPLE_BYTES].data)
        return digest.hexdigest()[:32]

    def close(self) -> None:
        """Let go of the tensors. A map ends with the last view of it, so none can dangle. The metadata stays."""
        self.tensors = {}

    def __enter__(self) -> "ModelFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _map(path: Path) -> mmap.mmap:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"it is {'a folder' if path.is_dir() else 'a pipe or device'}; expected a GGUF file")
        if not status.st_size:
            raise ModelError("the file is empty")
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.ENOMEM:
            raise MemoryError(f"there is no room to map {path}") from None
        raise ModelError(f"cannot open the file: {getattr(error, 'strerror', error)}") from None


def _open_shard(path: Path) -> _Shard:
    try:
        content = _map(path)
        metadata, entries = parse_header(content)
    except ModelError as error:
        advice = "; join its parts with cat first" if _BYTE_SPLIT_NAME.search(path.name) else ""
        raise ModelError(f"{path}: {error}{advice}") from None
    whole = np.frombuffer(content, np.uint8)

    def view(entry: Entry) -> Tensor:
        data = whole[entry.offset : entry.offset + entry.nbytes].reshape(*entry.shape[:-1], -1)
        return Tensor(entry.name, entry.format, entry.shape, data, path, entry.offset)

    return _Shard(path, Metadata(metadata), [view(entry) for entry in entries])


def _whole_set(given: _Shard) -> list[_Shard]:
    count = given.split_key("count", 0)
    if count <= 1:
        return [given]
    # The name as given, since download caches link proper names to files that are named by their hash.
    name = SHARD_NAME.fullmatch(given.path.name)
    if not name or int(name["count"]) != count or not 1 <= int(name["number"]) <= count:
        raise ModelError(
            f"{given.path} is one of {count} shards but is not named like NAME-00001-of-{count:05}.gguf; "
            "shards must keep their names and cannot be joined with cat"
        )
    shards = []
    for number in range(1, count + 1):
        path = given.path.with_name(f"{name['stem']}-{number:05}-of-{count:05}.gguf")
        if not os.path.exists(path):
            raise ModelError(f"shard {number} of {count} is missing: {path}")
        shard = given if path == given.path else _open_shard(path)
        found = shard.split_key("no", 0) + 1, shard.split_key("count", 0)
        if found != (number, count):
            raise ModelError(f"{path} says it is shard {found[0]} of {found[1]}; expected {number} of {count}")
        shards.append(shard)
    total = sum(len(shard.tensors) for shard in shards)
    for shard in shards:
        if (stated := shard.split_key("tensors.count", total)) != total:
            raise ModelError(f"{shard.path}: split.tensors.count is {stated}, but the shards hold {total} tensors")
    return shards


def _gather_tensors(shards: list[_Shard]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        for tensor in shard.tensors:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ModelError(f"{shard.path}: the tensor {tensor.name} appears twice")
    return tensors
