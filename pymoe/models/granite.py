"""Granite 3 MoE: the standard decoder with four constant factors."""

from pymoe.blocks.attention import attention
from pymoe.blocks.experts import routed, shared
from pymoe.blocks.network import Network
from pymoe.blocks.rotary import rotary
from pymoe.graph.values import Value


def granite(net: Network) -> Value:
    config = net.config
    residual, scale = config.real("residual_scale", 0) or 1, config.real("attention.scale", 0)
    h = net.embed() * (config.real("embedding_scale", 0) or 1)
    for layer in net.layers():
        h = h + attention(layer, layer.norm("attn_norm", h), rotary(layer, adjacent=True), scale=scale) * residual
        x = layer.norm("ffn_norm", h)
        y = routed(layer, x) + shared(layer, x) if "ffn_down_shexp" in layer else routed(layer, x)
        h = (h + y * residual).named("out")
    return net.logits(h, scale=1 / (config.real("logit_scale") or 1))
