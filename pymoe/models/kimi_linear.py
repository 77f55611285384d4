"""Kimi Linear: delta nets with low-rank gates, between layers of latent attention that nothing rotates."""

from dataclasses import replace

import numpy as np

from pymoe.checkpoints.names import Keys, Names
from pymoe.checkpoints.settings import Settings
from pymoe.graph.functions import apply
from pymoe.graph.values import Value
from pymoe.models import bailing, deepseek
from pymoe.models.blocks.attention import merge
from pymoe.models.blocks.experts import Router, feed_forward
from pymoe.models.blocks.latent import latent_attention
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.blocks.recurrent import convolved_heads, delta_rule
from pymoe.models.family import Family


def kimi_linear(net: Network) -> Value:
    h, router = net.embed(), replace(Router.from_keys(net.config), renormalize=True)
    for layer in net.layers():
        x = layer.norm("attn_norm", h)
        h = h + merge(layer, latent_attention(layer, x, rotates=False) if layer.kv_heads else delta_net(layer, x))
        h = (h + feed_forward(layer, layer.norm("ffn_norm", h), router)).named("out")
    return net.logits(h)


def delta_net(layer: Layer, x: Value) -> Value:
    q, k, v = convolved_heads(layer, x)
    heads, size = layer.heads, v.size
    rate, gate = (layer.linear(f"ssm_{name}_b", layer.linear(f"ssm_{name}_a", x), size) for name in "fg")
    rate, speed = (rate + layer.vector("ssm_dt.bias", size)).heads(heads), layer.vector("ssm_a", heads)[:, None]
    bound = layer.config.real("kda.gate_lower_bound", 0)
    decay = apply("exp", apply("sigmoid", rate * -speed) * bound if bound else apply("softplus", rate) * speed)
    y = delta_rule(q, k, v, decay, apply("sigmoid", layer.linear("ssm_beta", x, heads)))
    return layer.norm("ssm_norm", y) * apply("sigmoid", gate)


TENSORS: Names = {
    **bailing.TENSORS,
    **{f"self_attn.{name}_{half}_proj": f"ssm_{name}_{half}" for name in "fg" for half in "ab"},
    **{f"mlp.experts.*.w{number}": f"ffn_{name}_exps" for number, name in enumerate(("gate", "down", "up"), 1)},
    "self_attn.A_log": {"ssm_a": lambda weight, s: weight.computed(lambda log: -np.exp(log).reshape(1, 1, -1, 1))},
}


def keys(s: Settings) -> Keys:
    s.expect(norm_topk_prob=True, moe_router_activation_func="sigmoid", mla_use_nope=True)
    linear = s.section("linear_attn_config")
    linear.expect(num_heads=s.heads)
    return deepseek.keys(s) | {
        "attention.head_count_kv": [int(layer + 1 in linear.counts("full_attn_layers")) for layer in range(s.layers)],
        "ssm.conv_kernel": linear.count("short_conv_kernel_size"),
        "kda.head_dim": linear.count("head_dim"),
    }


def rename(name: str, _: Settings) -> str:
    return name.replace(".block_sparse_moe.", ".mlp.")


CLASSES = ("KimiLinearForCausalLM",)
FAMILIES = [
    Family("kimi-linear", kimi_linear, CLASSES, keys, TENSORS, bailing.complete, rename, splitting_rule="kimi-k2")
]
