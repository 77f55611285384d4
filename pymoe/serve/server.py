"""Listening, logging and shutting down, with uvicorn in the calling thread."""

import asyncio
import logging
import os
import queue
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from ipaddress import ip_address
from types import FrameType

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from pymoe.errors import InputError
from pymoe.serve.app import App
from pymoe.serve.guards import Access
from pymoe.serve.search import Search
from pymoe.serve.service import Service

# For clients that have stopped reading or sending. Replies under way end after the step in progress.
_SHUTDOWN_SECONDS = 10
# Longer than clients keep an idle connection, so that none sends a request on one that is being closed.
_IDLE_SECONDS = 75


def listen(host: str, port: int) -> socket.socket:
    """Port 0 is any free one."""
    if not 0 <= port <= 65535:
        raise InputError(f"the port is {port}; expected 0 to 65535")
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        reason = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise InputError(f"cannot listen on {host}:{port}: {reason}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


class RequestLog(logging.Handler):
    """Lines for standard error, written by a thread: a reader that has stopped then costs lines, and not the server."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str] = queue.Queue(1024)
        self._writer = threading.Thread(target=self._write, name="pymoe-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(self.format(record))

    def close(self) -> None:
        """At exit, the last lines get a moment to go out."""
        with suppress(queue.Full):
            self._lines.put_nowait("")
            self._writer.join(1)
        super().close()

    def _write(self) -> None:
        with suppress(OSError):
            while line := self._lines.get():
                os.write(2, f"{line}\n".encode(errors="backslashreplace"))


class _Connection(H11Protocol):
    """uvicorn times a connection only after its first response."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._alarm = self.loop.call_later(_IDLE_SECONDS, self._close_if_silent)

    def connection_lost(self, exc: Exception | None) -> None:
        self._alarm.cancel()  # it would keep the last request's replies in memory
        super().connection_lost(exc)

    def _close_if_silent(self) -> None:
        if self.cycle is None:
            self.transport.close()


class Server(uvicorn.Server):
    def __init__(
        self,
        listener: socket.socket,
        service: Service,
        keys: Sequence[str] = (),
        origins: tuple[str, ...] = (),
        has_page: bool = True,
        search: Search | None = None,
    ) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.is_local = ip_address(host).is_loopback
        self._listener = listener
        self._app = App(service, search or Search(service), Access(tuple(keys), origins, self.is_local), has_page)
        config = uvicorn.Config(
            self._app,
            interface="asgi3",
            lifespan="off",
            http=_Connection,
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            timeout_keep_alive=_IDLE_SECONDS,
        )
        super().__init__(config)

    def run_until_stopped(self, on_ready: Callable[[], object] = lambda: None) -> None:
        self._on_ready = on_ready
        try:
            self.run([self._listener])
        finally:
            self._app.close()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would raise the signal again afterwards, and a clean shutdown would look like a crash."""
        self.force_exit, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.stopping.set()
        asyncio.get_running_loop().call_later(_SHUTDOWN_SECONDS, self._drop_connections)
        await super().shutdown(sockets)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
