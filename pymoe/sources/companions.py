"""The files that go with a model: its vision encoder, and LoRA adapters."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from pymoe.adapters.choice import AdapterPaths
from pymoe.errors import InputError, ModelError, PymoeError
from pymoe.sources.names import choose_projector, files_under
from pymoe.sources.paths import Source, converted_once, downloads_of

Name: TypeAlias = str | os.PathLike[str]


def resolve_adapters(lora: Name | Mapping[str, Name] | None, progress: bool = False) -> AdapterPaths:
    """Each adapter's PEFT folder or GGUF file, from a path or a Hub id."""
    if not isinstance(lora, Mapping):
        return None if lora is None else _adapter(lora, progress)
    if not all(isinstance(name, str) and name for name in lora):
        raise InputError(f"lora is {lora!r:.60}; expected a path, or a dict from names to paths")
    return {name: _adapter(given, progress) for name, given in lora.items()}


def resolve_projector(name: Name, model: Path | None = None, progress: bool = False) -> Path | None:
    """The `mmproj` file of a folder or a Hub repository, if it has one. A checkpoint's is converted once.

    `model` is the file that `name` resolved to, if it names the model. Otherwise it may name the `mmproj` file itself.
    """
    from pymoe.vision.conversion import convert_encoder, encoder_type, tower_of

    source = Source.parse(name)
    place: Path | None = Path(source.place)
    try:
        if not source.is_local:
            from pymoe.sources import hub

            downloads = downloads_of(source.place)
            is_converted = model is not None and model.is_relative_to(downloads.folder)
            place = downloads.checkpoint() if is_converted else None
            place = place or hub.download_projector(source, downloads, progress, is_named=model is None)
        if place is None or not place.is_dir():
            return None if place == model else place
        if (found := choose_projector(names := files_under(place))) or "config.json" not in names:
            return place / found if found else None
        if not tower_of(place):
            return None
        type = encoder_type(source.type)
        return converted_once(source, place, f"mmproj-{type}", lambda out: convert_encoder(place, out, type))
    except OSError as error:
        raise PymoeError(f"cannot prepare the vision encoder of {name}: {error}") from error


def _adapter(name: Name, progress: bool) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"lora is {name!r:.60}; expected a path, or a dict from names to paths")
    try:
        source = Source.parse(name)
    except ModelError:
        raise ModelError(f"{name}: no such adapter; expected a PEFT folder, a GGUF file or owner/repo") from None
    if source.is_local:
        return Path(source.place).absolute()
    from pymoe.sources import hub

    return hub.download_adapter(source, downloads_of(source.place), progress)
