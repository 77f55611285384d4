"""Mending what earlier releases left in the model cache.

Their conversions could lose stop tokens and chat templates. Only those keys are written anew: the weights stay as they
are, so saved sessions still fit them, and the checkpoint's own weights are not needed.
"""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pymoe.checkpoints.chat import INCLUDE, TEMPLATE_KEY, stop_ids, template_keys
from pymoe.errors import PymoeError
from pymoe.files.metadata import Metadata
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import rewrite
from pymoe.sources.downloads import Downloads
from pymoe.sources.names import MAYBE_ACCESSORY

#: Lies beside a converted file that is up to date. A release that mends more takes the next number.
_MARK = ".upgraded-1"
_STOPS_KEY = "tokenizer.ggml.eos_token_ids"


def upgrade(converted: Path, origin: Path | Downloads) -> None:
    """Bring a cached conversion up to date, once. `origin` is its checkpoint's folder, or its repository."""
    if converted.with_name(_MARK).exists():
        return
    with ModelFile(converted) as file:
        try:
            folder = origin if isinstance(origin, Path) else _settings_folder(origin, file.metadata)
            if folder and (lost := _lost_keys(file.metadata, folder)):
                rewrite(file, converted, lost)
        except PymoeError as error:
            reason = f"{converted} may lack stop tokens or its chat template, and cannot be brought up to date: {error}"
            warnings.warn(reason, stacklevel=2)
            return
    mark_current(converted)


def mark_current(converted: Path) -> None:
    with suppress(OSError):  # a read-only cache is checked each time
        converted.with_name(_MARK).touch()


def is_accessory(path: Path) -> bool:
    """Whether a file whose name leaves it open is a draft head or an adapter, and not a whole model."""
    if not MAYBE_ACCESSORY.search(path.name):
        return False
    from pymoe.models import ARCHITECTURES

    with suppress(PymoeError), ModelFile(path) as file:
        is_known = str(file.metadata.get("general.architecture")) in ARCHITECTURES
        return not (is_known and any(name.startswith("blk.0.") for name in file.tensors))
    return True


def _settings_folder(downloads: Downloads, metadata: Metadata) -> Path | None:
    """The checkpoint's small files. If they are gone, they are downloaded only for a file that hints at a loss."""
    # Stop tokens were lost only once the last of their three roles was taken.
    is_suspect = "tokenizer.ggml.eom_token_id" in metadata or INCLUDE.fullmatch(str(metadata.get(TEMPLATE_KEY)))
    if (folder := downloads.checkpoint()) and (folder / "tokenizer_config.json").exists():
        return folder
    if not is_suspect:
        return None
    from pymoe.sources.hub import download_settings

    return download_settings(downloads)


def _lost_keys(metadata: Metadata, folder: Path) -> dict[str, Any]:
    """The keys in which the file differs from what a conversion writes today. None removes a key."""
    wanted = template_keys(folder)
    if INCLUDE.fullmatch(str(metadata.get(TEMPLATE_KEY))):
        wanted.setdefault(TEMPLATE_KEY, None)
    lost = {key: value for key, value in wanted.items() if not np.array_equal(metadata.get(key, ""), value)}
    stops = stop_ids(folder, len(metadata.get("tokenizer.ggml.tokens", ())))
    kept = {metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")}
    return lost if _STOPS_KEY in metadata or kept.issuperset(stops) else lost | {_STOPS_KEY: stops}
