"""Pools of threads, shared by everything that asks for the same count, and locks that survive a fork."""

import threading
from functools import cached_property
from typing import Protocol
from weakref import WeakSet, WeakValueDictionary

from pymoe.errors import InputError
from pymoe.kernels import _runtime
from pymoe.system import after_fork, cpu_limit, default_threads, home_nodes, spread_threads

MAX_THREADS = 1024


class Forkable(Protocol):
    def after_fork(self) -> None: ...


def mend_after_fork(holder: Forkable) -> None:
    """Have `after_fork` called in every forked child, which has only the thread that forked, while the holder lives."""
    _forkable.add(holder)


class Guard:
    """Holds a `lock` that a forked child gets unlocked: the thread that held it is not there to let go."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        #: Set in a child that was forked while the lock was held: what it guards may be half changed.
        self.is_broken = False
        mend_after_fork(self)

    def after_fork(self) -> None:
        self.is_broken |= self.lock.locked()
        self.lock = threading.Lock()


class Workers:
    """The threads start on first use and end with this object. They run one program at a time."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool: _runtime.Pool | None = None
        self._guard = Guard()

    @cached_property
    def nodes(self) -> list[int | None]:
        """The NUMA nodes that each have an equal part of the threads, and of every product's rows; or else [None]."""
        return [*home_nodes(self.count)] or [None]

    def run(
        self, program: _runtime.Program, step: _runtime.Step, start: int, stop: int, keep_sums: bool
    ) -> tuple[int, int | None]:
        with self._guard.lock:
            if self._pool is None:
                self._pool = _runtime.Pool(self.count, cpu_limit(), len(self.nodes))
                spread_threads(self._pool.handles())
            return program.run(self._pool, step, start, stop, keep_sums)


def workers(threads: int | None = None) -> Workers:
    count = default_threads() if threads is None else threads
    if isinstance(count, bool) or not hasattr(count, "__index__") or not 1 <= count <= MAX_THREADS:
        raise InputError(f"the number of threads is {threads!r}; expected 1 to {MAX_THREADS}")
    return _workers.setdefault(int(count), Workers(int(count)))


def _after_fork() -> None:
    for holder in list(_forkable):
        holder.after_fork()
    for inherited in _workers.values():
        inherited._pool = None


_forkable: WeakSet[Forkable] = WeakSet()
_workers: WeakValueDictionary[int, Workers] = WeakValueDictionary()
after_fork(_after_fork)
