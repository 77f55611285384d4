"""From final states to logits: by the whole output matrix, or in two passes that read far less of it."""

import math
from functools import cached_property

import numpy as np

from pymoe.engine.product import Product
from pymoe.engine.rough import RoughCopy
from pymoe.engine.runner import Runner
from pymoe.errors import InputError
from pymoe.graph.matrix import Matrix
from pymoe.kernels.selection import largest

#: Two passes find up to this many of the best tokens.
MOST_BEST = 128
#: A smaller matrix costs no more than the second pass does.
LEAST_BYTES = 64 << 20
#: Short replies never repay the copy.
ROWS_BEFORE_BUILDING = 16
_RESCORED_ROWS = 256
#: A token this far below the best has no weight worth finding.
_NEGLIGIBLE = 12


class OutputHead:
    """One thread uses it at a time."""

    def __init__(self, matrix: Matrix, cap: float, runner: Runner, is_exact: bool) -> None:
        self.matrix, self._cap, self._runner = matrix, cap, runner
        is_wide = matrix.format.block_bytes * 2 > matrix.format.block and matrix.columns % 32 == 0
        is_plain = matrix.bias is None and cap >= 0
        self.has_two_passes = not is_exact and is_wide and is_plain and matrix.slice_bytes >= LEAST_BYTES
        self._rough: RoughCopy | None = None
        self._rows_served = 0

    @classmethod
    def of(cls, runner: Runner, is_exact: bool) -> "OutputHead":
        return cls(runner.logits.op.matrices[0], runner.logits.op.options["cap"], runner, is_exact)

    @cached_property
    def whole(self) -> Product:
        return Product.of(self.matrix, self._runner, self._cap)

    def logits(self, states: np.ndarray) -> "Logits":
        return _StateLogits(self, states)

    def rough_copy(self) -> RoughCopy | None:
        """Asking for it builds it, a little each time."""
        self._rows_served += 1
        if not self.has_two_passes or self._rows_served <= ROWS_BEFORE_BUILDING:
            return None
        if self._rough and self._rough.is_ready:
            return self._rough
        try:
            with np.errstate(all="ignore"):
                self._rough = self._rough or RoughCopy(self.matrix, self._runner)
                self._rough.build_some()
        except (MemoryError, InputError, np.linalg.LinAlgError):  # the last two from weights that are not numbers
            self.has_two_passes, self._rough = False, None
        return None

    def rescored(self, state: np.ndarray, bounds: np.ndarray, offset: float, error: float, best: int) -> np.ndarray:
        """Exact logits wherever a bound could reach the `best` that many, and minus infinity elsewhere."""
        logits = np.full(len(bounds), -np.inf, np.float32)
        if not math.isfinite(offset + error):
            return self.whole(state)[0]
        first = largest(bounds, min(_RESCORED_ROWS, len(bounds)))
        found = np.sort(self._rescore(state, first, logits))
        # The best token gets a wider margin than the others.
        least = min(self._uncapped(max(found[-best], found[-1] - _NEGLIGIBLE)), self._uncapped(found[-1]) - 2 * error)
        bounds[first] = -np.inf
        others = np.flatnonzero(bounds >= np.float32(least - offset))
        if len(others) > len(bounds) // 8:  # gathering them would cost more than reading all
            return self.whole(state)[0]
        for start in range(0, len(others), _RESCORED_ROWS):
            self._rescore(state, others[start : start + _RESCORED_ROWS], logits)
        return logits

    @cached_property
    def _gathered(self) -> tuple[np.ndarray, Product]:
        rows = np.zeros((1, _RESCORED_ROWS, self.matrix.slices[0].shape[1]), np.uint8)
        matrix = Matrix(self.matrix.name, self.matrix.format, rows, self.matrix.scales)
        return rows[0], Product.of(matrix, self._runner, self._cap)

    def _rescore(self, state: np.ndarray, ids: np.ndarray, logits: np.ndarray) -> np.ndarray:
        rows, product = self._gathered
        np.take(self.matrix.slices[0], ids, axis=0, out=rows[: len(ids)], mode="clip")  # this mode makes no copy
        logits[ids] = found = product(state)[0, : len(ids)]
        return found

    def _uncapped(self, logit: float) -> float:
        return self._cap * math.atanh(min(max(logit / self._cap, -0.9999), 0.9999)) if self._cap else logit


class Logits:
    """A step's logits."""

    def __init__(self, whole: np.ndarray) -> None:
        #: float32 [rows, vocabulary].
        self.whole = whole

    def row(self, index: int, best: int = 1) -> np.ndarray:
        """For a caller to whom only the `best` that many matter. Others may be minus infinity."""
        return self.whole[index]


class _StateLogits(Logits):
    """Computed as they are asked for."""

    def __init__(self, head: OutputHead, states: np.ndarray) -> None:
        self._head, self._states = head, states
        self._bounds: tuple[np.ndarray, ...] | None = None

    @cached_property
    def whole(self) -> np.ndarray:  # type: ignore[override]
        return self._head.whole(self._states)

    def row(self, index: int, best: int = 1) -> np.ndarray:
        if best > MOST_BEST or not (rough := self._head.rough_copy()):
            return self.whole[index]
        self._bounds = self._bounds or rough.bounds(self._states)
        bounds, offset, error = (part[index] for part in self._bounds)
        return self._head.rescored(self._states[index : index + 1], bounds, float(offset), float(error), best)
