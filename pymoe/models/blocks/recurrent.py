"""Recurrent mixers: Mamba-2, and the convolution and the delta rule that the others are made of."""

import numpy as np

from pymoe.checkpoints.names import Names
from pymoe.graph.functions import apply, convolve, scan, unit_length
from pymoe.graph.values import Value
from pymoe.models.blocks.network import Layer


def convolved(layer: Layer, name: str, x: Value) -> Value:
    taps = layer.config.integer("ssm.conv_kernel", least=1, most=1024)
    kernel = layer.vector(name, x.size * taps).reshape(x.size, taps)
    return convolve(x, kernel, layer.optional(f"{name}.bias", x.size)).named(name)


def delta_rule(q: Value, k: Value, v: Value, decay: Value, strength: Value, in_turn: bool = True) -> Value:
    """Queries and keys are brought to unit length first. Value heads take the key heads in turn, or else in runs."""
    q, k = unit_length(q, 1e-6) * q.width**-0.5, unit_length(k, 1e-6)
    return scan(q, k, v, decay, strength, corrects=True, keys_alternate=in_turn).named("ssm_heads")


def mamba(layer: Layer, x: Value) -> Value:
    keys = ("inner_size", "time_step_rank", "group_count", "state_size")
    inner, heads, groups, state = (layer.config.integer(f"ssm.{key}", least=1) for key in keys)
    channels = inner + 2 * groups * state
    gate, u, step = layer.linear("ssm_in", x, inner + channels + heads).split(inner, channels, heads)
    values, b, c = convolved(layer, "ssm_conv1d", u).split(inner, groups * state, groups * state)
    values = values.heads(heads)
    step = apply("softplus", step + layer.vector("ssm_dt.bias", heads))
    decay = apply("exp", step * layer.vector("ssm_a", heads))
    y = scan(c.heads(groups), b.heads(groups), values, decay, step, corrects=False).named("ssm_heads")
    y = (y + values * layer.vector("ssm_d", heads)[:, None]) * apply("silu", gate)
    return layer.linear("ssm_out", layer.norm("ssm_norm", y.heads(groups)), x.size)


#: Without the name of the module that holds them.
MAMBA_MIXER: Names = {
    "in_proj": "ssm_in",
    "out_proj": "ssm_out",
    "conv1d": {"ssm_conv1d": lambda weight, s: weight.computed(np.squeeze)},
    "dt_bias": "ssm_dt.bias",
    "A_log": {"ssm_a": lambda weight, s: weight.computed(lambda log: -np.exp(log).reshape(-1, 1))},
    "D": {"ssm_d": lambda weight, s: weight.computed(lambda skip: skip.reshape(-1, 1))},
    "norm": {"ssm_norm": lambda weight, s: weight.computed(lambda gain: gain.reshape(s.count("n_groups"), -1))},
}
#: What configs call the layers of a hybrid model.
MAMBA_KINDS, ATTENTION_KINDS = ("mamba", "linear_attention"), ("attention", "full_attention")
