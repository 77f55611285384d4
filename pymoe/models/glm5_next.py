"""GLM-5.3-Flash: four residual streams through delta nets, and latent attention that picks segments of positions."""

from functools import partial

import numpy as np

from pymoe.checkpoints.names import GLM_TOKENS, Keys, Names
from pymoe.checkpoints.settings import Settings
from pymoe.errors import ModelError
from pymoe.graph.attention import Picks, pool
from pymoe.graph.values import Value
from pymoe.models.blocks import index
from pymoe.models.blocks.attention import merge
from pymoe.models.blocks.drafts import DRAFT_HEAD, own_embedding
from pymoe.models.blocks.experts import Router, feed_forward
from pymoe.models.blocks.kda import KDA, low_rank_delta_net, respelled
from pymoe.models.blocks.latent import LATENT_DECODER, latent_attention, latent_keys, narrow_queries
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.blocks.rotary import NO_ROPE
from pymoe.models.blocks.streams import STREAMS, spread, stream_keys, summed, through
from pymoe.models.family import Family, Variant


def glm5_next(net: Network) -> Value:
    if not net.config.flag(key := "attention.indexer.kpool_select_tail", True):
        raise ModelError(
            f"{net.config.full_key(key)} is false; pymoe always reads the positions since the last segment"
        )
    streams, picks = spread(net), list[Picks]()
    for layer in net.layers():
        streams = through(
            layer, "attn", streams, partial(_attention, layer, picks) if layer.kv_heads else partial(_delta_net, layer)
        )
        streams = through(layer, "ffn", streams, partial(_feed_forward, layer)).named("out")
    return net.logits(summed(streams) * (1 / streams.head_count))


def _delta_net(layer: Layer, x: Value) -> Value:
    return merge(layer, low_rank_delta_net(layer, x))


def _attention(layer: Layer, picks: list[Picks], x: Value) -> Value:
    """`picks` has those of the earlier layers."""
    narrow = narrow_queries(layer, x)
    if layer.index >= layer.config.layer_count or index.has_index(layer):
        segment = layer.config.integer("attention.indexer.kpool", least=1, most=index.LONGEST_SEGMENT)
        keys = index.index_keys(layer, x, layer.config.real("attention.layer_norm_epsilon", 1e-6))
        gates = layer.linear("indexer_compressor_gate", x, keys.size)
        keys = pool(keys, segment, gates, layer.vector("indexer_compressor_ape", segment * keys.size))
        picks.append(index.pick(layer, x, narrow, keys, NO_ROPE, index.budget(layer, segment), segment))
    else:
        layer.ignore("indexer", "indexer_compressor_gate", "indexer_compressor_ape")
    last = index.earlier(layer, picks[-1] if picks else None)
    return merge(layer, latent_attention(layer, x, rotates=False, narrow=narrow, picks=last))


def _feed_forward(layer: Layer, x: Value) -> Value:
    return feed_forward(layer, x, Router.from_keys(layer.config), "clamped_glu", clamps_all=True)


def _draft_block(layer: Layer, h: Value) -> Value:
    """It has one stream."""
    h = h + _attention(layer, [], layer.norm("attn_norm", h))
    return layer.draft_norm(h + _feed_forward(layer, layer.norm("ffn_norm", h)))


TENSORS: Names = {
    **LATENT_DECODER,
    **DRAFT_HEAD,
    **KDA,
    **index.INDEX,
    **STREAMS,
    **{
        f"self_attn.indexer.index_kpool_compress_{name}": f"indexer_compressor_{name}.weight"
        for name in ("ape", "gate")
    },
    "self_attn.A_log": {"ssm_a": lambda weight, s: weight.computed(lambda log: -np.exp(log).ravel()[: s.heads])},
}


def keys(s: Settings) -> Keys:
    s.expect(qk_rope_head_dim=0, mhc=True, indexer_rope_interleave=True, index_kpool_always_select_tail=True)
    linear, kinds = (
        s.section("linear_attn_config"),
        ("linear_attention", "full_attention", "indexed_attention", "deepseek_sparse_attention"),
    )
    linear.expect(num_heads=s.heads)
    attends = [int(kind != kinds[0]) for kind in s.per_layer("layer_types", *kinds)]
    return {
        **latent_keys(s),
        **index.index_settings(s),
        "attention.indexer.types": index.own_indexes(s),
        **stream_keys(s),
        "attention.head_count_kv": attends + [1] * (s.blocks - s.layers),
        "attention.layer_norm_epsilon": 1e-6,
        "attention.indexer.kpool": s.count("index_kpool"),
        "attention.indexer.kpool_select_tail": True,
        "ssm.conv_kernel": linear.count("short_conv_kernel_size"),
        "kda.head_dim": linear.count("head_dim"),
        "kda.gate_lower_bound": linear.real(
            "gate_lower_bound", default=-5.0 if linear.flag("safe_gate", True) else None
        ),
    }


CLASSES = ("Glm5NextForConditionalGeneration", "Glm5NextForCausalLM")
UNSLOTH = Variant("glm5next")
FAMILIES = [
    Family(
        "glm5-next",
        glm5_next,
        CLASSES,
        keys,
        TENSORS,
        complete=respelled,
        rename=own_embedding,
        draft_block=_draft_block,
        variants=(UNSLOTH,),
        special_tokens=GLM_TOKENS,
        splitting_rule="glm4",
    )
]
