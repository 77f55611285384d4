"""Nemotron-H with experts, Puzzle included: each layer is one mixer, Mamba-2, attention or experts."""

from pymoe.blocks.attention import attention
from pymoe.blocks.experts import Router, dense, routed, shared
from pymoe.blocks.network import Layer, Network
from pymoe.blocks.recurrent import convolved
from pymoe.graph.functions import apply, scan
from pymoe.graph.values import Value


def nemotron(net: Network) -> Value:
    h = net.embed()
    for layer in net.layers():
        x = layer.norm("attn_norm", h)
        if layer.integer("feed_forward_length"):
            y = _mixture(layer, x) if "ffn_gate_inp" in layer else dense(layer, x, "squared_relu")
        else:
            y = attention(layer, x, rope=None) if layer.integer("attention.head_count_kv") else _mamba(layer, x)
        h = (h + y).named("out")
    return net.logits(h)


def _mixture(layer: Layer, x: Value) -> Value:
    """The routed experts may work in a narrower space than the router and the shared expert."""
    latent = layer.config.integer("moe_latent_size", 0)
    inner = layer.linear("ffn_latent_down", x, latent) if latent else x
    y = routed(layer, inner, Router.from_keys(layer.config), "squared_relu", router_input=x)
    return (layer.linear("ffn_latent_up", y, x.size) if latent else y) + shared(layer, x, "squared_relu")


def _mamba(layer: Layer, x: Value) -> Value:
    keys = ("inner_size", "time_step_rank", "group_count", "state_size")
    inner, heads, groups, state = (layer.config.integer(f"ssm.{key}", least=1) for key in keys)
    channels = inner + 2 * groups * state
    gate, u, step = layer.linear("ssm_in", x, inner + channels + heads).split(inner, channels, heads)
    values, b, c = convolved(layer, "ssm_conv1d", u).split(inner, groups * state, groups * state)
    values = values.heads(heads)
    step = apply("softplus", step + layer.vector("ssm_dt.bias", heads))
    decay = apply("exp", step * layer.vector("ssm_a", heads))
    y = scan(c.heads(groups), b.heads(groups), values, decay, step, corrects=False).named("ssm_heads")
    y = (y + values * layer.vector("ssm_d", heads)[:, None]) * apply("silu", gate)
    return layer.linear("ssm_out", layer.norm("ssm_norm", y.heads(groups)), x.size)
