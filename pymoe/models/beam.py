"""Beam: gated attention, norms on both sides of each block, and a residual that is scaled by depth."""

import numpy as np

from pymoe.checkpoints.names import (
    DECODER,
    SANDWICH_NORMS,
    Keys,
    Names,
    decoder_keys,
    leading_dense_layers,
    router_keys,
    window_keys,
)
from pymoe.checkpoints.settings import Settings
from pymoe.graph.functions import apply, matmul, tempered
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import merge, mix, normalized, project, sliding
from pymoe.models.blocks.experts import Router, dense, routed
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.blocks.rotary import rotary
from pymoe.models.family import Family


def beam(net: Network) -> Value:
    router, dense_layers = Router.from_keys(net.config), net.config.integer("leading_dense_block_count")
    h = net.embed()
    for layer in net.layers():
        y = _gated_attention(layer, layer.norm("attn_norm", h))
        h = _blend(h, layer.norm("post_attention_norm", y), 2 * layer.index + 2)
        x = layer.norm("ffn_norm", h)
        y = dense(layer, x) if layer.index < dense_layers else routed(layer, x, router)
        h = _blend(h, layer.norm("post_ffw_norm", y), 2 * layer.index + 3).named("out")
    return net.logits(h, cap=net.config.real("final_logit_softcapping", 0))


def _blend(h: Value, y: Value, terms: int) -> Value:
    return h * ((terms - 1) / terms) ** 0.5 + y * terms**-0.5


def _gated_attention(layer: Layer, x: Value) -> Value:
    config = layer.config
    q, k, v = project(layer, x)
    q, k = normalized(layer, q, k)
    if layer.is_local():
        rope = rotary(layer, adjacent=False, local=True)
        heads = mix(layer, rope(q), rope(k), v, sliding(layer))
    else:
        length = config.integer("attention.temperature_length", 2048, least=1)
        heads = mix(layer, tempered(q, config.real("attention.temperature_scale", 0.1), length, 1, power=True), k, v)
    # The gate has a weight for each value, but a bias for each head.
    bias = np.repeat(layer.vector("attn_gate.bias", heads.head_count), heads.width)
    gate = matmul(layer.matrix("attn_gate", heads.size, x.size, biased=False), x).named("attn_gate") + bias
    return merge(layer, heads * apply("sigmoid", gate))


TENSORS: Names = {
    **DECODER,
    **SANDWICH_NORMS,
    "self_attn.gate_proj": "attn_gate",
    "self_attn.gate_bias": "attn_gate.bias",
}


def keys(s: Settings) -> Keys:
    s.expect(attention_bias=False)
    s.rope.expect(full_attention=None)
    if "sliding_attention" in s.rope:
        s = s.but(rope_parameters=s.rope.section("sliding_attention").values)
    return {
        **decoder_keys(s, scalings=()),
        **router_keys(s),
        **window_keys(s),
        "leading_dense_block_count": leading_dense_layers(s),
        "rope.freq_base_swa": s.rope.real("rope_theta", default=10000),
        # Constants of the architecture, which its config does not hold.
        "attention.temperature_scale": 0.1,
        "attention.temperature_length": 2048,
        "final_logit_softcapping": s.real("final_logit_softcapping", default=None),
    }


FAMILIES = [Family("beam", beam, ("BeamForCausalLM",), keys, TENSORS, special_tokens={"eot": "<|return|>"})]
