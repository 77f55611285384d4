"""Continuous batching: every step advances all the replies under way, and reads a piece of the waiting prompts."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pymoe.batching.job import Job
from pymoe.batching.prefixes import PrefixCache
from pymoe.engine.runner import Piece, Runner
from pymoe.errors import InputError, PymoeError

#: Waking a reader takes a core from the kernels, so fast tokens are announced a few at a time.
NEWS_SECONDS = 0.04
#: Prompts get this fraction of a step while others stream, or when each of their tokens needs a row of logits.
_SMALL_STEP = 4


class BusyError(PymoeError):
    """The job may succeed later, but cannot be taken now."""


@dataclass
class Totals:
    steps: int = 0
    seconds: float = 0
    prompt_tokens: int = 0
    reused_tokens: int = 0
    generated_tokens: int = 0


class _Slot:
    """A job under way."""

    def __init__(self, job: Job, runner: Runner) -> None:
        self.job, self.key, self.context = job, job.schedule.key, runner.context(job.schedule)
        #: What may come from the cache, until the first step. The last token must run, for its logits.
        self.reusable = None if job.scores_prompt else np.array(job.prompt[:-1], np.int32)
        # Windows and recurrent state cannot be taken back, so they are kept wherever a later prompt may resume.
        layout, end = runner.storage.layout, len(job.prompt)
        forgets = layout.state_bytes or any(window.size for window in layout.windows)
        self.checkpoints = {job.checkpoint if forgets else 0, end - 1 if layout.state_bytes else end}

    @property
    def unread(self) -> int:
        return max(len(self.job.prompt) - len(self.context), 0)

    def prompt_piece(self, most: int) -> Piece:
        start, end = len(self.context), len(self.job.prompt)
        stop = min(start + most, end, *(place for place in self.checkpoints if place > start))
        wanted = stop - start if self.job.scores_prompt else int(stop == end)
        return Piece(self.context, self.job.prompt[start:stop], wanted)


class Scheduler:
    """One thread calls `step`, or `run`. Any thread may submit, cancel and close."""

    def __init__(self, runner: Runner, prefixes: PrefixCache, slots: int = 1, queue_length: int = 256) -> None:
        if not 1 <= slots <= runner.batch_tokens // 2:
            raise InputError(f"the number of parallel replies is {slots}; expected 1 to {runner.batch_tokens // 2}")
        self.prefixes, self.slots, self.queue_length = prefixes, slots, queue_length
        self.totals = Totals()
        self._runner = runner
        self._queue: deque[Job] = deque()
        self._running: list[_Slot] = []
        self._changed = threading.Condition()
        self._closed = False
        self._news_time = 0.0

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def check_room(self, count: int) -> None:
        with self._changed:
            if self._closed:
                raise BusyError("the server is shutting down")
            if self.running + self.waiting + count > self.slots + self.queue_length:
                raise BusyError(f"the queue is full: it holds {self.queue_length} replies; try again later")

    def submit(self, jobs: Sequence[Job]) -> None:
        """Take all of the jobs or none."""
        with self._changed:
            self.check_room(len(jobs))
            self._queue.extend(jobs)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        """A waiting job ends now, and a running one before the next step."""
        with self._changed:
            job.cancelled = True
            if not job.done and job in self._queue:
                self._queue.remove(job)
                _end(job)

    def close(self) -> None:
        """Make `run` return after the step in progress. Unfinished jobs end with an error."""
        with self._changed:
            self._closed = True
            self._changed.notify()

    def run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._running or self._queue or self._closed)
            if self._closed:
                break
            try:
                self.step()
            except Exception as error:  # such as no memory for bookkeeping; later jobs may still succeed
                self.prefixes.clear()
                self._fail_running(error)
        reason = BusyError("the server is shutting down")
        self._fail_running(reason)
        with self._changed:
            while self._queue:
                _end(self._queue.popleft(), reason)

    def step(self) -> None:
        self._admit()
        start = time.perf_counter()
        if batch := self._plan():
            self._evaluate(batch)
        now = time.perf_counter()
        self.totals.seconds += now - start
        if now - self._news_time >= NEWS_SECONDS:
            self._announce()

    def _admit(self) -> None:
        for slot in [slot for slot in self._running if slot.job.cancelled]:
            self._release(slot)
        with self._changed:
            while self._queue and self.running < self.slots:
                self._running.append(_Slot(self._queue[0], self._runner))
                self._queue.popleft().start_time = time.perf_counter()

    def _plan(self) -> list[tuple[_Slot, Piece]]:
        batch = [(slot, Piece(slot.context, [slot.job.tokens[-1].id])) for slot in self._running if slot.job.tokens]
        if len(batch) == self.running:
            return batch
        self._announce()  # the step will be a long one
        readers = [slot for slot in self._running if not slot.job.tokens]
        # A prompt looks again until its turn comes: one ahead of it may have the same beginning.
        for slot in readers:
            found = None if slot.reusable is None else self.prefixes.find(slot.key, slot.reusable)
            if found and len(found) > len(slot.context):
                slot.context, slot.job.reused = found, len(found)
        is_small = batch or any(slot.job.scores_prompt for slot in readers)
        room = max(self._runner.batch_tokens // (_SMALL_STEP if is_small else 1), 1)
        for slot in sorted(readers, key=lambda slot: slot.unread):
            if not room:
                break
            if slot.reusable is not None:
                slot.reusable = None
                self.totals.reused_tokens += slot.job.reused
            batch.append((slot, slot.prompt_piece(room)))
            room -= len(batch[-1][1].ids)
        return batch

    def _evaluate(self, batch: Sequence[tuple[_Slot, Piece]]) -> None:
        try:
            logits = self._runner.step([piece for _, piece in batch])
        except Exception as error:
            if isinstance(error, MemoryError):
                self.prefixes.clear()
            if len(batch) == 1:
                return self._release(batch[0][0], error)
            # A failed step advances nothing, so each can be tried alone, and only the one at fault ends.
            for member in batch:
                self._evaluate([member])
            return
        self.totals.steps += 1
        row = 0
        for slot, piece in batch:
            try:
                self._record(slot, piece, logits[row : row + piece.wanted])
            except Exception as error:
                self._release(slot, error)
            row += piece.wanted

    def _record(self, slot: _Slot, piece: Piece, logits: np.ndarray) -> None:
        job = slot.job
        if not job.tokens:
            self.totals.prompt_tokens += len(piece.ids)
            if job.scores_prompt:
                job.score(logits)
            if len(slot.context) in slot.checkpoints:
                self.prefixes.keep(slot.key, slot.context)
            if slot.unread:
                return
            self._news_time = 0  # a first token never waits
        if not job.generation.finish_reason:
            job.sample(logits[-1])
            self.totals.generated_tokens += 1
        if job.generation.finish_reason:
            self._release(slot)

    def _announce(self) -> None:
        self._news_time = time.perf_counter()
        for slot in self._running:
            if slot.job.tokens:
                slot.job.on_news()

    def _release(self, slot: _Slot, error: Exception | None = None) -> None:
        if not error:
            self.prefixes.keep(slot.key, slot.context)
        self._running.remove(slot)
        _end(slot.job, error)

    def _fail_running(self, error: Exception) -> None:
        while self._running:
            self._release(self._running[0], error)


def _end(job: Job, error: Exception | None = None) -> None:
    # The frames of an expected error would keep a step's contexts alive.
    job.error = error.with_traceback(None) if isinstance(error, PymoeError | MemoryError) else error
    job.done = True
    job.on_news()
