"""Attention with a key and a value for each group of heads."""

from dataclasses import replace

import numpy as np

from pymoe.blocks.network import Layer
from pymoe.errors import ModelError
from pymoe.graph.functions import EVERYTHING, Rope, Window, attend, matmul, remember
from pymoe.graph.values import Value


def project(layer: Layer, x: Value, query_width: int | None = None) -> tuple[Value, Value, Value]:
    """Queries, keys and values as heads, from three matrices or a fused one."""
    heads, kv_heads, width = layer.heads, layer.kv_heads, layer.head_width
    if not kv_heads or heads % kv_heads:
        key = layer.config.full_key("attention.head_count_kv")
        raise ModelError(f"{key} is {kv_heads} for layer {layer.index}; expected a divisor of its {heads} heads")
    value_width = layer.config.integer("attention.value_length", width, least=1)
    rows = {"attn_q": heads * (query_width or width), "attn_k": kv_heads * width, "attn_v": kv_heads * value_width}
    if "attn_qkv" in layer:
        fused = layer.matrix("attn_qkv", sum(rows.values()), x.size)
        if "attn_q.bias" in layer:
            biases = [layer.vector(f"{name}.bias", size) for name, size in rows.items()]
            fused = replace(fused, bias=np.concatenate(biases)[None])
        q, k, v = (part.named(name) for name, part in zip(rows, matmul(fused, x).split(*rows.values()), strict=True))
    else:
        q, k, v = (layer.linear(name, x, size) for name, size in rows.items())
    return q.heads(heads), k.heads(kv_heads), v.heads(kv_heads)


def normalized(layer: Layer, q: Value, k: Value) -> tuple[Value, Value]:
    return layer.norm("attn_q_norm", q), layer.norm("attn_k_norm", k)


def mix(layer: Layer, q: Value, k: Value, v: Value, window: Window = EVERYTHING, scale: float = 0) -> Value:
    """Each head's weighted values. The scale is 1 / sqrt(head width) unless given."""
    sinks = layer.optional("attn_sinks", q.head_count)
    return attend(q, remember(k, v, window), scale or q.width**-0.5, sinks).named("attn_heads")


def merge(layer: Layer, heads: Value) -> Value:
    return layer.linear("attn_output", heads, layer.network.width)


def attention(layer: Layer, x: Value, rope: Rope | None, window: Window = EVERYTHING, scale: float = 0) -> Value:
    """The standard block. Queries and keys are normalised head by head if the file has weights for that."""
    q, k, v = project(layer, x)
    if "attn_q_norm" in layer:
        q, k = normalized(layer, q, k)
    if rope:
        q, k = rope(q), rope(k)
    return merge(layer, mix(layer, q, k, v, window, scale))


def sliding(layer: Layer) -> Window:
    return Window(layer.config.integer("attention.sliding_window", least=1))
