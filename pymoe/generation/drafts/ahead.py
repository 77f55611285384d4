"""Running ahead: a lone reply takes a few tokens from the rough head, and one pass over the real head checks them all.

The layers run once for each token, as ever, so all that is saved is reads of the output matrix. No token can change: a
guess stays only if the sampler draws it from the exact logits.
"""

from collections.abc import Callable

import numpy as np

from pymoe.engine.runner import Runner
from pymoe.engine.step import Piece

#: The tokens that share a pass over the real head. More would save little, and each waits for the last.
TOKENS = 4
#: After this many runs comes a plain step, to time them against.
_RUNS_IN_A_ROW = 8
#: Where runs do not gain, the next waits for this many plain steps for each percent that they lose.
_WAIT_STEPS, _LEAST_GAIN = 20, 1.01


def can_run_ahead(runner: Runner) -> bool:
    """A recurrent state cannot take several steps back, and MPI ranks each read only a part of the head anyway."""
    return runner.has_whole_head and not runner.storage.layout.state_bytes


class RunAhead:
    """It is used for as long as it measures faster than plain steps, misses included."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._gain, self._plain_seconds = runner, 1.03, 0.0
        self._wait, self._runs = 1, 0

    @property
    def is_due(self) -> bool:
        return self._wait <= 0 and self._runner.head.rough is not None and can_run_ahead(self._runner)

    def run(self, piece: Piece, most: int, draw: Callable[[np.ndarray], int | None]) -> tuple[Piece, np.ndarray]:
        """Take a piece of one token, and up to `most` more that `draw` guesses from rough logits.

        Returns the piece with that draft, and its exact logits, just as if it had been one step.
        """
        runner, context, ids, states = self._runner, piece.context, list(piece.ids), []
        length, rough = len(context), runner.head.rough
        assert rough
        try:
            while True:
                states.append(runner.states([Piece(context, ids[-1:])]).final)
                if len(ids) > min(most, TOKENS - 1) or (token := draw(rough.logits(states[-1]))) is None:
                    break
                ids.append(token)
            return Piece(context, ids, len(ids), tentative=len(ids) - 1), runner.head(np.concatenate(states))
        except BaseException:
            context.rewind(length)
            raise

    def record_plain(self, seconds: float) -> None:
        self._plain_seconds, self._wait = seconds, self._wait - 1

    def record_run(self, kept: int, seconds: float) -> None:
        self._gain += 0.1 * (min(max(kept * self._plain_seconds / seconds, 0.5), 1.5) - self._gain)
        self._runs += 1
        self._wait = max(round(100 * (_LEAST_GAIN - self._gain) * _WAIT_STEPS), self._runs % _RUNS_IN_A_ROW == 0)
