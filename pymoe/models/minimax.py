"""MiniMax-M2: OLMoE's norms over all heads, partial RoPE, and a sigmoid router."""

from functools import partial

from pymoe.checkpoints.names import DECODER, Keys, Names, decoder_keys
from pymoe.checkpoints.settings import Settings
from pymoe.models import llama
from pymoe.models.blocks.experts import Router
from pymoe.models.family import Family
from pymoe.models.olmoe import olmoe

TENSORS: Names = {
    **DECODER,
    **{name: target for name, target in llama.TENSORS.items() if name.startswith("block_sparse_moe")},
    "block_sparse_moe.e_score_correction_bias": "exp_probs_b.bias",
}


def keys(s: Settings) -> Keys:
    s.expect(scoring_func="sigmoid", qk_norm_type="per_layer")
    keys = decoder_keys(s) | {"expert_feed_forward_length": s.count("intermediate_size"), "expert_gating_func": 2}
    return keys | ({"rope.dimension_count": s.count("rotary_dim")} if "rotary_dim" in s else {})


FORWARD = partial(olmoe, router=Router("sigmoid"))
FAMILIES = [Family("minimax-m2", FORWARD, ("MiniMaxM2ForCausalLM",), keys, TENSORS, splitting_rule="minimax-m2")]
