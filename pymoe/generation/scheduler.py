"""Continuous batching: which replies hold the model's `parallel` slots, and when their readers hear of new tokens.

`turns` chooses the thread that runs this, `steps` evaluates the replies, and `reuse` gives them cached prefixes.
"""

import time
from collections.abc import Sequence
from dataclasses import replace

from pymoe.errors import PymoeError
from pymoe.generation.job import Job
from pymoe.generation.reuse import PrefixReuse
from pymoe.generation.steps import Steps
from pymoe.results import Activity

#: Waking a reader takes a core from the kernels, so fast tokens are announced a few at a time.
NEWS_SECONDS = 0.04


class Scheduler:
    """Only a reply with a slot has a context. Any thread may submit and cancel; one at a time may step."""

    def __init__(self, steps: Steps, reuse: PrefixReuse) -> None:
        self._steps, self._reuse, self._slots = steps, reuse, steps.totals.slots
        self._jobs: dict[Job, None] = {}  # oldest first
        self._running: list[Job] = []
        self._has_cancelled = False
        self._news_time = 0.0

    @property
    def activity(self) -> Activity:
        jobs = sum(not job.cancelled for job in list(self._jobs))
        running = min(jobs, self._slots)
        return replace(self._steps.totals, running=running, waiting=jobs - running, cache_bytes=self._reuse.cache.bytes)

    def submit(self, jobs: Sequence[Job]) -> None:
        self._jobs.update(dict.fromkeys(jobs))

    def cancel(self, job: Job) -> None:
        """End a reply before the next step. Any code may call this, a finalizer too."""
        job.cancelled = self._has_cancelled = True
        job.on_news()

    def step(self) -> bool:
        """Advance the replies that have slots. False if all of them rest."""
        try:
            if self._has_cancelled:
                self._has_cancelled = False
                for job in [job for job in list(self._jobs) if job.cancelled]:
                    self._release(job)
            if len(self._jobs) > len(self._running):
                self._fill_slots()
            if not (active := [job for job in self._running if not job.is_resting]):
                return False
            self._advance(active)
        except MemoryError as error:  # in bookkeeping; later jobs may still succeed
            self._running = self._running or list(self._jobs)[:1]
            self.fail_running(error)
        return True

    def fail_running(self, error: Exception) -> None:
        """End the replies that have slots, after something that may have left them or the cache half changed."""
        self._reuse.cache.clear()
        for job in self._running:
            job.error = error
            self._release(job)

    def forget_readers(self) -> None:
        """Let every reply rest until it is asked for again."""
        for job in self._jobs:
            job.is_awaited = job.has_reader = False

    def _advance(self, active: list[Job]) -> None:
        reads_prompts = not all(job.is_decoding for job in active)
        if reads_prompts:  # the step will be a long one, and may give a first token, which never waits
            self._announce(active)
        self._steps.take(active)
        for job in active:
            if job.finish_reason or job.error:
                self._release(job)
            elif job.is_resting:
                job.on_news()
        if reads_prompts or time.perf_counter() - self._news_time >= NEWS_SECONDS:
            self._announce(active)

    def _fill_slots(self) -> None:
        """Free slots go first to replies that somebody waits for. Only those may take the slot of one that rests."""
        free, idle = self._slots - len(self._running), [job for job in self._running if job.may_lose_slot]
        if not free and not idle:
            return
        waiting = [job for job in list(self._jobs) if not job.has_slot and not job.is_resting]
        wanted = [job for job in waiting if job.is_wanted][: free + len(idle)]
        for job in idle[: max(len(wanted) - free, 0)]:
            self._vacate(job)
            job.set_aside()
        for job in [*wanted, *waiting]:
            if len(self._running) == self._slots:
                break
            if not job.has_slot:
                self._running.append(job)
                job.has_slot = True

    def _vacate(self, job: Job) -> None:
        """Free a job's slot. Its context goes to the prefix cache."""
        if not job.error:
            self._reuse.hand_on(job, self._running)
        self._running, job.has_slot = [other for other in self._running if other is not job], False
        job.context, job.drafters = None, []

    def _release(self, job: Job) -> None:
        self._vacate(job)
        if isinstance(job.error, PymoeError | MemoryError):  # its frames would keep a step's contexts alive
            job.error = job.error.with_traceback(None)
        self._jobs.pop(job, None)
        job.done = True
        job.on_news()

    def _announce(self, active: Sequence[Job]) -> None:
        self._news_time = time.perf_counter()
        for job in active:
            if job.events or not job.is_decoding:
                job.on_news()
