"""Hunyuan 4: gated latent attention with sinks and an index, on residual streams that never mix with each other."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from pymoe.checkpoints.names import Keys, Names, leading_dense_layers
from pymoe.checkpoints.settings import Settings
from pymoe.graph.attention import Picks
from pymoe.graph.functions import apply
from pymoe.graph.values import Value
from pymoe.models.blocks import index
from pymoe.models.blocks.attention import merge
from pymoe.models.blocks.experts import Router, feed_forward
from pymoe.models.blocks.latent import LATENT_DECODER, latent_attention, latent_keys, narrow_queries
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.blocks.rotary import rotary
from pymoe.models.blocks.streams import STREAM_PARTS, read, spread
from pymoe.models.family import Family


def hunyuan4(net: Network) -> Value:
    streams, router, picks = spread(net), Router.from_keys(net.config), list[Picks]()
    for layer in net.layers():
        streams = _through(layer, "attn", streams, partial(_attention, layer, picks))
        experts = partial(feed_forward, layer, router=router, activation="clamped_glu")
        streams = _through(layer, "ffn", streams, experts).named("out")
    return net.logits(read(net, "output_hc", streams)[0])


def _through(layer: Layer, part: str, streams: Value, block: Callable[[Value], Value]) -> Value:
    count, config = streams.head_count, layer.config
    x, logits = read(layer, f"hc_{part}", streams, count)
    gains = apply("sigmoid", logits) * config.real("hyper_connection.magnitude")
    gains = gains + np.full(count, config.real("hyper_connection.epsilon"))
    return streams + block(layer.norm(f"{part}_norm", x)).repeated(count) * gains.heads(count)


def _attention(layer: Layer, picks: list[Picks], x: Value) -> Value:
    """`picks` has those of the earlier layers. A model with no index reads every position."""
    narrow, last = narrow_queries(layer, x), None
    if layer.config.integer("attention.indexer.top_k", 0):
        if index.has_index(layer):
            rope = replace(rotary(layer, adjacent=True), at_end=True)
            keys = rope(index.index_keys(layer, x, layer.network.epsilon))
            picks.append(index.pick(layer, x, narrow, keys, rope, index.budget(layer)))
        last = index.earlier(layer, picks[-1] if picks else None)
    heads = latent_attention(layer, x, narrow=narrow, picks=last)
    return merge(layer, heads * apply("sigmoid", layer.linear("attn_gate", x, heads.size)))


_STREAMS = {"hc_attn_layer.hc": "hc_attn", "hc_mlp_layer.hc": "hc_ffn", "hc_head.hc_head": "output_hc"}
TENSORS: Names = {
    **LATENT_DECODER,
    **index.INDEX,
    **{f"{theirs}_{part}": f"{ours}_{part}.weight" for theirs, ours in _STREAMS.items() for part in STREAM_PARTS},
    "self_attn.linear_gate": "attn_gate",
    "self_attn.learnable_sink_param": "attn_sinks.weight",
}


def keys(s: Settings) -> Keys:
    found = latent_keys(s) | {
        "leading_dense_block_count": leading_dense_layers(s, 1),
        "swiglu_clamp_exp": [s.real("swiglu_limit")] * s.layers if s.real("swiglu_limit", default=0) else None,
        "hyper_connection.count": s.count("hc_mult"),
        "hyper_connection.epsilon": s.real("hc_eps"),
        "hyper_connection.magnitude": s.real("hc_magnitude"),
    }
    if "indexer_types" not in s:
        kinds = set(map(str, s.entries("layer_types", [])))
        if kinds <= {"full_attention"}:
            return found
        s.per_layer("layer_types", "sparse_attention", "deepseek_sparse_attention", "indexed_attention")
    return found | index.index_settings(s) | {"attention.indexer.types": index.own_indexes(s)}


def rename(name: str, _: Settings) -> str:
    """transformers saves `hc_pre` in another place than the published checkpoints, and every gate as `linear_gate`."""
    name = re.sub(r"(mlp\.(?:shared_experts\.)?)linear_gate", r"\1gate_proj", name.replace("hc_pre.", ""))
    return "" if name.startswith("mtp_layers.") else name


FAMILIES = [Family("hy_v4", hunyuan4, ("HYV4ForCausalLM",), keys, TENSORS, rename=rename, splitting_rule="hy_v4")]
