"""Threads for work that lets go of the GIL, such as reading and packing weights."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeAlias

Task: TypeAlias = Callable[[], object]
_Queue: TypeAlias = SimpleQueue[tuple[Task, Future[None]] | None]


class Crew:
    """A pool of daemon threads that start on first use and end with this object. One thread gives it tasks at a time.

    Unlike a `ThreadPoolExecutor`, it works after the main thread has returned, and in a forked child.
    """

    def __init__(self, count: int, name: str) -> None:
        self.count, self._name = count, name
        self._queue: _Queue = SimpleQueue()
        self._process = self._hired = 0

    def start(self, task: Task) -> Future[None]:
        if self._process != os.getpid():
            self._hire()
        done: Future[None] = Future()
        if self._hired:
            self._queue.put((task, done))
        else:
            _perform(task, done)
        return done

    def run(self, tasks: Sequence[Task]) -> None:
        """Run them all, the first in this thread."""
        started = [self.start(task) for task in tasks[1:]]
        for task in tasks[:1]:
            task()
        for done in started:
            done.result()

    def _hire(self) -> None:
        self._queue, self._hired = SimpleQueue(), 0
        weakref.finalize(self, self._queue.put, None).atexit = False
        with suppress(RuntimeError):  # where no thread can start, the caller does the work
            while self._hired < self.count:
                threading.Thread(target=_work, args=(self._queue,), name=self._name, daemon=True).start()
                self._hired += 1
        self._process = os.getpid()


def _work(queue: _Queue) -> None:
    while order := queue.get():
        _perform(*order)
        del order  # an idle thread must not keep a model alive
    queue.put(None)


def _perform(task: Task, done: Future[None]) -> None:
    try:
        task()
    except Exception as error:
        done.set_exception(error)
    else:
        done.set_result(None)
