"""Drafts from a network: a small model, a model's own draft head, or Gemma 4's assistant."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from operator import eq
from typing import NamedTuple

import numpy as np

from pymoe import interrupts
from pymoe.engine.cache import Context
from pymoe.engine.head import OutputHead
from pymoe.engine.layout import TENTATIVE
from pymoe.engine.product import Product
from pymoe.engine.program import Run
from pymoe.engine.runner import Runner, States
from pymoe.engine.step import Piece
from pymoe.generation.drafts.drafter import Drafter, Rate
from pymoe.generation.prefixes import shared_length
from pymoe.schedules.schedule import Schedule

#: States wait for a draft head until it is asked for a guess, or until this many have gathered.
_MOST_BACKLOG = 256
#: A reply's first guesses also compile programs and fill new pages, so their time says nothing of later ones.
_COLD_PROPOSALS = 2
#: The time of a guess fades with each step that makes none, so that one slow guess does not end drafting for good.
_IDLE_MEMORY = 0.995


class Network(NamedTuple):
    """A small model or a draft head, with the output head that its states go to."""

    runner: Runner
    schedule: Schedule
    head: OutputHead


class NetworkDrafter(Drafter):
    """Proposes its likeliest tokens, among the model's first `vocabulary`."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary, self._rate = vocabulary, Rate(0.8, 6)
        self._start = self._proposals = 0
        self._draft: list[int] = []

    def chances(self, ids: list[int], most: int) -> list[float]:
        hits = sum(takewhile(bool, map(eq, self._draft, ids[self._start : self._start + len(self._draft)])))
        self._rate.record(hits, min(hits + 1, len(self._draft)))
        self.seconds *= 1 if self._draft else _IDLE_MEMORY
        self._draft = []
        rate = float(self._rate)
        return [rate**length for length in range(1, most + 1)]

    def propose(self, context: Context, ids: list[int], count: int) -> list[int]:
        start, is_typical = time.perf_counter(), 0 < len(ids) - self._start <= TENTATIVE + 1
        self._start, self._draft = len(ids), []
        for head, state in islice(self.states(context, ids, self._draft), count):
            self._draft.append(head.guess(state, self._vocabulary))
        self._proposals += 1
        if is_typical and self._proposals > _COLD_PROPOSALS:  # with no backlog to work off
            seconds = (time.perf_counter() - start) / count
            self.seconds = min(0.7 * self.seconds + 0.3 * seconds, seconds) if self.seconds else seconds
        return self._draft

    @abstractmethod
    def states(self, context: Context, ids: list[int], draft: list[int]) -> Iterator[tuple[OutputHead, np.ndarray]]:
        """The head and the state [1, width] that predict each next token. The caller appends that token to `draft`."""


class ModelDrafter(NetworkDrafter):
    """Networks with contexts of their own, which travel with the model's and so are reused with it.

    The first network makes the first guess, the second the second, and the last all the rest.
    """

    def __init__(self, networks: Sequence[Network], vocabulary: int) -> None:
        super().__init__(vocabulary)
        self._networks = networks
        self._own: list[Context] = []
        self._caught_up: tuple[int, States] | None = None

    def states(self, context: Context, ids: list[int], draft: list[int]) -> Iterator[tuple[OutputHead, np.ndarray]]:
        if not self._caught_up or self._caught_up[0] != len(ids):  # a step that was interrupted is planned again
            with interrupts.Held(firm=self.reads_prompt):
                self._caught_up = len(ids), self._catch_up(context, ids)
        found, reaches = [self._caught_up[1]], [own.reach for own in self._own]
        network = self._networks[0]
        try:
            while True:
                yield network.head, found[-1].final
                number = min(len(draft), len(self._own) - 1)
                network, own = self._networks[number], self._own[number]
                seen = len(own) - reaches[number].length
                fed = np.concatenate([each.drafting for each in found[seen:]]) if self.reads_prompt else None
                found.append(_append(network.runner, own, draft[seen:], fed))
        finally:
            for own, reach in zip(self._own, reaches, strict=True):
                own.return_to(reach)

    def _catch_up(self, context: Context, ids: list[int]) -> States:
        (own,) = self._contexts(context, ids[:-1])
        return _append(self._networks[0].runner, own, ids[len(own) :], None)

    def _contexts(self, context: Context, known: list[int]) -> list[Context]:
        """Each is the companion of the one before."""
        for runner, schedule, _ in self._networks[len(self._own) :]:
            owner = self._own[-1] if self._own else context
            earlier = owner.companion
            length = shared_length(np.array(earlier.tokens), np.array(known)) if earlier else 0
            fits = earlier and earlier.can_rewind(length)
            owner.companion = earlier.fork(length) if earlier and fits else runner.context(schedule)
            self._own.append(owner.companion)
        return self._own


