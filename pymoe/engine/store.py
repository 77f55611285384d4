"""The store: where each matrix of a model is, and in which form. pymoe/placement/ decides that; programs read it here.

A matrix has three properties that are independent of each other:

- its **share**: the whole, or one MPI rank's part. A share is a view of the file, and so a `Matrix` like any other.
- its **layout**: the file's, or packed for this CPU's kernels. Both give the same bits.
- its **home**: the file's map, private memory, or the disk, from which it is fetched as it is needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from pymoe.engine.threads import Guard, Workers
from pymoe.files.model_file import ModelFile
from pymoe.graph.matrix import Key, Matrix
from pymoe.graph.values import Op
from pymoe.kernels._runtime import Kind
from pymoe.kernels.isa import chosen_kernels


class Weights(NamedTuple):
    """A file, and ops whose matrices lie in it or in the model's own file."""

    file: ModelFile
    ops: Sequence[Op]


class Transfer(Protocol):
    """Work that Python does for an op between stages: fetching its weights, or exchanging its sums among ranks."""

    #: How many stages, from the op's own on, it runs itself.
    stages: int

    def run(self, program: Any, step: Any, op: Op) -> None:
        """Called by the `Program` that runs the `Step`."""


@dataclass(frozen=True, eq=False)
class Held:
    """A matrix as the kernels reach it."""

    #: uintp [homes, slices]. 0 means "not here". With several homes, each NUMA node holds its own rows of every slice.
    addresses: np.ndarray
    #: The kernels' id of the layout, and the bytes from one row to the next.
    type: int
    stride: int
    #: Whatever keeps the addresses valid.
    memory: object = None
    #: For a matrix on the disk: brings in what a step needs, and rewrites the addresses.
    fetch: Transfer | None = None

    @classmethod
    def mapped(cls, matrix: Matrix) -> "Held":
        return cls(matrix.addresses[None], matrix.format.id, matrix.stride, matrix)


@dataclass
class ExpertReads:
    """Since the model was opened. An expert counts once in a step, however many of the step's tokens pick it."""

    budget: int
    hits: int = 0
    misses: int = 0
    bytes_read: int = 0

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.hits + self.misses, 1)


class Disk(Protocol):
    def begin(self) -> None:
        """Get ready for a run of a program that fetches."""

    def check_file(self) -> None: ...


class Loader(Protocol):
    def finish(self) -> None: ...

    def close(self) -> None: ...


class Store:
    """Serves every graph over a model's weights: its own, a draft head's, or one layer's experts run apart.

    Matrices are known by the bytes that they view. One that was never `put` is read where the file is mapped.
    """

    def __init__(self, workers: Workers) -> None:
        self.kernels, self.workers = chosen_kernels(), workers
        #: Held while a program runs, and while weights are packed in the background.
        self.turn = Guard()
        #: `version` grows with every `put`, and `runs` whenever a program asks for the turn.
        self.version = self.runs = 0
        #: Whether the model has given logits yet. Until then, no background work may compete with it.
        self.has_answered = False
        #: For each "down" op that sums only this rank's share, what adds the other ranks' to it.
        self.exchanges: dict[Op, Transfer] = {}
        #: Set under a memory budget.
        self.disk: Disk | None = None
        self.reads: ExpertReads | None = None
        self.loader: Loader | None = None
        #: The memory that the weights will take once they are loaded.
        self.weight_bytes = 0
        self._held: dict[tuple[Key, bool], Held] = {}

    @property
    def is_packed(self) -> bool:
        """Whether any matrix is packed by now."""
        return any(held.type != key.type for (key, _), held in self._held.copy().items())

    def put(self, matrix: Matrix, held: Held, is_table: bool = False) -> None:
        """Programs move to it with their next run. An embedding table is held apart from a head of the same bytes."""
        self._held[matrix.key, is_table] = held
        self.version += 1

    def held(self, op: Op) -> Sequence[Held | None]:
        """For each of the op's matrices; None where it is mapped."""
        return [self._held.get((matrix.key, op.kind == Kind.EMBED)) for matrix in op.matrices]

    def check_file(self) -> None:
        """Raise an error where a file that is read from is known to have changed."""
        if self.disk:
            self.disk.check_file()

    def wait_until_loaded(self) -> None:
        """Finish reading in and packing the weights now. Benchmarks call this before they start."""
        if self.loader:
            self.loader.finish()

    def close(self) -> None:
        loader, self.loader = self.loader, None
        if loader:
            loader.close()
