"""A step: what goes into it, what it can report, and the placement of experts that runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from pymoe.engine.cache import Context
from pymoe.engine.program import Program
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Op
from pymoe.kernels import _runtime


class Piece(NamedTuple):
    """Tokens to append to one context, of which the last `wanted` get logits."""

    context: Context
    ids: Sequence[int]
    wanted: int = 1
    #: By layer, integers [len(ids), k]: the experts that each token must run, padded with -1.
    forced: Mapping[int, np.ndarray] | None = None
    #: How many of the last, up to TENTATIVE, the context must be able to take back afterwards.
    tentative: int = 0


@dataclass
class Taps:
    """Asks a step for values by name and for each layer's routing, and receives them: an array for every step."""

    names: Sequence[str] = ()
    routing: bool = False
    #: float32 [tokens, heads, width].
    values: dict[str, list[np.ndarray]] = field(default_factory=dict)
    #: By layer, [tokens, the step's largest count], best first, padded with -1 and with 0.
    experts: dict[int, list[np.ndarray]] = field(default_factory=dict)
    weights: dict[int, list[np.ndarray]] = field(default_factory=dict)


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


class Work(NamedTuple):
    """One step, ready to run."""

    program: Program
    step: _runtime.Step
    pieces: Sequence[Piece]
    taps: Taps | None
    #: float32 [wanted, vocabulary], which the program's last stage writes.
    logits: np.ndarray

    @property
    def tokens(self) -> int:
        return sum(len(piece.ids) for piece in self.pieces)

    def rows(self, op: Op) -> slice | list[int]:
        """The tokens for which an op runs."""
        if op not in self.program.tail or len(self.logits) == self.tokens:
            return slice(None)
        ends = accumulate(len(piece.ids) for piece in self.pieces)
        return [row for piece, end in zip(self.pieces, ends, strict=True) for row in range(end - piece.wanted, end)]


class ExpertPlacement:
    """Made from a file and its graph, before any program is compiled.

    Those that hold experts elsewhere than in the file's map rewrite `Matrix.addresses`, and step in between stages.
    """

    #: Whether each layer's "glu" and "down" must be stages of their own.
    pauses = False
    #: Tokens in a step, if not the usual number.
    batch_tokens: int | None = None
    #: Kept by placements that read experts as they are picked.
    reads: ExpertReads | None = None
    #: What products read in place of the file's matrices.
    copies: Mapping[Matrix, Matrix] | None = None

    def run(self, work: Work) -> None:
        work.program.run(work.step)

    def check_file(self) -> None:
        """Raises an error where the file is known to have changed, so that its map must not be touched."""

    def wait_until_loaded(self) -> None:
        """Benchmarks call this before they start."""

    def close(self) -> None:
        """Stop threads and let go of memory."""
