"""The ranks of an MPI job. No wait for a rank that is at work lasts for ever."""

import math
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from pymoe import system
from pymoe.errors import InputError, PymoeError

_ORDER, _NUMBERS, _REPORT = range(3)  # tags
_TIMEOUT_SECONDS = 120
# MPI's own waits spin. Ours spin through an uneven layer and the gap between two steps, then give way, and then sleep.
_SPIN_SECONDS, _AWAKE_SECONDS, _NAP_SECONDS = 5e-3, 0.05, 1e-3


class Group:
    """Rank 0 gives orders, and the others follow. `last_words` shows a message before a failure ends the job."""

    def __init__(self, last_words: Callable[[str], object]) -> None:
        self._timeout, self._last_words = _timeout(), last_words
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError):  # the second if mpi4py finds no MPI library
            raise PymoeError("running distributed needs MPI: pip install 'pymoe-runtime[mpi]'") from None
        self._world = MPI.COMM_WORLD
        self.rank: int = self._world.Get_rank()
        self.size: int = self._world.Get_size()
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        #: Held from an order to the end of its work, so that threads of rank 0 take turns.
        self.lock = threading.RLock()
        seats = self._world.allgather((MPI.Get_processor_name(), system.usable_cpus()))
        self._hosts = [host for host, _ in seats]
        #: The ranks on this machine, this one included.
        self.neighbours = self._hosts.count(self._hosts[self.rank])
        #: This rank's part of the cores that it shares with others.
        self.default_threads = max(system.default_threads() // seats.count(seats[self.rank]), 1)
        self._spin_seconds = _SPIN_SECONDS if seats.count(seats[self.rank]) <= system.cpu_limit() else 0

    def name(self, rank: int) -> str:
        return f"rank {rank} on {self._hosts[rank]}"

    def order(self, message: object) -> None:
        self._finish([(rank, self._world.isend(message, rank, _ORDER)) for rank in self.others])

    def next_order(self) -> Any:
        """Wait for rank 0's next order. There is no timeout, since a server may be idle for days."""
        return self._receive(0, _ORDER)

    def report(self, message: object) -> None:
        self._world.send(message, 0, _REPORT)

    def reports(self) -> dict[int, Any]:
        """Collect a report from each rank. There is no timeout, since a rank may be downloading its model."""
        return {rank: self._receive(rank, _REPORT) for rank in self.others}

    def add_up(self, parts: Sequence[np.ndarray], total: np.ndarray) -> None:
        """Sum an array over all ranks. `parts` has one for each rank, of which this rank's is filled.

        The sum is taken in the order of ranks: MPI's reductions need not give every rank the same bits.
        """
        mine, world = parts[self.rank], self._world
        sent = [(rank, world.Isend(mine, rank, _NUMBERS)) for rank in self.others]
        self._finish([(rank, world.Irecv(parts[rank], rank, _NUMBERS)) for rank in self.others] + sent)
        total[:] = parts[0]
        for part in parts[1:]:
            total += part

    def hand_in(self, array: np.ndarray) -> None:
        self._finish([(0, self._world.Isend(array, 0, _NUMBERS))])

    def collect(self, arrays: Mapping[int, np.ndarray]) -> None:
        """Fill contiguous arrays with what their ranks hand in."""
        self._finish([(rank, self._world.Irecv(array, rank, _NUMBERS)) for rank, array in arrays.items()])

    def fail(self, message: str) -> NoReturn:
        """The ranks are out of step, and nothing can bring them back."""
        self._last_words(message)
        time.sleep(0.1)  # the launcher drops output that it has not yet passed on
        self._world.Abort(1)
        os._exit(1)  # some MPIs return from Abort, and leave the killing to the launcher

    def _finish(self, requests: Sequence[tuple[int, Any]]) -> None:
        for rank, request in requests:
            if not request.Test() and not self._wait(request.Test, self._timeout):
                self.fail(f"{self.name(rank)} has not answered for {self._timeout:g} s (PYMOE_MPI_TIMEOUT sets that)")

    def _receive(self, rank: int, tag: int) -> Any:
        self._wait(lambda: self._world.Iprobe(rank, tag), math.inf)
        return self._world.recv(None, rank, tag)

    def _wait(self, is_done: Callable[[], bool], limit: float) -> bool:
        start = time.monotonic()
        while not is_done():
            waited = time.monotonic() - start
            if waited > limit:
                return is_done()
            if waited > _AWAKE_SECONDS:
                time.sleep(_NAP_SECONDS)
            elif waited > self._spin_seconds:
                os.sched_yield()
        return True


def _timeout() -> float:
    text = os.environ.get("PYMOE_MPI_TIMEOUT") or str(_TIMEOUT_SECONDS)
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise InputError(f"PYMOE_MPI_TIMEOUT is {text!r:.40}; expected a positive number of seconds")
