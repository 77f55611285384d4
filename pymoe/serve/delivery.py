"""Sending an answer, whole or as server-sent events, for as long as the client listens."""

import asyncio
from collections.abc import Iterator
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pymoe import Event, Stream
from pymoe.serve.answer import Answer, encode
from pymoe.serve.failures import BusyError, failure

#: Clients hang up on a stream that is silent for long, as it is while a prompt is read or a call is held back.
KEEP_ALIVE_SECONDS = 5
#: A client that takes nothing for this long has gone.
SEND_SECONDS = 120
_LIST_PART = 1 << 14
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response("".join(_in_parts(value)), status, headers, "application/json")


def error_response(error: Exception, protocol: type[Answer] = Answer) -> Response:
    failed = failure(error)
    return json_response(protocol.error_body(failed), failed.status, failed.headers)


class Delivery(Response):
    def __init__(self, answer: Answer, stopping: asyncio.Event) -> None:
        self.answer, self._stopping = answer, stopping
        self._news: asyncio.Queue[tuple[int, Event] | Exception | None] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self.answer
        work = [self._watch(receive), self._await_stop(), *(self._pump(*each) for each in enumerate(answer.streams))]
        tasks = list(map(asyncio.create_task, work))
        try:
            if answer.body.stream:
                await self._stream(send)
            elif response := await self._whole():
                await response(scope, receive, send)
        except (ConnectionError, asyncio.TimeoutError):
            pass
        finally:
            for task in tasks:
                task.cancel()
            for stream in answer.streams:
                stream.close()

    async def _whole(self) -> Response | None:
        """None if nobody is left to read it."""
        try:
            for _ in self.answer.streams:
                if isinstance(news := await self._news.get(), Exception):
                    raise news
            return await asyncio.to_thread(lambda: json_response(self.answer.whole()))
        except ConnectionError:
            return None
        except Exception as error:
            return error_response(error, type(self.answer))

    async def _stream(self, send: Send) -> None:
        async def write(text: str, has_more: bool = True) -> None:
            message = {"type": "http.response.body", "body": text.encode(), "more_body": has_more}
            await asyncio.wait_for(send(message), SEND_SECONDS)

        answer, loop = self.answer, asyncio.get_running_loop()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        left, texts, last_sent = len(answer.streams), list(map(answer.framed, answer.opening())), loop.time()
        while left:
            if texts and self._news.empty():
                await write("".join(texts))
                texts, last_sent = [], loop.time()
            alarm = loop.call_at(last_sent + KEEP_ALIVE_SECONDS, self._news.put_nowait, None)
            news = await self._news.get()
            alarm.cancel()
            if isinstance(news, ConnectionError):
                return
            if isinstance(news, Exception):
                texts.append(answer.framed(answer.error_chunk(failure(news))))
                break
            texts += map(answer.framed, answer.chunks(*news)) if news else [answer.keep_alive()]
            left -= bool(news and news[1].finish_reason)
        await write("".join(texts) + "data: [DONE]\n\n" * (not answer.names_events), has_more=False)

    async def _pump(self, index: int, stream: Stream) -> None:
        try:
            if self.answer.body.stream:
                async for event in stream:
                    self._news.put_nowait((index, event))
            else:
                await stream
                self._news.put_nowait(None)
        except Exception as error:
            self._news.put_nowait(error)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._news.put_nowait(ConnectionError())

    async def _await_stop(self) -> None:
        await self._stopping.wait()
        self._news.put_nowait(BusyError("the server is shutting down"))


def _in_parts(value: Any) -> Iterator[str]:
    """JSON. The encoder holds the GIL, so it gets a large list a part at a time. A field may be an iterator."""
    if not isinstance(value, dict):
        yield encode(value)
        return
    yield "{"
    for number, (name, field) in enumerate(value.items()):
        yield f"{',' * bool(number)}{encode(name)}:"
        if isinstance(field, Iterator):
            yield f"[{','.join(map(encode, field))}]"
        elif isinstance(field, list):
            parts = (encode(field[start : start + _LIST_PART])[1:-1] for start in range(0, len(field), _LIST_PART))
            yield f"[{','.join(parts)}]"
        else:
            yield encode(field)
    yield "}"
