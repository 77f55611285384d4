"""GLM-5: DeepSeek-V3's layers, in which attention reads only the positions that an index picks."""

from pymoe.checkpoints.names import GLM_TOKENS, Keys
from pymoe.checkpoints.settings import Settings
from pymoe.graph.attention import Picks
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import merge
from pymoe.models.blocks.drafts import DRAFT_HEAD, own_embedding
from pymoe.models.blocks.experts import Router, feed_forward
from pymoe.models.blocks.index import INDEX, budget, earlier, has_index, index_keys, index_settings, own_indexes, pick
from pymoe.models.blocks.latent import LATENT_DECODER, latent_attention, latent_keys, narrow_queries
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.blocks.rotary import rotary
from pymoe.models.family import Family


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


def keys(s: Settings) -> Keys:
    s.expect(indexer_rope_interleave=True)
    return latent_keys(s) | index_settings(s) | {"attention.indexer.types": own_indexes(s)}


FAMILIES = [
    Family(
        "glm-dsa",
        glm5,
        ("GlmMoeDsaForCausalLM",),
        keys,
        {**LATENT_DECODER, **DRAFT_HEAD, **INDEX},
        rename=own_embedding,
        draft_block=lambda layer, h: layer.draft_norm(_rest(layer, h, layer.norm("attn_norm", h))),
        special_tokens=GLM_TOKENS,
        splitting_rule="glm4",
    )
]
