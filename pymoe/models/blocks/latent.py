"""Latent attention, absorbed: all heads share one cached key, whose start is also the value."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from pymoe.checkpoints.names import DECODER, Keys, Names, decoder_keys, router_keys
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import Weight, stack
from pymoe.errors import ModelError
from pymoe.files.formats import format_named
from pymoe.graph.attention import Picks, attend, remember
from pymoe.graph.functions import Rope, join, matmul, tempered
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Value
from pymoe.kernels.isa import dequantize
from pymoe.models.blocks.network import Layer
from pymoe.models.blocks.rotary import NO_ROPE, original_context, rotary, scaling_factor


def narrow_queries(layer: Layer, x: Value) -> Value:
    return layer.norm("attn_q_a_norm", layer.linear("attn_q_a", x))


class Latent:
    """The steps of one layer's latent attention. The last `turned` values of each head bypass the latent, by `rope`."""

    def __init__(self, layer: Layer, rope: Rope, turned: int) -> None:
        config = layer.config
        suffix = "_mla" if "attention.key_length_mla" in config else ""
        self._layer, self._rope, self._turned = layer, rope, turned
        self._rank = config.integer("attention.kv_lora_rank", least=1)
        self.query_width = config.integer(f"attention.key_length{suffix}", least=turned + 1)
        value_width = config.integer(f"attention.value_length{suffix}", least=1)
        self._to_latent, self._from_latent = _expansions(layer, self._rank, self.query_width - turned, value_width)

    def queries(self, x: Value, narrow: Value | None = None) -> Value:
        """In the latent space. `narrow` is their low-rank form, if that has been recorded already."""
        layer, size = self._layer, self._layer.heads * self.query_width
        if "attn_q_a" in layer:
            q = layer.linear("attn_q_b", narrow or narrow_queries(layer, x), size)
        else:
            q = layer.linear("attn_q", x, size)
        return self._by_parts(q.heads(layer.heads), partial(matmul, self._to_latent))

    def cache(self, x: Value, is_sparse: bool) -> Value:
        entry = self._layer.linear("attn_kv_a_mqa", x, self._rank + self._turned)
        keys = self._by_parts(entry, partial(self._layer.norm, "attn_kv_a_norm"))
        return remember(keys, self._rank, reader="gather" if is_sparse else "attend")

    def read(self, queries: Value, cache: Value, scale: float, picks: Picks | None) -> Value:
        """The heads' outputs, before `attn_output`."""
        sinks = self._layer.optional("attn_sinks", queries.head_count)
        return matmul(self._from_latent, attend(queries, cache, scale, sinks, picks)).named("attn_heads")

    def _by_parts(self, whole: Value, change: Callable[[Value], Value]) -> Value:
        """The end of each head is rotated, and the rest changed."""
        if not self._turned:
            return change(whole)
        plain, end = whole.split(whole.width - self._turned, self._turned)
        return join(change(plain), self._rope(end))


def latent_attention(
    layer: Layer,
    x: Value,
    adjacent: bool = True,
    rotates: bool = True,
    narrow: Value | None = None,
    picks: Picks | None = None,
) -> Value:
    """The standard block: the heads' outputs, before `attn_output`."""
    config, rope = layer.config, rotary(layer, adjacent=adjacent) if rotates else NO_ROPE
    latent = Latent(layer, rope, config.integer("rope.dimension_count", least=int(rotates)))
    queries, scale = latent.queries(x, narrow), latent.query_width**-0.5
    if config.text("rope.scaling.type", "") == "yarn":
        multiplier = config.real("rope.scaling.yarn_log_multiplier", 0)
        scale *= (1 + multiplier * math.log(max(scaling_factor(config), 1))) ** 2
    if strength := config.real("attention.temperature_scale", 0):
        length = config.integer("attention.temperature_length", 0) or original_context(config)
        queries = tempered(queries, strength, length, shift=0)
    return latent.read(queries, latent.cache(x, bool(picks)), scale, picks)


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


def _head_parts(expansion: Weight, s: Settings, keys: bool) -> Weight:
    """Each head's rows of the matrix that expands the latent: first those of its key, then those of its value."""
    value_size = s.count("v_head_dim")
    key_size, rest = divmod(expansion.height - s.heads * value_size, s.heads)
    # A layer with no RoPE may take all of each key from the latent.
    if rest or key_size - s.count("qk_nope_head_dim") not in (0, s.count("qk_rope_head_dim")):
        raise ValueError("the heads do not add up")
    offset, size = (0, key_size) if keys else (key_size, value_size)
    starts = range(offset, expansion.height, key_size + value_size)
    return stack([expansion.rows(slice(start, start + size)) for start in starts])


LATENT_DECODER: Names = {
    **DECODER,
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": {
        "attn_k_b": lambda weight, s: _head_parts(weight, s, keys=True).transposed(),
        "attn_v_b": lambda weight, s: _head_parts(weight, s, keys=False),
    },
}


def latent_keys(s: Settings, scoring: str = "sigmoid") -> Keys:
    """The keys of a decoder with latent attention. `scoring` is the usual function of its router."""
    s.expect(moe_layer_freq=1, rope_interleave=True)
    rank, rotated = s.count("kv_lora_rank"), s.count("qk_rope_head_dim")
    if mscale := s.rope.real("mscale_all_dim", default=0):
        s.rope.expect(mscale=mscale)
    if s.text("topk_method", default="") == "greedy":
        s = s.but(n_group=1, topk_group=1)
    return {
        **decoder_keys(s),
        **router_keys(s, scoring),
        "expert_shared_count": s.count("n_shared_experts", "num_shared_experts", default=0),
        "attention.q_lora_rank": s.count("q_lora_rank", default=0),
        "attention.kv_lora_rank": rank,
        "attention.key_length_mla": s.count("qk_nope_head_dim") + rotated,
        "attention.value_length_mla": s.count("v_head_dim"),
        # These three describe the cache, which has one head.
        "attention.head_count_kv": 1,
        "attention.key_length": rank + rotated,
        "attention.value_length": rank,
        "rope.dimension_count": rotated,
        "rope.scaling.yarn_log_multiplier": 0.1 * mscale or None,
    }
