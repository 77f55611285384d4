"""The tensor names and metadata keys that most families' checkpoints share."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import Weight

Keys = dict[str, Any]
Transform = Callable[[Weight, Settings], Weight]
#: From a checkpoint's name to GGUF's, or to the tensors that are made of it. A layer's names omit the layer. A
#: suffix `.weight` or `.bias` is left out, and carried over. `*` is an expert's number; those tensors are stacked.
Names = Mapping[str, str | Mapping[str, Transform]]


def first_half(weight: Weight, _: Settings) -> Weight:
    return weight.rows(slice(weight.height // 2))


def second_half(weight: Weight, _: Settings) -> Weight:
    return weight.rows(slice(weight.height // 2, None))


def adjacent_pairs(weight: Weight, settings: Settings) -> Weight:
    """Within each head, move the rows that rotate together from half a head apart to side by side."""
    return weight.rows(np.arange(weight.height).reshape(-1, 2, settings.head_size // 2).swapaxes(1, 2).ravel())


def plus_one(weight: Weight, _: Settings) -> Weight:
    """For checkpoints that store norms as offsets from 1."""
    return weight.computed(lambda offsets: offsets + 1)


def with_offset_norms(names: Names) -> Names:
    """The same names, for a checkpoint that stores all its norms as offsets from 1."""
    return {
        name: {rule: plus_one} if isinstance(rule, str) and rule.endswith("norm") else rule
        for name, rule in names.items()
    }


def numbered(owner: str, suffix: str = "") -> Names:
    """A feed-forward network whose matrices are called w1, w2 and w3."""
    return {f"{owner}.w{number}": f"ffn_{part}{suffix}" for number, part in enumerate(("gate", "down", "up"), 1)}


DECODER: Names = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.experts.gate_up_proj": {"ffn_gate_exps.weight": first_half, "ffn_up_exps.weight": second_half},
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{
        f"mlp.{owner}{matrix}_proj": f"ffn_{matrix}{suffix}"
        for owner, suffix in {
            "": "",
            "experts.*.": "_exps",
            "shared_expert.": "_shexp",
            "shared_experts.": "_shexp",
        }.items()
        for matrix in ("gate", "up", "down")
    },
}
MIXTRAL_EXPERTS: Names = {"block_sparse_moe.gate": "ffn_gate_inp", **numbered("block_sparse_moe.experts.*", "_exps")}
ADJACENT_ROTATION: Names = {
    "self_attn.q_proj": {"attn_q": adjacent_pairs},
    "self_attn.k_proj": {"attn_k": adjacent_pairs},
}
SANDWICH_NORMS: Names = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
#: The tokens by role that GLM's tokenizer files, of every generation, do not name.
GLM_TOKENS = {"bos": "[gMASK]", "eot": "<|user|>", "eom": "<|observation|>", "unk": "<|endoftext|>"}


def decoder_keys(s: Settings, scalings: tuple[str, ...] = ("linear", "yarn")) -> Keys:
    """The keys of a standard decoder. `scalings` are the kinds of rotation, besides the plain, that the family has."""
    s.expect(hidden_act=("silu", "swish"))
    s.rope.expect(rope_type=("default", *scalings))
    return {
        "block_count": s.blocks,
        "nextn_predict_layers": s.blocks - s.layers or None,
        "context_length": s.count("max_position_embeddings"),
        "vocab_size": s.count("vocab_size"),
        "embedding_length": s.count("hidden_size"),
        "feed_forward_length": s.count("intermediate_size", default=None),
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.count("num_key_value_heads", default=s.heads),
        "attention.key_length": s.head_size,
        "attention.value_length": s.head_size,
        "attention.layer_norm_rms_epsilon": s.real("rms_norm_eps", "layer_norm_epsilon"),
        "rope.dimension_count": int(s.head_size * s.rope.real("partial_rotary_factor", default=1)),
        "rope.freq_base": s.rope.real("rope_theta", default=10000),
        **_scaling_keys(s.rope),
        "expert_count": s.experts or None,
        "expert_used_count": s.count("num_experts_per_tok", "top_k_experts") if s.experts else None,
        "expert_feed_forward_length": s.count("moe_intermediate_size", default=None),
    }


def router_keys(s: Settings, scoring: str = "sigmoid") -> Keys:
    """The keys of routers that may use groups, renormalise and scale. `scoring` is the family's usual function."""
    s.expect(scoring_func=("softmax", "sigmoid"))
    return {
        "expert_gating_func": {"softmax": 1, "sigmoid": 2}[s.text("scoring_func", default=scoring)],
        "expert_group_count": s.count("n_group", default=None),
        "expert_group_used_count": s.count("topk_group", default=None),
        "expert_weights_norm": s.flag("norm_topk_prob", scoring == "sigmoid"),
        "expert_weights_scale": s.real("routed_scaling_factor", default=1),
        "expert_shared_count": s.count("n_shared_experts", "num_shared_experts", default=None),
        "leading_dense_block_count": leading_dense_layers(s, None),
    }


