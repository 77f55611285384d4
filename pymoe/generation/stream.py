"""A reply as its caller sees it."""

import math
import time
import weakref
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any

from pymoe.generation.job import Job
from pymoe.generation.sealed import Sealed
from pymoe.generation.turns import Turns
from pymoe.results import Event, Logprob, Reuse, Usage
from pymoe.schedules.schedule import Schedule

#: An event loop runs beside the steps and may fall behind, so its reply keeps a slot this long after each read.
GRACE_SECONDS = 0.5


class Stream(Sealed):
    """The events of one reply, for `for` and `async for`. Closing it, or letting go of it, cancels the reply.

    One thread or task reads it at a time; any may close it.
    """

    def __init__(self, job: Job, turns: Turns) -> None:
        self._job, self._turns, job.on_news = job, turns, turns.bells.ring
        self._cancel = weakref.finalize(self, turns.scheduler.cancel, job)
        self._cancel.atexit = False

    @property
    def schedule(self) -> Schedule:
        return self._job.schedule

    @property
    def prompt_tokens(self) -> list[int]:
        return list(self._job.prompt)

    @property
    def prompt_logprobs(self) -> list[Logprob]:
        """For the prompt's tokens from `score_from` on. They are all there by the first event."""
        return list(self._job.prompt_logprobs)

    @property
    def usage(self) -> Usage:
        """So far."""
        return self._job.usage

    @property
    def reuse(self) -> Reuse:
        """How much of the prompt was cached, and where it parted from earlier ones. It is known by the first event."""
        return self._job.reuse

    @property
    def tokens_read(self) -> int:
        """Those of the prompt that are in the context so far, the cached ones included."""
        job = self._job
        return len(job.prompt) if job.sampled or job.finish_reason else min(len(job.context or ()), len(job.prompt))

    def result(self) -> Any:
        """Wait for the end, and return the `Reply` or `Completion`. After `close`, that holds what there was."""
        self._job.is_awaited = True
        if not self._is_over():
            self._turns.wait(self._is_over)
        if self._job.error:
            raise self._job.error
        return self._job.result()

    def wait_for_prompt(self, advance: Callable[[int], object]) -> None:
        """Wait until the prompt has been read. `advance` is called with each further number of `tokens_read`."""
        job, told = self._job, 0
        job.has_reader = True

        def is_read() -> bool:
            nonlocal told
            is_done = bool(job.sampled) or self._is_over()
            if (read := self.tokens_read) > told:
                advance(read - told)
                told = read
            return is_done

        self._turns.wait(is_read)

    def close(self) -> None:
        self._cancel()

    async def aclose(self) -> None:
        self.close()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Event:
        self._job.has_reader = True
        self._turns.wait(self._has_news)
        return self._next(StopIteration)

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> Event:
        job = self._job
        job.has_reader, job.held_until = True, math.inf
        try:
            await self._until(self._has_news)
        finally:
            job.held_until = time.monotonic() + GRACE_SECONDS
        event = self._next(StopAsyncIteration)
        if job.has_work:  # it may have rested
            self._turns.attend(job)
        return event

    def __await__(self) -> Generator[Any, None, Any]:
        """As `result`."""
        self._job.is_awaited = True
        yield from self._until(self._is_over).__await__()
        return self.result()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _is_over(self) -> bool:
        return self._job.done or self._job.cancelled

    def _has_news(self) -> bool:
        """The last event waits until the job is done, so that its result is whole by then."""
        return len(self._job.events) > bool(self._job.finish_reason) or self._is_over()

    def _next(self, end: type[Exception]) -> Event:
        if self._job.events and not self._job.cancelled:
            return self._job.events.popleft()
        raise self._job.error or end

    async def _until(self, is_ready: Callable[[], bool]) -> None:
        import asyncio

        if is_ready():
            return
        loop, news, ring = asyncio.get_running_loop(), asyncio.Event(), self._turns.bells.ring

        def wake() -> None:
            ring()
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(news.set)

        self._job.on_news = wake
        self._turns.attend(self._job)
        try:
            while not is_ready():
                await news.wait()
                news.clear()
        except asyncio.CancelledError:
            self.close()
            raise


class Texts:
    """A stream's content alone."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self.result, self.close, self.aclose = stream, stream.result, stream.close, stream.aclose

    def __iter__(self) -> "Texts":
        return self

    def __next__(self) -> str:
        while not (text := next(self._stream).content):
            pass
        return text

    def __aiter__(self) -> "Texts":
        return self

    async def __anext__(self) -> str:
        while not (text := (await anext(self._stream)).content):
            pass
        return text


def results(streams: list[Stream]) -> list[Any]:
    """Those of all the streams, which share their steps. If one fails, or on Ctrl-C, the rest are cancelled."""
    try:
        for stream in streams:
            stream._job.is_awaited = True
        return [stream.result() for stream in streams]
    finally:
        for stream in streams:
            stream.close()
