"""Experts that stay in the mapped file, which the system keeps in memory."""

import threading
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from pymoe import system
from pymoe.engine.step import ExpertPlacement
from pymoe.files.model_file import ModelFile
from pymoe.graph.values import Graph
from pymoe.kernels._runtime import Kind

#: Weights fit if they take less than this share of the available memory.
FITTING_SHARE = 0.9
# A few milliseconds from a disk: the thread soon notices that the model was closed.
_PREFAULT_BYTES = 16 << 20


class MappedExperts(ExpertPlacement):
    """A thread brings the weights in behind the first tokens, if they fit."""

    def __init__(self, file: ModelFile, graph: Graph) -> None:
        # Embeddings are read a row at a time, unless they are also the head.
        names = {matrix.name for op in graph.ops if op.kind != Kind.EMBED for matrix in op.matrices}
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
