"""Qwen3.5-MoE: gated delta nets, with a gated attention layer every few."""

from pymoe.blocks.attention import merge, mix, normalized, project
from pymoe.blocks.experts import routed, shared
from pymoe.blocks.network import Layer, Network
from pymoe.blocks.recurrent import convolved, delta_rule
from pymoe.blocks.rotary import rotary
from pymoe.graph.functions import apply
from pymoe.graph.values import Value


def qwen35(net: Network) -> Value:
    interval = net.config.integer("full_attention_interval", 4, least=1)
    h = net.embed()
    for layer in net.layers():
        recurrent = layer.integer("attention.recurrent_layers", (layer.index + 1) % interval)
        h = h + (_delta_net if recurrent else _attention)(layer, layer.norm("attn_norm", h))
        x = layer.norm("post_attention_norm", h)
        h = (h + routed(layer, x) + shared(layer, x)).named("out")
    return net.logits(h)


def _attention(layer: Layer, x: Value) -> Value:
    rope, width = rotary(layer, adjacent=False), layer.head_width
    q_and_gate, k, v = project(layer, x, query_width=2 * width)
    q, gate = q_and_gate.split(width, width)
    q, k = normalized(layer, q, k)
    return merge(layer, mix(layer, rope(q), rope(k), v) * apply("sigmoid", gate))


def _delta_net(layer: Layer, x: Value) -> Value:
    keys = ("group_count", "time_step_rank", "state_size", "inner_size")
    key_heads, heads, state, inner = (layer.config.integer(f"ssm.{key}", least=1) for key in keys)
    widths = key_heads * state, key_heads * state, inner
    q, k, v = convolved(layer, "ssm_conv1d", layer.linear("attn_qkv", x, sum(widths))).split(*widths)
    rate = apply("softplus", layer.linear("ssm_alpha", x, heads) + layer.vector("ssm_dt.bias", heads))
    decay = apply("exp", rate * layer.vector("ssm_a", heads))
    strength = apply("sigmoid", layer.linear("ssm_beta", x, heads))
    y = delta_rule(q.heads(key_heads), k.heads(key_heads), v.heads(heads), decay, strength)
    return layer.linear(
        "ssm_out", layer.norm("ssm_norm", y) * apply("silu", layer.linear("attn_gate", x, inner)), x.size
    )
