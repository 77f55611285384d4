"""Rank 0. It has an ordinary model, whose steps it announces to the other ranks."""

import itertools
import os
import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any

from pymoe.engine.engine import Engine
from pymoe.engine.step import Piece, Work
from pymoe.errors import ModelError, PymoeError
from pymoe.files.model_file import ModelFile
from pymoe.graph.values import Graph
from pymoe.interrupts import Held
from pymoe.placement.mpi.group import Group
from pymoe.placement.mpi.orders import Append, Open, Order, Step, traits
from pymoe.placement.mpi.sharing import SharedExperts
from pymoe.sources.paths import resolve


class _Ticket:
    """The other ranks keep what has this number for as long as the ticket lives."""

    def __init__(self, number: int, dropped: deque[int]) -> None:
        self.number = number
        weakref.finalize(self, dropped.append, number)


class Leader:
    def __init__(self, group: Group) -> None:
        self.group = group
        self._numbers, self._ended = itertools.count(), False
        # Tickets die on any thread and at any time, so word of that waits for the next order.
        self._dropped: deque[int] = deque()

    def open(
        self,
        source: str | os.PathLike[str],
        threads: int | None = None,
        override_kv: Mapping[str, Any] | None = None,
        cache_types: tuple[str, str] = ("i16", "i16"),
        progress: bool = False,
    ) -> Engine:
        """Every rank opens the model that it was given, and all must turn out to be the same."""
        group, ticket, path = self.group, self.ticket(), resolve(source, progress)
        with group.lock:
            self.order(Open(ticket.number, threads, override_kv, cache_types))
            try:
                count = group.default_threads if threads is None else threads
                engine = Engine(path, count, override_kv, cache_types, lambda *parts: _Leading(self, ticket, *parts))
                ours = traits(engine)
            finally:
                reports = group.reports()
        for rank, theirs in reports.items():
            if isinstance(theirs, str):
                raise PymoeError(f"{group.name(rank)}: {theirs}")
            for trait, value in ours.items():
                if (found := theirs.get(trait)) != value:
                    raise ModelError(f"{group.name(rank)} differs in its {trait}: it has {found}, and rank 0 {value}")
        return engine

    def end(self) -> None:
        """Let the other ranks go."""
        with self.group.lock:
            self.order(None)
            self._ended = True

    def ticket(self) -> _Ticket:
        return _Ticket(next(self._numbers), self._dropped)

    def order(self, task: Open | Step | None) -> None:
        """The caller holds the group's lock."""
        if self._ended:
            raise PymoeError("the other ranks have ended")
        self.group.order(Order(task, {self._dropped.popleft() for _ in range(len(self._dropped))}))


class _Leading(SharedExperts):
    def __init__(self, leader: Leader, ticket: _Ticket, file: ModelFile, graph: Graph) -> None:
        super().__init__(file, graph, leader.group)
        self._leader, self._ticket = leader, ticket

    def run(self, work: Work) -> None:
        if any(len(piece.context) and piece.context.ticket is None for piece in work.pieces):
            raise PymoeError("the other ranks do not have this context, which was restored from a file")
        taps = (list(work.taps.names), work.taps.routing) if work.taps else None
        with Held(firm=True), self._group.lock:  # until the ranks can end in good order
            try:
                self._leader.order(Step(self._ticket.number, [self._announce(piece) for piece in work.pieces], taps))
                super().run(work)
            except PymoeError:
                raise  # every rank meets a damaged router in the same place
            except BaseException as error:
                self._group.fail(f"rank 0 was stopped in the middle of a step by {error!r}")

    def _announce(self, piece: Piece) -> Append:
        """Forks inherit a context's ticket, so the one that it gives up here lives on only if one of them needs it."""
        context = piece.context
        origin = context.ticket.number if len(context) else context.policy.schedule
        context.ticket = self._leader.ticket()
        return Append(origin, len(context), context.ticket.number, list(piece.ids), *piece[2:])
