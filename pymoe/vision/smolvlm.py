"""SmolVLM and Idefics3: SigLIP on square tiles of an enlarged image, and on a small copy of the whole."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from pymoe.checkpoints.names import Keys
from pymoe.checkpoints.settings import Settings
from pymoe.files.config import Config
from pymoe.files.model_file import Tensor
from pymoe.graph.values import Value
from pymoe.models.blocks.network import Network
from pymoe.vision.tower import Layout, Size, Tower, cut, standard_block

if TYPE_CHECKING:
    from PIL.Image import Image

_FRAME, _LANCZOS, _LONGEST_SIDE = "<fake_token_around_image>", 1, 4096
_NAMES = {
    "vision_model.embeddings.patch_embedding": "v.patch_embd",
    "vision_model.embeddings.position_embedding": "v.position_embd",
    "vision_model.post_layernorm": "v.post_ln",
    "connector.modality_projection.proj": "mm.model.fc",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")},
    **{"layer_norm1": "ln1", "layer_norm2": "ln2", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"},
}


class SmolVlm(Tower):
    projector_type, model_types = "idefics3", ("idefics3", "smolvlm")
    marker = placeholder = pad = "<image>"
    blocks, names = "vision_model.encoder.layers.", _NAMES

    def __init__(self, config: Config, tensors: Mapping[str, Tensor], most_tokens: int | None) -> None:
        up = tensors.get("blk.0.ffn_up.weight")
        if up and up.shape[-1] != config.integer("embedding_length"):  # early files have the two names swapped
            swaps = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
            tensors = {".".join(swaps.get(word, word) for word in name.split(".")): t for name, t in tensors.items()}
        super().__init__(config, tensors, most_tokens)
        self._side = config.integer("image_size", least=self.patch * self.merge, most=_LONGEST_SIDE)
        self._tile_tokens = (self._side // (self.patch * self.merge)) ** 2
        self._longest = min(config.integer("preproc_image_size", self._side, least=1), _LONGEST_SIDE)
        if most_tokens:
            self._longest = min(
                self._longest, self._side * max(int(max(most_tokens / self._tile_tokens - 1, 1) ** 0.5), 1)
            )

    def layout(self, size: Size) -> Layout:
        columns, rows = self._sizes(size)[1]
        pads = self.pad * self._tile_tokens
        lines = ["".join(f"{_FRAME}<row_{y + 1}_col_{x + 1}>{pads}" for x in range(columns)) for y in range(rows)]
        return Layout(("\n".join(lines) + "\n\n") * (rows * columns > 1) + f"{_FRAME}<global-img>{pads}{_FRAME}")

    def tiles(self, image: "Image") -> Iterator["Image"]:
        scaled, (columns, rows) = self._sizes(image.size)
        image = image.resize(scaled, _LANCZOS).resize((columns * self._side, rows * self._side), _LANCZOS)
        yield from cut(image, self._side) if rows * columns > 1 else ()
        yield image.resize((self._side, self._side), _LANCZOS)

    def positions(self, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
        return self._positions.reshape(rows, columns, -1), np.zeros((rows, columns, self.head_width // 2), np.float32)

    def encoder(self, h: Value, turns: Value) -> Value:
        for layer in self.net.layers():
            h = standard_block(layer, h, "gelu")
        return self.net.layer_norm("post_ln", h)

    def projector(self, net: Network, x: Value) -> Value:
        return net.linear("mm.model.fc", x)

    @classmethod
    def keys(cls, s: Settings, model: Settings, processor: Settings) -> Keys:
        s.expect(hidden_act="gelu_pytorch_tanh")
        side = s.count("image_size", default=224)
        longest = processor.section("size").count("longest_edge", default=4 * side)
        return {
            "image_size": side,
            "patch_size": s.count("patch_size", default=32),
            "embedding_length": s.count("hidden_size", default=1152),
            "attention.head_count": s.count("num_attention_heads", default=16),
            "attention.layer_norm_epsilon": s.real("layer_norm_eps", default=1e-6),
            "projector.scale_factor": model.count("scale_factor", default=2),
            "preproc_image_size": longest if processor.flag("do_image_splitting", True) else side,
        }

    @cached_property
    def _positions(self) -> np.ndarray:
        return self.table("position_embd", (self._side // self.patch) ** 2)

    def _sizes(self, size: Size) -> tuple[Size, Size]:
        """The image with its longer side at the model's length and the other even; and the tiles that cover that."""
        ratio, longest = size[0] / size[1], self._longest
        shorter = int(longest / ratio if ratio >= 1 else longest * ratio)
        shorter = max(shorter + shorter % 2, 1)
        along = -(-longest // self._side)
        across = max(-(-int(along * self._side / (longest / shorter)) // self._side), 1)
        return ((longest, shorter), (along, across)) if ratio >= 1 else ((shorter, longest), (across, along))
