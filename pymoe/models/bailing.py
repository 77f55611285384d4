"""Bailing MoE 3 (Ling 3): delta nets with a decay for each key value, between layers of gated latent attention."""

from pymoe.blocks.attention import merge, projections
from pymoe.blocks.experts import Router, dense, routed, shared
from pymoe.blocks.latent import latent_attention
from pymoe.blocks.network import Layer, Network
from pymoe.blocks.recurrent import convolved, delta_rule
from pymoe.errors import ModelError
from pymoe.graph.functions import apply
from pymoe.graph.values import Value


def bailing(net: Network) -> Value:
    config = net.config
    if not config.flag("kda.safe_gate", True):
        raise ModelError(f"{config.full_key('kda.safe_gate')} is false; only the bounded gate is supported")
    router, dense_layers = Router.from_keys(config), config.integer("leading_dense_block_count", 0)
    limits, shared_limits = config.reals("swiglu_clamp_exp", 0), config.reals("swiglu_clamp_shexp", 0)
    h = net.embed()
    for layer in net.layers():
        h = h + merge(layer, (_attention if layer.kv_heads else _delta_net)(layer, layer.norm("attn_norm", h)))
        x = layer.norm("ffn_norm", h)
        if layer.index < dense_layers:
            y = dense(layer, x)
        else:
            y = routed(layer, x, router, limit=limits[layer.index]) + shared(layer, x, limit=shared_limits[layer.index])
        h = (h + y).named("out")
    return net.logits(h)


def _attention(layer: Layer, x: Value) -> Value:
    heads = latent_attention(layer, x, adjacent="rope.dimension_sections" not in layer.config)
    return heads * apply("sigmoid", layer.linear("attn_gate", x, layer.heads)).heads(layer.heads)


def _delta_net(layer: Layer, x: Value) -> Value:
    heads = layer.heads
    size = heads * layer.config.integer("kda.head_dim", least=1)
    projected = zip("qkv", projections(layer, x, size, size, size), strict=True)
    q, k, v = (convolved(layer, f"ssm_conv1d_{name}", part).heads(heads) for name, part in projected)
    rate = (layer.linear("ssm_f_a", x, size) + layer.vector("ssm_dt.bias", size)).heads(heads)
    bound = layer.config.real("kda.gate_lower_bound")
    decay = apply("exp", apply("sigmoid", rate * layer.vector("ssm_a", heads)[:, None]) * bound)
    y = delta_rule(q, k, v, decay, apply("sigmoid", layer.linear("ssm_beta", x, heads)))
    return layer.norm("ssm_norm", y) * apply("sigmoid", layer.linear("ssm_g_a", x, size))
