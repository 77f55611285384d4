"""Granite 3 MoE: the standard decoder with four constant factors. Granite 4.0-H has Mamba-2 in most layers."""

from pymoe.checkpoints.names import ADJACENT_ROTATION, DECODER, Keys, Names, decoder_keys, first_half, second_half
from pymoe.checkpoints.settings import Settings
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import attention
from pymoe.models.blocks.experts import feed_forward
from pymoe.models.blocks.network import Network
from pymoe.models.blocks.recurrent import ATTENTION_KINDS, MAMBA_KINDS, MAMBA_MIXER, mamba
from pymoe.models.blocks.rotary import rotary
from pymoe.models.family import Family


def granite(net: Network) -> Value:
    config = net.config
    residual, scale = config.real("residual_scale", 0) or 1, config.real("attention.scale", 0)
    h = net.embed() * (config.real("embedding_scale", 0) or 1)
    for layer in net.layers():
        x = layer.norm("attn_norm", h)
        rope = rotary(layer, adjacent=True) if config.flag("rope.scaling.finetuned", True) else None
        is_mamba = "ssm.state_size" in config and not layer.kv_heads
        h = h + (mamba(layer, x) if is_mamba else attention(layer, x, rope, scale=scale)) * residual
        h = (h + feed_forward(layer, layer.norm("ffn_norm", h)) * residual).named("out")
    return net.logits(h, scale=1 / (config.real("logit_scale", 1) or 1))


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


def hybrid_keys(s: Settings) -> Keys:
    s.expect(mamba_n_groups=1)
    s.count("num_local_experts", least=1)  # the dense models have other tensor names
    kinds = s.per_layer("layer_types", *MAMBA_KINDS, *ATTENTION_KINDS)
    return keys(s) | {
        "attention.head_count_kv": [s.count("num_key_value_heads") * (kind in ATTENTION_KINDS) for kind in kinds],
        "rope.scaling.finetuned": s.text("position_embedding_type", default="nope") == "rope",
        "ssm.conv_kernel": s.count("mamba_d_conv"),
        "ssm.state_size": s.count("mamba_d_state"),
        "ssm.group_count": 1,
        "ssm.time_step_rank": s.count("mamba_n_heads"),
        "ssm.inner_size": s.count("mamba_expand") * s.count("hidden_size"),
    }


FAMILIES = [
    Family("granitemoe", granite, ("GraniteMoeForCausalLM", "GraniteMoeSharedForCausalLM"), keys, TENSORS),
    Family(
        "granitehybrid",
        granite,
        ("GraniteMoeHybridForCausalLM",),
        hybrid_keys,
        {**TENSORS, **{f"mamba.{name}": rule for name, rule in MAMBA_MIXER.items()}},
        lambda s: s.but(n_groups=1),
    ),
]
