"""Bailing MoE 3 (Ling 3): delta nets with a decay for each key value, between layers of gated latent attention."""

import re

import numpy as np

from pymoe.checkpoints.names import Keys, Names, clamp_limits
from pymoe.checkpoints.settings import Settings
from pymoe.errors import ModelError
from pymoe.graph.functions import apply
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import merge
from pymoe.models.blocks.drafts import DRAFT_HEAD
from pymoe.models.blocks.experts import Router, dense, routed, shared
from pymoe.models.blocks.kda import KDA, convolved_heads, respelled
from pymoe.models.blocks.latent import LATENT_DECODER, latent_attention, latent_keys
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.blocks.recurrent import delta_rule
from pymoe.models.family import Family


def bailing(net: Network) -> Value:
    config = net.config
    if not config.flag("kda.safe_gate", True):
        raise ModelError(f"{config.full_key('kda.safe_gate')} is false; only the bounded gate is supported")
    h = net.embed()
    for layer in net.layers():
        h = _block(layer, h, is_recurrent=not layer.kv_heads)
    return net.logits(h)


def _block(layer: Layer, h: Value, is_recurrent: bool = False) -> Value:
    config = layer.config
    h = h + merge(layer, (_delta_net if is_recurrent else _attention)(layer, layer.norm("attn_norm", h)))
    x = layer.norm("ffn_norm", h)
    if layer.index < config.integer("leading_dense_block_count", 0):
        return (h + dense(layer, x)).named("out")
    limit, shared_limit = (config.reals(f"swiglu_clamp_{part}", 0)[layer.index] for part in ("exp", "shexp"))
    y = routed(layer, x, Router.from_keys(config), limit=limit) + shared(layer, x, limit=shared_limit)
    return (h + y).named("out")


def _draft_block(layer: Layer, h: Value) -> Value:
    return layer.draft_norm(_block(layer, h), "layer_output_norm")


def _attention(layer: Layer, x: Value) -> Value:
    heads = latent_attention(layer, x, adjacent="rope.dimension_sections" not in layer.config)
    return heads * apply("sigmoid", layer.linear("attn_gate", x, layer.heads)).heads(layer.heads)


def _delta_net(layer: Layer, x: Value) -> Value:
    q, k, v = convolved_heads(layer, x)
    heads, size = layer.heads, v.size
    rate = (layer.linear("ssm_f_a", x, size) + layer.vector("ssm_dt.bias", size)).heads(heads)
    bound = layer.config.real("kda.gate_lower_bound")
    decay = apply("exp", apply("sigmoid", rate * layer.vector("ssm_a", heads)[:, None]) * bound)
    y = delta_rule(q, k, v, decay, apply("sigmoid", layer.linear("ssm_beta", x, heads)))
    return layer.norm("ssm_norm", y) * apply("sigmoid", layer.linear("ssm_g_a", x, size))


TENSORS: Names = {
    **LATENT_DECODER,
    **DRAFT_HEAD,
    **KDA,
    "final_layernorm": "layer_output_norm",
    "word_embeddings": "token_embd",
    "mlp.gate.expert_bias": "exp_probs_b.bias",
    "self_attn.dense": "attn_output",
    "self_attn.head_gate": "attn_gate",
    "self_attn.f_proj": "ssm_f_a",
    "self_attn.g_proj": "ssm_g_a",
    "self_attn.A_log": {"ssm_a": lambda weight, s: weight.computed(lambda log: np.exp(log).reshape(-1, 1))},
}


def attends(layer: int, s: Settings) -> bool:
    """Attention ends each group of layers, and fills a last group that is not whole."""
    group = s.count("layer_group_size", least=1)
    return (layer + 1) % group == 0 or layer >= s.layers - s.layers % group


def rename(name: str, s: Settings) -> str:
    """The two kinds of layer use one name for different gates."""
    if (match := re.match(r"layers\.([0-9]{1,9})\.", name)) and attends(int(match[1]), s):
        name = name.replace(".g_proj.", ".head_gate.")
    return name.replace(".attention.", ".self_attn.")


def keys(s: Settings) -> Keys:
    s.expect(no_kda_lora=True, kda_safe_gate=True, gated_attention_proj_granularity_type="head_wise")
    return latent_keys(s) | {
        "attention.head_count_kv": [int(attends(layer, s)) for layer in range(s.blocks)],
        "ssm.conv_kernel": s.count("short_conv_kernel_size"),
        "kda.head_dim": s.head_size,
        "kda.safe_gate": True,
        "kda.gate_lower_bound": s.real("kda_lower_bound"),
        "expert_shared_count": s.count("num_shared_experts", default=1),
        "expert_shared_feed_forward_length": s.count("moe_shared_expert_intermediate_size", default=None),
        "swiglu_clamp_exp": clamp_limits(s, "expert_swiglu_limit_list"),
        "swiglu_clamp_shexp": clamp_limits(s, "share_expert_swiglu_limit_list"),
    }


CLASSES = ("BailingMoeV3ForCausalLM", "BailingHybridForCausalLM")
FAMILIES = [Family("bailingmoe3", bailing, CLASSES, keys, TENSORS, respelled, rename, _draft_block)]
