"""Latent attention, absorbed: all heads share one cached key, whose start is also the value."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from pymoe.errors import ModelError
from pymoe.files.formats import format_named
from pymoe.graph.attention import Picks, attend, remember
from pymoe.graph.functions import Rope, join, matmul, tempered
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Value
from pymoe.kernels.isa import dequantize
from pymoe.models.blocks.network import Layer
from pymoe.models.blocks.rotary import original_context, rotary, scaling_factor


def narrow_queries(layer: Layer, x: Value) -> Value:
    return layer.norm("attn_q_a_norm", layer.linear("attn_q_a", x))


def latent_attention(
    layer: Layer,
    x: Value,
    adjacent: bool = True,
    rotates: bool = True,
    narrow: Value | None = None,
    picks: Picks | None = None,
) -> Value:
    """The heads' outputs, before `attn_output`."""
    config, heads = layer.config, layer.heads
    suffix = "_mla" if "attention.key_length_mla" in config else ""
    rank, turned = (
        config.integer("attention.kv_lora_rank", least=1),
        config.integer("rope.dimension_count", least=int(rotates)),
    )
    query_width = config.integer(f"attention.key_length{suffix}", least=turned + 1)
    value_width = config.integer(f"attention.value_length{suffix}", least=1)
    to_latent, from_latent = _expansions(layer, rank, query_width - turned, value_width)

    rope, scale = rotary(layer, adjacent=adjacent) if rotates else Rope((), adjacent), query_width**-0.5
    multiplier = config.real("rope.scaling.yarn_log_multiplier", 0)
    if multiplier and config.text("rope.scaling.type", "") == "yarn":
        scale *= (1 + multiplier * math.log(max(scaling_factor(config), 1))) ** 2

    if "attn_q_a" in layer:
        q = layer.linear("attn_q_b", narrow or narrow_queries(layer, x), heads * query_width)
    else:
        q = layer.linear("attn_q", x, heads * query_width)

    def by_parts(whole: Value, change: Callable[[Value], Value]) -> Value:
        """The end of each head is rotated, and the rest changed."""
        if not turned:
            return change(whole)
        plain, end = whole.split(whole.width - turned, turned)
        return join(change(plain), rope(end))

    queries = by_parts(q.heads(heads), partial(matmul, to_latent))
    if strength := config.real("attention.temperature_scale", 0):
        length = config.integer("attention.temperature_length", 0) or original_context(config)
        queries = tempered(queries, strength, length, shift=0)

    keys = by_parts(layer.linear("attn_kv_a_mqa", x, rank + turned), partial(layer.norm, "attn_kv_a_norm"))
    cache = remember(keys, rank, reader="gather" if picks else "attend")
    return matmul(from_latent, attend(queries, cache, scale, picks=picks)).named("attn_heads")


def _expansions(layer: Layer, rank: int, plain_width: int, value_width: int) -> tuple[Matrix, Matrix]:
    """For each head: from its query into the latent space, and from there to its value."""
    heads = layer.heads
    layer.ignore("attn_kv_b", "attn_k_b", "attn_v_b")  # some files hold both layouts, the halves with heads unstacked
    if "attn_kv_b" not in layer or ("attn_k_b" in layer and len(layer.tensor("attn_k_b").shape) == 3):
        return layer.matrix("attn_k_b", rank, plain_width, heads), layer.matrix("attn_v_b", value_width, rank, heads)
    # Older files hold the key rows the other way round. Blocks cannot be transposed, so those are kept as floats.
    whole = layer.matrix("attn_kv_b", heads * (plain_width + value_width), rank)
    if whole.bias is not None:
        raise ModelError(f"{whole.name} has a bias, which latent attention cannot absorb")
    by_head = whole.slices[0].reshape(heads, plain_width + value_width, -1)
    scales = None if whole.scales is None else np.resize(whole.scales, heads)
    kind, dtype = ("F16", np.float16) if whole.quantized else ("F32", np.float32)
    keys = np.ascontiguousarray(dequantize(by_head[:, :plain_width], whole.format).swapaxes(1, 2), dtype)
    return (
        Matrix(whole.name, format_named(kind), keys.view(np.uint8), scales),
        Matrix(whole.name, whole.format, by_head[:, plain_width:], scales),
    )
