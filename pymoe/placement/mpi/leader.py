"""Rank 0. It has an ordinary model, whose steps it announces to the other ranks."""

import itertools
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pymoe.adapters.choice import AdapterPaths
from pymoe.engine.engine import Engine
from pymoe.engine.head import OutputHead
from pymoe.engine.product import Product
from pymoe.engine.program import RouterError
from pymoe.engine.step import Piece, Taps
from pymoe.engine.store import Store
from pymoe.errors import InputError, ModelError, PymoeError
from pymoe.graph.matrix import Matrix
from pymoe.interrupts import Held
from pymoe.placement.choice import Placement
from pymoe.placement.mpi.group import Group
from pymoe.placement.mpi.orders import Append, Multiply, Open, Order, Step, Task, traits
from pymoe.placement.mpi.shares import head_rows
from pymoe.placement.mpi.sharing import share
from pymoe.schedules.schedule import Schedule

Settled = TypeVar("Settled")


class _Ticket:
    """The other ranks keep what has this number for as long as the ticket lives. A context's names its schedule."""

    def __init__(self, number: int, dropped: deque[int], schedule: Schedule | None) -> None:
        self.number, self.schedule = number, schedule
        weakref.finalize(self, dropped.append, number)


class Leader:
    def __init__(self, group: Group) -> None:
        self.group = group
        self._numbers, self._ended, self._process = itertools.count(), False, os.getpid()
        # Tickets die on any thread and at any time, so word of that waits for the next order.
        self._dropped: deque[int] = deque()

    def open(
        self,
        source: str,
        path: Path,
        threads: int | None,
        override_kv: Mapping[str, Any] | None,
        cache_types: tuple[str, str],
        placement: Placement,
        adapters: AdapterPaths,
        settle: Callable[[Engine, set[Matrix], int], Settled],
    ) -> tuple[Engine, Settled]:
        """Every rank opens its copy of `source`, which is at `path` here, and all must turn out to be the same.

        `settle` places this rank's weights, given its shares and the number of ranks on its machine.
        """
        if placement.prefer_resident:
            raise InputError("ranks must route alike, so experts that are in memory cannot be preferred under MPI")
        group, ticket = self.group, self.ticket()
        count = group.default_threads if threads is None else threads
        engine = Engine(path, count, override_kv, cache_types, adapters=adapters)
        if engine.graph.whole_sequence:
            raise InputError(f"{path} is an encoder, which is not shared among ranks")
        runner, whole = engine.runner, engine.runner.head
        with self._turn():
            self._order(Open(ticket.number, source, threads, override_kv, cache_types, placement, adapters))
            try:
                shares = share(engine, group)
                runner.head = _SharedHead(self, ticket, whole, runner.logits.op.matrices[0], engine.store)
                runner.around, runner.has_whole_head = partial(self._announcing, ticket, engine.store), False
                settled, ours = settle(engine, shares, group.neighbours), traits(engine)
            finally:
                reports = group.reports()
        for rank, theirs in reports.items():
            if isinstance(theirs, str):
                raise PymoeError(f"{group.name(rank)}: {theirs}")
            for trait, value in ours.items():
                if (found := theirs.traits.get(trait)) != value:
                    raise ModelError(f"{group.name(rank)} differs in its {trait}: it has {found}, and rank 0 {value}")
            runner.batch_tokens = min(runner.batch_tokens, theirs.batch_tokens)
        return engine, settled

    def end(self) -> None:
        """Let the other ranks go."""
        if self._process == os.getpid():
            with self.group.lock:
                if not self._ended:
                    self._order(None)
                self._ended = True

    def ticket(self, schedule: Schedule | None = None) -> _Ticket:
        return _Ticket(next(self._numbers), self._dropped, schedule)

    @contextmanager
    def together(self, task: Callable[[], Task]) -> Iterator[None]:
        """Order a task, and do this rank's part in the block. Ctrl-C waits until the ranks can end in good order."""
        with Held(firm=True), self._turn():
            try:
                self._order(task())
                yield
            except RouterError:
                raise
            except BaseException as error:
                self.group.fail(f"rank 0 was stopped in the middle of a step by {error!r}")

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self._process != os.getpid():
            raise PymoeError("a model that is shared among ranks cannot be used after a fork")
        with self.group.lock:
            if self._ended:
                raise PymoeError("the other ranks have ended")
            yield

    def _order(self, task: Task) -> None:
        self.group.order(Order(task, {self._dropped.popleft() for _ in range(len(self._dropped))}))

    def _announcing(
        self, model: _Ticket, store: Store, pieces: Sequence[Piece], taps: Taps | None
    ) -> AbstractContextManager[None]:
        store.check_file()
        if any(len(piece.context) and piece.context.ticket is None for piece in pieces):
            raise PymoeError("the other ranks do not have this context, which was restored from a file")
        return self.together(lambda: Step(model.number, list(map(self._append, pieces)), taps and taps.asked()))

    def _append(self, piece: Piece) -> Append:
        """Forks inherit a context's ticket, so the one that it gives up here lives on only if one of them needs it."""
        context, schedule = piece.context, piece.context.policy.schedule
        origin, context.ticket = context.ticket if len(context) else None, self.ticket(schedule)
        changed = None if origin and origin.schedule is schedule else schedule
        return Append(
            origin and origin.number, changed, len(context), context.ticket.number, list(piece.ids), *piece[2:]
        )


class _SharedHead(OutputHead):
    """Each rank multiplies its own rows of the output matrix, and this one gathers the logits."""

    def __init__(self, leader: Leader, model: _Ticket, whole: OutputHead, own: Matrix, store: Store) -> None:
        super().__init__(whole.matrix, whole.cap, store)
        self._leader, self._model, self.product = leader, model, Product.of(own, store, whole.cap)

    def __call__(self, states: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        group, vocabulary = self._leader.group, self.matrix.rows
        out = np.empty((len(states), vocabulary), np.float32) if out is None else out
        rows = [head_rows(vocabulary, rank, group.size) for rank in range(group.size)]
        targets = [out[:, its.start : its.stop] for its in rows]
        parts = targets if len(out) == 1 else [np.empty(target.shape, np.float32) for target in targets]
        with self._leader.together(lambda: Multiply(self._model.number, states)):
            self.product(states, out=parts[0])
            group.collect({rank: parts[rank] for rank in group.others})
        if parts is not targets:
            np.concatenate(parts, axis=1, out=out)
        return out
