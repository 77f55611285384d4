"""The routing of a run of tokens, and the figures that sum it up."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pymoe.errors import InputError
from pymoe.files.atomic import write_whole
from pymoe.tracing.files import read_fields, write_csv, writer_for


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """Made by `Model.trace` or `Trace.read`. The mappings are keyed by block index, and hold the blocks with experts.

    `experts`, `weights` and `scores` are [tokens, k], largest weight first. Where a token ran fewer than k experts, as
    under a floor, its row ends in -1 in `experts` and in 0 in the others.
    """

    model_name: str
    tokens: list[int]
    #: Each token's text. A character that spans tokens goes with the last of them.
    pieces: list[str]
    #: The tokens after this many were generated.
    prompt_length: int
    experts: dict[int, np.ndarray]
    #: What multiplied each expert, after renormalising and scaling.
    weights: dict[int, np.ndarray]
    #: The router's score, such as a softmax or sigmoid, for each expert run.
    scores: dict[int, np.ndarray]
    #: [tokens, all the layer's experts].
    router_logits: dict[int, np.ndarray]
    #: Every expert's score, shaped as the logits, and [experts] added to the scores to rank them. A trace that was
    #: read from a file of version 1 has neither.
    all_scores: dict[int, np.ndarray] = field(default_factory=dict)
    selection_bias: dict[int, np.ndarray] = field(default_factory=dict)
    #: For each image, the position of its first token, and that after its last.
    images: list[tuple[int, int]] = field(default_factory=list)

    @cached_property
    def is_image(self) -> np.ndarray:
        """bool [tokens]: whether each is part of an image."""
        marks = np.zeros(len(self.tokens), bool)
        for start, stop in self.images:
            marks[start:stop] = True
        return marks

    @cached_property
    def load(self) -> dict[int, np.ndarray]:
        """How many tokens ran each expert."""
        return {
            layer: np.bincount(picks[picks >= 0], minlength=self.router_logits[layer].shape[1])
            for layer, picks in self.experts.items()
        }

    @cached_property
    def entropy(self) -> dict[int, float]:
        """Of the load, in bits: log2(experts) if it is even, log2(k) if every token runs the same experts."""
        shares = {layer: load[load > 0] / load.sum() for layer, load in self.load.items()}
        return {layer: float(np.sum(share * np.log2(1 / share))) for layer, share in shares.items()}

    @cached_property
    def reuse(self) -> dict[int, float]:
        """The share of picks that the token before had made too; 0 if there is nothing to compare."""
        return {layer: _reuse(picks, len(self.load[layer])) for layer, picks in self.experts.items()}

    def table(self) -> dict[str, np.ndarray]:
        """Columns for `pandas.DataFrame`, with a row for each layer, token and expert. `rank` is -1 unless it ran."""
        return self._table(marks_images=bool(self.images))

    def _table(self, marks_images: bool) -> dict[str, np.ndarray]:
        layers = []
        for layer, picks in self.experts.items():
            tokens, count = self.router_logits[layer].shape
            # The last column takes the padding.
            ranks, weights = np.full((tokens, count + 1), -1, np.int32), np.zeros((tokens, count + 1), np.float32)
            np.put_along_axis(ranks, picks, np.arange(picks.shape[1]), axis=1)
            np.put_along_axis(weights, picks, self.weights[layer], axis=1)
            columns: dict[str, Any] = {
                "layer": np.int32(layer),
                "position": np.arange(tokens, dtype=np.int32)[:, None],
                "token": np.array(self.tokens, np.int32)[:, None],
                "piece": np.array(self.pieces, object)[:, None],
                "expert": np.arange(count, dtype=np.int32),
                "router_logit": self.router_logits[layer],
                "score": self.all_scores.get(layer, np.float32("nan")),
                "selection_bias": self.selection_bias.get(layer, np.float32("nan")),
                "rank": ranks[:, :-1],
                "weight": weights[:, :-1],
                **({"is_image": self.is_image[:, None]} if marks_images else {}),
            }
            layers.append({name: np.broadcast_to(column, (tokens, count)).ravel() for name, column in columns.items()})
        return _joined(layers)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `.npz` or `.json`, which `read` takes back, the table as `.csv`, or an `.html` report."""
        write = writer_for(path)
        with write_whole(path) as file:
            write(self, file)

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "Trace":
        return Trace(**read_fields(path))

    def __repr__(self) -> str:
        return f"<pymoe.Trace of {len(self.tokens)} tokens through {len(self.experts)} layers of {self.model_name!r}>"


class Traces(list[Trace]):
    """Made by `Model.trace_many`."""

    def table(self) -> dict[str, np.ndarray]:
        """The traces' tables one after another, with their index as the column `text`."""
        return _joined(list(self._tables()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table as `.csv`."""
        if Path(path).suffix.lower() != ".csv":
            raise InputError(f"cannot write several traces to {path}; expected a name ending in .csv")
        with write_whole(path) as file:
            write_csv(self._tables(), file)

    def _tables(self) -> Iterator[dict[str, np.ndarray]]:
        marks_images = any(trace.images for trace in self)
        for index, table in enumerate(trace._table(marks_images) for trace in self):
            yield {"text": np.full(len(table["layer"]), index, np.int32)} | table


def _joined(tables: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([table[name] for table in tables]) for name in next(iter(tables), ())}


def _reuse(picks: np.ndarray, experts: int) -> float:
    ran = np.zeros((len(picks), experts + 1), bool)  # the last column takes the padding
    np.put_along_axis(ran, picks, True, axis=1)
    later, earlier = ran[1:, :-1], ran[:-1, :-1]
    return float((later & earlier).sum() / max(later.sum(), 1))
