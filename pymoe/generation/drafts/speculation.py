"""Speculative decoding: which guesses join a step."""

import time
from collections.abc import Sequence
from typing import Protocol

from pymoe.engine.layout import TENTATIVE
from pymoe.engine.runner import Runner
from pymoe.engine.step import Piece
from pymoe.errors import PymoeError
from pymoe.generation.drafts.drafter import Drafter
from pymoe.generation.drafts.lengths import Offer, StepCosts

_NO_OFFER = Offer(())


class Reply(Protocol):
    ids: list[int]
    drafters: list[Drafter]
    decode_seconds: float

    @property
    def room(self) -> int: ...


class Speculation:
    """One thread uses it at a time. Its caller records in `costs` what each step of decoding took."""

    def __init__(self, runner: Runner) -> None:
        self._rows, self.costs = min(runner.batch_tokens, runner.logit_rows), StepCosts()

    def extend(self, replies: Sequence[Reply], pieces: list[Piece]) -> list[Piece]:
        """Add guesses to each reply's piece of one token. Their most promising drafters compete for the step's room."""
        room = self._rows - len(pieces)
        best = [self._best_offer(reply, room) for reply in replies]
        if not any(drafter for _, drafter in best):
            return pieces
        lengths = self.costs.best_lengths([offer for offer, _ in best], room)[1]
        return [
            _with_draft(piece, reply, drafter, length) if drafter and length else piece
            for piece, reply, (_, drafter), length in zip(pieces, replies, best, lengths, strict=True)
        ]

    def _best_offer(self, reply: Reply, room: int) -> tuple[Offer, Drafter | None]:
        most = min(TENTATIVE, reply.room - 1, room)
        offers = [(Offer(odds, one.seconds), one) for one in reply.drafters if (odds := one.chances(reply.ids, most))]
        if len(offers) > 1:
            return max(offers, key=lambda pair: self.costs.best_lengths(pair[:1], most)[0])
        return offers[0] if offers else (_NO_OFFER, None)


def _with_draft(piece: Piece, reply: Reply, drafter: Drafter, length: int) -> Piece:
    start = time.perf_counter()
    try:
        draft = drafter.propose(piece.context, reply.ids, length)
    except (PymoeError, MemoryError):  # a damaged drafter is no reason to lose the reply
        draft, reply.drafters = [], []
    reply.decode_seconds += time.perf_counter() - start
    return piece._replace(ids=[*piece.ids, *draft], wanted=1 + len(draft), tentative=len(draft))
