"""Choosing among the files of a repository or a folder, by their names."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from pymoe.errors import ModelError
from pymoe.files.model_file import SHARD_NAME

DEFAULT_TYPE = "Q4_K_M"
#: For embedding and reranking, which are bound by arithmetic, so that fewer bits would only lose accuracy.
EMBEDDING_TYPE = "Q8_0"
#: A projector or an importance matrix. Beside a type of few bits, `imatrix` only says how a model was quantised.
_COMPANION = re.compile(r"mmproj|^imatrix|^(?!.*Q[1-6]).*imatrix", re.IGNORECASE)
_HEAD = re.compile(r"(^|/)mtp[-/]", re.IGNORECASE)
_OTHER_DRAFT = re.compile(r"(^|/)(eagle3?|dflash|dspark)[-/]", re.IGNORECASE)
#: Further into a name, these words mark a model's accessory, or else a whole model that includes one.
_MAYBE_HEAD = re.compile(r"(?<![a-z])(mtp|draft|assistant)(?![a-z])", re.IGNORECASE)
MAYBE_ACCESSORY = re.compile(rf"{_MAYBE_HEAD.pattern}|(?<![a-z])(eagle|dflash|dspark|lora)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Wanted:
    """A file or folder, or else a Hub id, with the type that was asked for."""

    place: str
    type: str
    is_local: bool
    #: Whether another type may serve, where this one is neither published nor can be made.
    takes_any: bool = False
    #: The file or sub-folder that a URL names, within its repository.
    path: str = ""


def gguf_models(names: Iterable[str], heads: bool = False) -> dict[str, list[str]]:
    """The files of each model, first shard first. With `heads`, of each draft head instead, if there are any."""
    sets = {
        stem: files
        for stem, files in gguf_sets(names).items()
        if not _COMPANION.search(stem.rpartition("/")[2]) and not _OTHER_DRAFT.search(stem)
    }
    models = [stem for stem in sets if not _HEAD.search(stem)]
    models = [stem for stem in models if not MAYBE_ACCESSORY.search(stem)] or models
    drafts = [stem for stem in sets if heads and stem not in models and _MAYBE_HEAD.search(stem)]
    return {stem: sets[stem] for stem in drafts or models}


def gguf_sets(names: Iterable[str]) -> dict[str, list[str]]:
    """The GGUF files by their `stem_of`, first shard first."""
    sets: dict[str, list[str]] = {}
    for name in sorted(set(names)):
        if name.endswith(".gguf"):
            sets.setdefault(stem_of(name), []).append(name)
    return sets


def stem_of(name: str) -> str:
    """A GGUF file's name without its suffix and its number among shards."""
    return shard["stem"] if (shard := SHARD_NAME.fullmatch(name)) else name.removesuffix(".gguf")


def choose_gguf(where: str, names: Collection[str], type: str | None, heads: bool = False) -> list[str]:
    """The model whose name is `type`, or has it as its last word or as any word. With no type: Q4_K_M, Q8_0 or any."""
    sets = gguf_sets(names)
    if type and (named := [stem for stem in sets if type.upper() == stem.rpartition("/")[2].upper()]):
        return sets[min(named, key=len)]
    if not (models := gguf_models(names, heads)):
        raise ModelError(f"{where} holds neither a safetensors checkpoint with its config.json nor a GGUF model")
    for wanted in [type] if type else [DEFAULT_TYPE, "Q8_0"]:
        for ending in ("$", "[-./]"):
            word = re.compile(rf"(^|[-._/]){re.escape(wanted)}{ending}", re.IGNORECASE)
            # Of Q4_K_M and UD-Q4_K_M, the shorter name is the plain one.
            if fitting := sorted(filter(word.search, models), key=len):
                return models[fitting[0]]
    if type:
        others = [stem for stem in sets if stem not in models and MAYBE_ACCESSORY.search(stem)]
        others = [stem for stem in others if not _HEAD.search(stem) and not _OTHER_DRAFT.search(stem)]
        advice = f"add :TYPE to choose among {', '.join(models)}"
        advice += f", or add the whole name of {' or '.join(others)}" if others else ""
        raise ModelError(f"{where} has no GGUF file of type {type}; {advice}")
    return models[min(models, key=lambda stem: (not re.search("Q4|FP4", stem, re.IGNORECASE), stem))]


def choose_at(where: str, names: Collection[str], path: str, heads: bool) -> list[str]:
    """The GGUF file at `path`, whatever it is called, with its other shards. For a sub-folder, the model in it."""
    if path.endswith(".gguf") and path in names:
        return gguf_sets(names)[stem_of(path)]
    if not (inside := [name for name in names if name.startswith(f"{path}/") and name.endswith(".gguf")]):
        raise ModelError(f"{where} has no GGUF file at {path}")
    return choose_gguf(f"{where}/{path}", inside, None, heads)


def choose_projector(names: Iterable[str]) -> str | None:
    """Among `mmproj` files, one in Q8_0, which is the quickest, or else in 16 bits."""
    found = [name for name in sorted(names) if name.endswith(".gguf") and "mmproj" in name.lower()]
    return min(found, key=lambda name: ("Q8_0" not in name.upper(), "F16" not in name.upper()), default=None)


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
