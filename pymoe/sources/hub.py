"""Downloads from the Hugging Face Hub. They go to its client's cache, which other programs share."""

import logging
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from pymoe.checkpoints.safetensors import ADAPTER_SETTINGS, ADAPTER_WEIGHTS, INDEX, WHOLE, read_index, refuse_adapter
from pymoe.convert.checkpoint import Checkpoint, Description
from pymoe.convert.recipes import recipe_named
from pymoe.convert.vocabulary import sampling_keys, vocabulary_keys
from pymoe.crew import Crew
from pymoe.engine.engine import Engine
from pymoe.errors import ModelError, PymoeError
from pymoe.files.model_file import ModelFile
from pymoe.models import ARCHITECTURES
from pymoe.sources.downloads import CHECKPOINT_FILE, Downloads
from pymoe.sources.headers import fetch_header
from pymoe.sources.names import Wanted, choose_at, choose_gguf, choose_projector, files_under, gguf_models, is_whole
from pymoe.text.tokenizer import Tokenizer

#: Weights up to this size are downloaded unseen, since a usual header is larger.
_SMALL_BYTES = 1 << 20


def download(
    source: Wanted, downloads: Downloads, progress: bool, heads: bool, override_kv: Mapping[str, Any] | None
) -> Path:
    """The repository's GGUF file of that type, or else its checkpoint's folder. Offline, what was downloaded before.

    The small files and the headers of the others come first, and whatever they show to be unusable is refused.
    """
    repository = source.place
    with _quiet_client(progress):
        try:
            with _explained(repository):
                listing = huggingface_hub.model_info(repository)
        except ModelError:
            if earlier := _downloaded_earlier(source, heads):
                return earlier
            raise
        listed = [file.rfilename for file in listing.siblings or ()]
        names = _choose(source, listed, heads)
        with _explained(repository):
            if names[0] == "config.json":
                return _download_checkpoint(downloads, names, listed)
            if not heads:
                _check_architecture(source, listing)
                _check_gguf(repository, names, override_kv)
            first, *_ = map(downloads.fetch, names)
            return first


def download_projector(source: Wanted, downloads: Downloads, progress: bool, is_named: bool) -> Path | None:
    """The repository's `mmproj` file, or if it `is_named` as one, whatever holds the encoder. None if it has none."""
    if earlier := choose_projector(map(str, downloads.files())):
        return Path(earlier)
    with _quiet_client(progress), _explained(source.place):
        names = _listed(source.place)
        if found := source.path if is_named and source.path else choose_projector(names):
            return downloads.fetch(found)
    return download(source, downloads, progress, False, None) if is_named and "config.json" in names else None


def download_adapter(source: Wanted, downloads: Downloads, progress: bool) -> Path:
    """The folder of a PEFT adapter, or else the repository's GGUF file. What was downloaded before needs no network."""
    if not source.path and (earlier := [file for file in downloads.files() if file.name == ADAPTER_WEIGHTS]):
        return earlier[0].parent
    with _quiet_client(progress), _explained(source.place):
        names = _listed(source.place)
        if not source.path and {ADAPTER_SETTINGS, ADAPTER_WEIGHTS} <= {*names}:
            downloads.fetch(ADAPTER_SETTINGS)
            return downloads.fetch(ADAPTER_WEIGHTS).parent
        if len(files := [name for name in names if name.endswith(".gguf") and source.path in ("", name)]) != 1:
            raise ModelError(f"{source.place} holds neither {ADAPTER_WEIGHTS} nor exactly one GGUF file")
        return downloads.fetch(files[0])


def download_settings(downloads: Downloads) -> Path:
    """The folder of a checkpoint, with the files that hold its chat templates and stop tokens."""
    with _quiet_client(progress=False), _explained(downloads.repository):
        for name in filter(CHECKPOINT_FILE.fullmatch, _listed(downloads.repository)):
            if name.endswith(("_config.json", "_template.json", ".jinja")):
                downloads.fetch(name)
        return downloads.fetch("config.json").parent


def download_headers(source: Wanted, folder: Path) -> dict[str, Path]:
    """Stand-ins for each of the repository's GGUF models, by name. The one that `download` would take is first."""
    with _quiet_client(progress=False), _explained(source.place), Crew(8) as threads:
        listing = huggingface_hub.model_info(source.place)
        names = [file.rfilename for file in listing.siblings or ()]
        if (chosen := _choose(source, names, heads=False)[0]) == "config.json":
            return {}
        _check_architecture(source, listing)
        models = sorted(gguf_models(names).items(), key=lambda model: model[1][0] != chosen)
        paths = {name: folder / str(at) / Path(name).name for at, (_, files) in enumerate(models) for name in files}
        list(threads.map(partial(fetch_header, source.place), paths, paths.values()))
        return {stem: paths[files[0]] for stem, files in models}


def _listed(repository: str) -> list[str]:
    return [file.rfilename for file in huggingface_hub.model_info(repository).siblings or ()]


