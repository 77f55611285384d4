"""Llama 3 and Mixtral: the standard decoder."""

import numpy as np

from pymoe.checkpoints.names import ADJACENT_ROTATION, DECODER, Keys, Names, decoder_keys, with_defaults
from pymoe.checkpoints.settings import Settings
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import attention
from pymoe.models.blocks.experts import dense, routed
from pymoe.models.blocks.network import Network
from pymoe.models.blocks.rotary import rotary
from pymoe.models.family import Family


def llama(net: Network) -> Value:
    feed_forward = routed if net.config.integer("expert_count", 0) else dense
    h = net.embed()
    for layer in net.layers():
        h = h + attention(layer, layer.norm("attn_norm", h), rotary(layer, adjacent=True))
        h = (h + feed_forward(layer, layer.norm("ffn_norm", h))).named("out")
    return net.logits(h)


TENSORS: Names = {
    **DECODER,
    **ADJACENT_ROTATION,
    "block_sparse_moe.gate": "ffn_gate_inp",
    "block_sparse_moe.experts.*.w1": "ffn_gate_exps",
    "block_sparse_moe.experts.*.w2": "ffn_down_exps",
    "block_sparse_moe.experts.*.w3": "ffn_up_exps",
}


def keys(s: Settings) -> Keys:
    # The architecture has no sliding window, and needs none while the context fits in it.
    context = s.count("max_position_embeddings")
    return decoder_keys(s, ("linear", "yarn", "llama3")) | {
        "context_length": min(context, s.count("sliding_window", default=0) or context)
    }


def llama3_divisors(s: Settings) -> np.ndarray | None:
    """Pairs that turn few times within the original context are slowed by `factor`, with a ramp to those left alone."""
    rope = s.rope
    if rope.text("rope_type") != "llama3":
        return None
    frequencies = np.power(rope.real("rope_theta", default=10000), -np.arange(0, s.head_size, 2) / s.head_size)
    turns = rope.count("original_max_position_embeddings", default=8192) * frequencies / (2 * np.pi)
    few, many = rope.real("low_freq_factor", default=1), rope.real("high_freq_factor", default=4)
    kept = np.clip((turns - few) / max(many - few, 1e-9), 0, 1)
    return 1 / ((1 - kept) / rope.real("factor", default=8) + kept)


FAMILIES = [
    Family("llama", llama, ("LlamaForCausalLM",), keys, TENSORS, rope_divisors=llama3_divisors),
    Family(
        "llama",
        llama,
        ("MixtralForCausalLM",),
        keys,
        TENSORS,
        with_defaults(rope_theta=1e6),
        rope_divisors=llama3_divisors,
    ),
]
