"""GLM-4.5: standard attention with partial RoPE, and DeepSeek-V3's experts."""

from pymoe.checkpoints.names import DECODER, Keys, Names, decoder_keys, router_keys, with_defaults
from pymoe.checkpoints.settings import Settings
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import attention
from pymoe.models.blocks.experts import Router, dense, routed, shared
from pymoe.models.blocks.network import Network
from pymoe.models.blocks.rotary import rotary
from pymoe.models.family import Family


def glm4(net: Network) -> Value:
    router, dense_layers = Router.from_keys(net.config), net.config.integer("leading_dense_block_count", 0)
    h = net.embed()
    for layer in net.layers():
        h = h + attention(layer, layer.norm("attn_norm", h), rotary(layer, adjacent=False))
        x = layer.norm("post_attention_norm", h)
        y = dense(layer, x) if layer.index < dense_layers else routed(layer, x, router) + shared(layer, x)
        h = (h + y).named("out")
    return net.logits(h)


TENSORS: Names = {
    **DECODER,
    "post_attention_layernorm": "post_attention_norm",
    "eh_proj": "nextn.eh_proj",
    "enorm": "nextn.enorm",
    "hnorm": "nextn.hnorm",
    "draft_embedding": "nextn.embed_tokens",
    "shared_head.norm": "nextn.shared_head_norm",
    "shared_head.head": "nextn.shared_head_head",
}


def keys(s: Settings) -> Keys:
    return decoder_keys(s) | router_keys(s)


FAMILIES = [
    Family(
        "glm4moe",
        glm4,
        ("Glm4MoeForCausalLM",),
        keys,
        TENSORS,
        complete=with_defaults(partial_rotary_factor=0.5),
        rename=lambda name, s: name.replace(".embed_tokens.", ".draft_embedding."),
        keeps_draft_blocks=True,
        special_tokens={"bos": "[gMASK]", "eot": "<|user|>", "eom": "<|observation|>", "unk": "<|endoftext|>"},
        splitting_rule="glm4",
    )
]
