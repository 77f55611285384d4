"""Listening, and shutting down: uvicorn in the calling thread, and the scheduler in one of its own."""

import socket
import threading
from collections.abc import Callable
from ipaddress import ip_address
from types import FrameType

import uvicorn

from pymoe.batching.scheduler import Scheduler
from pymoe.errors import InputError
from pymoe.serve.app import App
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


class Server(uvicorn.Server):
    def __init__(
        self, listener: socket.socket, service: Service, scheduler: Scheduler, api_key: str | None = None
    ) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.is_local = ip_address(host).is_loopback
        self._listener, self._scheduler = listener, scheduler
        self._app = App(service, scheduler, api_key, self.is_local)
        config = uvicorn.Config(
            self._app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        super().__init__(config)

    def run_until_stopped(self, on_ready: Callable[[], object] = lambda: None) -> None:
        self._on_ready = on_ready
        engine = threading.Thread(target=self._scheduler.run, name="pymoe-scheduler")
        engine.start()
        try:
            self.run([self._listener])
        finally:
            self._scheduler.close()
            engine.join()
            self._app.close()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would raise the signal again afterwards, and a clean shutdown would look like a crash."""
        self.force_exit, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._scheduler.close()
        await super().shutdown(sockets)