def softmax_keys(s: Settings, renormalises: bool = True) -> Keys:
    """The keys of a decoder with a softmax router, of which only the architecture says whether it renormalises."""
    s.expect(norm_topk_prob=renormalises, clip_qkv=None, use_sliding_window=False)
    s.expect(mlp_only_layers=[], decoder_sparse_step=1)
    return decoder_keys(s) | {
        "expert_shared_feed_forward_length": s.count("shared_expert_intermediate_size", default=None)
    }


def clamp_limits(s: Settings, name: str) -> list[float] | None:
    """A limit for each block's activation, from a list that may be short or hold nulls. 0 is no limit."""
    listed = Settings({f"{name}[{layer}]": limit for layer, limit in enumerate(s.entries(name, []))}, s.path)
    return [listed.real(f"{name}[{layer}]", default=0) for layer in range(s.blocks)] if name in s else None


def leading_dense_layers(s: Settings, default: int | None = 0) -> int:
    """How many layers come before the first with experts."""
    if "mlp_layer_types" not in s:
        return s.count("first_k_dense_replace", default=default)
    return [*s.entries("mlp_layer_types"), "sparse"].index("sparse")


def keys_by_layer_type(s: Settings) -> Keys:
    """A decoder's keys, where full and sliding layers each have a RoPE of their own, and only the first a scaling."""
    full, local = (s.rope.section(f"{kind}_attention") for kind in ("full", "sliding"))
    local.expect(rope_type="default")
    keys = decoder_keys(s.but(rope_parameters=full.values) if full.values else s)
    if "sliding_attention" not in s.entries("layer_types", []) + s.entries("mtp_layer_types", []):
        return keys
    return keys | {
        "attention.sliding_window": s.count("sliding_window", default=0),
        "rope.freq_base_swa": local.real("rope_theta", default=None),
        "rope.dimension_count_swa": int(s.head_size * local.real("partial_rotary_factor", default=1)),
    }


def window_keys(s: Settings) -> Keys:
    return {
        "attention.sliding_window": s.count("sliding_window", least=1),
        "attention.sliding_window_pattern": sliding_layers(s),
    }


def sliding_layers(s: Settings) -> list[bool]:
    return [kind == "sliding_attention" for kind in s.per_layer("layer_types", "sliding_attention", "full_attention")]


def with_defaults(**defaults: Any) -> Callable[[Settings], Settings]:
    return lambda settings: Settings(defaults | settings.values, settings.path)


def _scaling_keys(rope: Settings) -> Keys:
    kind = rope.text("rope_type")
    if kind not in ("linear", "yarn"):
        return {}
    return {
        "rope.scaling.type": kind,
        "rope.scaling.factor": rope.real("factor"),
        "rope.scaling.original_context_length": rope.count("original_max_position_embeddings", default=None),
        "rope.scaling.yarn_beta_fast": rope.real("beta_fast", default=None),
        "rope.scaling.yarn_beta_slow": rope.real("beta_slow", default=None),
        "rope.scaling.yarn_ext_factor": rope.real("extrapolation_factor", default=None),
        "rope.scaling.yarn_truncate": rope.flag("truncate", None),
        "rope.scaling.yarn_attn_factor": rope.real("attention_factor", default=None),
    }
