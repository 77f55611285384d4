"""Qwen2-MoE, and Qwen3 with experts or without: the standard decoder with split RoPE."""

from functools import partial

from pymoe.checkpoints.names import DECODER, Keys, Names, first_half, second_half, softmax_keys
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import Weight
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import attention, merge, mix, normalized, project
from pymoe.models.blocks.experts import Router, feed_forward, routed, shared
from pymoe.models.blocks.network import Network
from pymoe.models.blocks.rotary import rotary
from pymoe.models.family import Family


def qwen2(net: Network) -> Value:
    h = net.embed()
    for layer in net.layers():
        h = h + attention(layer, layer.norm("attn_norm", h), rotary(layer, adjacent=False))
        x = layer.norm("ffn_norm", h)
        h = (h + routed(layer, x, Router(renormalize=False)) + shared(layer, x)).named("out")
    return net.logits(h)


def qwen3(net: Network) -> Value:
    h = net.embed()
    for layer in net.layers():
        rope = rotary(layer, adjacent=False)
        q, k, v = project(layer, layer.norm("attn_norm", h))
        q, k = normalized(layer, q, k)
        h = h + merge(layer, mix(layer, rope(q), rope(k), v))
        h = (h + feed_forward(layer, layer.norm("ffn_norm", h))).named("out")
    return net.logits(h)


def vision_keys(s: Settings) -> Keys:
    """The sections say how RoPE turns within an image."""
    sections = [*s.rope.counts("mrope_section", [24, 20, 20]), 0, 0, 0, 0][:4]
    return softmax_keys(s) | {"rope.dimension_sections": sections, "n_deepstack_layers": 0}


def by_output(weight: Weight, s: Settings, inputs: str) -> Weight:
    """Published experts lie the other way round from those that transformers saves."""
    return weight.transposed() if weight.height == s.count(inputs) else weight


VISION_TENSORS: Names = {
    **DECODER,
    "mlp.experts.gate_up_proj": {
        "ffn_gate_exps.weight": lambda weight, s: first_half(by_output(weight, s, "hidden_size"), s),
        "ffn_up_exps.weight": lambda weight, s: second_half(by_output(weight, s, "hidden_size"), s),
    },
    "mlp.experts.down_proj": {"ffn_down_exps.weight": partial(by_output, inputs="moe_intermediate_size")},
}
DENSE_CLASSES = "Qwen3ForCausalLM", "Qwen3Model", "Qwen3ForSequenceClassification"
FAMILIES = [
    Family("qwen3", qwen3, DENSE_CLASSES, softmax_keys, {**DECODER, "score": "cls.output"}),
    Family("qwen3vl", qwen3, ("Qwen3VLForConditionalGeneration",), vision_keys, DECODER),
    Family("qwen3vlmoe", qwen3, ("Qwen3VLMoeForConditionalGeneration",), vision_keys, VISION_TENSORS),
    Family("qwen2moe", qwen2, ("Qwen2MoeForCausalLM",), partial(softmax_keys, renormalises=False), DECODER),
    Family("qwen3moe", qwen3, ("Qwen3MoeForCausalLM",), softmax_keys, DECODER),
]
