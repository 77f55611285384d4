"""Llama 4: square tiles of the image on the canvas that fits it best, and a small copy of the whole."""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from pymoe.checkpoints.names import Keys
from pymoe.checkpoints.settings import Settings
from pymoe.files.formats import format_named
from pymoe.graph.functions import apply, rotate
from pymoe.graph.values import Value
from pymoe.kernels.isa import dequantize
from pymoe.kernels.quantize import quantize
from pymoe.models.blocks.network import Network
from pymoe.vision.tower import Layout, Size, Tower, cut, standard_block

if TYPE_CHECKING:
    from PIL.Image import Image

_BILINEAR, _USUAL_TILES = 2, 16
_BF16 = format_named("BF16")
_NAMES = {
    "vision_model.patch_embedding.linear": "v.patch_embd",
    "vision_model.class_embedding": "v.class_embd",
    "vision_model.positional_embedding_vlm": "v.position_embd.weight",
    **{f"vision_model.layernorm_{place}": f"v.{place}_ln" for place in ("pre", "post")},
    **{f"vision_model.vision_adapter.mlp.fc{number}": f"mm.model.mlp.{number}" for number in (1, 2)},
    "multi_modal_projector.linear_1": "mm.model.fc",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{"self_attn.o_proj": "attn_out", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"},
    **{"input_layernorm": "ln1", "post_attention_layernorm": "ln2"},
}


class Llama4(Tower):
    projector_type, model_types = "llama4", ("llama4",)
    marker, placeholder, pad = "<|image|>", "<|image|>", "<|patch|>"
    blocks, names = "vision_model.model.layers.", _NAMES

    def layout(self, size: Size) -> Layout:
        (columns, rows), pads = self._canvas(size), self.pad * self._tile_tokens
        line = "<|tile_x_separator|>".join([pads] * columns) + "<|tile_y_separator|>"
        return Layout(f"<|image_start|>{line * rows * (rows * columns > 1)}<|image|>{pads}<|image_end|>")

    def tiles(self, image: "Image") -> Iterator["Image"]:
        """An image is enlarged only as far as one tile, and what it leaves of the canvas is black."""
        side, canvas = self._side, self._canvas(image.size)
        room = [min(max(length, side), count * side) for length, count in zip(image.size, canvas, strict=True)]
        across, down = room[0] / image.width, room[1] / image.height
        width = room[0] if across < down else min(math.floor(image.width * down), room[0])
        height = min(math.floor(image.height * across), room[1]) if across < down else room[1]
        scaled = image.resize((max(width, 1), max(height, 1)), _BILINEAR)
        yield from cut(scaled.crop((0, 0, canvas[0] * side, canvas[1] * side)), side)
        if math.prod(canvas) > 1:
            yield image.resize((side, side), _BILINEAR)

    def rows(self, tile: "Image") -> np.ndarray:
        """A class token follows the patches. It has no pixels, and is not turned."""
        embedding = self.net.vector("class_embd", self.width) + self._positions[-1]
        last = np.concatenate([np.zeros(3 * self.patch**2), embedding, np.repeat([1, 0], self.head_width // 2)])
        return np.vstack([super().rows(tile), last], dtype=np.float32)

    def rounded(self, pixels: np.ndarray) -> np.ndarray:
        return dequantize(quantize(pixels, _BF16), _BF16)

    def positions(self, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
        angles = self.angles(np.indices((rows, columns))[::-1] + 1, theta=10000)
        return self._positions[:-1].reshape(rows, columns, -1), angles

    def encoder(self, h: Value, turns: Value) -> Value:
        h = self.net.layer_norm("pre_ln", h)
        for layer in self.net.layers():
            h = standard_block(layer, h, "exact_gelu", partial(rotate, turns=turns, adjacent=True))
        return self.net.layer_norm("post_ln", h)

    def merged(self, states: np.ndarray) -> np.ndarray:
        return super().merged(states[: (self._side // self.patch) ** 2])

    def projector(self, net: Network, x: Value) -> Value:
        for name in "mm.model.mlp.1", "mm.model.mlp.2":
            x = apply("exact_gelu", net.linear(name, x))
        return net.linear("mm.model.fc", x)

    @classmethod
    def keys(cls, s: Settings, model: Settings, processor: Settings) -> Keys:
        processor.expect(resize_to_max_canvas=False)
        return {
            "image_size": s.count("image_size"),
            "patch_size": s.count("patch_size"),
            "embedding_length": s.count("hidden_size"),
            "attention.head_count": s.heads,
            "attention.layer_norm_epsilon": s.real("norm_eps", default=1e-5),
            "rope.freq_base": s.rope.real("rope_theta", default=None),
            "projector.scale_factor": round(1 / (s.real("pixel_shuffle_ratio", default=0.5) or 1)),
            "preproc_max_tiles": processor.count("max_patches", default=_USUAL_TILES),
        }

    @cached_property
    def _side(self) -> int:
        return self.config.integer("image_size", least=self.patch * self.merge, most=4096)

    @cached_property
    def _tile_tokens(self) -> int:
        return (self._side // (self.patch * self.merge)) ** 2

    @cached_property
    def _positions(self) -> np.ndarray:
        return self.table("position_embd", (self._side // self.patch) ** 2 + 1)

    def _canvas(self, size: Size) -> Size:
        """The columns and rows of tiles that hold the image with the least to spare, or else shrink it least."""
        most = self.config.integer("preproc_max_tiles", _USUAL_TILES, least=1, most=256)
        most = min(most, max(self.most_tokens // self._tile_tokens - 1, 1)) if self.most_tokens else most

        def misfit(canvas: Size) -> tuple[bool, float, int]:
            scale = min(count * self._side / length for count, length in zip(canvas, size, strict=True))
            return scale < 1, abs(scale - 1), math.prod(canvas)

        return min(((x, y) for x in range(1, most + 1) for y in range(1, most // x + 1)), key=misfit)
