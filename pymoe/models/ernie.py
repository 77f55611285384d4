"""ERNIE 4.5: the standard decoder with adjacent RoPE, and a softmax router that ranks with a bias."""

from functools import partial

from pymoe.checkpoints.names import DECODER, Keys, Names, decoder_keys
from pymoe.checkpoints.settings import Settings
from pymoe.models.blocks.decoder import decoder
from pymoe.models.blocks.experts import SOFTMAX
from pymoe.models.family import Family

TENSORS: Names = {
    **DECODER,
    "mlp.moe_statics.e_score_correction_bias": "exp_probs_b.bias",
}


def complete(s: Settings) -> Settings:
    return s.but(num_experts=s.count("moe_num_experts"), num_experts_per_tok=s.count("moe_k"))


def keys(s: Settings) -> Keys:
    shared = s.count("moe_num_shared_experts", default=0)
    return decoder_keys(s) | {
        "interleave_moe_layer_step": s.count("moe_layer_interval", default=1),
        "leading_dense_block_count": s.count("moe_layer_start_index", default=1),
        "expert_shared_count": shared,
        "expert_shared_feed_forward_length": shared * s.count("moe_intermediate_size") or None,
    }


def without_draft(name: str, _: Settings) -> str:
    return "" if name.startswith("mtp_") else name


FORWARD = partial(decoder, adjacent=True, router=SOFTMAX)
FAMILIES = [Family("ernie4_5-moe", FORWARD, ("Ernie4_5_MoeForCausalLM",), keys, TENSORS, complete, without_draft)]
