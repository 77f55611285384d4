"""Threads for work that lets go of the GIL, such as reading, packing and quantising weights."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

Result = TypeVar("Result")
_Queue: TypeAlias = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class Crew(Executor):
    """Up to `count` daemon threads, which start as tasks come and end with this object. One thread submits at a time.

    Unlike a `ThreadPoolExecutor`, it works after the main thread has returned, and in a forked child.
    """

    def __init__(self, count: int, name: str = "pymoe") -> None:
        self.count, self._name, self._process = count, name, 0
        self._queue: _Queue = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def submit(self, function: Callable[..., Result], /, *arguments: Any, **options: Any) -> Future[Result]:
        if self._process != os.getpid():
            self._queue, self._threads, self._process = SimpleQueue(), [], os.getpid()
            weakref.finalize(self, self._queue.put, None).atexit = False
        if len(self._threads) < self.count:
            with suppress(RuntimeError):  # where no thread can start, the caller does the work
                (thread := threading.Thread(target=_work, args=(self._queue,), name=self._name, daemon=True)).start()
                self._threads.append(thread)
        done: Future[Result] = Future()
        if self._threads:
            self._queue.put((partial(function, *arguments, **options), done))
        else:
            _perform(partial(function, *arguments, **options), done)
        return done

    def run(self, tasks: Sequence[Callable[[], object]]) -> None:
        """Run them all, the first in this thread."""
        started = [self.submit(task) for task in tasks[1:]]
        for task in tasks[:1]:
            task()
        for done in started:
            done.result()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Finish the tasks that have not been cancelled, and end the threads."""
        assert wait and not cancel_futures
        self._queue.put(None)
        for thread in self._threads:
            thread.join()
        self._process = 0


def _work(queue: _Queue) -> None:
    while order := queue.get():
        _perform(*order)
        del order  # an idle thread must not keep a model alive
    queue.put(None)


def _perform(task: Callable[[], Result], done: Future[Result]) -> None:
    if done.set_running_or_notify_cancel():
        try:
            done.set_result(task())
        except BaseException as error:
            done.set_exception(error)
