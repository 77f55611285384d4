"""Kimi Linear: delta nets with low-rank gates, between layers of latent attention that nothing rotates."""

from dataclasses import replace

import numpy as np

from pymoe.checkpoints.names import Keys, Names, numbered
from pymoe.checkpoints.settings import Settings
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import merge
from pymoe.models.blocks.experts import Router, feed_forward
from pymoe.models.blocks.kda import KDA, hybrid_latent_keys, low_rank_delta_net, respelled
from pymoe.models.blocks.latent import LATENT_DECODER, latent_attention
from pymoe.models.blocks.network import Network
from pymoe.models.family import Family


def kimi_linear(net: Network) -> Value:
    h, router = net.embed(), replace(Router.from_keys(net.config), renormalize=True)
    for layer in net.layers():
        x = layer.norm("attn_norm", h)
        heads = latent_attention(layer, x, rotates=False) if layer.kv_heads else low_rank_delta_net(layer, x)
        h = h + merge(layer, heads)
        h = (h + feed_forward(layer, layer.norm("ffn_norm", h), router)).named("out")
    return net.logits(h)


TENSORS: Names = {
    **LATENT_DECODER,
    **KDA,
    **numbered("mlp.experts.*", "_exps"),
    "self_attn.A_log": {"ssm_a": lambda weight, s: weight.computed(lambda log: -np.exp(log).reshape(1, 1, -1, 1))},
}


def keys(s: Settings) -> Keys:
    s.expect(norm_topk_prob=True)
    return hybrid_latent_keys(s)


def rename(name: str, _: Settings) -> str:
    return name.replace(".block_sparse_moe.", ".mlp.")


CLASSES = ("KimiLinearForCausalLM", "KimiLinearModel")
FAMILIES = [Family("kimi-linear", kimi_linear, CLASSES, keys, TENSORS, respelled, rename, splitting_rule="kimi-k2")]
