"""The routes."""

import asyncio
import base64
import hashlib
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from pymoe.batching.scheduler import Scheduler
from pymoe.serve.answers import Answer
from pymoe.serve.bodies import ChatBody, CompletionBody, DetokenizeBody, Kind, TokenizeBody, parse_body
from pymoe.serve.delivery import Delivery, error_response, json_response
from pymoe.serve.guards import check_access, read_body
from pymoe.serve.metrics import Metrics
from pymoe.serve.service import Service

Endpoint = Callable[[Request], Awaitable[Response]]

# Templates, tokenising and grammars stay off the event loop. More threads would only contend for the GIL.
_PREPARING_THREADS = 4
_OPEN_PATHS = ("/", "/health")


class App:
    """An ASGI application. `is_local` says that it listens on a loopback address."""

    def __init__(self, service: Service, scheduler: Scheduler, api_key: str | None, is_local: bool) -> None:
        self._service, self._scheduler, self._access = service, scheduler, (api_key, is_local)
        self._threads = ThreadPoolExecutor(_PREPARING_THREADS, "pymoe-prepare")
        self._preparing = 0
        self._metrics, self._registry = Metrics(scheduler), CollectorRegistry()
        self._registry.register(self._metrics)
        page = _page()
        routes = [
            self._get("/", lambda _: HTMLResponse(page, headers={"Content-Security-Policy": _policy(page)})),
            self._get("/health", self._health),
            self._get("/metrics", self._exposition),
            self._get("/v1/models", lambda _: json_response({"object": "list", "data": [service.description()]})),
            self._get("/v1/models/{name:path}", self._model),
            self._get("/tokenizer_info", lambda _: json_response(service.tokenizer_info())),
            self._post("/v1/chat/completions", ChatBody, service.chat),
            self._post("/v1/completions", CompletionBody, service.complete),
            self._post("/tokenize", TokenizeBody, service.tokenize),
            self._post("/detokenize", DetokenizeBody, service.detokenize),
        ]
        self._routes = Starlette(routes=routes, exception_handlers={HTTPException: _no_route})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses[message["status"]] += 1
            await send(message)

        await self._routes(scope, receive, counting)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _get(self, path: str, respond: Callable[[Request], Response]) -> Route:
        async def endpoint(request: Request) -> Response:
            return respond(request)

        return self._route("GET", path, endpoint)

    def _post(self, path: str, kind: type[Kind], prepare: Callable[[Kind], Any]) -> Route:
        def work(data: bytes) -> Answer | Response:
            result = prepare(parse_body(data, kind))
            return result if isinstance(result, Answer) else json_response(result)

        async def endpoint(request: Request) -> Response:
            data = await read_body(request)
            self._scheduler.check_room(self._preparing + 1)
            self._preparing += 1
            try:
                result = await asyncio.wrap_future(self._threads.submit(work, data))
            finally:
                self._preparing -= 1
            return Delivery(result, self._scheduler) if isinstance(result, Answer) else result

        return self._route("POST", path, endpoint)

    def _route(self, method: str, path: str, endpoint: Endpoint) -> Route:
        async def guarded(request: Request) -> Response:
            try:
                if path not in _OPEN_PATHS:
                    check_access(request, *self._access)
                return await endpoint(request)
            except Exception as error:
                return error_response(error)

        return Route(path, guarded, methods=[method])

    def _health(self, _: Request) -> Response:
        self._scheduler.check_room(0)
        return json_response({"status": "ok"})

    def _exposition(self, _: Request) -> Response:
        return Response(generate_latest(self._registry), media_type="text/plain; version=0.0.4")

    def _model(self, request: Request) -> Response:
        if (name := request.path_params["name"]) != self._service.name:
            raise HTTPException(404, f"there is no model {name!r:.80}; this server has {self._service.name!r}")
        return json_response(self._service.description())


async def _no_route(request: Request, error: Any) -> Response:
    message = f"there is no route {request.method} {request.scope['path']:.200}"
    return error_response(HTTPException(error.status_code, message, error.headers))


def _page() -> str:
    return files("pymoe.serve").joinpath("page.html").read_text(encoding="utf-8")


def _policy(page: str) -> str:
    """Lets the page run its own script and style, and talk to this server alone."""
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        rules.append(f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'")
    return "; ".join(rules)
