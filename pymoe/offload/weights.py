"""A checkpoint's routed experts and routers, as the engine's own architectures describe them."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from pymoe.checkpoints.weight import F32, Weight
from pymoe.convert.checkpoint import Checkpoint
from pymoe.engine.engine import Engine
from pymoe.errors import ModelError
from pymoe.files.config import Config
from pymoe.files.formats import Format, format_named
from pymoe.files.model_file import ModelFile, Tensor
from pymoe.graph.functions import FeedForward
from pymoe.graph.values import Mixture
from pymoe.kernels.isa import dequantize
from pymoe.kernels.quantize import quantize
from pymoe.models import assemble
from pymoe.offload.storage import stacked
from pymoe.schedules.rules import ExpertLayers, ScheduleRules
from pymoe.schedules.schedule import Schedule

_EXPERT_MATRIX = re.compile(r"blk\.([0-9]+)\.ffn_\w+_exps\.weight")
_ROUTED = re.compile(r"blk\.[0-9]+\.ffn_(\w+_exps|(gate|up|down)\.[0-9]+)\.")
#: Quantising a router to 4 bits moves it by about a tenth of its norm.
_ROUTER_TOLERANCE = 0.25


class CheckpointExperts:
    """Opening reads no matrix. The model is assembled with zeros for them, which checks shapes and gives `mixtures`."""

    def __init__(self, folder: Path) -> None:
        self.checkpoint = Checkpoint(folder)
        self._outline = {name: _outline(name, weight) for name, weight in self.checkpoint.tensors.items()}
        self.mixtures = self._assemble(self._outline)
        if not self.mixtures:
            raise ModelError(f"{folder} has no routed experts to offload")

    def schedule(self, expert_layers: ExpertLayers | None, rescale: bool | None, file: ModelFile | None) -> Schedule:
        """The routing that `pymoe.load` would give. Its default is that of `file`, or else the trained one."""
        config, mixtures = Config(self.checkpoint.metadata), self.mixtures
        default = Schedule(mixtures[layer].count if layer in mixtures else 0 for layer in range(config.layer_count))
        if file:
            default = Engine(file.path, threads=1).file_schedule
        identity = {key: config.integer(key) for key in ("embedding_length", "expert_count", "vocab_size")}
        identity |= {"block_count": config.layer_count}
        drafts = config.block_count - config.layer_count
        rules = ScheduleRules(mixtures, default, drafts, {"architecture": config.architecture, **identity})
        return rules.make(default if expert_layers is None else expert_layers, rescale)

    def converted(self, type: str | None, threads: int | None) -> dict[int, FeedForward]:
        """None keeps the stored type. MXFP4 experts were trained in that format, so no other quantised one is used."""
        tensors = dict(self._outline)
        for name, weight in self.checkpoint.tensors.items():
            if (match := _EXPERT_MATRIX.fullmatch(name)) and int(match[1]) in self.mixtures:
                stays = type is None or (weight.format.name == "MXFP4" and format_named(type).block > 1)
                target = weight.format.name if stays or type is None else type
                format, data = stacked(partial(_encoded, weight), weight.shape, target, threads)
                tensors[name] = replace(tensors[name], format=format, data=data)
        return self._networks(tensors)

    def mapped(self, file: ModelFile) -> dict[int, FeedForward]:
        """The experts of a GGUF file of the same model, where they lie."""
        path, folder = file.path, self.checkpoint.folder
        for layer in self.mixtures:
            name = f"blk.{layer}.ffn_gate_inp.weight"
            ours, its = self.checkpoint.tensors[name].values(), file.tensors.get(name)
            fits = its is not None and its.shape == ours.shape
            distance = np.linalg.norm(dequantize(its.data, its.format) - ours) if its and fits else math.inf
            if not distance <= _ROUTER_TOLERANCE * np.linalg.norm(ours):
                raise ModelError(f"{path} is not a conversion of {folder}: their routers differ in layer {layer}")
        rest = {name: tensor for name, tensor in self._outline.items() if not _ROUTED.match(name)}
        return self._networks(rest | {name: tensor for name, tensor in file.tensors.items() if _ROUTED.match(name)})

    def _assemble(self, tensors: Mapping[str, Tensor]) -> dict[int, Mixture]:
        return assemble(self.checkpoint.metadata, tensors).graph.mixtures

    def _networks(self, tensors: Mapping[str, Tensor]) -> dict[int, FeedForward]:
        networks = {}
        for layer, mixture in self._assemble(tensors).items():
            network = FeedForward.of(mixture)
            # GGUF keeps Gemma's factor for each expert with the down matrix, but transformers' router applies it.
            applied, scales = self.mixtures[layer].down.matrices[0].scales, network.down.scales
            if applied is not None and scales is not None:
                network = replace(network, down=replace(network.down, scales=scales / np.where(applied, applied, 1)))
            networks[layer] = network
        return networks


def _outline(name: str, weight: Weight) -> Tensor:
    """Vectors and biases as they are, and in place of each matrix one row of zeros that stands for all its rows."""
    if weight.format.name == "I32":  # a table of each token's experts
        return Tensor(name, weight.format, weight.shape, weight.read(0, slice(None)), Path(), 0)
    if name.endswith(".weight") and len(weight.shape) > 1:
        data = np.broadcast_to(np.zeros(4 * weight.width, np.uint8), (*weight.shape[:-1], 4 * weight.width))
    else:
        data = np.stack([weight.values(part) for part in range(weight.count)]).reshape(weight.shape).view(np.uint8)
    return Tensor(name, F32, weight.shape, data, Path(), 0)


def _encoded(weight: Weight, expert: int, format: Format) -> np.ndarray:
    if format == weight.format:
        return np.ascontiguousarray(weight.read(expert, slice(None))).view(np.uint8)
    return quantize(weight.values(expert), format, threads=1)
