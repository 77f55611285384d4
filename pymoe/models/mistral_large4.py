"""Mistral Large 4: sparse latent attention whose queries grow with the position. Layers share caches and picks."""

import numpy as np

from pymoe.checkpoints.names import Keys, Names, leading_dense_layers, numbered
from pymoe.checkpoints.settings import Settings
from pymoe.errors import ModelError
from pymoe.graph.attention import Picks, rank
from pymoe.graph.functions import Rope, tempered
from pymoe.graph.values import Value
from pymoe.models.blocks import index
from pymoe.models.blocks.attention import merge
from pymoe.models.blocks.experts import Router, feed_forward
from pymoe.models.blocks.latent import LATENT_DECODER, Latent, latent_keys
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.blocks.rotary import NO_ROPE, rotary
from pymoe.models.family import Family

SOURCES = "attention.kv_source_map"


def mistral_large4(net: Network) -> Value:
    h, router = net.embed(), Router.from_keys(net.config, "softmax")
    picks, caches = None, dict[tuple[int, Rope], Value]()
    for layer in net.layers():
        x = layer.norm("attn_norm", h)
        rope = rotary(layer, adjacent=True) if layer.integer("attention.rope_pattern", 1) else NO_ROPE
        picks = _pick(layer, x, rope) if index.has_index(layer) else index.earlier(layer, picks)
        h = h + merge(layer, _attention(layer, x, rope, picks, caches))
        h = (h + feed_forward(layer, layer.norm("ffn_norm", h), router)).named("out")
    return net.logits(h, cap=net.config.real("final_logit_softcapping", 0))


def _attention(layer: Layer, x: Value, rope: Rope, picks: Picks, caches: dict[tuple[int, Rope], Value]) -> Value:
    """`caches` has those of the earlier layers. With no RoPE, all of a head goes through the latent."""
    latent, source = Latent(layer, rope, 2 * len(rope.frequencies)), layer.integer(SOURCES, layer.index)
    if source == layer.index:
        caches[source, rope] = latent.cache(x, is_sparse=True)
    if (source, rope) not in caches:
        raise ModelError(f"{layer.config.full_key(SOURCES)} leaves layer {layer.index} no cache of its kind to read")
    queries = _sharpened(layer, "attn_ssmax", latent.queries(x))
    return latent.read(queries, caches[source, rope], latent.query_width**-0.5, picks)


def _pick(layer: Layer, x: Value, rope: Rope) -> Picks:
    (heads, width), epsilon = index.index_shape(layer), layer.config.real("attention.layer_norm_epsilon", 1e-6)
    queries = layer.linear("indexer.attn_q_b", layer.layer_norm("indexer.q_norm", x, epsilon), heads * width)
    queries = rope(_sharpened(layer, "indexer.ssmax", queries.heads(heads)))
    keys = rope(index.index_keys(layer, x, epsilon))
    return rank(queries, keys, layer.linear("indexer.proj", x, heads), index.budget(layer))


def _sharpened(layer: Layer, name: str, queries: Value) -> Value:
    """Scalable softmax: each head's queries times slope * ln(1 + position) + bias."""
    slope, bias = (layer.vector(f"{name}.{part}", queries.head_count) for part in ("weight", "bias"))
    factors = tempered(layer.graph.constant(slope), 1, 1, shift=0) + (bias - slope)
    return queries * factors.heads(queries.head_count)


TENSORS: Names = {
    "tok_embeddings": "token_embd",
    "norm": "output_norm",
    "output": "output",
    "lerope.alpha": {"rope_freqs.weight": lambda weight, s: weight.computed(lambda log: np.exp(-log))},
    "attention_norm": "attn_norm",
    "attention.wq": "attn_q",
    "attention.wkv_a_with_mqa": "attn_kv_a_mqa",
    "attention.kv_a_norm": "attn_kv_a_norm",
    "attention.wkv_b": LATENT_DECODER["self_attn.kv_b_proj"],
    "attention.wo": "attn_output",
    **{name.replace("self_attn", "attention"): rule for name, rule in index.INDEX.items()},
    "attention.indexer.q_input_norm": "indexer.q_norm",
    **{
        f"attention.{owner}ssmax_scaling.{letter}": f"{name}.{part}"
        for owner, name in {"": "attn_ssmax", "indexer.": "indexer.ssmax"}.items()
        for letter, part in {"s": "weight", "b": "bias"}.items()
    },
    "ffn_norm": "ffn_norm",
    "gate": "ffn_gate_inp",
    **numbered("feed_forward"),
    **numbered("experts.*", "_exps"),
    **numbered("shared_experts", "_shexp"),
}


def keys(s: Settings) -> Keys:
    s.rope.but(attention_factor=s.rope.real("attention_factor", default=0)).expect(attention_factor=1)
    return {
        **latent_keys(s, "softmax"),
        **index.index_settings(s),
        "attention.q_lora_rank": None,
        "attention.layer_norm_epsilon": 1e-6,
        "attention.indexer.types": index.own_indexes(s),
        "attention.rope_pattern": [bool(entry) for entry in s.per_layer("no_rope_layers", 0, 1)],
        SOURCES: s.counts("kv_source_layers", list(range(s.layers))),
        "rope.scaling.yarn_log_multiplier": 1.0,  # how llama.cpp is told that YaRN leaves the magnitude alone
        "leading_dense_block_count": leading_dense_layers(s, 1),
        "expert_weights_norm": True,
        "final_logit_softcapping": s.real("final_logit_softcapping", default=None),
    }


def text_only(name: str, _: Settings) -> str:
    return "" if name.startswith(("mtp_", "pre_mm_projector_norm.", "patch_merger.")) else name


CLASSES = ("MistralLarge4ForConditionalGeneration",)
FAMILIES = [Family("mistral-large4", mistral_large4, CLASSES, keys, TENSORS, rename=text_only, splitting_rule="tekken")]
