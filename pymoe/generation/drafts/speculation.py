"""Speculative decoding: which guesses join a step."""

import time
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from pymoe.engine.layout import TENTATIVE
from pymoe.engine.runner import Runner
from pymoe.engine.step import Piece
from pymoe.errors import PymoeError
from pymoe.generation.drafts.ahead import RunAhead
from pymoe.generation.drafts.drafter import Drafter
from pymoe.generation.drafts.lengths import Offer, StepCosts

_NO_OFFER = Offer(())


class Reply(Protocol):
    ids: list[int]
    drafters: list[Drafter]
    decode_seconds: float

    @property
    def room(self) -> int: ...

    def rehearsal(self) -> Callable[[np.ndarray], int | None]: ...


class Speculation:
    """One thread uses it at a time."""

    def __init__(self, runner: Runner) -> None:
        self._rows, self._costs = min(runner.batch_tokens, runner.logit_rows), StepCosts()
        self._ahead, self._ran_ahead = RunAhead(runner), False

    def extend(self, replies: Sequence[Reply], pieces: list[Piece]) -> list[Piece]:
        """Add guesses to each reply's piece of one token. Their most promising drafters compete for the step's room."""
        room = self._rows - len(pieces)
        best = [self._best_offer(reply, room) for reply in replies]
        if not any(drafter for _, drafter in best):
            return pieces
        lengths = self._costs.best_lengths([offer for offer, _ in best], room)[1]
        return [
            _with_draft(piece, reply, drafter, length) if drafter and length else piece
            for piece, reply, (_, drafter), length in zip(pieces, replies, best, lengths, strict=True)
        ]

    def run_ahead(self, reply: Reply, piece: Piece) -> tuple[Piece, np.ndarray] | None:
        """In place of a lone reply's step, where that gains: the longer piece that has been run, and its logits."""
        if piece.tentative or reply.room < 2 or not reply.drafters or not self._ahead.is_due:
            return None
        if any(drafter.reads_states for drafter in reply.drafters):
            return None
        ran = self._ahead.run(piece, reply.room - 1, reply.rehearsal())
        self._ran_ahead = True
        return ran

    def record(self, tokens: int, kept: int, seconds: float) -> None:
        """What a step of decoding took: its tokens, and how many of them stayed."""
        if self._ran_ahead:
            self._ahead.record_run(kept, seconds)
        else:
            self._costs.record(tokens, seconds)
            if tokens == 1:
                self._ahead.record_plain(seconds)
        self._ran_ahead = False

    def _best_offer(self, reply: Reply, room: int) -> tuple[Offer, Drafter | None]:
        most = min(TENTATIVE, reply.room - 1, room)
        offers = [(Offer(odds, one.seconds), one) for one in reply.drafters if (odds := one.chances(reply.ids, most))]
        if len(offers) > 1:
            return max(offers, key=lambda pair: self._costs.best_lengths(pair[:1], most)[0])
        return offers[0] if offers else (_NO_OFFER, None)


def _with_draft(piece: Piece, reply: Reply, drafter: Drafter, length: int) -> Piece:
    start = time.perf_counter()
    try:
        draft = drafter.propose(piece.context, reply.ids, length)
    except (PymoeError, MemoryError):  # a damaged drafter is no reason to lose the reply
        draft, reply.drafters = [], []
    reply.decode_seconds += time.perf_counter() - start
    return piece._replace(ids=[*piece.ids, *draft], wanted=1 + len(draft), tentative=len(draft))
