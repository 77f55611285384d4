"""LFM2 with experts: short gated convolutions in place of most attention."""

import numpy as np

from pymoe.checkpoints.names import DECODER, Keys, Names, decoder_keys, numbered
from pymoe.checkpoints.settings import Settings
from pymoe.graph.functions import convolve, matmul
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import attention
from pymoe.models.blocks.experts import Router, feed_forward
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.blocks.rotary import rotary
from pymoe.models.family import Family


def lfm2(net: Network) -> Value:
    h, router = net.embed(), Router.from_keys(net.config, renormalize=True)
    for layer in net.layers():
        x = layer.norm("attn_norm", h)
        h = h + (attention(layer, x, rotary(layer, adjacent=False)) if layer.kv_heads else _convolution(layer, x))
        h = (h + feed_forward(layer, layer.norm("ffn_norm", h), router)).named("out")
    return matmul(net.head, net.norm("token_embd_norm.weight", h).named("output_norm"))


def _convolution(layer: Layer, x: Value) -> Value:
    taps = layer.config.integer("shortconv.l_cache", least=1, most=1024)
    before, after, u = layer.linear("shortconv.in_proj", x, 3 * x.size).split(*[x.size] * 3)
    gated, kernel = before * u, layer.vector("shortconv.conv", x.size * taps).reshape(x.size, taps)
    plain = convolve(gated, kernel) + convolve(gated, -kernel) * -1.0  # silu(y) - silu(-y) is y
    return layer.linear("shortconv.out_proj", after * plain, x.size)


TENSORS: Names = {
    **DECODER,
    "embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "self_attn.out_proj": "attn_output",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "conv.in_proj": "shortconv.in_proj",
    "conv.out_proj": "shortconv.out_proj",
    "conv.conv": {"shortconv.conv": lambda weight, s: weight.computed(lambda taps: np.squeeze(taps, 1))},
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    **numbered("feed_forward"),
    **numbered("feed_forward.experts.*", "_exps"),
}


def keys(s: Settings) -> Keys:
    s.expect(conv_bias=False, norm_topk_prob=True, routed_scaling_factor=1)
    kinds = s.per_layer("layer_types", "conv", "full_attention")
    return decoder_keys(s.but(rms_norm_eps=s.real("norm_eps"))) | {
        "attention.head_count_kv": [s.count("num_key_value_heads") * (kind != "conv") for kind in kinds],
        "leading_dense_block_count": s.count("num_dense_layers"),
        "expert_gating_func": 2,
        "shortconv.l_cache": s.count("conv_L_cache"),
    }


FAMILIES = [Family("lfm2moe", lfm2, ("Lfm2MoeForCausalLM",), keys, TENSORS, splitting_rule="lfm2")]
