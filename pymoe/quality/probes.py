"""What a change in one layer's routing does to the predictions. The layers below it are run only once."""

from collections.abc import Callable, Sequence

import numpy as np

from pymoe.engine.policy import Policy
from pymoe.engine.runner import Runner
from pymoe.engine.step import ExpertPlacement, Piece, Work
from pymoe.schedules.schedule import Schedule


def probe_divergences(
    runner: Runner,
    chunks: Sequence[Sequence[int]],
    base: Schedule,
    changed: Schedule,
    layers: Sequence[int],
    advance: Callable[[int], object],
) -> dict[int, float]:
    """For each of the ascending `layers`: the mean KL divergence from `base` when it alone routes as in `changed`."""
    prober = _Prober(Policy(changed, runner.graph.mixtures), layers, max(map(len, chunks)), advance)
    probing = Runner(runner.logits, runner.storage.layout, runner.workers, prober)
    for chunk in chunks:
        probing.step([Piece(probing.context(base), chunk, len(chunk))])
    return {layer: total / sum(map(len, chunks)) for layer, total in prober.totals.items()}


class _Prober(ExpertPlacement):
    """Leaves the experts where they are, but steps in between stages as a placement may."""

    def __init__(self, changed: Policy, layers: Sequence[int], tokens: int, advance: Callable[[int], object]) -> None:
        self.batch_tokens, self._changed, self._advance = tokens, changed, advance
        self.totals = dict.fromkeys(layers, 0.0)

    def run(self, work: Work) -> None:
        program, step, logits = work.program, work.step, work.logits
        records, done = work.pieces[0].context.policy.records, 0
        program.run(step)
        reference = [_log_softmax(row) for row in logits]
        chances = [np.exp(row) for row in reference]
        for layer in self.totals:
            stage = program.stage_of[program.output.graph.mixtures[layer].route]
            program.run(step, done, stage)
            # Caches and states need no saving: a stage that runs again writes the same places anew.
            arena, record = program.arena.copy(), records[layer].copy()
            records[layer] = self._changed.records[layer]
            program.run(step, stage)
            for row, theirs, weights in zip(logits, reference, chances, strict=True):
                self.totals[layer] += float((weights * (theirs - _log_softmax(row))).sum())
            program.arena[:], records[layer], done = arena, record, stage
            self._advance(1)


def _log_softmax(row: np.ndarray) -> np.ndarray:
    shifted = row - row.max()
    return shifted - np.log(np.exp(shifted).sum())
