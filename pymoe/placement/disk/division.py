"""Dividing a memory budget among the shared weights, a step's working memory and the cache of experts."""

import re
from collections import Counter
from dataclasses import dataclass

from pymoe.errors import InputError
from pymoe.files.model_file import ModelFile, Tensor
from pymoe.files.reader import SECTOR, Extent, Locator, whole_sectors
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Graph, Mixture
from pymoe.kernels._runtime import Kind

_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]*)?|\.[0-9]+)\s*(?:([KMGT])i?)?B?\s*", re.IGNORECASE | re.ASCII)
_UNITS = ("", "K", "M", "G", "T")
#: A prompt reads most experts once for each step, so steps are as long as their share of the budget allows.
_WORKING_SHARE, _FEWEST_TOKENS, _MOST_TOKENS = 0.1, 512, 4096
#: About this many of a model's widest values are alive at once.
_LIVE_VALUES = 4


def parse_size(size: int | str, name: str = "the memory budget") -> int:
    """Bytes, from a number of them or from a text such as 1500M or 4.5GiB. Units are powers of 1024."""
    count = 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        count = int(float(match[1]) * 1024 ** _UNITS.index((match[2] or "").upper()))
    elif hasattr(size, "__index__") and not isinstance(size, bool):
        count = int(size)
    if count < 1:
        raise InputError(f"{name} is {size!r:.40}; expected a size such as 1500M or 4G")
    return count


def format_size(size: int) -> str:
    """As `parse_size` reads it, and never less than the size."""
    power = max(power for power in range(len(_UNITS)) if not power or size >= 10 * 1024**power)
    return f"{-(-size // 1024**power)}{_UNITS[power]}"


def slot_bytes(mixture: Mixture) -> int:
    """Room for one expert, wherever in a sector its matrices begin."""
    return sum(matrix_room(matrix) for matrix in mixture.matrices)


def matrix_room(matrix: Matrix) -> int:
    return whole_sectors(matrix.slice_bytes) + SECTOR


def extent_of(tensor: Tensor) -> Extent:
    return Extent(tensor.path, tensor.offset, tensor.nbytes)


@dataclass(frozen=True)
class Division:
    budget: int
    #: By size, the number of slots. Layers whose experts are of one size share theirs.
    slots: dict[int, int]
    batch_tokens: int
    working_bytes: int

    @property
    def cache_bytes(self) -> int:
        return sum(size * count for size, count in self.slots.items())


class Footprint:
    """A model's weights, by the way in which a budget holds them."""

    def __init__(self, file: ModelFile, graph: Graph) -> None:
        locator = self.locator = Locator(file)

        def home(matrix: Matrix) -> Tensor | None:
            return locator.tensor_at(matrix.slices[0].ctypes.data)

        #: Read an expert at a time. The experts of the other layers are tiny, and were decoded at load.
        self.mixtures = [mixture for mixture in graph.mixtures.values() if all(map(home, mixture.matrices))]
        routed = {op for mixture in self.mixtures for op in (mixture.glu, mixture.down)}
        #: Every token reads these whole.
        self.shared = {
            tensor: None
            for op in graph.ops
            if op.kind != Kind.EMBED and op not in routed
            for matrix in op.matrices
            for address in matrix.addresses.tolist()
            if (tensor := locator.tensor_at(address))
        }.keys()
        #: Embeddings that are not also the head: a token reads one row.
        tables = {matrix: home(matrix) for op in graph.ops if op.kind == Kind.EMBED for matrix in op.matrices}
        self.tables = {matrix: tensor for matrix, tensor in tables.items() if tensor and tensor not in self.shared}

        self.shared_bytes = sum(extent_of(tensor).span for tensor in self.shared)
        self._experts: Counter[int] = Counter()
        for mixture in self.mixtures:
            self._experts[slot_bytes(mixture)] += mixture.experts
        self.expert_bytes = sum(size * count for size, count in self._experts.items())
        self.least_budget = self.shared_bytes + sum(self._experts)

        widest = max(op.heads * op.width for op in graph.ops[:-1] if op.kind != Kind.CONSTANT)
        picks = max((mixture.count * mixture.glu.width for mixture in graph.mixtures.values()), default=0)
        self._token_bytes = 4 * (_LIVE_VALUES * widest + picks)

    def divide(self, budget: int) -> Division:
        if budget < self.least_budget:
            raise InputError(
                f"the memory budget is {format_size(budget)}; this model needs at least "
                f"{format_size(self.least_budget)} for the weights that every token reads"
            )
        tokens = min(max(int(_WORKING_SHARE * budget) // self._token_bytes, _FEWEST_TOKENS), _MOST_TOKENS)
        working = min(tokens * self._token_bytes, int(_WORKING_SHARE * budget), budget - self.least_budget)
        spare = budget - self.least_budget - working
        slots = {size: min(1 + count * spare // self.expert_bytes, count) for size, count in self._experts.items()}
        return Division(budget, slots, tokens, working)
