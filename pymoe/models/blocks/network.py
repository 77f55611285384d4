"""What an architecture is written with: the file's keys and tensors, checked as they are used."""

import math
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from pymoe.errors import ModelError
from pymoe.files.config import Config
from pymoe.files.model_file import Tensor
from pymoe.graph.functions import layer_norm, matmul, rms
from pymoe.graph.matrix import Factors, Matrix
from pymoe.graph.values import Graph, Value
from pymoe.kernels._runtime import Kind
from pymoe.kernels.isa import dequantize, has_kernels

#: Far above any real model's, and low enough that no product of sizes overflows in C.
MAX_WIDTH = 1 << 20

#: Other engines round activations or the KV cache by these. The model's result does not depend on them.
_ROUNDING_HINTS = ".input_scale", ".k_scale", ".v_scale"
_BLOCK = re.compile(r"blk\.([0-9]{1,9})\.")

Shape = tuple[int | None, ...]


class Tensors:
    """The tensors under one prefix. A name that is not in the file as it stands gets ".weight" added."""

    config: Config
    graph: Graph

    def __init__(self, network: "Network", prefix: str) -> None:
        self.network, self.config, self.graph, self.prefix = network, network.config, network.graph, prefix

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def tensor(self, name: str, shape: Shape | None = None) -> Tensor:
        """None in `shape` is any size. Dimensions of 1 in front may or may not be stored."""
        if (full_name := self._find(name)) is None:
            raise ModelError(f"the model lacks the tensor {self.prefix}{name}{'' if '.' in name else '.weight'}")
        tensor = self.network.tensors[full_name]
        self.network.used.add(full_name)
        if shape is None:
            return tensor
        extra = len(tensor.shape) - len(shape)
        found = (1,) * -extra + tensor.shape[max(extra, 0) :]
        fits = all(wanted in (None, size) for wanted, size in zip(shape, found, strict=True))
        if not fits or math.prod(found) != math.prod(tensor.shape) or 0 in found:
            implied = ", ".join("any" if size is None else str(size) for size in shape)
            raise ModelError(f"{tensor.name} has shape {tensor.shape}; the metadata implies ({implied})")
        return replace(tensor, shape=found, data=tensor.data.reshape(*found[:-1], -1))

    def ignore(self, *names: str) -> None:
        """Let the file hold tensors of those names, and any below them, although the model does not use them."""
        self.network.ignored.update(self.prefix + name for name in names)

    def vector(self, name: str, *sizes: int) -> np.ndarray:
        """A small tensor of one of those sizes, as flat float32."""
        tensor = self.tensor(name)
        if math.prod(tensor.shape) not in sizes:
            raise ModelError(f"{tensor.name} has shape {tensor.shape}; the metadata implies {sizes[0]} values")
        return dequantize(_runnable(tensor).data, tensor.format).reshape(-1)

    def optional(self, name: str, *sizes: int) -> np.ndarray | None:
        return self.vector(name, *sizes) if name in self else None

    def matrix(
        self,
        name: str,
        rows: int | None,
        columns: int | None,
        count: int = 1,
        *,
        scaled: bool = True,
        biased: bool = True,
        tall: bool = False,
    ) -> Matrix:
        """`count` stacked matrices, with the scale and the bias that the file gives them. Only tables are `tall`."""
        tensor = _runnable(self.tensor(name, (count, rows, columns)))
        if tensor.shape[2] > MAX_WIDTH or (tensor.shape[1] > 16 * MAX_WIDTH and not tall):
            raise ModelError(f"{tensor.name} has shape {tensor.shape}; rows may be at most {MAX_WIDTH} wide")
        return self._adjusted(name, Matrix(tensor.name, tensor.format, tensor.data), scaled, biased)

    def fused(self, name: str, parts: Mapping[str, int], columns: int, count: int = 1) -> list[Matrix]:
        """The parts, with those numbers of rows, of a fused matrix. A part may have kept its own scale and bias."""
        whole, matrices, start = self.matrix(name, sum(parts.values()), columns, count), [], 0
        for part, rows in parts.items():
            matrices.append(self._adjusted(part, whole.row_range(start, start + rows)))
            start += rows
        return matrices

    def linear(self, name: str, x: Value, rows: int | None = None) -> Value:
        return matmul(self.matrix(name, rows, x.size), x).named(name)

    def norm(self, name: str, x: Value) -> Value:
        """RMSNorm of each head."""
        return rms(x, self.network.epsilon, self.vector(name, x.width, x.size)).named(name)

    def layer_norm(self, name: str, x: Value, epsilon: float | None = None) -> Value:
        weight, bias = self.vector(name, x.size), self.optional(f"{name}.bias", x.size)
        return layer_norm(x, epsilon or self.network.epsilon, weight, bias).named(name)

    def table(self, name: str, width: int) -> np.ndarray:
        """A small tensor as float32 [rows, width]."""
        if (shape := self.tensor(name).shape)[-1] != width:
            raise ModelError(f"{self.tensor(name).name} has shape {shape}; the metadata implies rows of {width}")
        return self.vector(name, math.prod(shape)).reshape(-1, width)

    def _adjusted(self, name: str, matrix: Matrix, scaled: bool = True, biased: bool = True) -> Matrix:
        count = matrix.count
        if scaled and f"{name}.scale" in self:
            matrix = replace(matrix, scales=np.resize(self.vector(f"{name}.scale", count, 1), count))
        if biased and f"{name}.bias" in self:
            matrix = replace(matrix, bias=self.vector(f"{name}.bias", count * matrix.rows).reshape(count, -1))
        if any(own := [factors.get(self.prefix + name) for factors in self.network.adapters]):
            inherited = matrix.adapters or [None] * len(own)
            matrix = replace(matrix, adapters=tuple(new or old for new, old in zip(own, inherited, strict=True)))
        return matrix

    def _find(self, name: str) -> str | None:
        candidates = f"{self.prefix}{name}.weight", self.prefix + name
        return next((candidate for candidate in candidates if candidate in self.network.tensors), None)


