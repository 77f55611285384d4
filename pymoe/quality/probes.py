"""What a change in one layer's routing does to the predictions. The layers below it are run only once."""

from collections.abc import Callable, Sequence

import numpy as np

from pymoe.engine.runner import Runner
from pymoe.engine.step import Piece, Taps, Variation
from pymoe.schedules.schedule import Schedule


def probe_divergences(
    runner: Runner,
    chunks: Sequence[Sequence[int]],
    base: Schedule,
    changed: Schedule,
    layers: Sequence[int],
    advance: Callable[[int], object],
) -> dict[int, float]:
    """For each of the `layers`: the mean KL divergence from `base` when it alone routes as in `changed`."""
    totals = dict.fromkeys(layers, 0.0)
    for chunk in chunks:
        taps = Taps(variation=Variation(changed, layers))
        logits = runner.step([Piece(runner.context(base), chunk, len(chunk))], taps)
        reference = [_log_softmax(row) for row in logits]
        chances = [np.exp(row) for row in reference]
        for layer, states in taps.varied.items():
            for row, theirs, weights in zip(runner.head(states, logits), reference, chances, strict=True):
                totals[layer] += float((weights * (theirs - _log_softmax(row))).sum())
            advance(1)
    return {layer: total / sum(map(len, chunks)) for layer, total in totals.items()}


def _log_softmax(row: np.ndarray) -> np.ndarray:
    shifted = row - row.max()
    return shifted - np.log(np.exp(shifted).sum())
