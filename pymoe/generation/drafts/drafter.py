"""What every source of drafts does for one reply."""

from abc import ABC, abstractmethod

import numpy as np

from pymoe.engine.cache import Context

#: Old evidence counts this much less after a step that adds to it, and after one that does not. Trying a drafter again
#: costs half a step, so one that has failed waits some hundreds of tokens.
_MEMORY, _IDLE_MEMORY = 0.97, 0.997


class Rate:
    """How often guesses have been right of late. Without evidence it returns to the prior, and so gets tried again."""

    def __init__(self, prior: float, weight: int = 3) -> None:
        """The `prior` counts as much as `weight` trials."""
        self._prior, self._weight, self._hits, self._trials = prior, weight, 0.0, 0.0

    def __float__(self) -> float:
        return (self._hits + self._weight * self._prior) / (self._trials + self._weight)

    def record(self, hits: int, trials: int) -> None:
        kept = _MEMORY if trials else _IDLE_MEMORY
        self._hits, self._trials = kept * self._hits + hits, kept * self._trials + trials


class Drafter(ABC):
    """`ids` are the reply's so far. The `context` holds all of them but the last."""

    #: Whether `follow` needs the model's states, and whether it needs those of all the prompt's tokens too.
    reads_states = reads_prompt = False
    #: What proposing one token takes.
    seconds = 0.0

    @abstractmethod
    def chances(self, ids: list[int], most: int) -> list[float]:
        """For each token that it could propose, the chance that it and all before it are accepted."""

    @abstractmethod
    def propose(self, context: Context, ids: list[int], count: int) -> list[int]: ...

    def follow(self, context: Context, ids: list[int], states: np.ndarray | None) -> None:  # noqa: B027
        """After each step, with the states [tokens, width] of the tokens that the context has gained."""
