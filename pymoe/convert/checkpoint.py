"""A Hugging Face checkpoint, seen with GGUF's names, layouts and keys. No matrix is read until it is asked for."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pymoe.checkpoints.packed import join_scales
from pymoe.checkpoints.safetensors import read_weights
from pymoe.checkpoints.settings import Settings, read_json
from pymoe.checkpoints.weight import Weight, constant, stack
from pymoe.errors import ModelError
from pymoe.files.config import MAX_BLOCKS, MAX_REAL
from pymoe.models import family_of
from pymoe.models.family import Family

_WRAPPERS = re.compile(r"^(?:(?:model|language_model|backbone)\.)+")
_NOT_TEXT = re.compile(r"(?:vision|visual|audio|embed_vision|embed_audio|multi_modal)|.*\.rotary_emb\.inv_freq$")
_NAME = re.compile(r"(?:layers\.(?P<block>[0-9]{1,9})\.)?(?P<stem>.*?)(?P<suffix>\.weight|\.bias|)", re.DOTALL)
_EXPERT = re.compile(r"(?<=experts\.)[0-9]{1,9}(?=\.)")
_READABLE = ("F64", "F32", "F16", "BF16", "MXFP4", "I32")


class Checkpoint:
    """`tensors` has a lazy `Weight` under each GGUF name; `metadata` has the architecture's keys, but no vocabulary."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        path = self.folder / "config.json"
        outer = Settings(read_json(path), path)
        self.family = family_of(outer)
        settings = self.family.complete(outer.but(**outer.section("text_config").values))
        layers = settings.count("num_hidden_layers", least=1, most=MAX_BLOCKS)

        weights = _text_weights(self.folder, self.family, settings)
        settings = self.family.regroup(weights, settings)
        present = {int(block) for name in weights if (block := _parts(name)["block"])}
        blocks = layers
        while self.family.draft_block and blocks in present:
            blocks += 1
        if absent := set(range(layers)) - present:
            raise ModelError(f"{self.folder} has no tensors for layer {min(absent)}; config.json has {layers} layers")
        self.settings = settings.but(block_count=blocks)

        architecture = self.family.architecture
        self.metadata: dict[str, Any] = {"general.architecture": architecture} | {
            f"{architecture}.{key}": value
            for key, value in self.family.keys(self.settings).items()
            if value is not None
        }
        self.tensors = dict(sorted(self._translate(self._stack_experts(weights)), key=_file_order))
        self._add_rope_divisors()
        self._check_embedding()

    def _stack_experts(self, weights: dict[str, Weight]) -> dict[str, Weight]:
        stacked = {name: weight for name, weight in weights.items() if not _EXPERT.search(name)}
        apart: dict[str, dict[int, Weight]] = defaultdict(dict)
        for name, weight in weights.items():
            if number := _EXPERT.search(name):
                apart[_EXPERT.sub("*", name)][int(number[0])] = weight
        for name, experts in apart.items():
            # Its router, not the config, says how many a layer has: pruned models differ from layer to layer.
            router = weights.get(f"{name.partition('experts.*')[0]}gate.weight")
            count = router.shape[0] if router else self.settings.experts
            if len(experts) != count or max(experts) != count - 1:
                raise ModelError(f"{self.folder} has {name} for {len(experts)} experts; expected 0 to {count - 1}")
            try:
                stacked[name] = stack([experts[number] for number in range(count)])
            except ValueError as error:
                raise ModelError(f"{self.folder}: {name} differs between experts; {error}") from None
        return stacked

    def _translate(self, weights: dict[str, Weight]) -> Iterator[tuple[str, Weight]]:
        for name, weight in weights.items():
            block, stem, suffix = _parts(name).groups()
            if block and int(block) >= self.settings.blocks:
                continue
            if stem not in self.family.tensors:
                raise ModelError(f"{self.folder} has the tensor {name}, unknown in {self.family.architecture} models")
            if (
                weight.format.name not in _READABLE
                or (weight.format.name == "I32") != stem.endswith("tid2eid")
                or math.prod(weight.shape[:-3]) > 1
            ):
                raise ModelError(
                    f"{self.folder}: {name} is {weight.format.name} {weight.shape}; expected float weights"
                )
            prefix, rule = f"blk.{int(block)}." if block else "", self.family.tensors[stem]
            if isinstance(rule, str):
                yield prefix + rule + suffix, weight
                continue
            for target, transform in rule.items():
                try:
                    yield prefix + target + suffix, transform(weight, self.settings)
                except (ValueError, IndexError, ZeroDivisionError):
                    raise ModelError(f"{self.folder}: {name} has shape {weight.shape}, against config.json") from None

    def _add_rope_divisors(self) -> None:
        with np.errstate(all="ignore"):
            divisors = self.family.rope_divisors(self.settings)
        if divisors is None:
            return
        if not (divisors.size and np.all((divisors > 0) & (divisors <= MAX_REAL))):
            raise ModelError(f"{self.settings.path}: the rope settings give rope_freqs that are not positive numbers")
        self.tensors["rope_freqs.weight"] = constant(divisors)

    def _check_embedding(self) -> None:
        expected = self.settings.count("vocab_size"), self.settings.count("hidden_size")
        embedding = self.tensors.get("token_embd.weight")
        if not embedding or embedding.shape != expected:
            found = f"has shape {embedding.shape}" if embedding else "is missing"
            raise ModelError(f"{self.folder}: the token embedding {found}; config.json implies {expected}")


def _parts(name: str) -> re.Match[str]:
    match = _NAME.fullmatch(name)
    assert match, "the pattern fits any string"
    return match


def _text_weights(folder: Path, family: Family, settings: Settings) -> dict[str, Weight]:
    weights = {}
    for stored_name, weight in join_scales(read_weights(folder), settings).items():
        name = family.rename(_WRAPPERS.sub("", stored_name), settings)
        if name and not _NOT_TEXT.match(name):
            weights[name] = weight
    return weights


def _file_order(item: tuple[str, Weight]) -> tuple[int, str]:
    """Block by block, as a forward pass reads them."""
    name = item[0]
    return int(name.split(".")[1]) if name.startswith("blk.") else -1, name
