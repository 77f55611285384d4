"""The thread that reads a model's weights in, and then packs them, while the model already runs."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from pymoe import system
from pymoe.engine.store import Store

#: While the process is at work, packing takes this share of the time, which is less than it soon gains.
BUSY_SHARE = 1 / 12
#: The process is idle if it uses less than this share of one CPU over a nap.
_IDLE_SHARE, _NAP_SECONDS = 0.2, 0.03
# A few milliseconds from a disk: the thread soon notices that the model was closed.
_PREFAULT_BYTES = 16 << 20
_CLOSING_SECONDS = 5


class Background:
    """Brings in the `mapped` bytes, and then does the `chores`, which yield every few milliseconds.

    Chores take turns with the store's programs. They get all the time of an idle process, a small share of a busy
    one's, and none of the wait for the first token. A forked child does none: every child would make its own copies.
    """

    def __init__(self, store: Store, mapped: Sequence[np.ndarray], chores: Iterator[None] | None) -> None:
        self._store, self._mapped, self._chores = store, mapped, chores
        self._is_closed, self._hurry = False, threading.Event()
        self._thread = threading.Thread(target=self._work, name="pymoe-loader", daemon=True)
        with suppress(RuntimeError):  # with no room for a thread, the mapped file serves
            self._thread.start()

    def finish(self, most_seconds: float | None = None) -> None:
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._hurry.set()
            self._thread.join(most_seconds)

    def close(self) -> None:
        self._is_closed = True
        self.finish(_CLOSING_SECONDS)  # the collector may call this in a thread that ours is waiting for

    def _work(self) -> None:
        system.interleave_own_reads()
        for part in self._mapped:
            for start in range(0, len(part), _PREFAULT_BYTES):
                if self._is_closed:
                    return
                system.prefault(part[start : start + _PREFAULT_BYTES])
        if self._chores:
            with suppress(MemoryError):  # what is left stays mapped
                self._take_turns(self._chores)

    def _take_turns(self, chores: Iterator[None]) -> None:
        store, idle_at, seconds = self._store, -1, 0.0
        while not self._is_closed:
            if store.runs != idle_at and not self._hurry.is_set():
                runs, nap = store.runs, min(max(seconds * (1 / BUSY_SHARE - 1), _NAP_SECONDS), 1)
                used = time.process_time()
                self._hurry.wait(nap)
                if store.runs == runs and time.process_time() - used < _IDLE_SHARE * nap:
                    idle_at = runs
                elif not store.has_answered:
                    continue
            with store.turn.lock:
                start = time.perf_counter()
                if self._is_closed or next(chores, "done") == "done":
                    return
                seconds = time.perf_counter() - start
