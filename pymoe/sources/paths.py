"""From the way a user names a model to a GGUF file on this machine, downloading and converting it once if need be."""

import hashlib
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pymoe.errors import InputError, ModelError, PymoeError
from pymoe.files.atomic import write_whole
from pymoe.files.model_file import SHARD_NAME
from pymoe.sources.names import DEFAULT_TYPE, Wanted, choose_gguf, files_under, gguf_models, is_whole, shards_of

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

#: Names the cache's layout and what the converter writes. A new version starts an empty cache.
_CACHE_VERSION = "v1"
_TYPE_SUFFIX = re.compile(r"(?P<place>.+):(?P<type>\w[\w.-]*)", re.DOTALL | re.ASCII)
_HUB_URL = re.compile(
    r"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://)(?P<id>[^/]+/[^/?#]+)"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>[^/?#]+))?(?:/[^?#]*?(?P<last>\w[\w.-]*))?/?(?:[?#].*)?",
    re.ASCII,
)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Source(Wanted):
    """Whatever a user may write for a model."""

    @classmethod
    def parse(cls, source: str | os.PathLike[str], default_type: str | None = None) -> "Source":
        if not isinstance(source, str | os.PathLike) or not (text := os.path.expanduser(source)):
            raise InputError(f"the model is {source!r}; expected a GGUF file, a checkpoint folder or owner/repo")
        match = None if os.path.exists(text) else _TYPE_SUFFIX.fullmatch(text)
        place, type = (match["place"], match["type"].upper()) if match else (text, default_type)
        if is_local := os.path.isdir(place) if match else os.path.exists(place):
            return cls(place, type or DEFAULT_TYPE, is_local, type is None)
        if url := _HUB_URL.fullmatch(place.strip()):
            if url["revision"] not in (None, "main"):
                raise InputError(f"{text} names the revision {url['revision']}; only main can be fetched")
            last = shard["stem"] if (shard := SHARD_NAME.fullmatch(url["last"] or "")) else url["last"]
            place, type = url["id"], last.removesuffix(".gguf").upper() if last else type
        if isinstance(source, str) and _HUB_ID.fullmatch(place) and not place.endswith(".gguf"):
            return cls(place, type or DEFAULT_TYPE, False, type is None)
        raise ModelError(f"{text}: no such file or folder; expected a GGUF file, a checkpoint folder or owner/repo")

    def fetch(self, progress: bool = False, heads: bool = False) -> Path:
        """The model as it was published: a GGUF file, or a checkpoint's folder. `heads` prefers a draft head."""
        path = Path(self.place)
        if not self.is_local:
            from pymoe.sources import hub

            return hub.download(self, progress, heads)
        if not path.is_dir():
            return path
        names = files_under(path)
        if "config.json" in names and (any(path.glob("*.safetensors")) or not gguf_models(names, heads)):
            return path
        takes_any = self.takes_any or len(gguf_models(names, heads)) == 1
        return path / choose_gguf(self.place, names, None if takes_any else self.type, heads)[0]


class CachedModel(NamedTuple):
    name: str
    path: Path
    #: The cache's own file: the model, or a pointer to it in the Hub client's cache.
    entry: Path

    @property
    def bytes(self) -> int:
        return sum(shard.stat().st_size for shard in shards_of(self.path) if shard.exists())

    def remove(self) -> None:
        for shard in shards_of(self.path):
            shard.resolve().unlink(missing_ok=True)
            shard.unlink(missing_ok=True)
        self.entry.unlink(missing_ok=True)


def resolve(source: str | os.PathLike[str], progress: bool = False, heads: bool = False) -> Path:
    """The GGUF file for a file, a checkpoint folder or a Hub id, either of the last two with an optional `:TYPE`."""
    parsed = Source.parse(source)
    try:
        return (_resolve_local if parsed.is_local else _resolve_hub)(parsed, progress, heads)
    except OSError as error:
        raise PymoeError(f"cannot prepare {source}: {error}; PYMOE_CACHE moves the cache") from error


def cached_models() -> list[CachedModel]:
    root, models = cache_folder() / _CACHE_VERSION, []
    for entry in sorted(
        path for path in (*root.glob("hub/*/*/*/*"), *root.glob("folders/*/*/*")) if path.name[0] != "."
    ):
        place = entry.parent.parent.relative_to(root).as_posix().partition("/")[2]
        models.append(CachedModel(f"{place}:{entry.parent.name}", _target(entry), entry))
    return models


def in_cache(source: Source, heads: bool = False) -> Path | None:
    for entry in _hub_entries(source, heads):
        if entry.exists() and is_whole(_target(entry)):
            return _target(entry)
    return None


def cache_folder() -> Path:
    if chosen := os.environ.get("PYMOE_CACHE"):
        return Path(chosen).expanduser()
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser() / "pymoe"


def _resolve_local(source: Source, progress: bool, heads: bool) -> Path:
    path = source.fetch(heads=heads)
    if not path.is_dir():
        return path
    folder = path.resolve()
    files = sorted(file for file in folder.iterdir() if file.suffix in (".safetensors", ".json", ".jinja"))
    state = _digest([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    entry = cache_folder() / _CACHE_VERSION / "folders" / f"{folder.name[:48]}-{_digest(str(folder))}" / source.type
    converted = entry / f"{state}.gguf"
    return _once(entry, lambda: _existing(converted), lambda: _convert(folder, converted, source.type, progress))


def _resolve_hub(source: Source, progress: bool, heads: bool) -> Path:
    converted, *pointers = _hub_entries(source, heads)

    def make() -> Path:
        published = source.fetch(progress, heads)
        if published.is_dir():
            return _convert(published, converted, source.type, progress, source.place)
        with write_whole(pointers[0 if source.type in published.as_posix().upper() else -1]) as file:
            file.write(os.fsencode(published.absolute()))
        return published

    return _once(converted.parent, lambda: in_cache(source, heads), make)


def _hub_entries(source: Source, heads: bool) -> list[Path]:
    """A published file stays in the Hub client's cache. `path` holds its path, or `other` if its type is another."""
    folder = cache_folder() / _CACHE_VERSION / "hub" / source.place / (source.type + "-draft" * heads)
    return [folder / name for name in ("model.gguf", "path", "other")[: 2 + source.takes_any]]


def _target(entry: Path) -> Path:
    return entry if entry.suffix == ".gguf" else Path(os.fsdecode(entry.read_bytes()))


def _once(entry: Path, find: Callable[[], Path | None], make: Callable[[], Path]) -> Path:
    """Of the processes that want a missing entry, one makes it and the others wait."""
    if found := find():
        return found
    from filelock import FileLock

    entry.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_name(f"{entry.name}.lock")):
        if found := find():
            return found
        # Whatever is here is out of date, or was left half-written by a process that was killed.
        for stale in entry.iterdir():
            stale.unlink()
        return make()


def _convert(folder: Path, out: Path, type: str, progress: bool, name: str | None = None) -> Path:
    from pymoe.convert.conversion import convert

    convert(folder, out, type, progress=progress, name=name)
    return out


def _existing(path: Path) -> Path | None:
    return path if path.is_file() else None


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
