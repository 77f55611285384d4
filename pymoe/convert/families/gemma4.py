"""Gemma 4, with experts or with per-layer embeddings. Its sliding and full layers differ in heads and rotation."""

import numpy as np

from pymoe.convert.family import DECODER, SANDWICH_NORMS, Family, Keys, Names, decoder_keys, sliding_layers
from pymoe.convert.settings import Settings

TENSORS: Names = {
    **DECODER,
    **SANDWICH_NORMS,
    "layer_scalar": "layer_output_scale.weight",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
# Dividing a frequency by this stops its pair.
_STILL = 1e30


def full_layer(s: Settings) -> Settings:
    """The settings as full-attention layers see them. Newer configs list these layer by layer."""
    heads = s.count("num_global_key_value_heads", default=0) if s.flag("attention_k_eq_v", False) else 0
    full = s.but(
        head_dim=s.count("global_head_dim", default=s.head_size if "per_layer_config" in s else 512),
        num_key_value_heads=heads or s.count("num_key_value_heads"),
    )
    listed = s.section("per_layer_config")
    full_layers = [layer for layer, slides in enumerate(sliding_layers(s)) if not slides]
    own = (listed.section(name) for name in listed.values if name.isdecimal() and int(name) in full_layers)
    return full.but(**next((layer.values for layer in own), {}))


def keys(s: Settings) -> Keys:
    s.expect(hidden_activation="gelu_pytorch_tanh", use_bidirectional_attention="vision")
    s.rope.section("sliding_attention").expect(rope_type="default")
    s.rope.section("full_attention").expect(rope_type=("default", "proportional"), factor=1)
    sliding, full = sliding_layers(s), full_layer(s)
    sharing = s.count("num_kv_shared_layers", default=0, most=s.layers)
    width = s.count("intermediate_size")
    widths = [width] * (s.layers - sharing) + [width * (1 + s.flag("use_double_wide_mlp", False))] * sharing
    heads = [(s if slides else full).count("num_key_value_heads") for slides in sliding]
    return decoder_keys(full) | {
        "feed_forward_length": widths if len(set(widths)) > 1 else widths[0],
        "attention.head_count_kv": heads if len(set(heads)) > 1 else heads[0],
        "attention.key_length_swa": s.head_size,
        "attention.value_length_swa": s.head_size,
        "attention.sliding_window": s.count("sliding_window"),
        "attention.sliding_window_pattern": sliding,
        "attention.shared_kv_layers": sharing,
        "rope.dimension_count_swa": s.head_size,
        "rope.freq_base": s.rope.section("full_attention").real("rope_theta"),
        "rope.freq_base_swa": s.rope.section("sliding_attention").real("rope_theta"),
        "embedding_length_per_layer_input": s.count("hidden_size_per_layer_input", default=0),
        "final_logit_softcapping": s.real("final_logit_softcapping", default=None),
    }


def proportional_divisors(s: Settings) -> np.ndarray:
    pairs = full_layer(s).head_size // 2
    turning = int(pairs * s.rope.section("full_attention").real("partial_rotary_factor", default=1))
    return np.where(np.arange(pairs) < turning, 1, _STILL)


CLASSES = ("Gemma4ForConditionalGeneration", "Gemma4ForCausalLM")
FAMILIES = [Family("gemma4", CLASSES, keys, TENSORS, rope_divisors=proportional_divisors)]
