"""Laguna: gated attention, in which sliding layers have more heads than full ones, and no YaRN."""

from pymoe.checkpoints.names import DECODER, Keys, Names, keys_by_layer_type
from pymoe.checkpoints.settings import Settings
from pymoe.graph.attention import EVERYTHING
from pymoe.graph.functions import apply
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import merge, mix, normalized, project, sliding
from pymoe.models.blocks.experts import Router, feed_forward
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.blocks.rotary import rotary
from pymoe.models.family import Family, Variant

PATTERN = "attention.sliding_window_pattern"


def laguna(net: Network) -> Value:
    h = net.embed()
    for layer in net.layers():
        h = h + _attention(layer, layer.norm("attn_norm", h))
        h = (h + feed_forward(layer, layer.norm("ffn_norm", h), Router.from_keys(net.config))).named("out")
    return net.logits(h)


def _attention(layer: Layer, x: Value) -> Value:
    """The gate is for each head or for each value."""
    period = layer.config.raw(PATTERN, 4)
    is_local = layer.index % max(period, 1) != 0 if isinstance(period, int) else layer.is_local()
    is_local = is_local and layer.config.integer("attention.sliding_window", 0) > 0
    rope = rotary(layer, adjacent=False, local=is_local, scaled=not is_local)
    q, k, v = project(layer, x)
    q, k = normalized(layer, q, k)
    heads = mix(layer, rope(q), rope(k), v, sliding(layer) if is_local else EVERYTHING)
    return merge(layer, heads * apply("softplus", layer.linear("attn_gate", x)).heads(layer.heads))


TENSORS: Names = {**DECODER, "self_attn.g_proj": "attn_gate", "mlp.experts.e_score_correction_bias": "exp_probs_b.bias"}


def keys(s: Settings) -> Keys:
    s.expect(moe_apply_router_weight_on_input=False, moe_router_logit_softcapping=0)
    slides = [kind == "sliding_attention" for kind in s.entries("layer_types", [])]
    return {
        **keys_by_layer_type(s),
        PATTERN: slides if any(slides) else None,
        "attention.head_count": s.counts("num_attention_heads_per_layer", [s.heads] * s.layers),
        "expert_shared_feed_forward_length": s.count("shared_expert_intermediate_size"),
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": s.real("moe_routed_scaling_factor", default=1),
        "leading_dense_block_count": s.entries("mlp_layer_types", ["dense"]).count("dense"),
    }


_MAGNITUDE = "rope.scaling.yarn_attn_factor"
OLLAMA = Variant(
    applies=lambda config, tensors: "blk.0.attn_g.weight" in tensors,
    tensors={"attn_g": "attn_gate"},
    keys={
        "rope.swa.dimension_count": "rope.dimension_count_swa",
        "rope.swa.freq_base": "rope.freq_base_swa",
        "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
        "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
        "rope.scaling.attn_factor": None,  # YaRN's usual magnitude, which elsewhere this key would multiply
    },
)
#: The publisher's 1.0 is a factor on YaRN's usual magnitude. Any other value is the magnitude itself.
UNIT_FACTOR = Variant(applies=lambda config, tensors: config.real(_MAGNITUDE, 0) == 1, keys={_MAGNITUDE: None})
FAMILIES = [
    Family(
        "laguna", laguna, ("LagunaForCausalLM",), keys, TENSORS, variants=(OLLAMA, UNIT_FACTOR), splitting_rule="laguna"
    )
]