def _download_checkpoint(downloads: Downloads, names: list[str], listed: list[str]) -> Path:
    """`names` are the files that `_choose` took, and `listed` all that the repository has."""
    folder = downloads.fetch("config.json").parent
    description = Description(folder)
    description.check_settings()
    for name in names[1:]:
        if not name.endswith(".safetensors"):
            downloads.fetch(name)
    description.check_index()
    sampling_keys(description)
    vocabulary_keys(description)
    weights = [WHOLE] if WHOLE in listed else sorted({*read_index(folder).values()})
    if absent := [name for name in weights if name not in listed]:
        raise ModelError(f"{downloads.repository} lacks {absent[0]}, which its index names")
    with _stand_ins(downloads.repository, weights) as scratch:
        if scratch:
            for name in {"config.json", INDEX} & {*names}:
                shutil.copyfile(folder / name, scratch / name)
            Checkpoint(scratch)
    for name in weights:
        downloads.fetch(name)
    return folder


def _check_gguf(repository: str, shards: list[str], override_kv: Mapping[str, Any] | None) -> None:
    with _stand_ins(repository, shards) as scratch:
        # A file with no tensors is a vocabulary, which has its own uses.
        if scratch and ModelFile(first := scratch / Path(shards[0]).name).tensors:
            Tokenizer(Engine(first, threads=1, override_kv=override_kv).metadata)


@contextmanager
def _stand_ins(repository: str, names: list[str]) -> Iterator[Path | None]:
    """A temporary folder with those files' headers. It is None if the files are small, or are already here."""
    with Crew(8) as threads, tempfile.TemporaryDirectory() as scratch:
        files: Iterable[Any] = threads.map(partial(huggingface_hub.hf_hub_download, repository, dry_run=True), names)
        if sum(file.file_size for file in files if file.will_download) <= _SMALL_BYTES:
            yield None
            return
        list(threads.map(partial(fetch_header, repository), names, [Path(scratch, Path(name).name) for name in names]))
        try:
            yield Path(scratch)
        except ModelError as error:
            reason = str(error).replace(scratch, repository)
            raise ModelError(reason if repository in reason else f"{repository}: {reason}") from None


def _check_architecture(source: Wanted, listing: object) -> None:
    """Refuse the architecture that the Hub reports. It is one file's, so it may be a companion's, or not a URL's."""
    name = (getattr(listing, "gguf", None) or {}).get("architecture")
    is_companion = re.search("clip|eagle|dflash|dspark|assistant|mtp", str(name))
    if name and name not in ARCHITECTURES and not is_companion and not source.path:
        raise ModelError(f"{source.place} has the architecture {name!r:.60}; pymoe runs {', '.join(ARCHITECTURES)}")


def _choose(source: Wanted, names: list[str], heads: bool) -> list[str]:
    """The files to get, with the GGUF file or config.json first."""
    if source.path:
        return choose_at(source.place, names, source.path, heads)
    files = [name for name in names if CHECKPOINT_FILE.fullmatch(name)]
    has_checkpoint = "config.json" in files and (WHOLE in files or INDEX in files)
    try:
        return choose_gguf(source.place, names, None if source.takes_any and not has_checkpoint else source.type, heads)
    except ModelError:
        if has_checkpoint or not gguf_models(names):
            refuse_adapter(source.place, names)
        if not has_checkpoint:
            raise
    recipe_named(source.type)  # a type that cannot be made is refused before the download, not after it
    return sorted(files, key=lambda name: (name != "config.json", name))


def _downloaded_earlier(source: Wanted, heads: bool) -> Path | None:
    """Only of the type that was asked for: with no listing, another may not be the one that the Hub would give."""
    try:
        folder = Path(huggingface_hub.snapshot_download(source.place, local_files_only=True))
        first = folder / _choose(replace(source, takes_any=False), files_under(folder), heads)[0]
        return (folder if first.name == "config.json" else first) if is_whole(first) else None
    except (OSError, ValueError, ModelError):
        return None


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    """The client passes on the errors of whichever HTTP library it uses, which have no narrower base in common."""
    try:
        yield
    except PymoeError:
        raise
    except Exception as error:
        raise ModelError(_explain(repository, error)) from error


def _explain(repository: str, error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{repository} is gated: accept its terms on the Hugging Face Hub, and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"{repository} is not a file or folder here, and not a public model on the Hugging Face Hub"
    reason = next(iter(str(error).splitlines()), type(error).__name__)
    return f"{repository} is not a file or folder here, and downloading it from the Hugging Face Hub failed: {reason}"


@contextmanager
def _quiet_client(progress: bool) -> Iterator[None]:
    """The client prints bars and advice unless told otherwise, and can be told only globally."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    hides_bars = not (progress and sys.stderr.isatty()) and not are_progress_bars_disabled()
    logger.setLevel(logging.ERROR)
    if hides_bars:
        disable_progress_bars()
    try:
        yield
    finally:
        logger.setLevel(level)
        if hides_bars:
            enable_progress_bars()
