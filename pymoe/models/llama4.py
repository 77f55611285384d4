"""Llama 4 Scout and Maverick: chunked RoPE layers between NoPE layers, and routing that weights an expert's input."""

from pymoe.blocks.attention import merge, mix, project
from pymoe.blocks.experts import Router, dense, routed, shared
from pymoe.blocks.network import Layer, Network
from pymoe.blocks.rotary import rotary
from pymoe.graph.functions import Window, rms, tempered
from pymoe.graph.values import Value

# The file has no key for these.
CHUNK, TEMPERATURE = 8192, 0.1
MAVERICK_EXPERTS = 128

ROUTER = Router(sigmoid=True, renormalize=False, weights_input=True)


def llama4(net: Network) -> Value:
    step = net.config.integer("interleave_moe_layer_step")
    h = net.embed()
    for layer in net.layers():
        h = h + merge(layer, _attention(layer, layer.norm("attn_norm", h)))
        x = layer.norm("ffn_norm", h)
        has_experts = step and (layer.index + 1) % step == 0
        h = (h + (routed(layer, x, ROUTER) + shared(layer, x) if has_experts else dense(layer, x))).named("out")
    return net.logits(h)


def _attention(layer: Layer, x: Value) -> Value:
    config = layer.config
    q, k, v = project(layer, x)
    local = layer.is_local(period=4)
    if not layer.integer("attention.rope_pattern", local):
        return mix(layer, tempered(q, TEMPERATURE, CHUNK, shift=1), k, v)
    rope = rotary(layer, adjacent=True)
    q, k = rope(q), rope(k)
    # Maverick has no norm here, and only its number of experts tells it from Scout.
    if config.integer("expert_count", 0) != MAVERICK_EXPERTS:
        q, k = rms(q, layer.network.epsilon), rms(k, layer.network.epsilon)
    return mix(layer, q, k, v, Window(CHUNK if config.integer("attention.sliding_window", CHUNK) else 0, chunked=True))
