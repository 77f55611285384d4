"""Kolibri-1: Flint's attention, a norm after each block too, and a selection bias on the router's logits."""

from dataclasses import replace

from pymoe.checkpoints.names import DECODER, Keys, Names, decoder_keys, window_keys
from pymoe.checkpoints.settings import Settings
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import local_or_plain
from pymoe.models.blocks.experts import Router, feed_forward
from pymoe.models.blocks.network import Network
from pymoe.models.family import Family


def kolibri(net: Network) -> Value:
    h, router = net.embed(), replace(Router.from_keys(net.config), biases_logits=True)
    for layer in net.layers():
        h = h + layer.norm("post_attention_norm", local_or_plain(layer, layer.norm("attn_norm", h)))
        h = (h + layer.norm("post_ffw_norm", feed_forward(layer, layer.norm("ffn_norm", h), router))).named("out")
    return net.logits(h)


TENSORS: Names = {
    **DECODER,
    "post_attn_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    "moe.router.expert_bias": "exp_probs_b.bias",
}


def keys(s: Settings) -> Keys:
    return {
        **decoder_keys(s),
        **window_keys(s),
        "feed_forward_length": s.count("moe_intermediate_size"),
        "expert_gating_func": 2,
        "expert_weights_norm": s.flag("norm_topk_prob"),
        "expert_shared_count": 1,
        "expert_shared_feed_forward_length": s.count("shared_expert_intermediate_size"),
    }


FAMILIES = [Family("kolibri1", kolibri, ("Kolibri1ForCausalLM",), keys, TENSORS)]
