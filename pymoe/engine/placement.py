"""Where a model's experts live. By default they stay in the mapped file, and the system keeps them in memory."""

import threading
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from pymoe import _runtime, system
from pymoe.engine.program import Program
from pymoe.files.model_file import ModelFile
from pymoe.graph.values import Graph

if TYPE_CHECKING:
    from pymoe.engine.runner import Piece

# A few milliseconds from a disk: the thread soon notices that the model was closed.
_PREFAULT_BYTES = 16 << 20


class ExpertPlacement:
    """Other placements hold experts elsewhere: they rewrite `Matrix.addresses`, and step in between stages."""

    #: Whether each layer's "glu" and "down" must be stages of their own.
    pauses = False
    #: Tokens in a step, if not the usual number.
    batch_tokens: int | None = None

    def open(self, file: ModelFile, graph: Graph) -> None:
        """Called once, before any program is compiled."""

    def run(self, program: Program, step: _runtime.Step, pieces: Sequence["Piece"]) -> None:
        program.run(step)

    def wait_until_loaded(self) -> None:
        """Benchmarks call this before they start."""

    def close(self) -> None:
        """Stop threads and let go of memory."""


class MappedExperts(ExpertPlacement):
    """A thread brings the weights in behind the first tokens, if they fit."""

    def open(self, file: ModelFile, graph: Graph) -> None:
        # Embeddings are read a row at a time, unless they are also the head.
        names = {matrix.name for op in graph.ops if op.kind != "embed" for matrix in op.matrices}
        weights = [tensor.data.reshape(-1) for name, tensor in file.tensors.items() if name in names]
        fits = sum(part.nbytes for part in weights) < 0.9 * system.available_memory()
        for part in weights if fits else ():
            system.prefer_huge_pages(part)
        self._closed = threading.Event()
        arguments = weights if fits else [], self._closed
        self._loader = threading.Thread(target=_prefault, args=arguments, name="pymoe-loader", daemon=True)
        self._loader.start()

    def wait_until_loaded(self) -> None:
        self._loader.join()

    def close(self) -> None:
        self._closed.set()
        if self._loader is not threading.current_thread():
            self._loader.join()


def _prefault(weights: Iterable[np.ndarray], closed: threading.Event) -> None:
    for part in weights:
        for start in range(0, len(part), _PREFAULT_BYTES):
            if closed.is_set():
                return
            system.prefault(part[start : start + _PREFAULT_BYTES])
