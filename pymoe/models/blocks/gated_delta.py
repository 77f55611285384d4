"""The mixers of Qwen's hybrid models: gated delta nets, with a gated attention layer every few."""

from functools import reduce
from typing import Literal

import numpy as np

from pymoe.checkpoints.names import DECODER, Keys, Names, softmax_keys, with_offset_norms
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import Weight
from pymoe.graph.attention import Picks
from pymoe.graph.functions import apply, join
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import linears, merge, mix, normalized, project
from pymoe.models.blocks.drafts import MTP_HEAD
from pymoe.models.blocks.network import Layer
from pymoe.models.blocks.recurrent import convolved, delta_rule
from pymoe.models.blocks.rotary import rotary


def is_recurrent(layer: Layer) -> bool:
    """By a flag for each layer, by its having no KV heads, or else all but every few."""
    interval = layer.config.integer("full_attention_interval", 4, least=1)
    is_listed = np.ndim(layer.config.raw("attention.head_count_kv", 0)) > 0
    recurs = not layer.kv_heads if is_listed else (layer.index + 1) % interval
    return bool(layer.integer("attention.recurrent_layers", recurs))


def gated_attention(layer: Layer, x: Value, picks: Picks | None = None) -> Value:
    rope, width = rotary(layer, adjacent=False), layer.head_width
    q_and_gate, k, v = project(layer, x, query_width=2 * width)
    q, gate = q_and_gate.split(width, width)
    q, k = normalized(layer, q, k)
    return merge(layer, mix(layer, rope(q), rope(k), v, picks=picks) * apply("sigmoid", gate))


def delta_net(layer: Layer, x: Value, gating: Literal["silu", "sigmoid"] = "silu") -> Value:
    keys = ("group_count", "time_step_rank", "state_size", "inner_size")
    key_heads, heads, state, inner = (layer.config.integer(f"ssm.{key}", least=1) for key in keys)
    widths = key_heads * state, key_heads * state, inner
    if "ssm_in" in layer:  # early files of Qwen3-Next: each key head's query, key, values and gates
        parts = (
            layer.linear("ssm_in", x, sum(widths) + inner)
            .heads(key_heads)
            .split(state, state, *[inner // key_heads] * 2)
        )
        mixed, gate = reduce(join, (part.heads(1) for part in parts[:3])), parts[3].heads(1)
    else:
        mixed, gate = linears(layer, "attn_qkv_gate", {"attn_qkv": sum(widths), "attn_gate": inner}, x)
    q, k, v = convolved(layer, "ssm_conv1d", mixed).split(*widths)
    if is_grouped := "ssm_ba" in layer:  # Qwen3-Next's, by key head
        beta, alpha = (
            part.heads(1)
            for part in layer.linear("ssm_ba", x, 2 * heads).heads(key_heads).split(*[heads // key_heads] * 2)
        )
    else:
        beta, alpha = linears(layer, "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads}, x)
    decay = apply("exp", apply("softplus", alpha + layer.vector("ssm_dt.bias", heads)) * layer.vector("ssm_a", heads))
    in_turn = layer.config.flag("ssm.v_head_reordered", not is_grouped)
    y = delta_rule(q.heads(key_heads), k.heads(key_heads), v.heads(heads), decay, apply("sigmoid", beta), in_turn)
    return layer.linear("ssm_out", layer.norm("ssm_norm", y) * apply(gating, gate), x.size)


def _value_order(s: Settings, length: int) -> np.ndarray:
    """The checkpoint keeps each key head's value heads together; GGUF deals them out in turn."""
    key_heads = s.count("linear_num_key_heads")
    return (
        np.arange(length).reshape(key_heads, s.count("linear_num_value_heads") // key_heads, -1).swapaxes(0, 1).ravel()
    )


def _value_rows(weight: Weight, s: Settings) -> Weight:
    return weight.rows(_value_order(s, weight.height))


def _qkv_rows(weight: Weight, s: Settings) -> Weight:
    start = 2 * s.count("linear_num_key_heads") * s.count("linear_key_head_dim")
    return weight.rows(np.concatenate([np.arange(start), start + _value_order(s, weight.height - start)]))


HYBRID_DECODER: Names = {
    **with_offset_norms({**DECODER, **MTP_HEAD, "post_attention_layernorm": "post_attention_norm"}),
    "linear_attn.in_proj_qkv": {"attn_qkv": _qkv_rows},
    "linear_attn.in_proj_z": {"attn_gate": _value_rows},
    "linear_attn.in_proj_a": {"ssm_alpha": _value_rows},
    "linear_attn.in_proj_b": {"ssm_beta": _value_rows},
    "linear_attn.conv1d": {"ssm_conv1d": lambda weight, s: _qkv_rows(weight.computed(lambda taps: taps[:, 0]), s)},
    "linear_attn.A_log": {"ssm_a": lambda weight, s: _value_rows(weight.computed(lambda log: -np.exp(log)), s)},
    "linear_attn.dt_bias": {"ssm_dt.bias": _value_rows},
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": {"ssm_out": lambda weight, s: weight.columns(_value_order(s, weight.width))},
}
_KINDS = "linear_attention", "full_attention", "indexed_attention"


def hybrid_keys(s: Settings) -> Keys:
    s.expect(attn_output_gate=True, linear_value_head_dim=s.count("linear_key_head_dim"))
    s.expect(output_gate_type=("silu", "swish"))
    interval = s.count("full_attention_interval", default=4, least=1)
    if "layer_types" in s:
        recurrent = [kind == _KINDS[0] for kind in s.per_layer("layer_types", *_KINDS)]
    else:
        recurrent = [(layer + 1) % interval != 0 for layer in range(s.layers)]
    return softmax_keys(s) | {
        "attention.recurrent_layers": recurrent + [False] * (s.blocks - s.layers),
        "full_attention_interval": interval,
        "rope.dimension_sections": [*s.rope.counts("mrope_section", [11, 11, 10]), 0, 0, 0, 0][:4],
        "ssm.conv_kernel": s.count("linear_conv_kernel_dim"),
        "ssm.state_size": s.count("linear_key_head_dim"),
        "ssm.group_count": s.count("linear_num_key_heads"),
        "ssm.time_step_rank": s.count("linear_num_value_heads"),
        "ssm.inner_size": s.count("linear_num_value_heads") * s.count("linear_value_head_dim"),
    }
