"""Gemma 4: one tile, scaled to a fixed budget of tokens. Each token is the mean of a square of patches."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from pymoe.checkpoints.names import Keys
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import Weight, constant
from pymoe.errors import InputError
from pymoe.graph.attention import attend_all
from pymoe.graph.functions import apply, clamp, join, rms, rotate
from pymoe.graph.values import Value
from pymoe.kernels.isa import dequantize
from pymoe.models.blocks.experts import dense
from pymoe.models.blocks.network import Layer, Network
from pymoe.vision.tower import Layout, Size, Tower

if TYPE_CHECKING:
    from PIL.Image import Image

_BICUBIC, _USUAL_TOKENS = 3, 280
_PRODUCTS = {f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"} | {"self_attn.o_proj": "attn_out"}
_PRODUCTS |= {f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}
_LIMITS = ("input_min", "input_max", "output_min", "output_max")
_NAMES = {
    "vision_tower.patch_embedder.input_proj": "v.patch_embd",
    "vision_tower.patch_embedder.position_embedding_table": "v.position_embd.weight",
    **{f"vision_tower.std_{part}": f"v.std_{part}" for part in ("bias", "scale")},
    "embed_vision.embedding_projection": "mm.input_projection",
    **{f"{theirs}.linear": ours for theirs, ours in _PRODUCTS.items()},
    **{f"{theirs}.{limit}": f"{ours}.{limit}" for theirs, ours in _PRODUCTS.items() for limit in _LIMITS},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{"input_layernorm": "ln1", "post_attention_layernorm": "attn_post_norm"},
    **{"pre_feedforward_layernorm": "ln2", "post_feedforward_layernorm": "ffn_post_norm"},
}


class Gemma4(Tower):
    projector_type, model_types, usual_merge = "gemma4v", ("gemma4",), 3
    marker = placeholder = pad = "<|image|>"
    blocks, names = "vision_tower.encoder.layers.", _NAMES

    def layout(self, size: Size) -> Layout:
        return Layout(f"<|image>{self.pad * math.prod(self._squares(size))}<image|>")

    def tiles(self, image: "Image") -> Iterator["Image"]:
        columns, rows = self._squares(image.size)
        yield image.resize((columns * self.merge * self.patch, rows * self.merge * self.patch), _BICUBIC)

    def rows(self, tile: "Image") -> np.ndarray:
        rows = super().rows(tile)
        rows[:, : 3 * self.patch**2] = 2 * rows[:, : 3 * self.patch**2] - 1
        return rows

    def positions(self, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
        table = self.net.tensor("position_embd", (2, None, self.width))
        if max(rows, columns) > table.shape[1]:
            raise InputError(f"an image is {max(rows, columns)} patches long; the limit is {table.shape[1]}")
        across, down = (
            dequantize(table.data[axis, :count], table.format) for axis, count in enumerate((columns, rows))
        )
        return across + down[:, None], self.angles(np.indices((rows, columns))[::-1], theta=100)

    def encoder(self, h: Value, turns: Value) -> Value:
        quarters, half = turns.heads(4), self.head_width // 2
        across, down = (join(quarters.head(axis), quarters.head(2 + axis)) for axis in range(2))

        def turned(layer: Layer, part: str, x: Value) -> Value:
            """Each half of a head is turned as a head of its own."""
            heads = _linear(layer, f"attn_{part}", x).heads(layer.heads if part == "q" else layer.kv_heads)
            first, second = layer.norm(f"attn_{part}_norm", heads).split(half, half)
            return join(rotate(first, across), rotate(second, down))

        for layer in self.net.layers():
            x = layer.norm("ln1", h)
            v = rms(_linear(layer, "attn_v", x).heads(layer.kv_heads), self.net.epsilon)
            y = _linear(layer, "attn_out", attend_all(turned(layer, "q", x), turned(layer, "k", x), v, scale=1))
            h = h + layer.norm("attn_post_norm", y)
            h = h + layer.norm("ffn_post_norm", _feed_forward(layer, layer.norm("ln2", h)))
        return h

    def merged(self, states: np.ndarray) -> np.ndarray:
        return states.reshape(-1, self.merge**2, self.width).mean(axis=1) * np.float32(self.width**0.5)

    def projector(self, net: Network, x: Value) -> Value:
        if "std_bias" in net:
            x = (x + -net.vector("std_bias", x.size)) * net.vector("std_scale", x.size)
        return net.linear("mm.input_projection", rms(x, net.epsilon))

    def patches(self, model: Value, features: np.ndarray) -> dict[str, tuple[bool, np.ndarray]]:
        """The model scales its embeddings, but not an image's. Its further embeddings are those of token 0, the pad."""
        patches = {"token_embd": (False, features / np.float32(features.shape[1] ** 0.5))}
        if further := model.graph.names.get("per_layer_token_embd"):
            table = further.op.matrices[0]
            row = dequantize(table.slices[0][:1], table.format)
            patches["per_layer_token_embd"] = False, np.broadcast_to(row, (len(features), row.size))
        return patches

    def is_seen_together(self, model: Value) -> bool:
        """llama.cpp's files do not say. The small models, which have embeddings for each layer, read causally."""
        return self.config.flag("attention.both_ways", "per_layer_token_embd" not in model.graph.names)

    @classmethod
    def keys(cls, s: Settings, model: Settings, processor: Settings) -> Keys:
        s.expect(hidden_activation="gelu_pytorch_tanh")
        patch, merge = s.count("patch_size", default=16), s.count("pooling_kernel_size", default=3)
        both_ways = model.section("text_config").text("use_bidirectional_attention", default="") == "vision"
        return {
            "image_size": 224,  # llama.cpp wants the key, and does not use it
            "image_mean": [0.0] * 3,
            "image_std": [1.0] * 3,
            "patch_size": patch,
            "embedding_length": s.count("hidden_size"),
            "attention.head_count": s.heads,
            "attention.head_count_kv": s.count("num_key_value_heads", default=None),
            "attention.key_length": s.head_size,
            "attention.layer_norm_epsilon": s.real("rms_norm_eps", default=1e-6),
            "attention.both_ways": both_ways,
            "rope.freq_base": s.rope.real("rope_theta", default=None),
            "projector.scale_factor": merge,
            "image_max_pixels": processor.count("max_soft_tokens", default=_USUAL_TOKENS) * (patch * merge) ** 2,
        }

    @classmethod
    def converted(cls, name: str, weight: Weight, s: Settings) -> dict[str, Weight]:
        if name != "v.patch_embd.weight":
            return {name: weight}
        side = math.isqrt(weight.width // 3)  # the checkpoint has each pixel's colours together
        return {name: constant(weight.values().reshape(-1, side, side, 3).transpose(0, 3, 1, 2))}

    @cached_property
    def _tokens(self) -> int:
        area = (self.patch * self.merge) ** 2
        return self.most_tokens or self.config.integer("image_max_pixels", _USUAL_TOKENS * area, least=area) // area

    def _squares(self, size: Size) -> Size:
        """As many as the budget holds, in the image's own shape."""
        side = self.patch * self.merge
        factor = math.sqrt(self._tokens * side**2 / (size[0] * size[1]))
        columns, rows = (math.floor(factor * length / side) for length in size)
        line = min(max(size) // min(size), self._tokens)
        return (columns, rows) if columns and rows else (line, 1) if size[0] > size[1] else (1, line)


def _linear(layer: Layer, name: str, x: Value) -> Value:
    """The small models clip what goes into each product, and what comes out."""
    if f"{name}.input_min" not in layer:
        return layer.linear(name, x)
    limits = [float(layer.vector(f"{name}.{limit}", 1)[0]) for limit in _LIMITS]
    return clamp(layer.linear(name, clamp(x, *limits[:2])), *limits[2:])


def _feed_forward(layer: Layer, x: Value) -> Value:
    if "ffn_up.input_min" not in layer:
        return dense(layer, x, "geglu")
    return _linear(layer, "ffn_down", apply("gelu", _linear(layer, "ffn_gate", x)) * _linear(layer, "ffn_up", x))
