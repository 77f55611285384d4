"""Step 3.5 and 3.7 Flash: gated attention, mostly sliding. Full layers have fewer heads and turn half of each."""

import numpy as np

from pymoe.checkpoints.names import (
    DECODER,
    Keys,
    Names,
    clamp_limits,
    decoder_keys,
    leading_dense_layers,
    sliding_layers,
    with_offset_norms,
)
from pymoe.checkpoints.settings import Settings
from pymoe.graph.attention import EVERYTHING
from pymoe.graph.functions import apply
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import merge, mix, normalized, project, sliding
from pymoe.models.blocks.decoder import stacked
from pymoe.models.blocks.drafts import DRAFT_HEAD
from pymoe.models.blocks.experts import Router, feed_forward
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.blocks.rotary import llama3_divisors, rotary
from pymoe.models.family import Family


def step(net: Network) -> Value:
    return stacked(_block, net)


def _block(layer: Layer, h: Value) -> Value:
    is_local, x = layer.is_local(), layer.norm("attn_norm", h)
    rope = rotary(layer, adjacent=False, local=is_local, divided=not is_local, halved=not is_local)
    q, k, v = project(layer, x)
    q, k = normalized(layer, q, k) if "attn_q_norm" in layer else (q, k)
    heads = mix(layer, rope(q), rope(k), v, sliding(layer) if is_local else EVERYTHING)
    if "attn_gate" in layer:
        heads = heads * apply("sigmoid", layer.linear("attn_gate", x, layer.heads)).heads(layer.heads)
    h = h + merge(layer, heads)
    return (h + feed_forward(layer, layer.norm("ffn_norm", h), Router.from_keys(layer.config))).named("out")


TENSORS: Names = {
    **with_offset_norms({**DECODER, **DRAFT_HEAD}),
    "self_attn.g_proj": "attn_gate",
    "moe.gate": "ffn_gate_inp",
    "moe.router_bias": "exp_probs_b.bias",
    **{f"moe.{matrix}_proj": f"ffn_{matrix}_exps" for matrix in ("gate", "up", "down")},
    **{f"share_expert.{matrix}_proj": f"ffn_{matrix}_shexp" for matrix in ("gate", "up", "down")},
}


def _as_published(s: Settings) -> Settings:
    """transformers saves a config in another form."""
    s.expect(query_pre_attn_scalar=s.head_size)
    full, local = (s.rope.section(f"{kind}_attention") for kind in ("full", "sliding"))
    local.expect(rope_type="default")
    rotated = [(local if slides else full).real("partial_rotary_factor", default=1) for slides in sliding_layers(s)]
    return s.but(
        moe_num_experts=s.experts,
        moe_top_k=s.count("num_experts_per_tok"),
        moe_layers_enum=str(leading_dense_layers(s)),
        num_attention_groups=s.count("num_key_value_heads"),
        attention_other_setting={"num_attention_heads": s.count("num_sliding_attention_heads", default=s.heads)},
        layer_types=s.entries("layer_types") + s.entries("mtp_layer_types", []),
        partial_rotary_factors=rotated,
        rope_parameters=full.but(partial_rotary_factor=None).values,
        local_rope_theta=local.real("rope_theta", default=None),
    )


def complete(s: Settings) -> Settings:
    """A list of bases has one for each layer: the first is a full one, and the second slides."""
    s = s if "moe_num_experts" in s else _as_published(s)
    bases = s.values.get("rope_theta")
    return s.but(
        **(dict(zip(("rope_theta", "local_rope_theta"), bases, strict=False)) if isinstance(bases, list) else {}),
        num_experts=s.count("moe_num_experts"),
        num_experts_per_tok=s.count("moe_top_k"),
        rms_norm_eps=s.real("rms_norm_eps", default=1e-5),
    )


def keys(s: Settings) -> Keys:
    slides = [kind == "sliding_attention" for kind in [*s.entries("layer_types"), *[""] * s.blocks][: s.blocks]]
    s.but(partial_rotary_factors=s.entries("partial_rotary_factors")[: s.layers]).expect(
        partial_rotary_factors=[1 if is_local else 0.5 for is_local in slides[: s.layers]]
    )
    kinds = [s.but(**s.section("attention_other_setting").values) if is_local else s for is_local in slides]
    routed = [int(word) for word in s.text("moe_layers_enum", default="").split(",") if word.strip().isdecimal()]
    return decoder_keys(s, ("llama3",)) | {
        "attention.head_count": [kind.heads for kind in kinds],
        "attention.head_count_kv": [kind.count("num_attention_groups") for kind in kinds],
        "attention.sliding_window": s.count("sliding_window"),
        "attention.sliding_window_pattern": slides,
        "rope.freq_base_swa": s.real("local_rope_theta", default=None),
        "expert_shared_feed_forward_length": s.count("share_expert_dim"),
        "expert_weights_scale": s.real("moe_router_scaling_factor", default=1),
        "expert_weights_norm": s.flag("norm_expert_weight", True),
        "leading_dense_block_count": min(routed, default=0),
        "moe_every_n_layers": s.count("moe_every_n_layer", default=1),
        "swiglu_clamp_exp": clamp_limits(s, "swiglu_limits"),
        "swiglu_clamp_shexp": clamp_limits(s, "swiglu_limits_shared"),
    }


def divisors(s: Settings) -> np.ndarray | None:
    """For the half that full layers turn, and padded to the whole."""
    half = llama3_divisors(s.but(head_dim=s.head_size // 2))
    return None if half is None else np.append(half, np.ones(s.head_size // 2 - len(half)))


FAMILIES = [
    Family(
        "step35",
        step,
        ("Step3p5ForCausalLM", "Step3p7ForConditionalGeneration"),
        keys,
        TENSORS,
        complete,
        lambda name, s: (
            "" if name.startswith("vit_") else name.replace(".transformer.", ".").replace("head.output", "head.head")
        ),
        lambda layer, h: layer.draft_norm(_block(layer, h)),
        drafts_before_norm=True,
        rope_divisors=divisors,
        splitting_rule="deepseek-v3",
    )
]
