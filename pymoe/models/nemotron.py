"""Nemotron-H with experts, Puzzle included: each layer is one mixer, Mamba-2, attention or experts."""

import re

from pymoe.checkpoints.names import Keys, Names, adjacent_pairs, decoder_keys, router_keys
from pymoe.checkpoints.settings import Settings
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import attention
from pymoe.models.blocks.drafts import DRAFT_HEAD
from pymoe.models.blocks.experts import Router, dense, routed, shared
from pymoe.models.blocks.network import Layer, Network
from pymoe.models.blocks.recurrent import ATTENTION_KINDS, MAMBA_KINDS, MAMBA_MIXER, mamba
from pymoe.models.family import Family, Variant


def nemotron(net: Network) -> Value:
    h = net.embed()
    for layer in net.layers():
        x = layer.norm("attn_norm", h)
        if layer.integer("feed_forward_length"):
            y = _mixture(layer, x) if "ffn_gate_inp" in layer else dense(layer, x, "squared_relu")
        else:
            y = attention(layer, x, rope=None) if layer.integer("attention.head_count_kv") else mamba(layer, x)
        h = (h + y).named("out")
    return net.logits(h)


def _draft_block(layer: Layer, h: Value) -> Value:
    h = h + attention(layer, layer.norm("attn_norm", h), rope=None)
    h = h + _mixture(layer, layer.norm("post_attention_norm", h))
    name = "nextn.shared_head_norm"
    return layer.layer_norm(name, h) if name in layer else layer.network.layer_norm("output_norm", h)


def _mixture(layer: Layer, x: Value) -> Value:
    """The routed experts may work in a narrower space than the router and the shared expert."""
    width = layer.config.integer("moe_latent_size", 0) or None
    is_latent = width or "ffn_latent_down" in layer
    inner = layer.linear("ffn_latent_down", x, width) if is_latent else x
    y = routed(layer, inner, Router.from_keys(layer.config), "squared_relu", router_input=x)
    return (layer.linear("ffn_latent_up", y, x.size) if is_latent else y) + shared(layer, x, "squared_relu")


TENSORS: Names = {
    **DRAFT_HEAD,
    "final_layernorm": "nextn.shared_head_norm",
    "second_norm": "post_attention_norm",
    "embeddings": "token_embd",
    "norm_f": "output_norm",
    "lm_head": "output",
    "norm": "attn_norm",
    # Nothing rotates, so the order of these rows has no effect; it is that of published files.
    "mixer.q_proj": {"attn_q": adjacent_pairs},
    "mixer.k_proj": {"attn_k": adjacent_pairs},
    "mixer.v_proj": "attn_v",
    "mixer.o_proj": "attn_output",
    **{f"mixer.{name}": rule for name, rule in MAMBA_MIXER.items()},
    "mixer.gate": "ffn_gate_inp",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
    "mixer.experts.*.up_proj": "ffn_up_exps",
    "mixer.experts.*.down_proj": "ffn_down_exps",
    "mixer.experts.up_proj": "ffn_up_exps.weight",
    "mixer.experts.down_proj": "ffn_down_exps.weight",
    "mixer.shared_experts.up_proj": "ffn_up_shexp",
    "mixer.shared_experts.down_proj": "ffn_down_shexp",
}
MAMBA, ATTENTION, MOE = ("M", *MAMBA_KINDS), ("*", *ATTENTION_KINDS), ("E", "moe")


def complete(s: Settings) -> Settings:
    kinds = s.entries("layers_block_type", None) or list(s.text("hybrid_override_pattern"))
    return s.but(layers_block_type=kinds, num_hidden_layers=len(kinds))


def keys(s: Settings) -> Keys:
    s.expect(mlp_hidden_act="relu2", mamba_hidden_act="silu")
    kinds = s.per_layer("layers_block_type", *MAMBA, *ATTENTION, *MOE)
    drafts = s.blocks - s.layers
    blocks = Settings({f"block {index}": own for index, own in enumerate(s.entries("block_configs", []))}, s.path)

    def in_moe_layers(name: str) -> list[int]:
        return [
            s.but(**blocks.section(f"block {index}").values).count(name) if kind in MOE else 0
            for index, kind in enumerate(kinds)
        ]

    counts, widths = in_moe_layers("num_experts_per_tok"), in_moe_layers("moe_intermediate_size")
    attending = [kind in ATTENTION for kind in kinds] + [True] * drafts
    return {
        **decoder_keys(s.but(num_experts_per_tok=max(counts), moe_intermediate_size=max(widths))),
        **router_keys(s),
        **({"expert_used_count": counts, "expert_feed_forward_length": widths} if blocks.values else {}),
        # These two arrays are all that tells the kinds of layer apart.
        "feed_forward_length": widths + [max(widths)] * drafts,
        "attention.head_count_kv": [s.count("num_key_value_heads") * attends for attends in attending],
        "attention.layer_norm_epsilon": s.real("layer_norm_epsilon"),
        "rope.scaling.finetuned": False,
        "ssm.conv_kernel": s.count("conv_kernel"),
        "ssm.state_size": s.count("ssm_state_size"),
        "ssm.group_count": s.count("n_groups"),
        "ssm.time_step_rank": s.count("mamba_num_heads"),
        "ssm.inner_size": s.count("mamba_num_heads") * s.count("mamba_head_dim"),
        "expert_shared_feed_forward_length": s.count("moe_shared_expert_intermediate_size"),
        "moe_latent_size": s.count("moe_latent_size", default=None),
    }


def fold_draft(name: str, s: Settings) -> str:
    """The head's attention layer and its layer of experts become one block. Puzzle's head is of another kind."""
    if not name.startswith("mtp."):
        return name
    name = name.replace("mtp.layers.1.norm.", "mtp.layers.1.second_norm.")
    return "" if "block_configs" in s else re.sub(r"^mtp\.layers\.[01]\.", f"layers.{s.layers}.", name)


CLASSES = ("NemotronHForCausalLM", "NemotronHPuzzleForCausalLM")
OLLAMA = (
    Variant(tensors={"ffn_latent_in": "ffn_latent_down", "ffn_latent_out": "ffn_latent_up"}),
    Variant("nemotron_h_omni"),
)
FAMILIES = [
    Family(
        "nemotron_h_moe",
        nemotron,
        CLASSES,
        keys,
        TENSORS,
        complete,
        fold_draft,
        _draft_block,
        variants=OLLAMA,
        splitting_rule="pixtral",
    )
]
