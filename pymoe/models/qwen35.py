"""Qwen3.5, with experts or without, and Qwen3-Next, whose projections keep each key head's value heads together."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pymoe.checkpoints.names import Keys, Names, with_defaults
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import Weight
from pymoe.files.config import Config
from pymoe.files.formats import format_named
from pymoe.files.model_file import Tensor
from pymoe.graph.values import Value
from pymoe.kernels.isa import dequantize, has_kernels
from pymoe.models.blocks.drafts import MTP_HEAD, after_layers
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


def _ollama_head(config: Config, tensors: Mapping[str, Tensor]) -> tuple[Keys, dict[str, Tensor]]:
    """Ollama leaves it under `mtp.`, with a tensor for each expert, and with norms that are still offsets from 1."""
    own, layers = {}, config.block_count
    for name, tensor in tensors.items():
        if not name.startswith("mtp."):
            continue
        stem = name.removesuffix(".weight").removeprefix("mtp.layers.0.")
        stem = re.sub(r"mlp\.experts\.([0-9]+)\.(\w+)_proj", r"ffn_\2.\1", str(MTP_HEAD.get(stem, stem)))
        if stem.endswith("norm") and has_kernels(tensor.format):
            gains = dequantize(tensor.data, tensor.format) + np.float32(1)
            tensor = replace(tensor, format=format_named("F32"), data=gains.view(np.uint8))
        own[f"blk.{layers}.{stem}.weight"] = tensor
    kv_heads = max(config.integers("attention.head_count_kv"))
    return {"block_count": layers + 1, "nextn_predict_layers": 1, "attention.head_count_kv": kv_heads}, own


OLLAMA = (
    Variant(tensors={"ssm_dt": "ssm_dt.bias"}),
    Variant(applies=lambda config, tensors: "mtp.fc.weight" in tensors, draft_head=_ollama_head),
)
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
        variants=OLLAMA,
    )
    for architecture, classes, keys, tensors in (
        ("qwen35moe", ("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"), hybrid_keys, HYBRID_DECODER),
        ("qwen35", ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"), hybrid_keys, HYBRID_DECODER),
        ("qwen3next", ("Qwen3NextForCausalLM",), next_keys, NEXT_TENSORS),
    )
]
