"""Choosing among the files of a repository or a folder, by their names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pymoe.errors import ModelError
from pymoe.files.model_file import SHARD_NAME

DEFAULT_TYPE = "Q4_K_M"
_COMPANION = re.compile(r"(mmproj|imatrix)[^/]*$", re.IGNORECASE)
_HEAD = re.compile(r"(^|/)mtp[-/]", re.IGNORECASE)
_OTHER_DRAFT = re.compile(r"(^|/)(eagle3?|dflash|dspark)[-/]", re.IGNORECASE)


@dataclass(frozen=True)
class Wanted:
    """A file or folder, or else a Hub id, with the type that was asked for."""

    place: str
    type: str
    is_local: bool
    #: Whether another type may serve, where this one is neither published nor can be made.
    takes_any: bool = False


def gguf_models(names: Iterable[str], heads: bool = False) -> dict[str, list[str]]:
    """The files of each model, first shard first. With `heads`, of each draft head instead, if there are any."""
    models: dict[str, list[str]] = {}
    for name in sorted(set(names)):
        if name.endswith(".gguf") and not _COMPANION.search(name) and not _OTHER_DRAFT.search(name):
            shard = SHARD_NAME.fullmatch(name)
            models.setdefault(shard["stem"] if shard else name.removesuffix(".gguf"), []).append(name)
    found = {stem: files for stem, files in models.items() if heads and _HEAD.search(stem)}
    return found or {stem: files for stem, files in models.items() if not _HEAD.search(stem)}


def choose_gguf(where: str, names: Iterable[str], type: str | None, heads: bool = False) -> list[str]:
    """The model whose name has `type` as its last word, or else as any word. With no type: Q4_K_M, Q8_0 or any."""
    if not (models := gguf_models(names, heads)):
        raise ModelError(f"{where} holds neither a safetensors checkpoint with its config.json nor a GGUF model")
    for wanted in [type] if type else [DEFAULT_TYPE, "Q8_0"]:
        for ending in ("$", "[-./]"):
            word = re.compile(rf"(^|[-._/]){re.escape(wanted)}{ending}", re.IGNORECASE)
            # Of Q4_K_M and UD-Q4_K_M, the shorter name is the plain one.
            if fitting := sorted(filter(word.search, models), key=len):
                return models[fitting[0]]
    if type:
        raise ModelError(f"{where} has no GGUF file of type {type}; add :TYPE to choose among {', '.join(models)}")
    return models[min(models, key=lambda stem: (not re.search("Q4|FP4", stem, re.IGNORECASE), stem))]


def files_under(folder: Path) -> list[str]:
    """Down to the sub-folders in which publishers keep shards."""
    paths = (path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file())
    return [name for path in paths if not (name := path.relative_to(folder).as_posix()).startswith(".")]


def shards_of(first: Path) -> list[Path]:
    if not (shard := SHARD_NAME.fullmatch(first.name)):
        return [first]
    count = int(first.stem[-5:])
    return [first.with_name(f"{shard['stem']}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1)]


def is_whole(first: Path) -> bool:
    return all(shard.is_file() for shard in shards_of(first))
