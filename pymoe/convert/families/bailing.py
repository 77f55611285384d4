"""Bailing MoE 3 (Ling 3): delta net layers between layers of gated latent attention."""

import re

import numpy as np

from pymoe.convert.families import deepseek
from pymoe.convert.family import Family, Keys, Names
from pymoe.convert.settings import Settings
from pymoe.convert.weight import Weight


def taps(weight: Weight, _: Settings) -> Weight:
    return weight.computed(lambda values: values.reshape(1, len(values), 1, -1))


TENSORS: Names = {
    **deepseek.TENSORS,
    "word_embeddings": "token_embd",
    "mlp.gate.expert_bias": "exp_probs_b.bias",
    "self_attn.dense": "attn_output",
    "self_attn.head_gate": "attn_gate",
    **{f"self_attn.{part}_conv1d": {f"ssm_conv1d_{part}": taps} for part in "qkv"},
    "self_attn.f_proj": "ssm_f_a",
    "self_attn.g_proj": "ssm_g_a",
    "self_attn.b_proj": "ssm_beta",
    "self_attn.dt_bias": "ssm_dt.bias",
    "self_attn.o_norm": "ssm_norm",
    "self_attn.A_log": {"ssm_a": lambda weight, s: weight.computed(lambda log: np.exp(log).reshape(-1, 1))},
}
SPELLINGS = {
    "model_max_length": "max_position_embeddings",
    "linear_head_dim": "head_dim",
    "moe_renormalize": "norm_topk_prob",
    "num_expert_group": "n_group",
    "num_experts_per_token": "num_experts_per_tok",
}


def complete(s: Settings) -> Settings:
    """transformers saves some settings under other names than the published checkpoints have."""
    return s.but(**{usual: s.values[other] for other, usual in SPELLINGS.items() if other in s})


def attends(layer: int, s: Settings) -> bool:
    """Attention ends each group of layers, and fills a last group that is not whole."""
    group = s.count("layer_group_size", least=1)
    return (layer + 1) % group == 0 or layer >= s.layers - s.layers % group


def rename(name: str, s: Settings) -> str:
    """The two kinds of layer use one name for different gates."""
    if (match := re.match(r"layers\.([0-9]{1,9})\.", name)) and attends(int(match[1]), s):
        name = name.replace(".g_proj.", ".head_gate.")
    return name.replace(".attention.", ".self_attn.")


def limits(s: Settings, name: str) -> list[float] | None:
    listed = Settings({f"{name}[{layer}]": limit for layer, limit in enumerate(s.entries(name, []))}, s.path)
    return [listed.real(f"{name}[{layer}]", default=0) for layer in range(s.layers)] if name in s else None


def keys(s: Settings) -> Keys:
    s.expect(no_kda_lora=True, kda_safe_gate=True, gated_attention_proj_granularity_type="head_wise")
    return deepseek.keys(s) | {
        "attention.head_count_kv": [int(attends(layer, s)) for layer in range(s.layers)],
        "ssm.conv_kernel": s.count("short_conv_kernel_size"),
        "kda.head_dim": s.head_size,
        "kda.safe_gate": True,
        "kda.gate_lower_bound": s.real("kda_lower_bound"),
        "expert_shared_count": s.count("num_shared_experts", default=1),
        "expert_shared_feed_forward_length": s.count("moe_shared_expert_intermediate_size", default=None),
        "swiglu_clamp_exp": limits(s, "expert_swiglu_limit_list"),
        "swiglu_clamp_shexp": limits(s, "share_expert_swiglu_limit_list"),
    }


CLASSES = ("BailingMoeV3ForCausalLM", "BailingHybridForCausalLM")
FAMILIES = [Family("bailingmoe3", CLASSES, keys, TENSORS, complete, rename)]
