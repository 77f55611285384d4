"""Dividing a memory budget among the dense weights, a step's working memory and the cache of experts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pymoe.engine.costs import working_bytes
from pymoe.engine.store import Weights
from pymoe.errors import InputError
from pymoe.files.model_file import ModelFile
from pymoe.files.reader import SECTOR, whole_sectors
from pymoe.files.sizes import format_size
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Graph
from pymoe.kernels._runtime import Kind
from pymoe.placement.weights import Experts, Inventory, stored_bytes

#: A prompt reads most experts once for each step, so steps are as long as their share of the budget allows.
_WORKING_SHARE, _FEWEST_TOKENS, _MOST_TOKENS = 0.1, 512, 4096


def frame_bytes(layer: Experts) -> int:
    """Room for one expert, wherever in a sector its matrices begin."""
    return sum(matrix_room(matrix) for matrix in layer.matrices)


def matrix_room(matrix: Matrix) -> int:
    """A rank's share of the columns is read with the bytes between its rows."""
    return whole_sectors(matrix.rows * matrix.stride) + SECTOR


@dataclass(frozen=True)
class Division:
    budget: int
    #: By size, the number of frames. Layers whose experts are of one size share theirs.
    frames: dict[int, int]
    batch_tokens: int
    working_bytes: int

    @property
    def cache_bytes(self) -> int:
        return sum(size * count for size, count in self.frames.items())


class Footprint(Inventory):
    """The memory that a model's weights, and its drafters', take under a budget and without one."""

    def __init__(self, file: ModelFile, graph: Graph, drafters: Sequence[Weights] = ()) -> None:
        super().__init__([Weights(file, graph.ops), *drafters])
        self.weight_bytes = sum(map(stored_bytes, self.multiplied))
        self.shared_bytes = sum(map(stored_bytes, self.dense))
        self._experts: Counter[int] = Counter()
        for layer in self.layers:
            self._experts[frame_bytes(layer)] += max(len(layer.matrices[0].present), 1)
        self.expert_bytes = sum(size * count for size, count in self._experts.items())
        self.least_budget = self.shared_bytes + sum(self._experts)
        # A row of a table takes a sector or two of its own.
        rows = sum(op.heads for op in graph.ops if op.kind == Kind.EMBED)
        self._token_bytes = working_bytes(graph) + rows * 2 * SECTOR

    def divide(self, budget: int) -> Division:
        if budget < self.least_budget:
            raise InputError(
                f"the memory budget is {format_size(budget)}; this model needs at least "
                f"{format_size(self.least_budget)} for the weights that every token reads"
            )
        tokens = min(max(int(_WORKING_SHARE * budget) // self._token_bytes, _FEWEST_TOKENS), _MOST_TOKENS)
        working = min(tokens * self._token_bytes, int(_WORKING_SHARE * budget), budget - self.least_budget)
        spare = budget - self.least_budget - working
        frames = {size: min(1 + count * spare // self.expert_bytes, count) for size, count in self._experts.items()}
        return Division(budget, frames, tokens, working)
