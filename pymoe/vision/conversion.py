"""Writing a checkpoint's vision encoder as an `mmproj` file, in llama.cpp's form."""

import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from pymoe.checkpoints.packed import join_scales
from pymoe.checkpoints.safetensors import WRAPPERS, read_weights
from pymoe.checkpoints.settings import Settings, read_json
from pymoe.checkpoints.weight import F32, Weight
from pymoe.convert.recipes import format_for_width
from pymoe.errors import ModelError
from pymoe.files.atomic import refuse_replacing
from pymoe.files.formats import Format
from pymoe.files.writer import PendingTensor, write_gguf
from pymoe.kernels.quantize import quantize
from pymoe.vision.sight import TOWERS
from pymoe.vision.tower import Tower

_FLOATS = ("F32", "F16", "BF16")


def encoder_type(model_type: str) -> str:
    """An encoder is small and is bound by arithmetic, so fewer than 8 bits would gain nothing."""
    return model_type if model_type in _FLOATS else "Q8_0"


def tower_of(folder: Path) -> type[Tower] | None:
    """The kind of vision encoder that a checkpoint has, if pymoe runs it."""
    config = read_json(folder / "config.json")
    return next(
        (each for each in TOWERS if config.get("vision_config") and config.get("model_type") in each.model_types), None
    )


def convert_encoder(folder: Path, out: str | os.PathLike[str], type: str) -> None:
    if not (folder.is_dir() and (tower := tower_of(folder))):
        raise ModelError(f"{folder} is not a checkpoint with a vision encoder that pymoe runs")
    refuse_replacing(out, folder)
    model = Settings(read_json(folder / "config.json"), folder / "config.json")
    own, processor = model.section("vision_config"), _processor_settings(folder)
    weights = dict(_weights(folder, tower, model))
    blocks = {name.split(".")[2] for name in weights if name.startswith("v.blk.")}
    if not blocks:
        raise ModelError(f"{folder} lacks the weights of its vision encoder")
    keys = {
        "block_count": len(blocks),
        "feed_forward_length": own.count("intermediate_size", default=0),
        "projection_dim": model.section("text_config").count("hidden_size"),
        **{name: np.array(processor.entries(name, [0.5] * 3), np.float32) for name in ("image_mean", "image_std")},
        **tower.keys(own, model, processor),
    }
    metadata = {"general.architecture": "clip", "general.type": "mmproj", "clip.projector_type": tower.projector_type}
    flags = {"clip.has_vision_encoder": True, "clip.use_gelu": True}
    tensors = {}
    for name, weight in weights.items():
        format = (
            F32 if len(weight.shape) != 2 or "_embd" in name else format_for_width(encoder_type(type), weight.width)
        )
        tensors[name] = PendingTensor(format, weight.shape, partial(_encoded, weight, format))
    write_gguf(out, metadata | flags | {f"clip.vision.{key}": v for key, v in keys.items() if v is not None}, tensors)


def _processor_settings(folder: Path) -> Settings:
    path = folder / "preprocessor_config.json"
    newer = Settings(read_json(folder / "processor_config.json", required=False), path).section("image_processor")
    return Settings(read_json(path, required=False), path).but(**newer.values)


def _weights(folder: Path, tower: type[Tower], model: Settings) -> Iterator[tuple[str, Weight]]:
    pattern = re.compile(rf"(?:{re.escape(tower.blocks)}([0-9]{{1,9}})\.)?(.*?)(\.weight|\.bias|)\Z", re.DOTALL)
    owners = {name.partition(".")[0] for name, ours in tower.names.items() if ours.startswith(("v.", "mm."))}
    for stored, weight in join_scales(read_weights(folder), model).items():
        if (name := WRAPPERS.sub("", stored)).partition(".")[0] not in owners:
            continue
        block, stem, suffix = pattern.findall(name)[0]
        if stem not in tower.names:
            raise ModelError(f"{folder} has the tensor {stored}, unknown in {tower.projector_type} encoders")
        ours = (f"v.blk.{int(block)}." if block else "") + tower.names[stem] + suffix
        try:
            yield from tower.converted(ours, weight, model.section("vision_config")).items()
        except (ValueError, IndexError):
            raise ModelError(f"{folder}: {stored} has shape {weight.shape}, against config.json") from None


def _encoded(weight: Weight, format: Format) -> Iterator[np.ndarray]:
    for matrix in range(weight.count):
        yield weight.values(matrix) if format == F32 else quantize(weight.values(matrix), format)
