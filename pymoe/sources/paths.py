"""From the way a user names a model to a GGUF file on this machine, downloading and converting it once if need be."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from pymoe.checkpoints.safetensors import refuse_adapter
from pymoe.errors import InputError, ModelError, PymoeError
from pymoe.files.atomic import write_whole
from pymoe.sources import ollama
from pymoe.sources.downloads import Downloads, delete_downloads
from pymoe.sources.names import (
    DEFAULT_TYPE,
    EMBEDDING_TYPE,
    Wanted,
    choose_gguf,
    files_under,
    gguf_models,
    is_whole,
    shards_of,
    stem_of,
)
from pymoe.sources.upgrade import is_accessory, mark_current, upgrade
from pymoe.system import user_cache_folder

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

Overrides = Mapping[str, Any] | None

#: The version of the cache's layout. `upgrade` brings what an earlier release wrote there up to date.
_CACHE_VERSION = "v1"
_TYPE_SUFFIX = re.compile(r"(?P<place>.+):(?P<type>\w[\w.-]*)", re.DOTALL | re.ASCII)
_HUB_URL = re.compile(
    r"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://)(?P<id>[^/]+/[^/?#]+)"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>[^/?#]+))?(?:/(?P<path>[^?#]*?))?/?(?:[?#].*)?",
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
        if isinstance(source, str) and text.startswith(ollama.PREFIX) and not os.path.exists(text):
            return cls(str(ollama.model_file(text.removeprefix(ollama.PREFIX))), default_type or DEFAULT_TYPE, True)
        match = None if os.path.exists(text) else _TYPE_SUFFIX.fullmatch(text)
        place, type = (match["place"], match["type"].upper()) if match else (text, default_type)
        if is_local := os.path.isdir(place) if match else os.path.exists(place):
            return cls(place, type or DEFAULT_TYPE, is_local, type is None)
        path = ""
        if url := _HUB_URL.fullmatch(place.strip()):
            if url["revision"] not in (None, "main"):
                raise InputError(f"{text} names the revision {url['revision']}; only main can be fetched")
            place, path = url["id"], unquote(url["path"] or "").strip("/")
            if last := re.sub(r"^\.|[^\w.-]", "_", stem_of(path.rpartition("/")[2]), flags=re.ASCII):
                type = last.upper()
            if not url["revision"] and not path.endswith(".gguf"):
                path = ""  # as in hf.co/owner/repo/Q8_0, it is a type
        if isinstance(source, str) and _HUB_ID.fullmatch(place) and not place.endswith(".gguf"):
            return cls(place, type or DEFAULT_TYPE, False, type is None, path)
        raise ModelError(f"{text}: no such file or folder; expected a GGUF file, a checkpoint folder or owner/repo")

    def fetch(self, progress: bool = False, heads: bool = False, override_kv: Overrides = None) -> Path:
        """The model as it was published: a GGUF file, or a checkpoint's folder. `heads` prefers a draft head.

        What could not run, even with `override_kv`, is refused before its weights are downloaded.
        """
        path = Path(self.place)
        if not self.is_local:
            from pymoe.sources import hub

            return hub.download(self, downloads_of(self.place), progress, heads, override_kv)
        if not path.is_dir():
            return path
        names = files_under(path)
        is_checkpoint = "config.json" in names and any(path.glob("*.safetensors"))
        if is_checkpoint or not gguf_models(names, heads):
            refuse_adapter(self.place, names)
            if "config.json" in names:
                return path
        takes_any = self.takes_any or len(gguf_models(names, heads)) == 1
        return path / choose_gguf(self.place, names, None if takes_any else self.type, heads)[0]

    def type_for(self, fetched: Path) -> str:
        """The type to convert it to: the one that was asked for, or else the usual one for such a model."""
        from pymoe.convert.checkpoint import Description

        return EMBEDDING_TYPE if self.takes_any and fetched.is_dir() and Description(fetched).embeds else self.type


class CachedModel(NamedTuple):
    name: str
    path: Path
    #: The cache's own file: the model, or a pointer to it in the Hub client's cache.
    entry: Path | None
    #: The files in the Hub client's cache that go with it.
    downloads: tuple[Path, ...] = ()

    @property
    def bytes(self) -> int:
        return sum(file.stat().st_size for file in {*shards_of(self.path), *self.downloads} if file.is_file())

    def remove(self) -> None:
        delete_downloads(self.downloads)
        if self.entry:
            self.entry.unlink(missing_ok=True)


def resolve(
    source: str | os.PathLike[str], progress: bool = False, heads: bool = False, override_kv: Overrides = None
) -> Path:
    """The GGUF file for a file, `ollama:NAME`, a checkpoint folder or a Hub id. The last two may end in `:TYPE`."""
    parsed = Source.parse(source)
    try:
        if parsed.is_local:
            return _resolve_local(parsed, progress, heads)
        return _resolve_hub(parsed, progress, heads, override_kv)
    except OSError as error:
        raise PymoeError(f"cannot prepare {source}: {error}; PYMOE_CACHE moves the cache") from error


def cached_models() -> list[CachedModel]:
    root = cache_folder() / _CACHE_VERSION
    models = [
        CachedModel(f"{entry.parent.parent.name}:{entry.parent.name}", entry, entry)
        for entry in _entries(root, "folders/*/*/*")
    ]
    for folder in _entries(root, "hub/*/*"):
        models += _models_of(f"{folder.parent.name}/{folder.name}")
    return models


def in_cache(source: Source, heads: bool = False) -> Path | None:
    for entry in _hub_entries(source, heads):
        if not (entry.exists() and is_whole(target := _target(entry))):
            continue
        # An earlier release may have taken a file other than a URL's, or a draft head for the model.
        if f"/{stem_of(source.path)}" in target.as_posix() if source.path else heads or not is_accessory(target):
            return target
    return None


def downloads_of(repository: str) -> Downloads:
    return Downloads(repository, _repository_folder(repository))


def cache_folder() -> Path:
    if chosen := os.environ.get("PYMOE_CACHE"):
        return Path(chosen).expanduser()
    return user_cache_folder() / "pymoe"


def converted_once(source: Source, folder: Path, kind: str, write: Callable[[Path], object]) -> Path:
    """The cache's file of that `kind` for a checkpoint, which `write` makes if it is missing or out of date."""
    out = _repository_folder(source.place) / kind / "model.gguf"
    if source.is_local:
        folder = folder.resolve()
        files = sorted(file for file in folder.iterdir() if file.suffix in (".safetensors", ".json", ".jinja"))
        files += sorted(folder.glob("additional_chat_templates/*.jinja")) + sorted(folder.glob("*_Pooling/*.json"))
        if not (folder / "tokenizer.json").exists():
            files += sorted(file for pattern in ("merges.txt", "*tiktoken*") for file in folder.glob(pattern))
        state = _digest([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
        own = f"{folder.name[:48]}-{_digest(str(folder))}"
        out = cache_folder() / _CACHE_VERSION / "folders" / own / kind / f"{state}.gguf"

    def make() -> Path:
        write(out)
        return out

    return _once(out.parent, lambda: out if out.is_file() else None, make)


def _resolve_local(source: Source, progress: bool, heads: bool) -> Path:
    path = source.fetch(heads=heads)
    if not path.is_dir():
        return path
    folder, type = path.resolve(), source.type_for(path)
    converted = converted_once(source, folder, type, lambda out: _convert(folder, out, type, progress))
    upgrade(converted, folder)
    return converted


def _resolve_hub(source: Source, progress: bool, heads: bool, override_kv: Overrides) -> Path:
    embeds = _repository_folder(source.place) / ".embeds"  # which only its checkpoint can show
    if source.takes_any and embeds.exists():
        source = replace(source, type=EMBEDDING_TYPE)
    converted, *pointers = _hub_entries(source, heads)

    def make() -> Path:
        published = source.fetch(progress, heads, override_kv)
        for pointer in pointers[: 1 if source.path else None]:
            pointer.unlink(missing_ok=True)
        if source.type_for(published) != source.type:
            embeds.touch()
            return _resolve_hub(source, progress, heads, override_kv)
        if published.is_dir():
            return _convert(published, converted, source.type, progress, source.place)
        with write_whole(pointers[0 if source.path or source.type in published.as_posix().upper() else -1]) as file:
            file.write(os.fsencode(published.absolute()))
        return published

    if (path := _once(converted.parent, lambda: in_cache(source, heads), make)) == converted:
        upgrade(converted, downloads_of(source.place))
    return path


def _models_of(repository: str) -> list[CachedModel]:
    """A repository's models. A checkpoint counts as part of its only conversion, and is otherwise listed apart."""
    entries = _entries(_repository_folder(repository), "*/*")
    published = {entry: shards_of(_target(entry)) for entry in entries if entry.suffix != ".gguf"}
    listed = {shard for shards in published.values() for shard in shards}
    rest = [file for file in downloads_of(repository).files() if file not in listed]
    if len(converted := [entry for entry in entries if entry not in published]) == 1:
        published[converted[0]] = [file for file in rest if file.suffix != ".gguf"]
        rest = [file for file in rest if file.suffix == ".gguf"]
    models = [
        CachedModel(f"{repository}:{entry.parent.name}", _target(entry), entry, tuple(published.get(entry, ())))
        for entry in entries
    ]
    return [*models, CachedModel(f"{repository}:download", rest[0].parent, None, tuple(rest))] if rest else models


def _entries(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if path.name[0] != ".")


def _repository_folder(repository: str) -> Path:
    return cache_folder() / _CACHE_VERSION / "hub" / repository


def _hub_entries(source: Source, heads: bool) -> list[Path]:
    """The converted file, and then the pointers to a published one, which stays in the Hub client's cache.

    `path` is for the type that was asked for, `other` for another, and `url-*` for a URL into a sub-folder.
    """
    folder = _repository_folder(source.place) / (source.type + "-draft" * heads)
    by_url = [f"url-{_digest(stem_of(source.path))}"] if "/" in source.path else []
    return [folder / name for name in ("model.gguf", *by_url, "path", *["other"] * source.takes_any)]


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
        # These are out of date, or were left by a process that was killed. Writing sweeps its working folder away.
        for stale in filter(Path.is_file, {*entry.glob("*.gguf"), *entry.glob(".*")}):
            stale.unlink()
        return make()


def _convert(folder: Path, out: Path, type: str, progress: bool, name: str | None = None) -> Path:
    from pymoe.convert.conversion import convert

    convert(folder, out, type, progress=progress, name=name)
    mark_current(out)
    return out


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
