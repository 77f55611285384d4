"""Qwen3.5, with experts or without, and Qwen3-Next, whose projections keep each key head's value heads together."""

import numpy as np

from pymoe.checkpoints.names import Keys, Names, with_defaults
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import Weight
from pymoe.graph.values import Value
from pymoe.models.blocks.drafts import after_layers
from pymoe.models.blocks.experts import feed_forward
from pymoe.models.blocks.gated_delta import HYBRID_DECODER, delta_net, gated_attention, hybrid_keys, is_recurrent
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.family import Family, Variant


def qwen35(net: Network) -> Value:
    h = net.embed()
    for layer in net.layers():
        h = _block(layer, h, is_recurrent(layer))
    return net.logits(h)


def _block(layer: Layer, h: Value, recurs: bool = False) -> Value:
    h = h + (delta_net if recurs else gated_attention)(layer, layer.norm("attn_norm", h))
    return (h + feed_forward(layer, layer.norm("post_attention_norm", h))).named("out")


def parts(weight: Weight, s: Settings, *wanted: int) -> Weight:
    """Each key head's rows are its query, key, values and gates. This gathers some of those four over all heads."""
    heads, width = s.count("linear_num_key_heads"), s.count("linear_key_head_dim")
    rows = np.arange(weight.height).reshape(heads, -1)
    four = np.split(rows, [width, 2 * width, width + rows.shape[1] // 2], axis=1)
    return weight.rows(np.concatenate([four[part].ravel() for part in wanted]))


NEXT_TENSORS: Names = {
    **HYBRID_DECODER,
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


def next_keys(s: Settings) -> Keys:
    return hybrid_keys(s) | {"rope.dimension_sections": None}


OLLAMA = Variant(tensors={"ssm_dt": "ssm_dt.bias"})
FAMILIES = [
    Family(
        architecture,
        qwen35,
        classes,
        keys,
        tensors,
        with_defaults(partial_rotary_factor=0.25),
        after_layers,
        lambda layer, h: layer.draft_norm(_block(layer, h)),
        variants=(OLLAMA,),
    )
    for architecture, classes, keys, tensors in (
        ("qwen35moe", ("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"), hybrid_keys, HYBRID_DECODER),
        ("qwen35", ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"), hybrid_keys, HYBRID_DECODER),
        ("qwen3next", ("Qwen3NextForCausalLM",), next_keys, NEXT_TENSORS),
    )
]
