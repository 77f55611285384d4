"""Qwen from 3-VL to 4: one tile at about the image's own size. Qwen3-VL also feeds the model from middle layers."""

import math
from collections.abc import Iterator
from functools import cached_property, partial, reduce
from typing import TYPE_CHECKING

import numpy as np

from pymoe.checkpoints.names import Keys
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import Weight, constant
from pymoe.errors import InputError
from pymoe.graph.functions import apply, join, rotate
from pymoe.graph.values import Value
from pymoe.models.blocks.network import Network
from pymoe.vision.tower import Layout, Size, Tower, standard_block

if TYPE_CHECKING:
    from PIL.Image import Image

#: Checkpoints allow 16,384, which would take a CPU hours. This is llama.cpp's limit too.
USUAL_MOST_TOKENS = 4096
_BICUBIC, _MOST_RATIO, _FEWEST_TOKENS = 3, 200, 64
_NAMES = {
    "visual.patch_embed.proj": "v.patch_embd",
    "visual.pos_embed": "v.position_embd",
    **{"visual.merger.norm": "v.post_ln", "visual.merger.linear_fc1": "mm.0", "visual.merger.linear_fc2": "mm.2"},
    **{
        f"visual.deepstack_merger_list.{n}.{part}": f"v.deepstack.{n}.{part.removeprefix('linear_')}"
        for n in range(16)
        for part in ("norm", "linear_fc1", "linear_fc2")
    },
    **{"attn.qkv": "attn_qkv", "attn.proj": "attn_out", "norm1": "ln1", "norm2": "ln2"},
    **{"mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"},
}


class Qwen(Tower):
    projector_type = "qwen3vl_merger"
    model_types = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp")
    marker, placeholder, pad = "<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>", "<|image_pad|>"
    blocks, names = "visual.blocks.", _NAMES

    def layout(self, size: Size) -> Layout:
        columns, rows = self._squares(size)
        return Layout(self.pad * (rows * columns), (rows, columns))

    def tiles(self, image: "Image") -> Iterator["Image"]:
        columns, rows = self._squares(image.size)
        yield image.resize((columns * self.merge * self.patch, rows * self.merge * self.patch), _BICUBIC)

    def positions(self, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
        """The learned square of embeddings is stretched over the tile, corner to corner."""
        grid = self._square
        for axis, count in enumerate((rows, columns)):
            places = np.linspace(0, len(self._square) - 1, count, dtype=np.float32)
            before, after = (grid.take(edge(places).astype(int), axis) for edge in (np.floor, np.ceil))
            grid = before + (after - before) * np.expand_dims(places % 1, (1 - axis, 2))
        return grid, self.angles(np.indices((rows, columns)), theta=10000)

    def encoder(self, h: Value, turns: Value) -> Value:
        deep = []
        for layer in self.net.layers():
            h = standard_block(layer, h, "gelu", partial(rotate, turns=turns))
            deep += [h] * (layer.index in self._deep_layers)
        return reduce(join, deep, self.net.layer_norm("post_ln", h))

    def merged(self, states: np.ndarray) -> np.ndarray:
        """The squares of the last layer, and then those of each middle one."""
        squares = states.reshape(-1, self.merge**2, states.shape[1] // self.width, self.width).swapaxes(1, 2)
        return squares.reshape(len(squares), -1)

    def projector(self, net: Network, x: Value) -> Value:
        def through(first: str, second: str, y: Value) -> Value:
            return net.linear(second, apply("exact_gelu", net.linear(first, y)))

        x = x.heads(1 + len(self._deep_layers))
        features = through("mm.0", "mm.2", x.head(0))
        for number, name in enumerate((f"deepstack.{layer}" for layer in self._deep_layers), 1):
            features = join(
                features, through(f"{name}.fc1", f"{name}.fc2", net.layer_norm(f"{name}.norm", x.head(number)))
            )
        return features

    def patches(self, model: Value, features: np.ndarray) -> dict[str, tuple[bool, np.ndarray]]:
        first, *deep = np.split(features, 1 + len(self._deep_layers), axis=1)
        return {"token_embd": (False, first)} | {f"blk.{layer}.out": (True, rows) for layer, rows in enumerate(deep)}

    @classmethod
    def keys(cls, s: Settings, model: Settings, processor: Settings) -> Keys:
        s.expect(hidden_act="gelu_pytorch_tanh", temporal_patch_size=2)
        patch, size, deep = s.count("patch_size"), processor.section("size"), s.counts("deepstack_visual_indexes", [])
        return {
            "image_size": math.isqrt(s.count("num_position_embeddings", default=2304)) * patch,
            "patch_size": patch,
            "embedding_length": s.count("hidden_size"),
            "attention.head_count": s.count("num_heads"),
            "attention.layer_norm_epsilon": 1e-6,
            "rope.freq_base": s.rope.real("rope_theta", default=None),
            "spatial_merge_size": s.count("spatial_merge_size", default=2),
            "is_deepstack_layers": [layer in deep for layer in range(s.count("depth"))],
            "image_min_pixels": processor.count("min_pixels", default=size.count("shortest_edge", default=None)),
            "image_max_pixels": processor.count("max_pixels", default=size.count("longest_edge", default=None)),
        }

    @classmethod
    def converted(cls, name: str, weight: Weight, s: Settings) -> dict[str, Weight]:
        if name == "v.patch_embd.weight":
            frames = weight.values().reshape(weight.shape)
            return {name: constant(frames[:, :, 0]), f"{name}.1": constant(frames[:, :, 1])}
        if name.startswith("v.deepstack."):  # the file numbers them by the layer that they read
            _, _, number, rest = name.split(".", 3)
            return {f"v.deepstack.{s.counts('deepstack_visual_indexes')[int(number)]}.{rest}": weight}
        return {name: weight}

    @cached_property
    def _deep_layers(self) -> list[int]:
        return [layer for layer in range(self.config.block_count) if f"deepstack.{layer}.fc1" in self.net]

    @cached_property
    def _square(self) -> np.ndarray:
        side = max(math.isqrt(self.net.tensor("position_embd").shape[0]), 1)
        return self.table("position_embd", side**2).reshape(side, side, -1)

    def _squares(self, size: Size) -> Size:
        """The nearest count in each direction, or if those are too many or too few, the image scaled to the limit."""
        if max(size) > _MOST_RATIO * min(size):
            raise InputError(f"an image is {size[0]} by {size[1]}; no side may be over {_MOST_RATIO} times the other")
        side = self.patch * self.merge
        stated = self.config.integer("image_max_pixels", USUAL_MOST_TOKENS * side**2, least=1)
        most = self.most_tokens * side**2 if self.most_tokens else min(stated, USUAL_MOST_TOKENS * side**2)
        least = min(self.config.integer("image_min_pixels", _FEWEST_TOKENS * side**2, least=1), most)
        columns, rows = (round(length / side) for length in size)
        if columns * rows * side**2 > most:
            columns, rows = (max(math.floor(each / math.sqrt(size[0] * size[1] / most) / side), 1) for each in size)
        elif columns * rows * side**2 < least:
            columns, rows = (math.ceil(each * math.sqrt(least / (size[0] * size[1])) / side) for each in size)
        return columns, rows
