"""Where a model's experts live. By default they stay in the mapped file, and the system keeps them in memory."""

import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pymoe import _runtime, system
from pymoe.engine.program import Program
from pymoe.files.model_file import ModelFile
from pymoe.graph.values import Graph, Op

if TYPE_CHECKING:
    from pymoe.engine.runner import Piece, Taps

#: Weights fit if they take less than this share of the available memory.
FITTING_SHARE = 0.9
# A few milliseconds from a disk: the thread soon notices that the model was closed.
_PREFAULT_BYTES = 16 << 20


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
    pieces: Sequence["Piece"]
    taps: "Taps | None"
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

    def run(self, work: Work) -> None:
        work.program.run(work.step)

    def check_file(self) -> None:
        """Raises an error where the file is known to have changed, so that its map must not be touched."""

    def wait_until_loaded(self) -> None:
        """Benchmarks call this before they start."""

    def close(self) -> None:
        """Stop threads and let go of memory."""


class MappedExperts(ExpertPlacement):
    """A thread brings the weights in behind the first tokens, if they fit."""

    def __init__(self, file: ModelFile, graph: Graph) -> None:
        # Embeddings are read a row at a time, unless they are also the head.
        names = {matrix.name for op in graph.ops if op.kind != "embed" for matrix in op.matrices}
        weights = [tensor.data.reshape(-1) for name, tensor in file.tensors.items() if name in names]
        fits = sum(part.nbytes for part in weights) < FITTING_SHARE * system.available_memory()
        for part in weights if fits else ():
            system.prefer_huge_pages(part)
        self._closed = threading.Event()
        arguments = weights if fits else [], self._closed
        self._loader = threading.Thread(target=_prefault, args=arguments, name="pymoe-loader", daemon=True)
        with suppress(RuntimeError):  # with no room for a thread, weights come in as they are used
            self._loader.start()

    def wait_until_loaded(self) -> None:
        if self._loader.is_alive():
            self._loader.join()

    def close(self) -> None:
        self._closed.set()
        if self._loader is not threading.current_thread():
            self.wait_until_loaded()


def _prefault(weights: Iterable[np.ndarray], closed: threading.Event) -> None:
    system.interleave_own_reads()
    for part in weights:
        for start in range(0, len(part), _PREFAULT_BYTES):
            if closed.is_set():
                return
            system.prefault(part[start : start + _PREFAULT_BYTES])
