"""Drafts from a network: a small model, a model's own draft head, or Gemma 4's assistant."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from itertools import islice

import numpy as np

from pymoe import interrupts
from pymoe.engine.cache import Context
from pymoe.engine.head import OutputHead
from pymoe.engine.layout import TENTATIVE
from pymoe.engine.product import Product
from pymoe.engine.program import Run
from pymoe.engine.runner import Runner
from pymoe.engine.step import Piece
from pymoe.generation.drafts.drafter import Drafter, Rate
from pymoe.generation.prefixes import shared_length
from pymoe.schedules.schedule import Schedule


class NetworkDrafter(Drafter):
    """Proposes its likeliest tokens, among the model's first `vocabulary`."""

    def __init__(self, head: OutputHead, vocabulary: int) -> None:
        self._head, self._vocabulary, self._rate = head, vocabulary, Rate(0.7)
        self._start = 0
        self._draft: list[int] = []

    def chances(self, ids: list[int], most: int) -> list[float]:
        hits = shared_length(np.array(self._draft), np.array(ids[self._start : self._start + len(self._draft)]))
        self._rate.record(hits, min(hits + 1, len(self._draft)))
        self._draft = []
        return [float(self._rate) ** length for length in range(1, most + 1)]

    def propose(self, context: Context, ids: list[int], count: int) -> list[int]:
        start, is_typical = time.perf_counter(), 0 < len(ids) - self._start <= TENTATIVE + 1
        self._start, self._draft = len(ids), []
        for state in islice(self.states(context, ids, self._draft), count):
            self._draft.append(int(self._head.logits(state).row(0)[: self._vocabulary].argmax()))
        if is_typical:  # with no backlog to work off
            seconds = (time.perf_counter() - start) / count
            self.seconds = min(0.7 * self.seconds + 0.3 * seconds, seconds) if self.seconds else seconds
        return self._draft

    @abstractmethod
    def states(self, context: Context, ids: list[int], draft: list[int]) -> Iterator[np.ndarray]:
        """The state [1, width] that predicts each next token. The caller appends that token to `draft`."""


class ModelDrafter(NetworkDrafter):
    """A network with a context of its own, which travels with the model's and so is reused with it."""

    def __init__(self, runner: Runner, schedule: Schedule, head: OutputHead, vocabulary: int) -> None:
        super().__init__(head, vocabulary)
        self._runner, self._schedule = runner, schedule
        self._own: Context | None = None
        self._caught_up = 0, np.zeros(0)

    def states(self, context: Context, ids: list[int], draft: list[int]) -> Iterator[np.ndarray]:
        if self._caught_up[0] != len(ids):  # a step that was interrupted is planned again
            with interrupts.Held(firm=self.reads_prompt):
                self._caught_up = len(ids), self._catch_up(context, ids)
        own, state = self._context(context, ids), self._caught_up[1]
        reach = own.reach
        try:
            while True:
                yield state
                state = self._append(own, draft[-1:], self._fed_back(state))
        finally:
            own.return_to(reach)

    def _fed_back(self, state: np.ndarray) -> np.ndarray | None:
        return None

    def _catch_up(self, context: Context, ids: list[int]) -> np.ndarray:
        own = self._context(context, ids[:-1])
        return self._append(own, ids[len(own) :], None)

    def _context(self, context: Context, known: list[int]) -> Context:
        if self._own is None:
            earlier = context.companion
            length = shared_length(np.array(earlier.tokens), np.array(known)) if earlier else 0
            fits = earlier and earlier.can_rewind(length)
            self._own = earlier.fork(length) if earlier and fits else self._runner.context(self._schedule)
            context.companion = self._own
        return self._own

    def _append(self, own: Context, ids: list[int], states: np.ndarray | None) -> np.ndarray:
        start = 0
        while True:
            stop = start + self._runner.step_tokens(len(own))
            # A head that is padded further than this network's may give ids that it lacks.
            piece = Piece(own, [min(id, self._runner.vocab_size - 1) for id in ids[start:stop]], stop >= len(ids))
            state = self._runner.step([piece], as_states=True, feed=None if states is None else states[start:stop])
            if piece.wanted:
                return state
            start = stop


class HeadDrafter(ModelDrafter):
    """One more block, which takes each token with the model's state at the token before. The first gets zeros.

    The `factors` are for the model's states and for its own, on their way in.
    """

    reads_prompt = True

    def __init__(
        self, runner: Runner, schedule: Schedule, head: OutputHead, vocabulary: int, factors: list[np.ndarray]
    ) -> None:
        super().__init__(runner, schedule, head, vocabulary)
        self._factors = factors
        #: The states that go with the last tokens, which the block has yet to see.
        self._backlog = np.zeros((1, runner.state.size), np.float32)

    def follow(self, context: Context, ids: list[int], states: np.ndarray | None) -> None:
        assert states is not None
        self._backlog = np.concatenate([self._backlog, states * self._factors[0]])
        if len(self._backlog) > self._runner.batch_tokens // 2:
            self._feed(context, ids[: len(context)], len(self._backlog) - 1)

    def _fed_back(self, state: np.ndarray) -> np.ndarray:
        return state * self._factors[1]

    def _catch_up(self, context: Context, ids: list[int]) -> np.ndarray:
        return self._feed(context, ids, len(self._backlog))

    def _feed(self, context: Context, ids: list[int], count: int) -> np.ndarray:
        states, self._backlog = self._backlog[:count], self._backlog[count:]
        return self._append(self._context(context, ids[:-count]), ids[-count:], states)


class AssistantDrafter(NetworkDrafter):
    """Reads the model's own cache, from one position. Its output is a state for its head, then one to feed back."""

    def __init__(self, network: Product, head: OutputHead, vocabulary: int) -> None:
        super().__init__(head, vocabulary)
        self._network, self._state = network, np.zeros((0, 0), np.float32)

    def follow(self, context: Context, ids: list[int], states: np.ndarray | None) -> None:
        assert states is not None
        self._state = states[-1:]

    def states(self, context: Context, ids: list[int], draft: list[int]) -> Iterator[np.ndarray]:
        state, width = self._state, self._state.shape[1]
        while True:
            run = Run((draft or ids)[-1:], len(context) - 1, wanted=1, pages=context.table_address)
            both = self._network(state, run, len(context.pages))
            state = both[:, -width:]
            yield both[:, :-width]
