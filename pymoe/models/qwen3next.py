"""Qwen3-Next: Qwen3.5's layers, with fused projections that keep each key head's value heads together."""

import numpy as np

from pymoe.checkpoints.names import Keys, Names, with_defaults
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import Weight
from pymoe.models import qwen35
from pymoe.models.family import Family


def parts(weight: Weight, s: Settings, *wanted: int) -> Weight:
    """Each key head's rows are its query, key, values and gates. This gathers some of those four over all heads."""
    heads, width = s.count("linear_num_key_heads"), s.count("linear_key_head_dim")
    rows = np.arange(weight.height).reshape(heads, -1)
    four = np.split(rows, [width, 2 * width, width + rows.shape[1] // 2], axis=1)
    return weight.rows(np.concatenate([four[part].ravel() for part in wanted]))


TENSORS: Names = {
    **qwen35.TENSORS,
    "linear_attn.in_proj_qkvz": {
        "attn_qkv": lambda w, s: parts(w, s, 0, 1, 2),
        "attn_gate": lambda w, s: parts(w, s, 3),
    },
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": {"ssm_conv1d": lambda weight, s: weight.computed(lambda taps: taps[:, 0])},
    "linear_attn.A_log": {"ssm_a": lambda weight, s: weight.computed(lambda log: -np.exp(log))},
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.out_proj": "ssm_out",
}


def keys(s: Settings) -> Keys:
    return qwen35.keys(s) | {"rope.dimension_sections": None}


FAMILIES = [
    Family(
        "qwen3next",
        qwen35.qwen35,
        ("Qwen3NextForCausalLM",),
        keys,
        TENSORS,
        with_defaults(partial_rotary_factor=0.25),
        qwen35.draft_after_layers,
        qwen35.draft_block,
        variants=(qwen35.OLLAMA,),
    )
]
