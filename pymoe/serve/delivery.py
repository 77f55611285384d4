"""Running an answer's jobs and sending it, whole or as server-sent events, for as long as the client listens."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pymoe.batching.scheduler import Scheduler
from pymoe.serve.answers import Answer
from pymoe.serve.failures import failure

# ASCII, because a request may hold half of a surrogate pair, which UTF-8 cannot carry back.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_encode(value), status, headers, "application/json")


def error_response(error: Exception) -> Response:
    status, body, headers = failure(error)
    return json_response(body, status, headers)


class Delivery(Response):
    def __init__(self, answer: Answer, scheduler: Scheduler) -> None:
        self._answer, self._scheduler = answer, scheduler
        self._news = asyncio.Event()
        self._client_left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()

        def wake(news: asyncio.Event = self._news) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(news.set)

        for job in self._answer.jobs:
            job.on_news = wake
        watcher = asyncio.create_task(self._watch(receive))
        try:
            response = await self._run(send)
        finally:
            watcher.cancel()
            self._cancel()
        if response:
            await response(scope, receive, send)

    async def _run(self, send: Send) -> Response | None:
        """The response, unless it has been streamed or nobody is left to read it."""
        try:
            self._scheduler.submit(self._answer.jobs)
            if not self._answer.streams:
                async for _ in self._updates():
                    self._answer.collect()
                return json_response(self._answer.whole()) if self._answer.finished else None
        except Exception as error:
            return error_response(error)
        await self._stream(send)
        return None

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        ending = ""
        try:
            async for _ in self._updates():
                if events := "".join(map(_event, self._answer.chunks())):
                    await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
        except Exception as error:
            ending = _event(failure(error).body)
        await send({"type": "http.response.body", "body": f"{ending}data: [DONE]\n\n".encode()})

    async def _updates(self) -> AsyncIterator[None]:
        while not self._answer.finished:
            await self._news.wait()
            self._news.clear()
            if self._client_left:
                return
            yield
            for choice in self._answer.choices:
                if choice.finish_reason and not choice.job.done:
                    self._scheduler.cancel(choice.job)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        self._cancel()
        self._news.set()

    def _cancel(self) -> None:
        for job in self._answer.jobs:
            self._scheduler.cancel(job)


def _event(value: Any) -> str:
    return f"data: {_encode(value)}\n\n"
