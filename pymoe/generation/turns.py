"""Which thread runs the scheduler.

It has no thread of its own: whoever waits for a reply takes the steps, for everybody, and the others sleep. Only
callers that may not block get a helper thread, and only while their replies have work to do.
"""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from pymoe import interrupts
from pymoe.engine.threads import Guard, mend_after_fork
from pymoe.errors import PymoeError
from pymoe.generation.job import Job
from pymoe.generation.scheduler import Scheduler

#: Between looks at the slots, while every one is held for a slow reader.
_POLL_SECONDS = 0.005


class Bells(set[SimpleQueue[None]]):
    """One for each sleeping thread. Any code may ring them, a finalizer too."""

    def ring(self) -> None:
        for bell in list(self):
            if bell.empty():
                bell.put(None)


class Turns:
    """Any thread may use it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.bells, self.scheduler = Bells(), scheduler
        self._turn, self._hiring = Guard(), Guard()
        self._turner: int | None = None
        self._helper: threading.Thread | None = None
        self._attended: set[Job] = set()
        mend_after_fork(self)

    def wait(self, is_ready: Callable[[], object]) -> None:
        """Take steps until `is_ready`, or sleep while another thread does."""
        if self._turner == threading.get_ident():
            raise PymoeError("a logits_processor cannot wait for a reply from its own model")
        if is_ready() or self._take_turn(is_ready):
            return
        bell: SimpleQueue[None] = SimpleQueue()
        try:
            self.bells.add(bell)
            while not is_ready() and not self._take_turn(is_ready):
                bell.get()
        finally:
            self.bells.discard(bell)

    def attend(self, job: Job) -> None:
        """Have the helper thread take the job's steps, until it ends or rests."""
        with self._hiring.lock:
            self._attended.add(job)
            if not (self._helper and self._helper.is_alive()):
                self._helper = threading.Thread(target=self._help, name="pymoe-scheduler", daemon=True)
                self._helper.start()

    def after_fork(self) -> None:
        """The threads that waited for replies are gone, and the child's new threads may get their ids."""
        self._turner, self._helper, self._attended = None, None, set()
        self.scheduler.forget_readers()

    def _take_turn(self, is_ready: Callable[[], object]) -> bool:
        with interrupts.Held():
            if not (lock := self._turn.lock).acquire(blocking=False):
                return False
            try:
                self._turner = threading.get_ident()
                if self._turn.is_broken:
                    self._turn.is_broken = False
                    self.scheduler.fail_running(
                        PymoeError("the process forked while another thread worked on this reply")
                    )
                while not is_ready():
                    if not self.scheduler.step():
                        interrupts.allow()
                        time.sleep(_POLL_SECONDS)
            finally:
                self._turner = None
                lock.release()
                self.bells.ring()
        return True

    def _help(self) -> None:
        def is_idle() -> bool:
            with self._hiring.lock:
                self._attended = {job for job in self._attended if job.has_work}
                return not self._attended

        while True:
            self.wait(is_idle)
            with self._hiring.lock:
                if not self._attended:
                    self._helper = None
                    return
