"""GLM-4.5: standard attention with partial RoPE, and DeepSeek-V3's experts."""

from pymoe.blocks.attention import attention
from pymoe.blocks.experts import Router, dense, routed, shared
from pymoe.blocks.network import Network
from pymoe.blocks.rotary import rotary
from pymoe.graph.values import Value


def glm4(net: Network) -> Value:
    router, dense_layers = Router.from_keys(net.config), net.config.integer("leading_dense_block_count", 0)
    h = net.embed()
    for layer in net.layers():
        h = h + attention(layer, layer.norm("attn_norm", h), rotary(layer, adjacent=False))
        x = layer.norm("post_attention_norm", h)
        y = dense(layer, x) if layer.index < dense_layers else routed(layer, x, router) + shared(layer, x)
        h = (h + y).named("out")
    return net.logits(h)
