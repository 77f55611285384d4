"""The architectures: each is a function that records a forward pass, from token to logits."""

from collections.abc import Callable, Mapping
from typing import Any

from pymoe.blocks.network import Network
from pymoe.errors import ModelError
from pymoe.files.config import Config
from pymoe.files.model_file import Tensor
from pymoe.graph.values import Value
from pymoe.models.bailing import bailing
from pymoe.models.beam import beam
from pymoe.models.deepseek import deepseek
from pymoe.models.gemma4 import gemma4
from pymoe.models.glm4 import glm4
from pymoe.models.gpt_oss import gpt_oss
from pymoe.models.granite import granite
from pymoe.models.instella import instella
from pymoe.models.llama import llama
from pymoe.models.llama4 import llama4
from pymoe.models.nemotron import nemotron
from pymoe.models.olmoe import olmoe
from pymoe.models.qwen import qwen2, qwen3
from pymoe.models.qwen35 import qwen35

#: By the value of `general.architecture`.
ARCHITECTURES: dict[str, Callable[[Network], Value]] = {
    "bailingmoe3": bailing,
    "beam": beam,
    "deepseek2": deepseek,
    "gemma4": gemma4,
    "glm4moe": glm4,
    "gpt-oss": gpt_oss,
    "granitemoe": granite,
    "instella-moe": instella,
    "llama": llama,
    "llama4": llama4,
    "nemotron_h_moe": nemotron,
    "olmoe": olmoe,
    "qwen2moe": qwen2,
    "qwen35moe": qwen35,
    "qwen3moe": qwen3,
}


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
    return ARCHITECTURES[config.architecture](Network(config, tensors))
