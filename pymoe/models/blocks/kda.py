"""Kimi delta attention: a delta net with a decay for each key value, and a convolution for each projection."""

from pymoe.checkpoints.names import Keys, Names
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import Weight
from pymoe.graph.functions import apply
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import projections
from pymoe.models.blocks.latent import latent_keys
from pymoe.models.blocks.network import Layer
from pymoe.models.blocks.recurrent import convolved, delta_rule


def convolved_heads(layer: Layer, x: Value) -> tuple[Value, Value, Value]:
    """Queries, keys and values, each through a convolution of its own."""
    size = layer.heads * layer.config.integer("kda.head_dim", least=1)
    projected = zip("qkv", projections(layer, x, size, size, size), strict=True)
    q, k, v = (convolved(layer, f"ssm_conv1d_{name}", part).heads(layer.heads) for name, part in projected)
    return q, k, v


def low_rank_delta_net(layer: Layer, x: Value) -> Value:
    """The heads' outputs, before `attn_output`. The decay comes through two matrices, as may the output gate."""
    q, k, v = convolved_heads(layer, x)
    heads, size = layer.heads, v.size

    def low_rank(name: str) -> Value:
        return layer.linear(f"{name}_b", layer.linear(f"{name}_a", x), size)

    rate, gate = low_rank("ssm_f"), layer.linear("ssm_g", x, size) if "ssm_g" in layer else low_rank("ssm_g")
    rate, speed = (rate + layer.vector("ssm_dt.bias", size)).heads(heads), layer.vector("ssm_a", heads)[:, None]
    bound = layer.config.real("kda.gate_lower_bound", 0)
    decay = apply("exp", apply("sigmoid", rate * -speed) * bound if bound else apply("softplus", rate) * speed)
    y = delta_rule(q, k, v, decay, apply("sigmoid", layer.linear("ssm_beta", x, heads)))
    return layer.norm("ssm_norm", y) * apply("sigmoid", gate)


def _taps(weight: Weight, _: Settings) -> Weight:
    return weight.computed(lambda values: values.reshape(1, len(values), 1, -1))


#: All but `A_log`, which each family's files store in another form.
KDA: Names = {
    **{f"self_attn.{part}_conv1d": {f"ssm_conv1d_{part}": _taps} for part in "qkv"},
    **{f"self_attn.{name}_{half}_proj": f"ssm_{name}_{half}" for name in "fg" for half in "ab"},
    "self_attn.b_proj": "ssm_beta",
    "self_attn.dt_bias": "ssm_dt.bias",
    "self_attn.o_norm": "ssm_norm",
}
_SPELLINGS = {
    "model_max_length": "max_position_embeddings",
    "linear_head_dim": "head_dim",
    "moe_renormalize": "norm_topk_prob",
    "num_expert_group": "n_group",
    "num_experts_per_token": "num_experts_per_tok",
}
_LINEAR_SPELLINGS = {
    "linear_head_dim": "head_dim",
    "linear_num_heads": "num_heads",
    "linear_conv_kernel_dim": "short_conv_kernel_size",
    "linear_lower_bound": "gate_lower_bound",
}


def respelled(s: Settings) -> Settings:
    """transformers saves some settings under other names than the published checkpoints have."""
    s = s.but(**{usual: s.values[other] for other, usual in _SPELLINGS.items() if other in s})
    if "linear_attn_config" in s or "linear_num_heads" not in s:
        return s
    attending = [number for number, kind in enumerate(s.entries("layer_types"), 1) if kind != "linear_attention"]
    linear = {usual: s.values.get(other) for other, usual in _LINEAR_SPELLINGS.items()}
    return s.but(linear_attn_config=linear | {"full_attn_layers": attending, "safe_gate": "linear_lower_bound" in s})


def hybrid_latent_keys(s: Settings) -> Keys:
    """The keys of a decoder in which latent attention without RoPE takes the place of a delta net every few layers."""
    s.expect(moe_router_activation_func="sigmoid", mla_use_nope=True)
    linear = s.section("linear_attn_config")
    linear.expect(num_heads=s.heads)
    return latent_keys(s) | {
        "attention.head_count_kv": [int(layer + 1 in linear.counts("full_attn_layers")) for layer in range(s.layers)],
        "ssm.conv_kernel": linear.count("short_conv_kernel_size"),
        "kda.head_dim": linear.count("head_dim"),
        "kda.gate_lower_bound": linear.real("gate_lower_bound", default=None),
    }
