"""Downloads from the Hugging Face Hub. They go to its client's cache, which other programs share."""

import logging
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from pymoe.checkpoints.settings import Settings, read_json
from pymoe.convert.recipes import recipe_named
from pymoe.errors import ModelError, PymoeError
from pymoe.models import ARCHITECTURES, family_of
from pymoe.sources.headers import fetch_header
from pymoe.sources.names import Wanted, choose_gguf, files_under, gguf_models, is_whole

_CHECKPOINT_FILE = re.compile(
    r"model[^/]*\.safetensors|(model\.safetensors\.index|config|generation_config|tokenizer|tokenizer_config)\.json"
    r"|chat_template\.(json|jinja)|additional_chat_templates/[^/]+\.jinja"
)


def download(source: Wanted, progress: bool, heads: bool = False) -> Path:
    """The repository's GGUF file of that type, or else its checkpoint's folder. Offline, what was downloaded before."""
    repository = source.place
    with _quiet_client(progress):
        try:
            with _explained(repository):
                listing = huggingface_hub.model_info(repository)
        except ModelError:
            if earlier := _downloaded_earlier(source, heads):
                return earlier
            raise
        first, *others = _choose(source, [file.rfilename for file in listing.siblings or ()], heads)
        if first != "config.json" and not heads:
            _check_architecture(repository, listing)
        with _explained(repository):
            path = Path(huggingface_hub.hf_hub_download(repository, first))
            if first == "config.json":
                family_of(Settings(read_json(path), path))
                if "tokenizer.json" not in others:
                    raise ModelError(f"{repository} has no tokenizer.json, which a conversion needs")
            for name in others:
                huggingface_hub.hf_hub_download(repository, name)
        return _model_path(path)


def download_headers(source: Wanted, folder: Path) -> dict[str, Path]:
    """Stand-ins for each of the repository's GGUF models, by name. The one that `download` would take is first."""
    with _quiet_client(progress=False), _explained(source.place), ThreadPoolExecutor(8) as threads:
        listing = huggingface_hub.model_info(source.place)
        names = [file.rfilename for file in listing.siblings or ()]
        if (chosen := _choose(source, names, heads=False)[0]) == "config.json":
            return {}
        _check_architecture(source.place, listing)
        models = sorted(gguf_models(names).items(), key=lambda model: model[1][0] != chosen)
        paths = {name: folder / str(at) / Path(name).name for at, (_, files) in enumerate(models) for name in files}
        list(threads.map(partial(fetch_header, source.place), paths, paths.values()))
        return {stem: paths[files[0]] for stem, files in models}


def _check_architecture(repository: str, listing: object) -> None:
    """The Hub reports one file's, which may be a companion's."""
    name = (getattr(listing, "gguf", None) or {}).get("architecture")
    if name and name not in ARCHITECTURES and not re.search("clip|eagle|dflash|dspark|assistant", str(name)):
        raise ModelError(f"{repository} has the architecture {name!r:.60}; pymoe runs {', '.join(ARCHITECTURES)}")


def _choose(source: Wanted, names: list[str], heads: bool) -> list[str]:
    """The files to get, with the GGUF file or config.json first."""
    files = [name for name in names if _CHECKPOINT_FILE.fullmatch(name)]
    has_checkpoint = "config.json" in files and any(name.endswith(".safetensors") for name in files)
    try:
        return choose_gguf(source.place, names, None if source.takes_any and not has_checkpoint else source.type, heads)
    except ModelError:
        if not has_checkpoint:
            raise
    recipe_named(source.type)  # a type that cannot be made is refused before the download, not after it
    return sorted(files, key=lambda name: (name != "config.json", name.endswith(".safetensors"), name))


def _model_path(first: Path) -> Path:
    return first.parent if first.name == "config.json" else first


def _downloaded_earlier(source: Wanted, heads: bool) -> Path | None:
    """Only of the type that was asked for: with no listing, another may not be the one that the Hub would give."""
    try:
        folder = Path(huggingface_hub.snapshot_download(source.place, local_files_only=True))
        first = folder / _choose(replace(source, takes_any=False), files_under(folder), heads)[0]
        return _model_path(first) if is_whole(first) else None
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