class HeadDrafter(ModelDrafter):
    """Multi-token prediction: blocks that take each token with the model's state at the token before it.

    The first token gets zeros.
    """

    reads_states = reads_prompt = True

    def __init__(self, networks: Sequence[Network], vocabulary: int) -> None:
        super().__init__(networks, vocabulary)
        #: The states that go with the last tokens, which the blocks have yet to see.
        self._backlog = np.zeros((1, networks[0].runner.drafting_width), np.float32)

    def follow(self, context: Context, ids: list[int], states: np.ndarray | None) -> None:
        assert states is not None
        self._backlog = np.concatenate([self._backlog, states])
        if len(self._backlog) > _MOST_BACKLOG:
            self._feed(context, ids[: len(context)], len(self._backlog) - 1, wanted=0)

    def _catch_up(self, context: Context, ids: list[int]) -> States:
        return self._feed(context, ids, len(self._backlog), wanted=1)

    def _feed(self, context: Context, ids: list[int], count: int, wanted: int) -> States:
        """Every block reads the same tokens and states. Only the first one's output may be wanted."""
        states, self._backlog = self._backlog[:count], self._backlog[count:]
        first, *others = zip(self._networks, self._contexts(context, ids[:-count]), strict=True)
        for network, own in others:
            _append(network.runner, own, ids[-count:], states, 0)
        return _append(first[0].runner, first[1], ids[-count:], states, wanted)


class AssistantDrafter(NetworkDrafter):
    """Reads the model's own cache, from one position. Its output is a state for its head, then one to feed back."""

    reads_states = True

    def __init__(self, network: Product, head: OutputHead, vocabulary: int) -> None:
        super().__init__(vocabulary)
        self._network, self._head, self._state = network, head, np.zeros((0, 0), np.float32)

    def follow(self, context: Context, ids: list[int], states: np.ndarray | None) -> None:
        assert states is not None
        self._state = states[-1:]

    def states(self, context: Context, ids: list[int], draft: list[int]) -> Iterator[tuple[OutputHead, np.ndarray]]:
        state, width = self._state, self._state.shape[1]
        while True:
            run = Run((draft or ids)[-1:], len(context) - 1, wanted=1, pages=context.table_address)
            both = self._network.run(state, [run], groups=len(context.pages))
            state = both[:, -width:]
            yield self._head, both[:, :-width]


def _append(runner: Runner, own: Context, ids: list[int], fed: np.ndarray | None, wanted: int = 1) -> States:
    """Any number of tokens, with the states that go with them. Returns those of the last token, if `wanted`."""
    start = 0
    while True:
        stop = start + runner.step_tokens(own)
        # A head that is padded further than this network's may give ids that it lacks.
        piece = Piece(own, [min(id, runner.vocab_size - 1) for id in ids[start:stop]], wanted * (stop >= len(ids)))
        states = runner.states([piece], feed=None if fed is None else fed[start:stop])
        if stop >= len(ids):
            return states
        start = stop
