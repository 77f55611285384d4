"""Granite 4.0-H: Granite's factors and experts, with Mamba-2 in place of most attention."""

from pymoe.checkpoints.names import Keys, Names
from pymoe.checkpoints.settings import Settings
from pymoe.models import granite, nemotron
from pymoe.models.family import Family

TENSORS: Names = {
    **granite.TENSORS,
    **{
        f"mamba.{name}": nemotron.TENSORS[f"mixer.{name}"]
        for name in ("in_proj", "out_proj", "conv1d", "dt_bias", "A_log", "D", "norm")
    },
}


def keys(s: Settings) -> Keys:
    s.expect(mamba_n_groups=1)
    s.count("num_local_experts", least=1)  # the dense models have other tensor names
    kinds = s.per_layer("layer_types", *nemotron.MAMBA, *nemotron.ATTENTION)
    return granite.keys(s) | {
        "attention.head_count_kv": [s.count("num_key_value_heads") * (kind in nemotron.ATTENTION) for kind in kinds],
        "rope.scaling.finetuned": s.text("position_embedding_type", default="nope") == "rope",
        "ssm.conv_kernel": s.count("mamba_d_conv"),
        "ssm.state_size": s.count("mamba_d_state"),
        "ssm.group_count": 1,
        "ssm.time_step_rank": s.count("mamba_n_heads"),
        "ssm.inner_size": s.count("mamba_expand") * s.count("hidden_size"),
    }


def complete(s: Settings) -> Settings:
    return s.but(n_groups=1)


FAMILIES = [Family("granitehybrid", granite.granite, ("GraniteMoeHybridForCausalLM",), keys, TENSORS, complete)]
