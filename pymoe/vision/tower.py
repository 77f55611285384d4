"""What the vision encoders share. Each is a transformer over an image's patches, and then a projector.

An image is cut into tiles, which are encoded apart. A tile's patches go in squares of `merge` by `merge`, and each
square becomes one token.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from pymoe.checkpoints.names import Keys
from pymoe.checkpoints.settings import Settings
from pymoe.checkpoints.weight import F32, Weight
from pymoe.errors import ModelError
from pymoe.files.config import Config
from pymoe.files.model_file import Tensor
from pymoe.graph.attention import attend_all
from pymoe.graph.functions import matmul
from pymoe.graph.matrix import Matrix
from pymoe.graph.options import Activation
from pymoe.graph.values import Value
from pymoe.models.blocks.attention import project
from pymoe.models.blocks.experts import dense
from pymoe.models.blocks.network import Layer, Network

if TYPE_CHECKING:
    from PIL.Image import Image

#: Width and height.
Size = tuple[int, int]


class Layout(NamedTuple):
    """How an image stands in a prompt: the text that replaces `Tower.placeholder`, and the `grid` of a `Picture`."""

    text: str
    grid: tuple[int, int] | None = None


class Tower(ABC):
    """One kind of encoder, over an `mmproj` file's keys and tensors without their prefixes `vision.` and `v.`."""

    #: As GGUF names it, and the `model_type`s of its checkpoints.
    projector_type: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    #: What a chat template writes for an image, the token in it that the image replaces, and the token of a square.
    marker: ClassVar[str]
    placeholder: ClassVar[str]
    pad: ClassVar[str]
    #: From a checkpoint's names to the file's. A block's begin with `blocks`, and its number. Suffixes are kept.
    blocks: ClassVar[str]
    names: ClassVar[Mapping[str, str]]
    usual_merge: ClassVar[int] = 2

    def __init__(self, config: Config, tensors: Mapping[str, Tensor], most_tokens: int | None) -> None:
        """`most_tokens` is the user's limit for one image."""
        self.config, self.most_tokens = config, most_tokens
        self.patch = config.integer("patch_size", least=1, most=256)
        merge = config.integer("projector.scale_factor", self.usual_merge, least=1, most=16)
        self.merge = config.integer("spatial_merge_size", merge, least=1, most=16)
        self._mean, self._spread = (_per_colour(config, f"image_{name}") for name in ("mean", "std"))
        self.net, after = Network(config, tensors), Network(config, tensors)
        self.width, self.head_width = self.net.width, Layer(self.net, 0).head_width
        if self.head_width % 4:
            raise ModelError(f"the vision encoder has heads of {self.head_width} values; expected a multiple of 4")
        pixels = 3 * self.patch**2
        parts = self.net.graph.input(pixels + self.width + self.head_width).split(pixels, self.width, self.head_width)
        #: The graphs: from `rows` to the patches' states, and from `merged` states to the tokens' embeddings.
        self.states = self.encoder(self._embedded(parts[0]) + parts[1], parts[2]).copy()
        self.net.refuse_unread()
        square = self.merged(np.zeros((self.merge**2, self.states.size), np.float32))
        self.embeddings = self.projector(after, after.graph.input(square.shape[1])).copy()

    @abstractmethod
    def layout(self, size: Size) -> Layout: ...

    @abstractmethod
    def tiles(self, image: "Image") -> Iterator["Image"]:
        """In the order of their tokens. Each side is a multiple of a square's."""

    @abstractmethod
    def positions(self, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
        """For a tile of that many patches: their position embeddings, and their angles for RoPE."""

    @abstractmethod
    def encoder(self, h: Value, turns: Value) -> Value: ...

    @abstractmethod
    def projector(self, net: Network, x: Value) -> Value: ...

    @classmethod
    @abstractmethod
    def keys(cls, s: Settings, model: Settings, processor: Settings) -> Keys:
        """The file's own keys, from the checkpoint's `vision_config`, its whole config, and its image processor's."""

    @classmethod
    def converted(cls, name: str, weight: Weight, s: Settings) -> dict[str, Weight]:
        """The tensors that one of a checkpoint becomes, given its name by `names`."""
        return {name: weight}

    def rows(self, tile: "Image") -> np.ndarray:
        """The encoder's input: each patch's pixels, position embedding, cosines and sines, square by square."""
        rows, columns, side = tile.height // self.patch, tile.width // self.patch, self.patch
        pixels = self.rounded(
            self.rounded(self.rounded(np.asarray(tile, np.float32) / 255) - self._mean) / self._spread
        )
        patches = pixels.reshape(rows, side, columns, side, 3).transpose(0, 2, 4, 1, 3).reshape(rows, columns, -1)
        embeddings, angles = self.positions(rows, columns)
        grid = np.concatenate([patches, embeddings, np.cos(angles), np.sin(angles)], axis=2, dtype=np.float32)
        squares = grid.reshape(rows // self.merge, self.merge, columns // self.merge, self.merge, -1).swapaxes(1, 2)
        return squares.reshape(rows * columns, -1)

    def rounded(self, pixels: np.ndarray) -> np.ndarray:
        """Pixels in the precision in which the model's processor normalises them."""
        return pixels

    def merged(self, states: np.ndarray) -> np.ndarray:
        """A row for each square."""
        return states.reshape(-1, self.merge**2 * states.shape[1])

    def patches(self, model: Value, features: np.ndarray) -> dict[str, tuple[bool, np.ndarray]]:
        """What an image's tokens change in the model: by tap, whether it is added to or replaced, and the numbers."""
        return {"token_embd": (False, features)}

    def is_seen_together(self, model: Value) -> bool:
        """Whether the model lets an image's tokens see each other both ways."""
        return False

    def table(self, name: str, rows: int) -> np.ndarray:
        if len(table := self.net.table(name, self.width)) != rows:
            raise ModelError(f"the vision encoder's {name} has {len(table)} rows; its metadata implies {rows}")
        return table

    def angles(self, coordinates: np.ndarray, theta: float) -> np.ndarray:
        """[rows, columns, pairs]: half of the pairs turn by the first of the two coordinates, and half by the other."""
        frequencies = self.config.real("rope.freq_base", theta) ** -np.linspace(0, 1, self.head_width // 4, False)
        return np.concatenate([each[..., None] * frequencies for each in coordinates], axis=2)

    def _embedded(self, pixels: Value) -> Value:
        """Qwen's has a second matrix for a video's second frame, which for an image is the same."""
        names = [name for name in ("patch_embd.weight", "patch_embd.weight.1") if name in self.net] or ["patch_embd"]
        weights = np.sum([self.net.vector(name, self.width * pixels.size) for name in names], axis=0)
        bias = self.net.optional("patch_embd.bias", self.width)
        matrix = Matrix("patch_embd", F32, weights.reshape(1, self.width, -1).view(np.uint8))
        return matmul(matrix if bias is None else replace(matrix, bias=bias[None]), pixels)


def standard_block(
    layer: Layer, h: Value, activation: Activation, turn: Callable[[Value], Value] | None = None
) -> Value:
    """Attention and a feed-forward network, each behind a LayerNorm. `turn` is RoPE."""
    q, k, v = project(layer, layer.layer_norm("ln1", h))
    h = h + layer.linear("attn_out", attend_all(turn(q), turn(k), v) if turn else attend_all(q, k, v), h.size)
    return h + dense(layer, layer.layer_norm("ln2", h), activation)


def cut(image: "Image", side: int) -> Iterator["Image"]:
    """Square tiles, row by row."""
    for top in range(0, image.height, side):
        for left in range(0, image.width, side):
            yield image.crop((left, top, left + side, top + side))


def _per_colour(config: Config, key: str) -> np.ndarray:
    values = np.asarray(config.raw(key))
    if values.shape != (3,) or values.dtype.kind not in "fiu" or (key == "image_std" and not values.all()):
        raise ModelError(f"the vision encoder's {key} is not three usable numbers")
    return values.astype(np.float32)
