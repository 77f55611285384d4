"""The families: a module each, found by its `FAMILIES`."""

import pkgutil
import re
from collections.abc import Mapping, Sequence
from functools import reduce
from importlib import import_module
from typing import Any

from pymoe.checkpoints.settings import Settings
from pymoe.errors import ModelError
from pymoe.files.config import Config
from pymoe.files.metadata import Metadata
from pymoe.files.model_file import Tensor
from pymoe.graph.functions import join, matmul
from pymoe.graph.matrix import Factors, Matrix
from pymoe.graph.values import Value
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.family import Family, Variant

_MODULES = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
_FAMILIES: list[Family] = [family for module in _MODULES for family in getattr(module, "FAMILIES", ())]
#: By each value of `general.architecture`. Of several families with one architecture, the last runs its files.
ARCHITECTURES = {
    variant.architecture or family.architecture: family
    for family in _FAMILIES
    for variant in (Variant(), *family.variants)
}
_ASSISTANT = "-assistant"
_LAYER_TENSOR = re.compile(r"(blk\.[0-9]+\.)(.*?)(\.weight|\.bias|)", re.DOTALL)


def family_of(settings: Settings) -> Family:
    """The family of the class that config.json names."""
    families = {name: family for family in _FAMILIES for name in family.classes if family.fits(settings)}
    name = str(next(iter(settings.entries("architectures")), None))
    if name not in families:
        raise ModelError(f"{settings.path}: cannot convert the architecture {name}; known are {', '.join(families)}")
    return families[name]


def config_of(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Config:
    """A file's metadata as its model means it. The architecture's name, and so the prefix of the keys, is kept."""
    stated = metadata if isinstance(metadata, Metadata) else Metadata(metadata)
    config, meant = Config(stated), Metadata(stated.typed)
    meant.asked = stated.asked
    for variant in _variants(config, tensors):
        for theirs, ours in variant.keys.items():
            if (value := meant.typed.pop(config.full_key(theirs), None)) is not None and ours:
                meant.typed.setdefault(config.full_key(ours), value)
        for key, value in variant.defaults.items():
            meant.typed.setdefault(config.full_key(key), value)
        if variant.splitting_rule:
            meant.typed["tokenizer.ggml.pre"] = variant.splitting_rule
    return Config(meant)


def assemble(
    metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], adapters: Sequence[Mapping[str, Factors]] = ()
) -> Value:
    """The logits of the model that a file describes, or an encoder's final states. Their graph is the whole model."""
    config = Config(metadata)
    if config.architecture not in ARCHITECTURES:
        supported = ", ".join(sorted({family.architecture for family in _FAMILIES}))
        raise ModelError(f"the architecture {config.architecture!r:.60} is not supported; pymoe runs {supported}")
    if not tensors:
        raise ModelError("the file holds a vocabulary but no weights")
    for key in metadata:
        if key.startswith("prism.hadamard."):
            raise ModelError(f"{key} says that the weights expect transformed inputs, which pymoe does not support")
    family = ARCHITECTURES[config.architecture]
    if (is_causal := config.flag("attention.causal", not family.is_encoder)) == family.is_encoder:
        raise ModelError(
            f"{config.full_key('attention.causal')} is {str(is_causal).lower()}; pymoe runs {config.architecture} "
            f"models only with {'attention both ways' if is_causal else 'causal attention'}"
        )
    net = _network(metadata, tensors, adapters)
    logits = family.forward(net)
    net.refuse_unread()
    _share_draft_state(family, net, net.config.layer_count - 1)
    return logits


def has_draft_head(config: Config, tensors: Mapping[str, Tensor]) -> bool:
    if any(variant.draft_head for variant in _variants(config, tensors)):
        return True
    is_known = ARCHITECTURES[config.architecture].draft_block is not None
    return is_known and f"blk.{config.layer_count}.nextn.eh_proj.weight" in tensors


