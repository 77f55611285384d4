"""What the recurrent mixers share."""

from pymoe.graph.functions import convolve, scan, unit_length
from pymoe.graph.values import Value
from pymoe.models.blocks.network import Layer


def convolved(layer: Layer, name: str, x: Value) -> Value:
    taps = layer.config.integer("ssm.conv_kernel", least=1, most=1024)
    kernel = layer.vector(name, x.size * taps).reshape(x.size, taps)
    return convolve(x, kernel, layer.optional(f"{name}.bias", x.size)).named(name)


def delta_rule(q: Value, k: Value, v: Value, decay: Value, strength: Value) -> Value:
    """Queries and keys are brought to unit length first. Value heads take the key heads in turn."""
    q, k = unit_length(q, 1e-6) * q.width**-0.5, unit_length(k, 1e-6)
    return scan(q, k, v, decay, strength, corrects=True, keys_alternate=True).named("ssm_heads")
