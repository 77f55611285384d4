"""A record of the experts that a context's tokens ran, for `return_routed_experts`."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from pymoe.engine.buffers import Buffer


class Picks(NamedTuple):
    """One step's, and through `earlier` all before it. It never changes, so forks and the prefix cache share it.

    Rewinding needs no work: a later step's rows stand in for any that an earlier one has at the same positions.
    """

    start: int = 0
    #: int32 [layers with experts, tokens, max_k], largest weight first, padded with -1. None before the first step.
    buffer: Buffer | None = None
    earlier: "Picks | None" = None

    def steps(self) -> Iterator[tuple[int, Buffer]]:
        """The latest first."""
        picks: Picks | None = self
        while picks and picks.buffer:
            yield picks.start, picks.buffer
            picks = picks.earlier

    def table(self, layers: Collection[int], length: int) -> dict[int, np.ndarray]:
        """By layer, [length, k], where k is the most that a token ran."""
        max_k = max(buffer.data.shape[2] for _, buffer in self.steps())
        table = np.full((len(layers), length, max_k), -1, np.int32)
        for start, buffer in self.steps():
            if start < length:
                table[:, start:length, : buffer.data.shape[2]], length = buffer.data[:, : length - start], start
        return {layer: rows[:, (rows >= 0).any(axis=0)] for layer, rows in zip(layers, table, strict=True)}


def by_weight(counts: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A routing's experts, [..., tokens, max_k], largest weight first, padded with -1."""
    used = np.arange(ids.shape[-1]) < counts[..., None]
    order = np.argsort(-np.where(used, weights, np.float32(-1)), axis=-1, kind="stable")
    return np.take_along_axis(np.where(used, ids, np.int32(-1)), order, axis=-1)


def widened(rows: np.ndarray, count: int, padding: int) -> np.ndarray:
    """[tokens, k] with k at least `count`."""
    return np.pad(rows, ((0, 0), (0, max(count - rows.shape[1], 0))), constant_values=padding)
