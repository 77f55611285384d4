"""The families: a module each, found by its `FAMILIES`."""

import pkgutil
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from pymoe.checkpoints.settings import Settings
from pymoe.errors import ModelError
from pymoe.files.config import Config
from pymoe.files.model_file import Tensor
from pymoe.graph.functions import join, matmul
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Value
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.family import Family

_MODULES = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
_FAMILIES: list[Family] = [family for module in _MODULES for family in getattr(module, "FAMILIES", ())]
#: By the value of `general.architecture`.
ARCHITECTURES = {family.architecture: family for family in _FAMILIES}


def family_of(settings: Settings) -> Family:
    """The family of the class that config.json names."""
    families = {name: family for family in _FAMILIES for name in family.classes}
    name = str(next(iter(settings.entries("architectures")), None))
    if name not in families:
        raise ModelError(f"{settings.path}: cannot convert the architecture {name}; known are {', '.join(families)}")
    return families[name]


def assemble(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Value:
    """The logits of the model that a file describes. Their graph is the whole model."""
    config = Config(metadata)
    if config.architecture not in ARCHITECTURES:
        supported = ", ".join(ARCHITECTURES)
        raise ModelError(f"the architecture {config.architecture!r:.60} is not supported; pymoe runs {supported}")
    if not tensors:
        raise ModelError("the file holds a vocabulary but no weights")
    for key in metadata:
        if key.startswith("prism.hadamard."):
            raise ModelError(f"{key} says that the weights expect transformed inputs, which pymoe does not support")
    return ARCHITECTURES[config.architecture].forward(Network(config, tensors))


def has_draft_head(config: Config, tensors: Mapping[str, Tensor]) -> bool:
    is_known = ARCHITECTURES[config.architecture].draft_block is not None
    return is_known and f"blk.{config.layer_count}.nextn.eh_proj.weight" in tensors


def assemble_draft_head(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Value:
    """The logits of the token after the next, from the next token and the model's final state before it."""
    net = Network(Config(metadata), tensors)
    block, layer = ARCHITECTURES[net.config.architecture].draft_block, Layer(net, net.config.layer_count)
    if not block or layer.index == net.config.block_count:
        raise ModelError(f"the file holds no draft head that pymoe can run for {net.config.architecture} models")

    def own(name: str, otherwise: Matrix) -> Matrix:
        return layer.matrix(name, otherwise.rows, net.width) if name in layer else otherwise

    token, state = net.embed(own("nextn.embed_tokens", net.embeddings)), net.graph.input(net.width).named("input")
    net.graph.layer = layer.index
    both = join(layer.norm("nextn.enorm", token), layer.norm("nextn.hnorm", state))
    h = block(layer, layer.linear("nextn.eh_proj", both, net.width))
    net.graph.layer = None
    return matmul(own("nextn.shared_head_head", net.head), h.named("output_norm"))
