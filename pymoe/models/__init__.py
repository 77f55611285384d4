"""The families: a module each, found by its `FAMILIES`."""

import pkgutil
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from pymoe.checkpoints.settings import Settings
from pymoe.errors import ModelError
from pymoe.files.config import Config
from pymoe.files.model_file import Tensor
from pymoe.graph.values import Value
from pymoe.models.blocks.network import Network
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
