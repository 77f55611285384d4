"""DeepSeek-V2 and V3: latent attention, and shared experts beside the routed ones."""

from pymoe.blocks.attention import merge
from pymoe.blocks.experts import Router, dense, routed, shared
from pymoe.blocks.latent import latent_attention
from pymoe.blocks.network import Network
from pymoe.graph.values import Value


def deepseek(net: Network) -> Value:
    h = net.embed()
    for layer in net.layers():
        h = h + merge(layer, latent_attention(layer, layer.norm("attn_norm", h)))
        x = layer.norm("ffn_norm", h)
        if layer.index < net.config.integer("leading_dense_block_count", 0):
            y = dense(layer, x)
        else:
            y = routed(layer, x, Router.from_keys(net.config, sigmoid="exp_probs_b.bias" in layer)) + shared(layer, x)
        h = (h + y).named("out")
    return net.logits(h)
