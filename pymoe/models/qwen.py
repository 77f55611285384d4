"""Qwen2-MoE and Qwen3-MoE: the standard decoder with split RoPE."""

from pymoe.blocks.attention import attention, merge, mix, normalized, project
from pymoe.blocks.experts import Router, routed, shared
from pymoe.blocks.network import Network
from pymoe.blocks.rotary import rotary
from pymoe.graph.values import Value


def qwen2(net: Network) -> Value:
    h = net.embed()
    for layer in net.layers():
        h = h + attention(layer, layer.norm("attn_norm", h), rotary(layer, adjacent=False))
        x = layer.norm("ffn_norm", h)
        h = (h + routed(layer, x, Router(renormalize=False)) + shared(layer, x)).named("out")
    return net.logits(h)


def qwen3(net: Network) -> Value:
    h = net.embed()
    for layer in net.layers():
        rope = rotary(layer, adjacent=False)
        q, k, v = project(layer, layer.norm("attn_norm", h))
        q, k = normalized(layer, q, k)
        h = h + merge(layer, mix(layer, rope(q), rope(k), v))
        h = (h + routed(layer, layer.norm("ffn_norm", h))).named("out")
    return net.logits(h)
