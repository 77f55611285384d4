"""The tensors of a checkpoint folder, under their own names.

The safetensors package reads BF16 only through torch, and gguf's reader checks no size against the file.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pymoe.checkpoints.settings import read_json
from pymoe.checkpoints.weight import Weight, stored_weight
from pymoe.errors import ModelError
from pymoe.files.formats import format_named
from pymoe.files.metadata import describe

#: A checkpoint has its weights in one file, or else an index of its shards.
WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_SETTINGS, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
#: What classes that wrap a language model put before its tensors' names.
WRAPPERS = re.compile(r"^(?:(?:model|language_model|backbone)\.)+")
#: The format's own limit.
MAX_HEADER_BYTES = 100_000_000
_FORMATS = {name: format_named(name) for name in ("F64", "F32", "F16", "BF16", "F8_E4M3", "I64", "I32", "I16", "I8")}
_FORMATS |= dict.fromkeys(("U8", "BOOL", "F8_E8M0"), format_named("I8"))
_ADAPTER = re.compile(r"adapter_(config\.json|model\.(safetensors|bin))")


def refuse_adapter(place: str, names: Iterable[str]) -> None:
    """transformers applies a PEFT adapter that lies among a checkpoint's files, so without it the model is another."""
    if found := sorted(name for name in names if _ADAPTER.fullmatch(name)):
        raise ModelError(
            f"{place} holds a LoRA adapter ({found[0]}), which is no part of a model; "
            "give it a folder of its own, and name that with lora= or --lora beside the base model"
        )


def read_index(folder: Path, required: bool = True) -> dict[str, str]:
    """The file that holds each tensor. It is empty if the index is optional and absent."""
    index = folder / INDEX
    if not index.exists():
        if not required:
            return {}
        raise ModelError(f"{folder} has neither model.safetensors nor {index.name}; only safetensors can be converted")
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) and "/" not in name for name in places.values()):
        raise ModelError(f"{index}: expected a weight_map from tensors to the names of files in the same folder")
    return places


def weight_files(folder: Path) -> list[Path]:
    if (whole := folder / WHOLE).exists():
        return [whole]
    return [folder / name for name in sorted(set(read_index(folder).values()))]


def read_weights(folder: Path) -> dict[str, Weight]:
    return {name: weight for path in weight_files(folder) for name, weight in read_file(path)}


def read_file(path: Path) -> Iterator[tuple[str, Weight]]:
    """A 64-bit length, that much JSON, and the data."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(8)
            if start == b"version ":
                raise ModelError(f"{path} is a Git LFS pointer; run `git lfs pull` to get the weights")
            length = int.from_bytes(start, "little")
            header = json.loads(file.read(length)) if length <= min(size - 8, MAX_HEADER_BYTES) else None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise ModelError(f"{path} is not a safetensors file, or is cut off in its header")
    for name, entry in header.items():
        if name != "__metadata__":
            yield name, _weight(path, size, 8 + length, name, entry)


def _weight(path: Path, size: int, data_start: int, name: str, entry: Any) -> Weight:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(end)]} if start >= 0 and all(
            type(length) is int and length > 0 for length in shape
        ):
            if dtype not in _FORMATS:
                raise ModelError(f"{path}: {name} has the type {dtype}; expected one of {', '.join(_FORMATS)}")
        case _:
            raise ModelError(f"{path}: the entry of {name} is malformed: {describe(entry)}")
    if end - start != math.prod(shape) * _FORMATS[dtype].block_bytes:
        raise ModelError(f"{path}: {name} has {end - start} bytes, which is not the size of {dtype} {shape}")
    if data_start + end > size:
        raise ModelError(f"{path} is cut off: it has {size:,} bytes, but {name} ends at {data_start + end:,}")
    return stored_weight(path, data_start + start, _FORMATS[dtype], tuple(shape) or (1,))
