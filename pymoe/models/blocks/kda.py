"""Kimi delta attention: a delta net with a decay for each key value, and a convolution for each projection."""

from pymoe.checkpoints.names import Names
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import Weight
from pymoe.graph.functions import apply
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import projections
from pymoe.models.blocks.network import Layer
from pymoe.models.blocks.recurrent import convolved, delta_rule


def convolved_heads(layer: Layer, x: Value) -> tuple[Value, Value, Value]:
    """Queries, keys and values, each through a convolution of its own."""
    size = layer.heads * layer.config.integer("kda.head_dim", least=1)
    projected = zip("qkv", projections(layer, x, size, size, size), strict=True)
    q, k, v = (convolved(layer, f"ssm_conv1d_{name}", part).heads(layer.heads) for name, part in projected)
    return q, k, v


def low_rank_delta_net(layer: Layer, x: Value) -> Value:
    """The heads' outputs, before `attn_output`. The decay and the output gate each come through two matrices."""
    q, k, v = convolved_heads(layer, x)
    heads, size = layer.heads, v.size
    rate, gate = (layer.linear(f"ssm_{name}_b", layer.linear(f"ssm_{name}_a", x), size) for name in "fg")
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


def respelled(s: Settings) -> Settings:
    """transformers saves some settings under other names than the published checkpoints have."""
    return s.but(**{usual: s.values[other] for other, usual in _SPELLINGS.items() if other in s})
