"""A two-bit copy of the output matrix, from which tokens are guessed. It reads a third of a 6-bit matrix's bytes.

With columns scaled to one spread, a state splits into a part along the matrix's main directions, which a narrow side
matrix scores almost exactly, and a rest, which the copy scores. The best few rows are then scored exactly.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from pymoe.crew import Crew
from pymoe.engine.product import Product
from pymoe.engine.store import Held, Store
from pymoe.engine.threads import Workers
from pymoe.files.formats import format_named
from pymoe.graph.functions import matmul
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Graph
from pymoe.kernels import _quantize
from pymoe.kernels._kernels import PACKED, PANEL_ROWS
from pymoe.kernels._runtime import address, leaders
from pymoe.kernels.isa import dequantize
from pymoe.kernels.quantize import quantize
from pymoe.system import reserve

#: Rows are ranked by their estimate plus this many standard deviations of their own error.
_MARGIN = 1
_SIDE_COLUMNS, _DIRECTIONS, _CANDIDATES = 32, 30, 64
#: A task takes about 2 ms.
_SAMPLE_ROWS, _TASK_ROWS = 2048, 256
_PAIRS, _BYTES = format_named("TQ2_0"), format_named("Q8_0")


class RoughCopy:
    """One thread uses it at a time."""

    def __init__(self, matrix: Matrix, cap: float, workers: Workers) -> None:
        self._matrix, self._store = replace(matrix, scales=None), Store(workers)
        self._scale = np.float32(1 if matrix.scales is None else matrix.scales[0])
        sample = dequantize(matrix.slices[0][:: max(matrix.rows // _SAMPLE_ROWS, 1)], matrix.format)
        with np.errstate(all="ignore"):
            self._mean, self._spread = sample.mean(0), sample.std(0) + np.float32(1e-12)
            sample = (sample - self._mean) / self._spread
            self._directions = _main_directions(sample)
            self._strengths = (sample @ self._directions.T).std(0) + np.float32(1e-12)
        self._padded = -(-matrix.columns // _PAIRS.block) * _PAIRS.block
        self._pairs = reserve(matrix.rows * _PAIRS.row_bytes(self._padded)).reshape(1, matrix.rows, -1)
        self._side = np.empty((1, matrix.rows, _BYTES.row_bytes(_SIDE_COLUMNS)), np.uint8)
        rest, along = Graph().input(self._padded + _SIDE_COLUMNS).split(self._padded, _SIDE_COLUMNS)
        pairs = Matrix("rough", _PAIRS, self._pairs)
        scores = matmul(pairs, rest) + matmul(Matrix("side", _BYTES, self._side), along)
        # Where the CPU has a packed layout, only that is written, and `_pairs` takes no memory.
        self._stride = self._store.kernels.packed_bytes(_PAIRS.id, PANEL_ROWS, self._padded) // PANEL_ROWS
        self._packed = reserve((matrix.rows + PANEL_ROWS) * self._stride)
        if self._stride:
            self._store.put(
                pairs, Held(np.array([[address(self._packed)]], np.uintp), _PAIRS.id + PACKED, self._stride)
            )
        self._estimate = Product(scores, self._store, capacity=1)
        self._candidates = np.zeros((1, _CANDIDATES, matrix.slices[0].shape[1]), np.uint8)
        self._rescore = Product.of(Matrix("candidates", matrix.format, self._candidates), self._store, cap, capacity=1)

    def build(self) -> Iterator[None]:
        """Yields after each task for every thread."""
        crew = Crew(self._store.workers.count - 1, "pymoe-rough")
        for start in range(0, self._matrix.rows, rows := _TASK_ROWS * (crew.count + 1)):
            self._encode(start, min(start + rows, self._matrix.rows), crew)
            yield

    def logits(self, state: np.ndarray, vocabulary: int | None = None) -> np.ndarray:
        """For a state [1, width]: logits for the few tokens that the copy ranks best, minus infinity for others."""
        state = state * self._scale
        # Not `@`, which may wake another library's threads.
        along = np.einsum("kc,c", self._directions, scaled := state[0] * self._spread)
        rest = scaled - np.einsum("kc,k", self._directions, along)
        inputs = np.zeros((1, self._padded + _SIDE_COLUMNS), np.float32)
        inputs[0, : len(rest)], inputs[0, self._padded : -2] = rest, along * self._strengths
        # The format's levels are -1 to 2, and the copy's half a step lower.
        inputs[0, -2:] = -rest.sum() / 2, _MARGIN * np.sqrt(np.square(rest).sum())
        logits = self._estimate(inputs)[0, :vocabulary]
        ids = [id for id, _ in leaders(logits, _CANDIDATES)]
        self._candidates[0, : len(ids)] = self._matrix.slices[0][ids]
        logits.fill(-np.inf)
        logits[ids] = self._rescore(state)[0, : len(ids)]
        return logits

    @np.errstate(all="ignore")
    def _encode(self, start: int, stop: int, crew: Crew) -> None:
        part, directions = self._matrix.row_range(start, stop), self._directions / self._spread
        along = Product.of(part, self._store, capacity=_DIRECTIONS)(directions).T - (directions * self._mean).sum(1)
        # The rest of a state is orthogonal to the directions, so taking them out of the rows only lessens the error.
        removed = np.vstack([self._mean / self._spread, self._directions[: _quantize.DIRECTIONS - 1]])
        amounts = np.column_stack([np.ones(part.rows, np.float32), along[:, : len(removed) - 1]])
        side = np.column_stack([along / self._strengths, np.empty((part.rows, 2), np.float32)])

        def encode(first: int) -> None:
            rows = slice(first, first + _TASK_ROWS)
            values, out = dequantize(part.slices[0][rows], part.format), self._pairs[0, start:stop][rows]
            some, out = np.ascontiguousarray(amounts[rows]), np.empty_like(out) if self._stride else out
            side[rows, -2:] = _quantize.encode_roughly(values, 1 / self._spread, removed, some, out)
            if self._stride:
                target = address(self._packed[(start + first) * self._stride :])
                self._store.kernels.pack(_PAIRS.id, address(out), out.shape[1], len(out), self._padded, target)

        crew.run([partial(encode, first) for first in range(0, part.rows, _TASK_ROWS)])
        self._side[0, start:stop] = quantize(side, _BYTES, threads=1)


def _main_directions(rows: np.ndarray) -> np.ndarray:
    """Orthonormal [directions, columns], strongest first, by a few rounds of subspace iteration."""
    basis = np.random.default_rng(0).standard_normal((rows.shape[1], _DIRECTIONS), np.float32)
    for _ in range(4):
        basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
    return np.ascontiguousarray(basis.T)