def assemble_draft_heads(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> list[Value]:
    """The logits of each multi-token prediction head, in the order in which a draft uses them. Each has its own graph.

    A head takes a token and, as "input", the `shared["draft_state"]` of the model or head that predicted that token.
    """
    config = config_of(metadata, tensors)
    for unfold in (variant.draft_head for variant in _variants(config, tensors) if variant.draft_head):
        keys, own = unfold(config, tensors)
        metadata, tensors = {**metadata, **{config.full_key(key): keys[key] for key in keys}}, {**tensors, **own}
        config = config_of(metadata, tensors)
    if not has_draft_head(config, tensors) or config.layer_count == config.block_count:
        raise ModelError(f"the file holds no draft head that pymoe can run for {config.architecture} models")
    blocks = range(config.layer_count, config.block_count)
    return [_draft_head(_network(metadata, tensors), n) for n in blocks if f"blk.{n}.nextn.eh_proj.weight" in tensors]


def is_assistant(config: Config) -> bool:
    """Whether the file is a draft head that reads its model's own KV cache."""
    family = ARCHITECTURES.get(config.architecture.removesuffix(_ASSISTANT))
    return config.architecture.endswith(_ASSISTANT) and family is not None and family.assistant is not None


def assemble_assistant(config: Config, tensors: Mapping[str, Tensor], model: Value) -> tuple[Value, Matrix]:
    """For the model with those logits: the head's final state joined to the one to feed back, and its output matrix."""
    record = ARCHITECTURES[config.architecture.removesuffix(_ASSISTANT)].assistant
    assert record
    return record(Network(config, tensors), model)


def _variants(config: Config, tensors: Mapping[str, Tensor]) -> list[Variant]:
    family = ARCHITECTURES.get(config.architecture)
    candidates = (
        each for each in (family.variants if family else ()) if each.architecture in ("", config.architecture)
    )
    return [variant for variant in candidates if variant.applies(config, tensors)]


def _network(
    metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], adapters: Sequence[Mapping[str, Factors]] = ()
) -> Network:
    """With the tensors under our names. Each keeps the file's as its own `name`."""
    names: dict[str, str] = {}
    for variant in _variants(Config(metadata), tensors):
        if variant.refusal:
            raise ModelError(variant.refusal)
        names |= variant.tensors

    def ours(name: str) -> str:
        if not names or not (match := _LAYER_TENSOR.fullmatch(name)) or match[2] not in names:
            return name
        renamed = match[1] + names[match[2]].removesuffix(match[3]) + match[3]
        return name if renamed in tensors else renamed

    return Network(config_of(metadata, tensors), {ours(name): tensor for name, tensor in tensors.items()}, adapters)


def _draft_head(net: Network, index: int) -> Value:
    family, layer = ARCHITECTURES[net.config.architecture], Layer(net, index)
    assert family.draft_block
    streams = net.config.integer("hyper_connection.count", 1, least=1, most=64) if family.drafts_before_norm else 1

    def own(name: str, otherwise: Matrix) -> Matrix:
        return layer.matrix(name, otherwise.rows, net.width) if name in layer else otherwise

    token = net.embed(own("nextn.embed_tokens", net.embeddings))
    state = net.graph.input(streams * net.width).named("input").heads(streams)
    net.graph.layer = index
    both = join(layer.norm("nextn.enorm", token).repeated(streams), layer.norm("nextn.hnorm", state))
    projection = layer.matrix("nextn.eh_proj", net.width, both.width)
    h = reduce(join, (matmul(projection, both.head(stream)) for stream in range(streams)))
    h = family.draft_block(layer, h.heads(streams).named("nextn.eh_proj"))
    net.graph.layer = None
    logits = matmul(own("nextn.shared_head_head", net.head), h.named("output_norm"))
    _share_draft_state(family, net, index)
    return logits


def _share_draft_state(family: Family, net: Network, last_layer: int) -> None:
    name = f"blk.{last_layer}.out" if family.drafts_before_norm else "output_norm"
    net.graph.share("draft_state", net.graph.names[name].heads(1))
