"""Every rank but 0. It runs the steps that it is told, on its own copies of rank 0's contexts."""

import os
import signal
from contextlib import suppress

from pymoe.engine.cache import Context
from pymoe.engine.engine import Engine
from pymoe.engine.policy import Policy
from pymoe.engine.program import RouterError
from pymoe.engine.runner import Runner
from pymoe.engine.step import Piece
from pymoe.errors import PymoeError
from pymoe.placement.mpi.group import Group
from pymoe.placement.mpi.orders import Multiply, Open, Opened, Step, Task, traits
from pymoe.placement.mpi.sharing import share
from pymoe.sources.paths import resolve


class Follower:
    """`source` is this rank's copy of the first model. With `own_threads`, rank 0's thread count does not apply."""

    def __init__(self, group: Group, source: str | os.PathLike[str], own_threads: bool = False) -> None:
        self._group, self._source, self._own_threads = group, source, own_threads
        self._first_source: str | None = None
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

    def _obey(self, task: Task, dropped: set[int]) -> bool:
        pieces = self._pieces(task, dropped) if isinstance(task, Step) else []
        for number in dropped:
            self.runners.pop(number, None)
            self.contexts.pop(number, None)
        if isinstance(task, Open):
            self._group.report(self._open(task))
        elif isinstance(task, Multiply):
            self._group.hand_in(self.runners[task.model].head(task.states))
        elif task:
            with suppress(RouterError):  # rank 0 meets the same damaged router, and reports it
                self.runners[task.model].states(pieces, task.taps)
        return task is not None

    def _open(self, task: Open) -> Opened | str:
        group, self._first_source = self._group, self._first_source or task.source
        source = self._source if task.source == self._first_source else task.source
        threads = group.default_threads if self._own_threads or task.threads is None else task.threads
        try:
            path = resolve(source, override_kv=task.override_kv)
            engine = Engine(path, threads, task.override_kv, task.cache_types, adapters=task.adapters)
            task.placement.apply(engine, shares=share(engine, group), processes=group.neighbours)
        except (PymoeError, OSError, MemoryError) as error:
            return str(error) or "out of memory"
        self.runners[task.model] = engine.runner
        return Opened(traits(engine), engine.runner.batch_tokens)

    def _pieces(self, task: Step, dropped: set[int]) -> list[Piece]:
        runner, pieces, origins = self.runners[task.model], [], [piece.origin for piece in task.pieces]
        for origin, schedule, length, number, *rest in task.pieces:
            if origin is None:
                assert schedule is not None
                context = runner.context(schedule)
            else:
                is_last_use = origin in dropped and origins.count(origin) == 1
                context = self.contexts[origin] if is_last_use else self.contexts[origin].fork()
                context.rewind(length)
                if schedule is not None:
                    context.policy = Policy(schedule, runner.graph.mixtures)
            self.contexts[number] = context
            pieces.append(Piece(context, *rest))  # type: ignore[arg-type]
        return pieces
