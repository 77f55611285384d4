"""Downloads from the Hugging Face Hub. They go to its client's cache, which other programs share."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from pymoe.convert.recipes import recipe_named
from pymoe.errors import ModelError
from pymoe.files.model_file import SHARD_NAME

_CHECKPOINT_FILE = re.compile(
    r"model[^/]*\.safetensors|(model\.safetensors\.index|config|generation_config|tokenizer|tokenizer_config)\.json"
    r"|chat_template\.(json|jinja)|additional_chat_templates/[^/]+\.jinja"
)
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)


def download(repository: str, type: str, progress: bool) -> Path:
    """The repository's GGUF file of that type, or else its checkpoint's folder. Offline, what was downloaded before."""
    # The client passes on the errors of whichever HTTP library it uses, which have no narrower base in common.
    with _quiet_client(progress):
        try:
            listing = huggingface_hub.model_info(repository)
        except Exception as error:
            if earlier := _downloaded_earlier(repository, type):
                return earlier
            raise ModelError(_explain(repository, error)) from error
        names = _choose(repository, [file.rfilename for file in listing.siblings or ()], type)
        try:
            paths = [huggingface_hub.hf_hub_download(repository, name) for name in names]
        except Exception as error:
            raise ModelError(_explain(repository, error)) from error
        return _model_path(Path(paths[0]))


def choose_gguf(where: str, names: list[str], type: str) -> list[str]:
    """The files of the one model whose name has `type` as its last word, or else as any word; first shard first."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if name.endswith(".gguf") and not _NOT_A_MODEL.search(PurePosixPath(name).name):
            shard = SHARD_NAME.fullmatch(name)
            models.setdefault(shard["stem"] if shard else name.removesuffix(".gguf"), []).append(name)
    for ending in ("$", "[-./]"):
        word = re.compile(rf"(^|[-._/]){re.escape(type)}{ending}", re.IGNORECASE)
        # Of Q4_K_M and UD-Q4_K_M, the shorter name is the plain one.
        if fitting := sorted(filter(word.search, models), key=len):
            return models[fitting[0]]
    if not models:
        raise ModelError(f"{where} holds neither a safetensors checkpoint with its config.json nor a GGUF model")
    raise ModelError(f"{where} has no GGUF file of type {type}; add :TYPE to choose among {', '.join(models)}")


def _choose(repository: str, names: list[str], type: str) -> list[str]:
    """The files to get, with the GGUF file or config.json first."""
    try:
        return choose_gguf(repository, names, type)
    except ModelError:
        files = [name for name in names if _CHECKPOINT_FILE.fullmatch(name)]
        if "config.json" not in files or not any(name.endswith(".safetensors") for name in files):
            raise
    recipe_named(type)  # a type that cannot be made is refused before the download, not after it
    return sorted(files, key=lambda name: (name != "config.json", name.endswith(".safetensors"), name))


def _model_path(first: Path) -> Path:
    return first.parent if first.name == "config.json" else first


def _downloaded_earlier(repository: str, type: str) -> Path | None:
    try:
        folder = Path(huggingface_hub.snapshot_download(repository, local_files_only=True))
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        return _model_path(folder / _choose(repository, names, type)[0])
    except (OSError, ValueError, ModelError):
        return None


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
