"""The output head: the one place where final states become logits."""

from collections.abc import Iterator

import numpy as np

from pymoe.engine.product import Product
from pymoe.engine.rough import RoughCopy
from pymoe.engine.store import Store
from pymoe.errors import InputError
from pymoe.graph.matrix import Matrix

#: Guesses from a smaller matrix would gain nothing from a rough copy.
LEAST_BYTES = 64 << 20


class OutputHead:
    """Multiplies by the whole output matrix, and caps the logits softly at `cap` unless that is 0."""

    def __init__(self, matrix: Matrix, cap: float, store: Store) -> None:
        self.matrix, self.cap, self._store = matrix, cap, store
        self.product = Product.of(matrix, store, cap)
        self.rough: RoughCopy | None = None

    def __call__(self, states: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """[rows, width] -> float32 [rows, vocabulary]."""
        return self.product(states, out=out)

    def guess(self, state: np.ndarray, vocabulary: int) -> int:
        """For a draft: the likeliest of the first `vocabulary` tokens. A rough copy may miss it."""
        return int((self.rough.logits(state, vocabulary) if self.rough else self(state)[0, :vocabulary]).argmax())

    def prepare_guesses(self) -> Iterator[None]:
        """Build the rough copy, where one gains. It yields after each short piece of the work."""
        matrix = self.matrix
        is_wide = matrix.format.block_bytes * 2 > matrix.format.block and matrix.columns % 32 == 0
        if not is_wide or matrix.bias is not None or matrix.slice_bytes < LEAST_BYTES:
            return
        try:
            rough = RoughCopy(matrix, self.cap, self._store.workers)
            yield from rough.build()
        except (InputError, np.linalg.LinAlgError):  # from weights that are not numbers
            return
        self.rough = rough
