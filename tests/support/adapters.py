"""Random LoRA adapters in llama.cpp's form, for any model."""

import zlib

import numpy as np
from small_models import pending

from pymoe.files.model_file import ModelFile
from pymoe.files.writer import PendingTensor, write_gguf
from pymoe.kernels.isa import dequantize

#: Tensors that are matrices but are not multiplied as such, or are read outside a sequence's steps.
_NOT_PRODUCTS = ("conv", "nextn", "norm", "_ape", "tid2eid", "ssm_a", "ssm_d.", "embd")


def random_factors(model, seed=0, rank=3):
    """By tensor: `a` and `b` for every matrix of the model's layers."""
    factors = {}
    for name, tensor in ModelFile(model).tensors.items():
        is_matrix = name.startswith("blk.") and name.endswith(".weight") and len(tensor.shape) > 1
        if is_matrix and not any(part in name for part in _NOT_PRODUCTS):
            random, (*slices, rows, columns) = np.random.default_rng([seed, zlib.crc32(name.encode())]), tensor.shape
            a, b = (random.standard_normal((*slices, *shape), np.float32) for shape in ((rank, columns), (rows, rank)))
            factors[name] = a / np.float32(columns**0.5), b / 8
    return factors


def write_adapter(path, model, factors, **keys):
    architecture = ModelFile(model).metadata["general.architecture"]
    metadata = {"general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora"} | keys
    tensors = {
        f"{name}.lora_{x}": pending(each) for name, pair in factors.items() for x, each in zip("ab", pair, strict=True)
    }
    write_gguf(path, metadata, tensors)
    return path


def write_merged(path, model, factors):
    """The model with the adapter added to its weights."""
    file, tensors = ModelFile(model), {}
    for name, tensor in file.tensors.items():
        tensors[name] = PendingTensor(tensor.format, tensor.shape, lambda data=tensor.data: [data])
        if name in factors:
            tensors[name] = pending(dequantize(tensor.data, tensor.format) + factors[name][1] @ factors[name][0])
    write_gguf(path, file.metadata.typed, tensors)
    return path
