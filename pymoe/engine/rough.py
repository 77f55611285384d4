"""A two-bit copy of the output matrix, which bounds every logit from above at a quarter of the bytes or less.

With columns scaled to one spread, a state splits into a part along the matrix's main directions, which a narrow side
matrix scores almost exactly, and a rest, which the copy scores. The side matrix also adds each row's margin of error.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from pymoe.engine.product import Product
from pymoe.engine.runner import Runner
from pymoe.files.formats import format_named
from pymoe.graph.functions import matmul
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Graph
from pymoe.kernels import _quantize
from pymoe.kernels.isa import dequantize
from pymoe.kernels.quantize import quantize

#: In standard deviations of a row's error.
MARGIN = 4
_SIDE_COLUMNS, _DIRECTIONS = 32, 30
_SLICES, _SAMPLE_ROWS, _TASK_ROWS = 64, 2048, 128
_PAIRS, _BYTES = format_named("TQ2_0"), format_named("Q8_0")


class RoughCopy:
    def __init__(self, matrix: Matrix, runner: Runner) -> None:
        self._matrix, self._runner, self._built = replace(matrix, scales=None), runner, 0
        self._scale = np.float32(1 if matrix.scales is None else matrix.scales[0])
        sample = dequantize(matrix.slices[0][:: max(matrix.rows // _SAMPLE_ROWS, 1)], matrix.format)
        self._mean, self._spread = sample.mean(0), sample.std(0) + np.float32(1e-12)
        sample = (sample - self._mean) / self._spread
        self._directions = _main_directions(sample)
        self._strengths = (sample @ self._directions.T).std(0) + np.float32(1e-12)
        self._padded = -(-matrix.columns // _PAIRS.block) * _PAIRS.block
        self._pairs = np.empty((1, matrix.rows, _PAIRS.row_bytes(self._padded)), np.uint8)
        self._side = np.empty((1, matrix.rows, _BYTES.row_bytes(_SIDE_COLUMNS)), np.uint8)
        rest, along = Graph().input(self._padded + _SIDE_COLUMNS).named("input").split(self._padded, _SIDE_COLUMNS)
        bound = matmul(Matrix("rough", _PAIRS, self._pairs), rest) + matmul(Matrix("side", _BYTES, self._side), along)
        self._product = Product(bound, runner)

    @property
    def is_ready(self) -> bool:
        return self._built == self._matrix.rows

    def build_some(self) -> None:
        """A slice takes about as long as a step, so that no token waits for the whole."""
        start, directions = self._built, self._directions
        part = self._matrix.row_range(start, min(start + -(-self._matrix.rows // _SLICES), self._matrix.rows))
        along = Product.of(part, self._runner)(directions / self._spread).T - (directions / self._spread) @ self._mean
        # The rest of a state is orthogonal to the directions, so taking them out of the rows only lessens the error.
        removed = np.vstack([self._mean / self._spread, directions[: _quantize.DIRECTIONS - 1]])
        amounts = np.column_stack([np.ones(part.rows, np.float32), along[:, : len(removed) - 1]])
        side = np.column_stack([along / self._strengths, np.empty((part.rows, 2), np.float32)])

        def encode(first: int) -> None:
            rows = slice(first, first + _TASK_ROWS)
            values, out = dequantize(part.slices[0][rows], part.format), self._pairs[0, start:][rows]
            some = np.ascontiguousarray(amounts[rows])
            side[rows, -2:] = _quantize.encode_roughly(values, 1 / self._spread, removed, some, out)

        with ThreadPoolExecutor(self._runner.workers.count) as workers:
            list(workers.map(encode, range(0, part.rows, _TASK_ROWS)))
        self._side[0, start : start + part.rows] = quantize(side, _BYTES, threads=1)
        self._built += part.rows

    def bounds(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """[states, rows] of bounds; and for each state, what to add to its bounds, and a typical row's error."""
        inputs = np.zeros((len(states), self._padded + _SIDE_COLUMNS), np.float32)
        offsets, errors = np.empty((2, len(states)), np.float32)
        for number, state in enumerate(states * self._scale):  # one by one, so that a batch changes no bit
            # Not `@`, which may wake another library's threads.
            along = np.einsum("kc,c", self._directions, state * self._spread)
            rest = state * self._spread - np.einsum("kc,k", self._directions, along)
            length = np.sqrt(np.square(rest).sum())
            inputs[number, : len(rest)] = rest
            # The format's levels are -1 to 2, and the copy's half a step lower.
            inputs[number, self._padded :] = *(along * self._strengths), -rest.sum() / 2, MARGIN * length
            offsets[number], errors[number] = (state * self._mean).sum(), 0.37 * length
        return self._product(inputs), offsets, errors


def _main_directions(rows: np.ndarray) -> np.ndarray:
    """Orthonormal [directions, columns], strongest first, by a few rounds of subspace iteration."""
    basis = np.random.default_rng(0).standard_normal((rows.shape[1], _DIRECTIONS), np.float32)
    for _ in range(4):
        basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
    return np.ascontiguousarray(basis.T)
