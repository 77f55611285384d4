"""Hunyuan 3: the standard decoder, with a sigmoid router and a shared expert."""

from pymoe.checkpoints.names import DECODER, Keys, Names, decoder_keys, with_defaults
from pymoe.checkpoints.settings import Settings
from pymoe.models.blocks.decoder import decoder, standard_block
from pymoe.models.blocks.drafts import DRAFT_HEAD, own_embedding
from pymoe.models.family import Family, Variant

TENSORS: Names = {
    **DECODER,
    **DRAFT_HEAD,
    "final_layernorm": "nextn.shared_head_norm",
    "mlp.router.gate": "ffn_gate_inp",
    "mlp.expert_bias": "exp_probs_b",
    **{f"mlp.shared_mlp.{matrix}_proj": f"ffn_{matrix}_shexp" for matrix in ("gate", "up", "down")},
}


def keys(s: Settings) -> Keys:
    s.expect(moe_router_use_sigmoid=True)
    return decoder_keys(s) | {
        "expert_shared_feed_forward_length": s.count("moe_intermediate_size")
        * s.count("num_shared_experts", default=1),
        "expert_gating_func": 2,
        "expert_weights_norm": s.flag("route_norm", True),
        "expert_weights_scale": s.real("router_scaling_factor"),
    }


#: In this architecture alone, the selection bias has no suffix.
BARE_BIAS = Variant(tensors={"exp_probs_b": "exp_probs_b.bias"})
FAMILIES = [
    Family(
        "hy_v3",
        decoder,
        ("HYV3ForCausalLM",),
        keys,
        TENSORS,
        with_defaults(rope_theta=11158840.0),
        own_embedding,
        lambda layer, h: layer.draft_norm(standard_block(layer, h)),
        variants=(BARE_BIAS,),
        splitting_rule="hunyuan-dense",
    )
]
