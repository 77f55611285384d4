"""The routing of a run of tokens, and the figures that sum it up."""

import os
from dataclasses import dataclass
from functools import cached_property

import numpy as np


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
    #: The router's softmax or sigmoid for each expert run.
    scores: dict[int, np.ndarray]
    #: [tokens, all the layer's experts].
    router_logits: dict[int, np.ndarray]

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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `.npz` or `.json`, which `read` takes back, or an `.html` report."""
        from pymoe.tracing.files import write_trace

        write_trace(self, path)

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "Trace":
        from pymoe.tracing.files import read_trace

        return read_trace(path)

    def __repr__(self) -> str:
        return f"<pymoe.Trace of {len(self.tokens)} tokens through {len(self.experts)} layers of {self.model_name!r}>"


def _reuse(picks: np.ndarray, experts: int) -> float:
    ran = np.zeros((len(picks), experts + 1), bool)  # the last column takes the padding
    np.put_along_axis(ran, picks, True, axis=1)
    later, earlier = ran[1:, :-1], ran[:-1, :-1]
    return float((later & earlier).sum() / max(later.sum(), 1))
