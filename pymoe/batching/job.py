"""One reply as the scheduler sees it: what to evaluate next, and the tokens that have come of it."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymoe.engine.generation import Generation
from pymoe.errors import ModelError
from pymoe.schedules.schedule import Schedule
from pymoe.text.grammars import Grammar


class Odds(NamedTuple):
    """Log-probabilities by the model's own logits, before any sampling setting or grammar."""

    chosen: float
    #: Token ids and theirs, best first.
    likeliest: list[tuple[int, float]]


class Token(NamedTuple):
    id: int
    #: The text that became certain with it.
    text: str
    odds: Odds | None
    #: By `time.perf_counter`.
    time: float


class Job:
    """The scheduler only appends to its lists and sets `done` last, so another thread may read them as they grow.

    `checkpoint` is a place in the prompt where a later prompt is likely to part from it. With `alternatives`, tokens
    come with their odds and that many of the likeliest; with `scores_prompt`, so do the prompt's.
    """

    def __init__(
        self,
        generation: Generation,
        schedule: Schedule,
        *,
        checkpoint: int = 0,
        grammar: Grammar | None = None,
        alternatives: int | None = None,
        scores_prompt: bool = False,
    ) -> None:
        self.generation, self.prompt, self.schedule = generation, generation.prompt, schedule
        self.checkpoint, self.scores_prompt = checkpoint, scores_prompt
        self._grammar, self._alternatives = grammar, alternatives
        #: Called from the scheduler's thread when there is more to read.
        self.on_news: Callable[[], object] = lambda: None
        #: Those generated, with the one that ended the reply.
        self.tokens: list[Token] = []
        #: For each token of the prompt but the first.
        self.prompt_odds: list[Odds] = []
        #: How many tokens of the prompt were found in the cache.
        self.reused = 0
        self.start_time = 0.0
        self.cancelled = self.done = False
        self.error: Exception | None = None

    def score(self, logits: np.ndarray) -> None:
        """Take float32 [tokens, vocabulary] for the next tokens of the prompt."""
        start = len(self.prompt_odds) + 1
        for row, token in zip(logits, self.prompt[start : start + len(logits)], strict=False):
            self.prompt_odds.append(odds_of(row, token, self._alternatives or 0))

    def sample(self, logits: np.ndarray) -> None:
        token, text = self.generation.advance(logits, self._grammar.allowed() if self._grammar else None)
        if self._grammar:
            self._grammar.accept(token)
        odds = None if self._alternatives is None else odds_of(logits, token, self._alternatives)
        self.tokens.append(Token(token, text, odds, time.perf_counter()))

    def speeds(self, generated: int) -> tuple[float, float]:
        """Tokens a second in the prompt, and in the reply up to that many tokens; 0 where there were too few."""
        if not generated:
            return 0, 0
        first, last = self.tokens[0].time, self.tokens[generated - 1].time
        reading = (len(self.prompt) - self.reused) / (first - self.start_time)
        return reading, (generated - 1) / (last - first) if last > first else 0


def odds_of(logits: np.ndarray, token: int, alternatives: int) -> Odds:
    best = logits.max()
    if not np.isfinite(best):
        raise ModelError("the model gave logits that are not numbers; its file may be damaged")
    log_total = float(best) + float(np.log(np.exp(logits - best).sum()))
    count, likeliest = min(alternatives, len(logits)), []
    if count:
        ids = np.flatnonzero(logits >= (best if count == 1 else np.partition(logits, -count)[-count]))
        likeliest = ids[np.argsort(-logits[ids], kind="stable")[:count]].tolist()
    return Odds(float(logits[token]) - log_total, [(id, float(logits[id]) - log_total) for id in likeliest])
