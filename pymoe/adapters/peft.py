"""PEFT's adapters: a folder whose factors are named and laid out as the base model's checkpoint is."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path

import numpy as np

from pymoe.checkpoints.names import DECODER, Transform
from pymoe.checkpoints.safetensors import ADAPTER_SETTINGS, ADAPTER_WEIGHTS, WRAPPERS, read_file
from pymoe.checkpoints.settings import Settings, read_json
from pymoe.checkpoints.weight import Weight
from pymoe.errors import ModelError
from pymoe.files.config import Config
from pymoe.files.formats import format_named
from pymoe.files.model_file import Tensor
from pymoe.graph.matrix import Factors
from pymoe.models import ARCHITECTURES

#: Settings under which PEFT computes something other than a plain LoRA on the published weights.
_VARIANTS: tuple[str, ...] = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "fan_in_fan_out",
    "layer_replication",
)
_VARIANTS += ("alora_invocation_tokens", "arrow_config", "kasa_config", "megatron_config")
#: Ways to start training that leave the base model's weights as they are.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"base_model\.model\.(?P<module>.*)\.lora_(?P<letter>[AB])\.weight", re.DOTALL)
_MODULE = re.compile(r"layers\.(?P<block>[0-9]{1,9})\.(?P<stem>.*)", re.DOTALL)
_EXPERT = re.compile(r"(?<=experts\.)[0-9]{1,9}(?=\.)")
#: transformers holds a layer's experts as two parameters of one module, and PEFT wraps that once for each.
_STACKED = re.compile(r"(.*\.)?(experts|input_linear|output_linear)(\.base_layer)*")
_ROUTER = re.compile(r"(mlp|moe|block_sparse_moe|feed_forward|mixer)\.(gate|router)(\.layer)?")
#: The settings that a family's rearrangements read, by the keys that hold them in a GGUF file.
_SETTINGS = {"hidden_size": "embedding_length", "num_attention_heads": "attention.head_count"}
_SETTINGS |= {"head_dim": "attention.key_length", "moe_intermediate_size": "expert_feed_forward_length"}
_SETTINGS |= {"linear_num_key_heads": "ssm.group_count", "linear_key_head_dim": "ssm.state_size"}
_SETTINGS |= {"linear_num_value_heads": "ssm.time_step_rank", "v_head_dim": "attention.value_length_mla"}
_SETTINGS |= {"qk_rope_head_dim": "rope.dimension_count", "qk_head_dim": "attention.key_length_mla"}
_SETTINGS |= {"indexer_n_heads": "attention.indexer.head_count", "indexer_head_dim": "attention.indexer.key_length"}


def read_peft_adapter(folder: Path, config: Config, tensors: Mapping[str, Tensor]) -> Iterator[Factors]:
    reader, pairs = _Reader(folder, config, tensors), defaultdict[str, dict[str, np.ndarray]](dict)
    for name, weight in read_file(folder / ADAPTER_WEIGHTS):
        if not (match := _FACTOR.fullmatch(name)) or len(weight.shape) != 2:
            raise ModelError(f"{folder} holds {name!r:.120}, which is not a LoRA factor; pymoe would not apply it")
        pairs[match["module"]][match["letter"]] = weight.values()
    reader.note_orientation({module: pair for module, pair in pairs.items() if len(pair) == 2})
    experts: dict[str, dict[int, Factors]] = defaultdict(dict)
    for module, pair in pairs.items():
        if len(pair) < 2 or len(pair["A"]) != pair["B"].shape[1]:
            raise ModelError(f"{folder} lacks a factor of {module:.120}, or has two of different ranks")
        for factors in reader.factors(module, pair["A"], pair["B"]):
            if number := _EXPERT.search(module):
                experts[factors.name][int(number[0])] = factors
            else:
                yield factors
    for name, some in experts.items():
        yield _stacked(name, some, reader.expert_shape(name.rpartition(".")[0])[0])


class _Reader:
    def __init__(self, folder: Path, config: Config, tensors: Mapping[str, Tensor]) -> None:
        self._folder, self._tensors, self._family = folder, tensors, ARCHITECTURES[config.architecture]
        self._own = own = Settings(read_json(folder / ADAPTER_SETTINGS), folder / ADAPTER_SETTINGS)
        unlike = {name: own.values[name] for name in _VARIANTS if own.values.get(name)}
        for name, plain in ("peft_type", ("LORA",)), ("init_lora_weights", _PLAIN_STARTS):
            unlike |= {name: own.values[name]} if own.values.get(name, plain[0]) not in plain else {}
        for name, value in unlike.items():
            raise ModelError(f"{own.path}: {name} is {value!r:.40}; pymoe applies only plain LoRA")
        known = {name: int(np.max(config.raw(key))) for name, key in _SETTINGS.items() if key in config}
        known["qk_nope_head_dim"] = known.get("qk_head_dim", 0) - known.get("qk_rope_head_dim", 0)
        known |= {"num_hidden_layers": config.layer_count, "architectures": []}  # type: ignore[dict-item]
        self._base = self._family.complete(Settings(known, folder))
        self._places = cache(partial(_places, self._base))
        # PEFT guesses whether stacked experts are [experts, outputs, inputs], and before 0.19 it guessed not.
        version = [int(part) for part in re.findall("[0-9]{1,9}", own.text("peft_version", default="0"))[:2]]
        self._is_turned = version < [0, 19] and not self._family.experts_by_input

    def note_orientation(self, pairs: Mapping[str, Mapping[str, np.ndarray]]) -> None:
        """Learn which way PEFT took stacked experts, from any pair of factors whose shape fits only one way."""
        for module, pair in pairs.items():
            block, stem = self._place(module)
            shape = len(pair["B"]), pair["A"].shape[1]
            if _STACKED.fullmatch(stem) and (shape in self._expert_parts(block)) != (
                shape[::-1] in self._expert_parts(block)
            ):
                self._is_turned = shape not in self._expert_parts(block)

    def factors(self, module: str, a: np.ndarray, b: np.ndarray) -> Iterator[Factors]:
        """Under GGUF's names, and in its order of rows and columns."""
        block, stem = self._place(module)
        if _STACKED.fullmatch(stem):
            yield from self._of_experts(module, block, a, b)
            return
        rule = (
            self._family.tensors.get(stem) or DECODER.get(stem) or ("ffn_gate_inp" if _ROUTER.fullmatch(stem) else "")
        )
        if not rule:
            raise ModelError(f"{self._folder} changes {module:.120}, which pymoe cannot adapt in this model")
        b = b * self._scale(module, len(a))
        if isinstance(rule, str):
            yield Factors(f"{block}.{rule}", a[None], b[None])
            return
        for target, transform in rule.items():
            if not (places := self._places(transform, len(b), a.shape[1])):
                raise ModelError(f"{self._folder} changes {module:.120}, which pymoe cannot adapt in this model")
            slices = [
                (b[rows].T, a[:, columns].T) if turned else (a[:, columns], b[rows]) for rows, columns, turned in places
            ]
            yield Factors(f"{block}.{target}".removesuffix(".weight"), *map(np.stack, zip(*slices, strict=True)))

    def expert_shape(self, block: str) -> tuple[int, ...]:
        """The experts, the model's width and an expert's."""
        if (down := self._tensors.get(f"{block}.ffn_down_exps.weight")) is None or len(down.shape) != 3:
            raise ModelError(f"{self._folder} is for another model: it changes experts in {block}, which has none")
        return down.shape

    def _place(self, module: str) -> tuple[str, str]:
        """A module's block, and its name there."""
        match = _MODULE.fullmatch(self._family.rename(WRAPPERS.sub("", module) + ".weight", self._base)[:-7])
        return (f"blk.{int(match['block'])}", _EXPERT.sub("*", match["stem"])) if match else ("", "")

    def _expert_parts(self, block: str) -> dict[tuple[int, ...], str]:
        """By shape, the parameters of stacked experts. The names of their factors do not tell them apart."""
        _, outer, inner = self.expert_shape(block)
        is_gated = any(f"{block}.ffn_{part}_exps.weight" in self._tensors for part in ("gate", "gate_up"))
        return {(outer, inner): "down"} | ({(2 * inner, outer): "gate_up"} if is_gated else {(inner, outer): "up"})

    def _of_experts(self, module: str, block: str, a: np.ndarray, b: np.ndarray) -> Iterator[Factors]:
        count, shape, is_turned = self.expert_shape(block)[0], (len(b), a.shape[1]), self._is_turned
        if len(a) % count or not (part := self._expert_parts(block).get(shape[::-1] if is_turned else shape)):
            raise ModelError(f"{self._folder} is for another model: {module:.120} does not fit the experts of {block}")
        a, b = a.reshape(count, -1, a.shape[1]), b.reshape(len(b), -1, count).transpose(2, 0, 1)
        b = b * self._scale(f"{module.replace('.base_layer', '')}.{part}_proj", a.shape[1])
        a, b = (b.swapaxes(1, 2), a.swapaxes(1, 2)) if is_turned else (a, b)
        if part == "gate_up" and self._family.alternates_gates:
            b = np.concatenate([b[:, ::2], b[:, 1::2]], axis=1)
        yield Factors(f"{block}.ffn_{part}_exps", a, b)

    def _scale(self, module: str, rank: int) -> np.float32:
        patterns = self._own.section("alpha_pattern")
        try:
            names = (module, f"{module}.weight")
            key = next((key for key in patterns.values for name in names if re.match(rf"(.*\.)?({key})$", name)), None)
        except re.error as error:
            raise ModelError(f"{self._own.path}: alpha_pattern has a malformed pattern: {error}") from None
        alpha = self._own.real("lora_alpha", default=8) if key is None else patterns.real(key)
        return np.float32(alpha / (math.sqrt(rank) if self._own.flag("use_rslora", False) else rank))


