"""Qwen3.5 MoE: gated delta net layers with their value heads reordered, and norms stored as offsets from 1."""

import re

import numpy as np

from pymoe.convert.families import qwen
from pymoe.convert.family import DECODER, Family, Keys, Names, with_defaults
from pymoe.convert.settings import Settings
from pymoe.convert.weight import Weight

NORMS = {
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mtp.norm": "nextn.shared_head_norm",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
}


def value_order(s: Settings, length: int) -> np.ndarray:
    """The checkpoint keeps each key head's value heads together; GGUF deals them out in turn."""
    key_heads = s.count("linear_num_key_heads")
    return (
        np.arange(length).reshape(key_heads, s.count("linear_num_value_heads") // key_heads, -1).swapaxes(0, 1).ravel()
    )


def value_rows(weight: Weight, s: Settings) -> Weight:
    return weight.rows(value_order(s, weight.height))


def qkv_rows(weight: Weight, s: Settings) -> Weight:
    start = 2 * s.count("linear_num_key_heads") * s.count("linear_key_head_dim")
    return weight.rows(np.concatenate([np.arange(start), start + value_order(s, weight.height - start)]))


def plus_one(weight: Weight, _: Settings) -> Weight:
    return weight.computed(lambda offsets: offsets + 1)


TENSORS: Names = {
    **DECODER,
    **{name: {target: plus_one} for name, target in NORMS.items()},
    "linear_attn.in_proj_qkv": {"attn_qkv": qkv_rows},
    "linear_attn.in_proj_z": {"attn_gate": value_rows},
    "linear_attn.in_proj_a": {"ssm_alpha": value_rows},
    "linear_attn.in_proj_b": {"ssm_beta": value_rows},
    "linear_attn.conv1d": {"ssm_conv1d": lambda weight, s: qkv_rows(weight.computed(lambda taps: taps[:, 0]), s)},
    "linear_attn.A_log": {"ssm_a": lambda weight, s: value_rows(weight.computed(lambda log: -np.exp(log)), s)},
    "linear_attn.dt_bias": {"ssm_dt.bias": value_rows},
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": {"ssm_out": lambda weight, s: weight.columns(value_order(s, weight.width))},
    "mtp.fc": "nextn.eh_proj",
}


def draft_after_layers(name: str, s: Settings) -> str:
    if match := re.fullmatch(r"mtp\.layers\.([0-9]{1,9})\.(.*)", name):
        return f"layers.{s.layers + int(match[1])}.{match[2]}"
    return f"layers.{s.layers}.{name}" if name.startswith("mtp.") else name


def keys(s: Settings) -> Keys:
    s.expect(attn_output_gate=True, linear_value_head_dim=s.count("linear_key_head_dim"))
    interval = s.count("full_attention_interval", default=4, least=1)
    if "layer_types" in s:
        recurrent = [
            kind != "full_attention" for kind in s.per_layer("layer_types", "linear_attention", "full_attention")
        ]
    else:
        recurrent = [(layer + 1) % interval != 0 for layer in range(s.layers)]
    return qwen.keys(s, renormalises=True) | {
        "attention.recurrent_layers": recurrent + [False] * (s.blocks - s.layers),
        "full_attention_interval": interval,
        "rope.dimension_sections": [*s.rope.counts("mrope_section", [11, 11, 10]), 0, 0, 0, 0][:4],
        "ssm.conv_kernel": s.count("linear_conv_kernel_dim"),
        "ssm.state_size": s.count("linear_key_head_dim"),
        "ssm.group_count": s.count("linear_num_key_heads"),
        "ssm.time_step_rank": s.count("linear_num_value_heads"),
        "ssm.inner_size": s.count("linear_num_value_heads") * s.count("linear_value_head_dim"),
    }


FAMILIES = [
    Family(
        "qwen35moe",
        ("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"),
        keys,
        TENSORS,
        complete=with_defaults(partial_rotary_factor=0.25),
        rename=draft_after_layers,
        keeps_draft_blocks=True,
    )
]
