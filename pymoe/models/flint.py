"""Flint: sliding layers that rotate between full ones that do not, with sinks and a sigmoid router."""

from pymoe.checkpoints.names import DECODER, Keys, Names, decoder_keys, sliding_layers, window_keys
from pymoe.checkpoints.settings import Settings
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import local_or_plain
from pymoe.models.blocks.experts import Router, feed_forward
from pymoe.models.blocks.network import Network
from pymoe.models.family import Family


def flint(net: Network) -> Value:
    h = net.embed()
    for layer in net.layers():
        h = h + local_or_plain(layer, layer.norm("attn_norm", h))
        h = (h + feed_forward(layer, layer.norm("ffn_norm", h), Router.from_keys(net.config))).named("out")
    return net.logits(h)


TENSORS: Names = {
    **DECODER,
    "self_attn.softmax_offset": "attn_sinks.weight",
    "mlp.gate.expert_bias": "exp_probs_b.bias",
}


def keys(s: Settings) -> Keys:
    plain = s.counts("no_rope_layer_indices", [layer for layer, slides in enumerate(sliding_layers(s)) if not slides])
    return {
        **decoder_keys(s),
        **window_keys(s),
        "expert_gating_func": 2,
        "expert_weights_norm": s.flag("norm_topk_prob"),
        "expert_shared_feed_forward_length": s.count("shared_expert_intermediate_size"),
        "attention.rope_pattern": [layer not in plain for layer in range(s.layers)],
        "leading_dense_block_count": len(s.counts("mlp_only_layers")),
        "expert_shared_count": s.count("shared_expert_intermediate_size") // s.count("moe_intermediate_size", least=1),
        "expert_weights_scale": 1.0,
    }


def without_unused_bias(name: str, s: Settings) -> str:
    return "" if name.endswith(".expert_bias") and not s.flag("router_expert_bias", False) else name


FAMILIES = [
    Family("flint", flint, ("FlintForCausalLM",), keys, TENSORS, rename=without_unused_bias, splitting_rule="flint")
]
