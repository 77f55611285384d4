"""A Hugging Face checkpoint, seen with GGUF's names, layouts and keys. No matrix is read until it is asked for."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pymoe.checkpoints.names import Transform
from pymoe.checkpoints.packed import fp8_tile, join_scales, plain_names
from pymoe.checkpoints.pooling import pooling_keys
from pymoe.checkpoints.safetensors import WRAPPERS, read_index, read_weights, refuse_adapter
from pymoe.checkpoints.settings import Settings, read_json
from pymoe.checkpoints.weight import Weight, constant, stack
from pymoe.errors import ModelError
from pymoe.files.config import MAX_BLOCKS, MAX_REAL
from pymoe.models import family_of
from pymoe.models.family import Family

_NOT_TEXT = re.compile(
    r"(?:vision|visual|audio|speech_|embed_vision|embed_audio|multi_modal)|.*\.rotary_emb\.inv_freq$"
)
_NAME = re.compile(r"(?:layers\.(?P<block>[0-9]{1,9})\.)?(?P<stem>.*?)(?P<suffix>\.weight|\.bias|)", re.DOTALL)
_EXPERT = re.compile(r"(?<=experts\.)[0-9]{1,9}(?=\.)")
_READABLE = ("F64", "F32", "F16", "BF16", "MXFP4", "I32")


class Description:
    """What a checkpoint's small files say of it: its `family` and its `settings`. It needs no weights."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        refuse_adapter(str(folder), (path.name for path in self.folder.glob("adapter_*")))
        path = self.folder / "config.json"
        outer = Settings(read_json(path), path)
        self.family = family_of(outer)
        self.settings = self.family.complete(outer.but(**outer.section("text_config").values))
        self.settings.count("num_hidden_layers", least=1, most=MAX_BLOCKS)
        fp8_tile(self.settings)

    def check_settings(self) -> None:
        """Refuse the settings that conversion would."""
        self.family.keys(self.settings)

    @property
    def embeds(self) -> bool:
        """Whether it is for embedding or reranking, and not for generation."""
        return self.family.is_encoder or bool(pooling_keys(self.folder))

    def check_index(self) -> None:
        """Refuse the missing layers and unknown tensors that an index of shards shows, unless the family regroups."""
        if self.family.regroup is Family.regroup and (stored := read_index(self.folder, required=False)):
            names = [name for name in map(self._text_name, sorted(plain_names(stored))) if name]
            self._count_blocks(names)
            for name in names:
                self._rule_for(_EXPERT.sub("*", name))

    def _text_name(self, stored_name: str) -> str:
        """A tensor's name as its family knows it. It is empty if the language model does not need the tensor."""
        name = self.family.rename(WRAPPERS.sub("", stored_name), self.settings)
        return "" if _NOT_TEXT.match(name) else name

    def _count_blocks(self, names: Iterable[str]) -> None:
        """Add `block_count` to the settings: the layers, and the draft blocks that follow them."""
        present, layers = {int(block) for name in names if (block := _parts(name)["block"])}, self.settings.layers
        if absent := set(range(layers)) - present:
            raise ModelError(f"{self.folder} has no tensors for layer {min(absent)}; config.json has {layers} layers")
        blocks = layers
        while self.family.draft_block and blocks in present:
            blocks += 1
        self.settings = self.settings.but(block_count=blocks)

    def _rule_for(self, name: str) -> str | Mapping[str, Transform] | None:
        """How a tensor enters the GGUF file. None is for those of a draft block that the family cannot run."""
        block, stem, _ = _parts(name).groups()
        if block and int(block) >= self.settings.blocks:
            return None
        if stem not in self.family.tensors:
            raise ModelError(f"{self.folder} has the tensor {name}, unknown in {self.family.architecture} models")
        return self.family.tensors[stem]


class Checkpoint(Description):
    """`tensors` has a lazy `Weight` under each GGUF name; `metadata` has the architecture's keys, but no vocabulary."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__(folder)
        #: Under the checkpoint's own names, with each quantised matrix's codes and factors as one.
        self.stored = join_scales(read_weights(self.folder), self.settings)
        weights = {name: weight for old, weight in self.stored.items() if (name := self._text_name(old))}
        self.settings = self.family.regroup(weights, self.settings)
        self._count_blocks(weights)

        architecture = self.family.architecture
        self.metadata: dict[str, Any] = {"general.architecture": architecture} | {
            f"{architecture}.{key}": value
            for key, value in (self.family.keys(self.settings) | pooling_keys(self.folder)).items()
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
            if (rule := self._rule_for(name)) is None:
                continue
            if (
                weight.format.name not in _READABLE
                or (weight.format.name == "I32") != stem.endswith("tid2eid")
                or math.prod(weight.shape[:-3]) > 1
            ):
                raise ModelError(
                    f"{self.folder}: {name} is {weight.format.name} {weight.shape}; expected float weights"
                )
            prefix = f"blk.{int(block)}." if block else ""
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


def _file_order(item: tuple[str, Weight]) -> tuple[int, str]:
    """Block by block, as a forward pass reads them."""
    name = item[0]
    return int(name.split(".")[1]) if name.startswith("blk.") else -1, name
