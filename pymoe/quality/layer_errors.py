"""The error that any routing rule makes in one layer, from one pass that keeps each pick's output apart."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pymoe.engine.runner import Runner
from pymoe.engine.step import Taps
from pymoe.graph.values import Mixture
from pymoe.kernels._runtime import Kind
from pymoe.quality.replay import pick_outputs, ranking
from pymoe.schedules.schedule import Schedule

_TINY = 1e-30
#: Pulls the line of a rarely picked expert towards the layer's usual size, as this many picks would.
_RIDGE = 2
#: Weights that hardly differ, as where one expert takes all, say nothing of a slope.
_LEAST_SPREAD = 1e-3
#: As in csrc/ops/route.c.
_MOST_LOG_SIZE = 4


@dataclass(frozen=True)
class Picks:
    """What one layer's best experts gave for some tokens. The arrays are [tokens, depth], best first."""

    mixture: Mixture
    #: Whether a norm follows the routed output, so that only its direction counts.
    normalized: bool
    experts: np.ndarray
    #: As floors state them: at the trained count, before the family's constant factor.
    weights: np.ndarray
    #: [tokens, depth, depth]: dot products of the weighted outputs, relative to the residual stream's square.
    gram: np.ndarray

    def fit_sizes(self) -> np.ndarray:
        """[experts, 2]: for each, the least-squares line from the log of its weight to that of its output's size."""
        squares = np.einsum("tii->ti", self.gram)
        seen = (squares > _TINY) & (self.weights > _TINY)
        lines = np.zeros((self.mixture.experts, 2))
        if not seen.any():
            return lines
        experts, logs = self.experts[seen], np.log(self.weights[seen].astype(float))
        sizes = np.log(squares[seen]) / 2 - logs
        sizes -= sizes.mean()
        for expert in np.unique(experts):
            x, y = logs[experts == expert], sizes[experts == expert]
            slope = (x - x.mean()) @ y / (len(x) * x.var() + _RIDGE * logs.var() + _LEAST_SPREAD)
            lines[expert] = y.sum() / (len(y) + _RIDGE) - slope * x.mean(), slope
        return lines.clip(-100, 100).round(4)

    def impacts(self, sizes: np.ndarray) -> np.ndarray:
        """Weights times expected sizes."""
        logs = sizes[self.experts, 0] + sizes[self.experts, 1] * np.log(self.weights + _TINY)
        return self.weights * np.exp(logs.clip(-_MOST_LOG_SIZE, _MOST_LOG_SIZE))

    def outcome(self, impacts: np.ndarray, count: int, floor: float = 0) -> tuple[float, float]:
        """The mean experts run and the mean squared error under a rescaled rule. It keeps what the runtime would."""
        trained, ranked = self.mixture.count, max(count, self.mixture.count)
        impacts, gram = impacts[:, :ranked], self.gram[:, :ranked, :ranked]
        ahead = np.argsort(np.argsort(-impacts, kind="stable"))
        kept = (ahead < count) & ((ahead == 0) | (impacts >= floor))
        wanted = np.broadcast_to(np.arange(ranked) < trained, kept.shape)

        def square(factors: np.ndarray) -> np.ndarray:
            return np.einsum("ti,tij,tj->t", factors, gram, factors, dtype=float)

        if self.normalized:
            sizes = square(wanted), square(kept)
        else:
            sizes = (impacts**2 * wanted).sum(1), (impacts**2 * kept).sum(1)
        change = kept * np.sqrt(sizes[0] / (sizes[1] + _TINY))[:, None] - wanted
        return float(kept.sum(1).mean()), float(square(change).mean())


def joined(parts: Sequence[Picks]) -> Picks:
    arrays = (np.concatenate([getattr(p, name) for p in parts]) for name in ("experts", "weights", "gram"))
    return Picks(parts[0].mixture, parts[0].normalized, *arrays)


def survey(
    runner: Runner, trained: Schedule, depths: dict[int, int], ids: Sequence[int], skip: int
) -> dict[int, Picks]:
    """The picks of each layer in `depths`, for all but the first `skip` tokens of one sequence."""
    parts = ("router", "routed_input", "out")
    taps = Taps([f"blk.{layer}.{part}" for layer in depths for part in parts])
    runner.evaluate(runner.context(trained), ids, 0, taps)
    normed = {op.sources[0] for op in runner.graph.ops if op.kind == Kind.NORM}
    found = {}
    for layer, depth in depths.items():
        mixture = runner.graph.mixtures[layer]
        logits, inputs, stream = (
            np.concatenate(taps.values.pop(f"blk.{layer}.{part}")).reshape(len(ids), -1)[skip:] for part in parts
        )
        experts, weights = ranking(runner, mixture, logits, depth)
        outputs = pick_outputs(runner, mixture, inputs, experts, weights)
        normalized = mixture.down in normed
        measure = outputs[:, : mixture.count].sum(1) if normalized else stream
        gram = outputs @ outputs.transpose(0, 2, 1) / (np.square(measure).sum(1)[:, None, None] + _TINY)
        weights /= mixture.route.options["scale"]
        found[layer] = Picks(mixture, normalized, experts, weights, gram)
    return found
