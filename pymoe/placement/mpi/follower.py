"""Every rank but 0. It runs the steps that it is told, on its own copies of rank 0's contexts."""

import os
import signal
from contextlib import suppress
from functools import partial

from pymoe.engine.cache import Context
from pymoe.engine.engine import Engine
from pymoe.engine.runner import Runner
from pymoe.engine.step import Piece, Taps
from pymoe.errors import ModelError, PymoeError
from pymoe.placement.mpi.group import Group
from pymoe.placement.mpi.orders import Open, Step, traits
from pymoe.placement.mpi.sharing import SharedExperts
from pymoe.schedules.schedule import Schedule
from pymoe.sources.paths import resolve


class Follower:
    """With `own_threads`, rank 0's number of threads does not apply here."""

    def __init__(self, group: Group, source: str | os.PathLike[str], own_threads: bool = False) -> None:
        self._group, self._source, self._own_threads = group, source, own_threads
        self.runners: dict[int, Runner] = {}
        self.contexts: dict[int, Context] = {}

    def follow(self) -> None:
        """Returns when rank 0 ends the job."""
        for number in (signal.SIGINT, signal.SIGTERM):  # the launcher sends these to all, and rank 0 decides
            signal.signal(number, signal.SIG_IGN)
        try:
            while self._obey(*self._group.next_order()):
                pass
        except Exception as error:
            self._group.fail(f"{self._group.name(self._group.rank)} failed: {error!r}")

    def _obey(self, task: Open | Step | None, dropped: set[int]) -> bool:
        pieces = self._pieces(task, dropped) if isinstance(task, Step) else []
        for number in dropped:
            self.runners.pop(number, None)
            self.contexts.pop(number, None)
        if isinstance(task, Open):
            self._group.report(self._open(task))
        elif task:
            with suppress(ModelError):  # rank 0 meets the same damaged router, and reports it
                self.runners[task.model].step(pieces, task.taps and Taps(*task.taps))
        return task is not None

    def _open(self, task: Open) -> dict[str, str] | str:
        threads = self._group.default_threads if self._own_threads or task.threads is None else task.threads
        try:
            placement = partial(SharedExperts, group=self._group)
            engine = Engine(resolve(self._source), threads, task.override_kv, task.cache_types, placement)
        except (PymoeError, OSError, MemoryError) as error:
            return str(error) or "out of memory"
        self.runners[task.model] = engine.runner
        return traits(engine)

    def _pieces(self, task: Step, dropped: set[int]) -> list[Piece]:
        pieces, origins = [], [piece.origin for piece in task.pieces]
        for origin, length, number, ids, wanted, forced, tentative in task.pieces:
            if isinstance(origin, Schedule):
                context = self.runners[task.model].context(origin)
            else:
                is_last_use = origin in dropped and origins.count(origin) == 1
                context = self.contexts[origin] if is_last_use else self.contexts[origin].fork()
                context.rewind(length)
            self.contexts[number] = context
            pieces.append(Piece(context, ids, wanted, forced, tentative))
        return pieces
