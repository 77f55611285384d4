"""Bailing MoE 2 (Ling 2.0): the standard decoder with fused projections and a grouped router."""

from pymoe.checkpoints.names import DECODER, Keys, Names, decoder_keys, router_keys
from pymoe.checkpoints.settings import Settings
from pymoe.models.blocks.decoder import decoder, standard_block
from pymoe.models.blocks.drafts import DRAFT_HEAD
from pymoe.models.family import Family

TENSORS: Names = {
    **DECODER,
    **DRAFT_HEAD,
    "final_layernorm": "layer_output_norm",
    "word_embeddings": "token_embd",
    "attention.query_key_value": "attn_qkv",
    "attention.query_layernorm": "attn_q_norm",
    "attention.key_layernorm": "attn_k_norm",
    "attention.dense": "attn_output",
    "mlp.gate.expert_bias": "exp_probs_b.bias",
}


def keys(s: Settings) -> Keys:
    s.expect(score_function=("sigmoid", "softmax"))
    width = s.count("moe_shared_expert_intermediate_size", "moe_intermediate_size")
    return (
        decoder_keys(s)
        | router_keys(s, s.text("score_function", default="sigmoid"))
        | {"expert_shared_feed_forward_length": width}
    )


FAMILIES = [
    Family(
        "bailingmoe2",
        decoder,
        ("BailingMoeV2ForCausalLM",),
        keys,
        TENSORS,
        draft_block=lambda layer, h: layer.draft_norm(standard_block(layer, h), "layer_output_norm"),
        splitting_rule="bailingmoe2",
    )
]
