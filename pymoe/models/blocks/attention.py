"""Attention with a key and a value for each group of heads."""

from pymoe.errors import ModelError
from pymoe.graph.attention import EVERYTHING, Picks, attend, remember
from pymoe.graph.functions import Rope, matmul
from pymoe.graph.values import Value
from pymoe.graph.window import Window
from pymoe.models.blocks.network import Layer, Tensors
from pymoe.models.blocks.rotary import rotary


def linears(layer: Tensors, fused: str, rows: dict[str, int], x: Value, wanted: int | None = None) -> list[Value]:
    """The first `wanted` of some products, from a matrix each or from a fused one."""
    if fused in layer:
        matrices = layer.fused(fused, rows, x.size)[:wanted]
        return [matmul(matrix, x).named(name) for name, matrix in zip(rows, matrices, strict=False)]
    return [layer.linear(name, x, rows[name]) for name in list(rows)[:wanted]]


def projections(layer: Layer, x: Value, *sizes: int, wanted: int = 3) -> list[Value]:
    return linears(layer, "attn_qkv", dict(zip(("attn_q", "attn_k", "attn_v"), sizes, strict=True)), x, wanted)


def project(layer: Layer, x: Value, query_width: int | None = None) -> tuple[Value, Value, Value]:
    """Queries, keys and values as heads."""
    heads, kv_heads, width = layer.heads, layer.kv_heads, layer.head_width
    if not kv_heads or heads % kv_heads:
        key = layer.config.full_key("attention.head_count_kv")
        raise ModelError(f"{key} is {kv_heads} for layer {layer.index}; expected a divisor of its {heads} heads")
    value_width = layer.config.integer("attention.value_length", width, least=1)
    q, k, v = projections(layer, x, heads * (query_width or width), kv_heads * width, kv_heads * value_width)
    return q.heads(heads), k.heads(kv_heads), v.heads(kv_heads)


def normalized(layer: Layer, q: Value, k: Value) -> tuple[Value, Value]:
    return layer.norm("attn_q_norm", q), layer.norm("attn_k_norm", k)


def normalized_together(layer: Layer, q: Value, k: Value) -> tuple[Value, Value]:
    """With one norm over all the heads of each."""
    whole_q, whole_k = normalized(layer, q.heads(1), k.heads(1))
    return whole_q.heads(q.head_count), whole_k.heads(k.head_count)


def mix(
    layer: Layer,
    q: Value,
    k: Value,
    v: Value,
    window: Window = EVERYTHING,
    scale: float = 0,
    picks: Picks | None = None,
) -> Value:
    """Each head's weighted values. The scale is 1 / sqrt(head width) unless given."""
    sinks = layer.optional("attn_sinks", q.head_count)
    cache = remember(k, v, window, "gather" if picks else "attend")
    return attend(q, cache, scale or q.width**-0.5, sinks, picks).named("attn_heads")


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


def local_or_plain(layer: Layer, x: Value) -> Value:
    """The standard block, in a model whose sliding layers alone have RoPE, unless the file lists which do."""
    rope = rotary(layer, adjacent=False) if layer.integer("attention.rope_pattern", layer.is_local()) else None
    return attention(layer, x, rope, sliding(layer) if layer.is_local() else EVERYTHING)


def sliding(layer: Layer) -> Window:
    return Window(layer.config.integer("attention.sliding_window", least=1))
