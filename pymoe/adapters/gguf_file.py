"""llama.cpp's adapters: GGUF files with a `.lora_a` and a `.lora_b` for each tensor that they change."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pymoe.errors import ModelError
from pymoe.files.config import Config
from pymoe.files.model_file import ModelFile, Tensor
from pymoe.graph.matrix import Factors
from pymoe.kernels.isa import dequantize, has_kernels


def read_gguf_adapter(path: Path, config: Config) -> Iterator[Factors]:
    file = ModelFile(path, companion="adapter")
    own = Config({**file.metadata, "general.architecture": "adapter"})
    if (kind := own.text("type", "lora")) != "lora" or "alora.invocation_tokens" in own:
        raise ModelError(f"{path} is an adapter of the type {'aLoRA' if kind == 'lora' else kind!r:.40}; expected LoRA")
    if (architecture := file.metadata.get("general.architecture")) != config.architecture:
        raise ModelError(f"{path} is an adapter for {architecture!s:.40} models; this is {config.architecture}")
    alpha = own.real("lora.alpha", 0)
    for name in file.tensors:
        stem, _, part = name.rpartition(".")
        pair = [file.tensors.get(f"{stem}.lora_{letter}") for letter in "ab"]
        if part not in ("lora_a", "lora_b") or not pair[0] or not pair[1]:
            raise ModelError(f"{path} has the tensor {name!r:.100}, which is not one of a pair of LoRA factors")
        if part == "lora_a":
            a, b = _values(pair[0]), _values(pair[1])
            a, b = (each.repeat(max(len(a), len(b)), 0) if len(each) == 1 else each for each in (a, b))
            yield Factors(stem.removesuffix(".weight"), a, b * np.float32(alpha / b.shape[2] or 1))


def _values(tensor: Tensor) -> np.ndarray:
    """float32 [slices, rows, columns]."""
    if not has_kernels(tensor.format) or 0 in tensor.shape:
        raise ModelError(f"{tensor.path}: {tensor.name} is {tensor.format.name} {tensor.shape}; expected weights")
    return dequantize(tensor.data, tensor.format).reshape(-1, *(1, *tensor.shape)[-2:])