class Layer(Tensors):
    def __init__(self, network: "Network", index: int) -> None:
        super().__init__(network, f"blk.{index}.")
        self.index = index

    def integer(self, key: str, default: int | None = None) -> int:
        """This layer's entry of a key that is a scalar or has one entry per block."""
        if default is not None and key not in self.config:
            return default
        return self.network.per_block(key)[self.index]

    @property
    def heads(self) -> int:
        if not (heads := self.integer("attention.head_count")):
            raise ModelError(f"{self.config.full_key('attention.head_count')} is 0 for layer {self.index}")
        return heads

    @property
    def kv_heads(self) -> int:
        return self.integer("attention.head_count_kv", self.heads)

    @property
    def head_width(self) -> int:
        return self.config.integer("attention.key_length", self.network.width // self.heads, least=1, most=MAX_WIDTH)

    def draft_norm(self, h: Value, name: str = "nextn.shared_head_norm") -> Value:
        """A draft head's last norm, or else the model's."""
        return self.norm(name, h) if name in self else self.network.norm("output_norm", h)

    def is_local(self, period: int | None = None) -> bool:
        """Whether the layer has a window: by a flag for each layer, or all but every `period`-th."""
        key = "attention.sliding_window_pattern"
        if period is None or key in self.config:
            if not isinstance(self.config.raw(key), int):
                return bool(self.integer(key))
            period = self.config.integer(key)
        return not period or (self.index + 1) % period != 0


class Network(Tensors):
    """The model as a whole, while its graph is recorded."""

    def __init__(
        self, config: Config, tensors: Mapping[str, Tensor], adapters: Sequence[Mapping[str, Factors]] = ()
    ) -> None:
        """Each of `adapters` has its factors under the names of the matrices, without ".weight"."""
        self.config, self.tensors, self.adapters, self.graph = config, tensors, adapters, Graph()
        #: The names of the tensors that have been read, and the starts of those that are known not to matter.
        self.used: set[str] = set()
        self.ignored: set[str] = set()
        super().__init__(weakref.proxy(self), "")  # a cycle would keep the file mapped
        self.width = config.integer("embedding_length", least=1, most=MAX_WIDTH)
        self._per_block: dict[str, list[int]] = {}

    @cached_property
    def embeddings(self) -> Matrix:
        return self.matrix("token_embd", None, self.width)

    @cached_property
    def epsilon(self) -> float:
        key, other = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
        key = other if key not in self.config and other in self.config else key
        if (epsilon := self.config.real(key)) < 0:
            raise ModelError(f"{self.config.full_key(key)} is {epsilon}; expected a small positive number")
        return epsilon

    def refuse_unread(self) -> None:
        """Refuse a tensor that the model's author may have meant to count: a layer's, or a companion of a used one.

        The rest are other networks in the same file, such as a draft head or a vision encoder.
        """
        stems = {name.rpartition(".")[0] for name in self.used}
        for name, tensor in self.tensors.items():
            starts = accumulate(name.split("."), "{}.{}".format)
            if name in self.used or name.endswith(_ROUNDING_HINTS) or not self.ignored.isdisjoint(starts):
                continue
            block = _BLOCK.match(name)
            if int(block[1]) < self.config.layer_count if block else name.rpartition(".")[0] in stems:
                raise ModelError(
                    f"the file has the tensor {tensor.name!r:.100}, which no {self.config.architecture} model that "
                    "pymoe knows uses; without it the results would be wrong"
                )

    def per_block(self, key: str) -> list[int]:
        if key not in self._per_block:
            self._per_block[key] = self.config.integers(key, most=MAX_WIDTH)
        return self._per_block[key]

    def embed(self, table: Matrix | None = None, by_position: bool = False) -> Value:
        """A table's row for each token: that of its id, or of its position."""
        table = table or self.embeddings
        rows = self.graph.record(
            Kind.EMBED, (), 1, table.columns, matrices=(table,), boundary=0, by_position=by_position
        )
        return rows.named(table.name.removesuffix(".weight"))

    def layers(self, drafts: bool = False) -> Iterator[Layer]:
        for index in range(self.config.block_count if drafts else self.config.layer_count):
            self.graph.layer = index
            yield Layer(self, index)
        self.graph.layer = None

    def logits(self, h: Value, scale: float = 1, cap: float = 0) -> Value:
        """The final norm and the head, which is the embedding unless the file has its own."""
        return matmul(self.head if scale == 1 else self.head.times(scale), self.norm("output_norm", h), cap)

    @cached_property
    def head(self) -> Matrix:
        return self.matrix("output", self.embeddings.rows, self.width) if "output" in self else self.embeddings


def _runnable(tensor: Tensor) -> Tensor:
    if not has_kernels(tensor.format):
        raise ModelError(f"{tensor.name} is stored as {tensor.format.name}, which pymoe cannot run")
    return tensor
