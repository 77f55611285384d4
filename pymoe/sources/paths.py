"""From the way a user names a model to a GGUF file on this machine, downloading and converting it once if need be."""

import hashlib
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pymoe.errors import InputError, ModelError, PymoeError
from pymoe.files.atomic import write_whole

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEFAULT_TYPE = "Q4_K_M"

#: Names the cache's layout and what the converter writes. A new version starts an empty cache.
_CACHE_VERSION = "v1"
_TYPE_SUFFIX = re.compile(r"(?P<place>.+):(?P<type>\w[\w.-]*)", re.DOTALL | re.ASCII)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Source:
    """A file or folder, or else a Hub id, with the type that was asked for."""

    place: str
    type: str
    is_local: bool

    @classmethod
    def parse(cls, source: str | os.PathLike[str], default_type: str = DEFAULT_TYPE) -> "Source":
        if not isinstance(source, str | os.PathLike) or not (text := os.path.expanduser(source)):
            raise InputError(f"the model is {source!r}; expected a GGUF file, a checkpoint folder or owner/repo")
        if os.path.exists(text):
            return cls(text, default_type, True)
        match = _TYPE_SUFFIX.fullmatch(text)
        place, type = (match["place"], match["type"].upper()) if match else (text, default_type)
        if os.path.isdir(place):
            return cls(place, type, True)
        if isinstance(source, str) and _HUB_ID.fullmatch(place) and not text.endswith(".gguf"):
            return cls(place, type, False)
        raise ModelError(f"{text}: no such file or folder; expected a GGUF file, a checkpoint folder or owner/repo")

    def fetch(self, progress: bool = False) -> Path:
        """The model as it was published: a GGUF file, or a checkpoint's folder."""
        path = Path(self.place)
        if self.is_local and (not path.is_dir() or (path / "config.json").exists()):
            return path
        from pymoe.sources import hub

        if not self.is_local:
            return hub.download(self.place, self.type, progress)
        names = [file.name for file in path.glob("*.gguf")]
        return path / (names if len(names) == 1 else hub.choose_gguf(self.place, names, self.type))[0]


def resolve(source: str | os.PathLike[str], progress: bool = False) -> Path:
    """The GGUF file for a file, a checkpoint folder or a Hub id, either of the last two with an optional `:TYPE`."""
    parsed = Source.parse(source)
    try:
        return _resolve_local(parsed, progress) if parsed.is_local else _resolve_hub(parsed, progress)
    except OSError as error:
        raise PymoeError(f"cannot prepare {source}: {error}; PYMOE_CACHE moves the cache") from error


def cache_folder() -> Path:
    if chosen := os.environ.get("PYMOE_CACHE"):
        return Path(chosen).expanduser()
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser() / "pymoe"


def _resolve_local(source: Source, progress: bool) -> Path:
    path = source.fetch()
    if not path.is_dir():
        return path
    folder = path.resolve()
    files = sorted(file for file in folder.iterdir() if file.suffix in (".safetensors", ".json", ".jinja"))
    state = _digest([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    entry = cache_folder() / _CACHE_VERSION / "folders" / f"{folder.name[:48]}-{_digest(str(folder))}" / source.type
    converted = entry / f"{state}.gguf"
    return _once(entry, lambda: _existing(converted), lambda: _convert(folder, converted, source.type, progress))


def _resolve_hub(source: Source, progress: bool) -> Path:
    entry = cache_folder() / _CACHE_VERSION / "hub" / source.place / source.type
    # A published GGUF stays in the Hub client's cache, and the entry holds only its path.
    converted, pointer = entry / "model.gguf", entry / "path"

    def find() -> Path | None:
        return _existing(Path(os.fsdecode(pointer.read_bytes())) if pointer.exists() else converted)

    def make() -> Path:
        published = source.fetch(progress)
        if published.is_dir():
            return _convert(published, converted, source.type, progress, source.place)
        with write_whole(pointer) as file:
            file.write(os.fsencode(published.absolute()))
        return published

    return _once(entry, find, make)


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
