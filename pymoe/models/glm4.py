"""GLM-4.5: standard attention with partial RoPE, and DeepSeek-V3's experts."""

from pymoe.checkpoints.names import DECODER, GLM_TOKENS, Keys, Names, decoder_keys, router_keys, with_defaults
from pymoe.checkpoints.settings import Settings
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import attention
from pymoe.models.blocks.decoder import stacked
from pymoe.models.blocks.drafts import DRAFT_HEAD, own_embedding
from pymoe.models.blocks.experts import Router, dense, routed, shared
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.blocks.rotary import rotary
from pymoe.models.family import Family


def glm4(net: Network) -> Value:
    return stacked(_block, net)


def _block(layer: Layer, h: Value) -> Value:
    h = h + attention(layer, layer.norm("attn_norm", h), rotary(layer, adjacent=False))
    x = layer.norm("post_attention_norm", h)
    if layer.index < layer.config.integer("leading_dense_block_count", 0):
        return (h + dense(layer, x)).named("out")
    return (h + (routed(layer, x, Router.from_keys(layer.config)) + shared(layer, x))).named("out")


TENSORS: Names = {
    **DECODER,
    "post_attention_layernorm": "post_attention_norm",
    **DRAFT_HEAD,
}


def keys(s: Settings) -> Keys:
    return decoder_keys(s) | router_keys(s)


FAMILIES = [
    Family("glm4moe", glm4, ("SolarOpenForCausalLM",), keys, TENSORS, splitting_rule="solar-open"),
    Family(
        "glm4moe",
        glm4,
        ("Glm4MoeForCausalLM",),
        keys,
        TENSORS,
        complete=with_defaults(partial_rotary_factor=0.5),
        rename=own_embedding,
        draft_block=lambda layer, h: layer.draft_norm(_block(layer, h)),
        special_tokens=GLM_TOKENS,
        splitting_rule="glm4",
    ),
]
