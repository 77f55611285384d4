"""Qwen2-MoE and Qwen3-MoE: the standard decoder with split RoPE."""

from functools import partial

from pymoe.checkpoints.names import DECODER, Keys, decoder_keys
from pymoe.checkpoints.settings import Settings
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import attention, merge, mix, normalized, project
from pymoe.models.blocks.experts import Router, routed, shared
from pymoe.models.blocks.network import Network
from pymoe.models.blocks.rotary import rotary
from pymoe.models.family import Family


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


def keys(s: Settings, renormalises: bool) -> Keys:
    """The architecture's name alone says whether the router renormalises."""
    s.expect(norm_topk_prob=renormalises, clip_qkv=None, use_sliding_window=False)
    s.expect(mlp_only_layers=[], decoder_sparse_step=1)
    return decoder_keys(s) | {
        "expert_shared_feed_forward_length": s.count("shared_expert_intermediate_size", default=None)
    }


FAMILIES = [
    Family("qwen2moe", qwen2, ("Qwen2MoeForCausalLM",), partial(keys, renormalises=False), DECODER),
    Family("qwen3moe", qwen3, ("Qwen3MoeForCausalLM",), partial(keys, renormalises=True), DECODER),
]