def _places(base: Settings, transform: Transform, height: int, width: int) -> list[tuple[np.ndarray, np.ndarray, bool]]:
    """For each slice that a conversion makes of a matrix: the rows and columns it takes, and if it transposes.

    They are found by converting a matrix whose entries are their own places. Empty if it does more than rearrange.
    """

    def read(_: int, rows: slice | np.ndarray) -> np.ndarray:
        return np.arange(float(height))[rows, None] * width + np.arange(width)

    try:
        made = transform(probe := Weight(format_named("F64"), (height, width), read), base)
    except (ValueError, IndexError, ZeroDivisionError, ModelError):
        return []
    places = []
    for index in range(made.count) if made.format == probe.format else ():
        rows, columns = np.divmod(made.read(index, slice(None)).astype(np.int64), width)
        if turned := bool((rows != rows[:, :1]).any()):
            rows, columns = rows.T, columns.T
        places.append((rows[:, 0].copy(), columns[0].copy(), turned))
    return places


def _stacked(name: str, some: Mapping[int, Factors], count: int) -> Factors:
    """Experts that were adapted one by one. The others get zeros."""
    _, first_a, first_b = next(iter(some.values()))
    if max(some) >= count or any((a.shape, b.shape) != (first_a.shape, first_b.shape) for _, a, b in some.values()):
        raise ModelError(f"the adapter's experts in {name} differ in shape, or are more than the model's {count}")
    zeros = Factors(name, 0 * first_a, 0 * first_b)
    return Factors(name, *(np.concatenate([some.get(n, zeros)[part] for n in range(count)]) for part in (1, 2)))
