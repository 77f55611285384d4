"""GLM-5: DeepSeek-V3's layers, in which attention reads only the positions that an index picks."""

from dataclasses import replace

from pymoe.checkpoints.names import DRAFT_HEAD, Keys, Names
from pymoe.checkpoints.settings import Settings
from pymoe.graph.attention import Picks
from pymoe.graph.values import Value
from pymoe.models import deepseek, glm4
from pymoe.models.blocks.attention import merge
from pymoe.models.blocks.experts import Router, feed_forward
from pymoe.models.blocks.index import budget, earlier, has_index, index_keys, pick
from pymoe.models.blocks.latent import latent_attention, narrow_queries
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.blocks.rotary import rotary


def glm5(net: Network) -> Value:
    # GLM-5.2 is the first to share picks, and its early files show that only by their context length.
    h, picks, shares = net.embed(), None, net.config.integer("context_length") >= 1 << 20
    for layer in net.layers():
        x = layer.norm("attn_norm", h)
        narrow = narrow_queries(layer, x)
        if has_index(layer, not shares or layer.index < 2 or layer.index % 4 == 2):
            rope = rotary(layer, adjacent=True)
            picks = pick(layer, x, narrow, rope(index_keys(layer, x)), rope, budget(layer))
        else:
            layer.ignore("indexer")
        h = _rest(layer, h, x, narrow, earlier(layer, picks))
    return net.logits(h)


def _rest(layer: Layer, h: Value, x: Value, narrow: Value | None = None, picks: Picks | None = None) -> Value:
    h = h + merge(layer, latent_attention(layer, x, narrow=narrow, picks=picks))
    return (h + feed_forward(layer, layer.norm("ffn_norm", h), Router.from_keys(layer.config))).named("out")


INDEX: Names = {
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.k_norm": "indexer.k_norm",
    "self_attn.indexer.weights_proj": "indexer.proj",
}


def keys(s: Settings) -> Keys:
    s.expect(indexer_rope_interleave=True)
    return deepseek.keys(s) | index_settings(s) | {"attention.indexer.types": _own_indexes(s)}


def index_settings(s: Settings) -> Keys:
    names = {"head_count": "index_n_heads", "key_length": "index_head_dim", "top_k": "index_topk"}
    return {f"attention.indexer.{key}": s.count(name) for key, name in names.items()}


def _own_indexes(s: Settings) -> list[bool]:
    if "indexer_types" in s:
        return [kind == "full" for kind in s.per_layer("indexer_types", "full", "shared")]
    s.expect(index_topk_pattern=None)
    period, first = s.count("index_topk_freq", default=1) or 1, s.count("index_skip_topk_offset", default=2)
    return [max(layer + 1 - first, 0) % period == 0 for layer in range(s.layers)]


FAMILIES = [
    replace(
        glm4.FAMILIES[0],
        architecture="glm-dsa",
        forward=glm5,
        classes=("GlmMoeDsaForCausalLM",),
        keys=keys,
        tensors={**deepseek.TENSORS, **DRAFT_HEAD, **INDEX},
        complete=lambda s: s,
        draft_block=lambda layer, h: layer.draft_norm(_rest(layer, h, layer.norm("attn_norm", h))),
    )
]
