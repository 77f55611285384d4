"""Granite 3 MoE: four constant factors, and experts whose gate and up rows share a tensor."""

from pymoe.convert.family import ADJACENT_ROTATION, DECODER, Family, Keys, Names, decoder_keys, first_half, second_half
from pymoe.convert.settings import Settings

TENSORS: Names = {
    **DECODER,
    **ADJACENT_ROTATION,
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.input_linear": {"ffn_gate_exps": first_half, "ffn_up_exps": second_half},
    "block_sparse_moe.output_linear": "ffn_down_exps",
    "shared_mlp.input_linear": {"ffn_gate_shexp": first_half, "ffn_up_shexp": second_half},
    "shared_mlp.output_linear": "ffn_down_shexp",
}


def keys(s: Settings) -> Keys:
    return decoder_keys(s) | {
        "embedding_scale": s.real("embedding_multiplier", default=1),
        "residual_scale": s.real("residual_multiplier", default=1),
        "attention.scale": s.real("attention_multiplier", default=1),
        "logit_scale": s.real("logits_scaling", default=1),
        "expert_shared_feed_forward_length": s.count("shared_intermediate_size", default=None),
    }


FAMILIES = [Family("granitemoe", ("GraniteMoeForCausalLM", "GraniteMoeSharedForCausalLM"), keys, TENSORS)]
