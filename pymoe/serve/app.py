"""The routes."""

import asyncio
import base64
import hashlib
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.resources import files
from typing import Any

from markdown_it import MarkdownIt
from prometheus_client import CollectorRegistry, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from pymoe.errors import PymoeError
from pymoe.serve.answer import Answer
from pymoe.serve.bodies import Body, DetokenizeBody, GenerationBody, TokenizeBody, parse_body
from pymoe.serve.delivery import Delivery, error_response, json_response
from pymoe.serve.failures import BusyError
from pymoe.serve.fields import ignored_fields
from pymoe.serve.guards import Access, Bodies, client_salt
from pymoe.serve.metrics import Metrics
from pymoe.serve.protocols.chat import Chat, apply_template
from pymoe.serve.protocols.completions import Completions
from pymoe.serve.protocols.messages import Messages, count_tokens
from pymoe.serve.protocols.responses import Responses
from pymoe.serve.records import Record
from pymoe.serve.search import EmbeddingsBody, RerankBody, Search, SearchBody
from pymoe.serve.service import Service

Endpoint = Callable[[Request], Awaitable[Response]]

PROTOCOLS: dict[str, type[Answer]] = {
    "/v1/chat/completions": Chat,
    "/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
_BODY_TYPES = {protocol.body_type for protocol in PROTOCOLS.values()}
_MARKDOWN_CHARACTERS = 200_000
# Templates, tokenising and grammars stay off the event loop. More threads would only contend for the GIL.
_PREPARING_THREADS = 4
_OPEN_PATHS = ("/", "/health")


class App:
    """An ASGI application."""

    def __init__(self, service: Service, search: Search, access: Access, has_page: bool) -> None:
        self._service, self._access, self._bodies = service, access, Bodies(has_images=bool(service.sight))
        self._models = partial(service.descriptions, search.others)
        #: Set to end the replies under way, and to take no more.
        self.stopping = asyncio.Event()
        self._threads = ThreadPoolExecutor(_PREPARING_THREADS, "pymoe-prepare")
        self._searcher = ThreadPoolExecutor(1, "pymoe-search")  # its work is long, and must not hold up chats
        self._metrics, self._registry = Metrics(service.model), CollectorRegistry()
        self._registry.register(self._metrics)
        routes = [
            self._get("/health", self._health),
            self._get("/metrics", self._exposition),
            self._get("/props", lambda _: json_response(service.properties())),
            self._get("/v1/models", lambda _: json_response({"object": "list", "data": [*self._models().values()]})),
            self._get("/v1/models/{name:path}", self._model),
            self._get("/tokenizer_info", lambda _: json_response(service.tokenizer_info())),
            *(self._post(path, protocol.body_type, protocol) for path, protocol in PROTOCOLS.items()),
            self._post("/v1/messages/count_tokens", Messages.body_type, count_tokens),
            self._post("/apply-template", Chat.body_type, apply_template),
            *(self._post(path, EmbeddingsBody, search.embeddings) for path in ("/v1/embeddings", "/embeddings")),
            *(self._post(path, RerankBody, search.rerank) for path in ("/v1/rerank", "/v2/rerank", "/rerank")),
            self._post("/tokenize", TokenizeBody, Service.tokenize),
            self._post("/detokenize", DetokenizeBody, Service.detokenize),
        ]
        if has_page:
            page = _page()
            routes += [
                self._get("/", lambda _: HTMLResponse(page, headers={"Content-Security-Policy": _policy(page)})),
                self._post("/page/markdown", TokenizeBody, _markdown),
            ]
        cors = Middleware(CORSMiddleware, access.origins, allow_methods=("GET", "POST"), allow_headers=("*",))
        self._routes = Starlette(
            routes=routes, middleware=[cors] * bool(access.origins), exception_handlers={HTTPException: _no_route}
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope["pymoe.record"] = Record(scope["method"], scope["path"])

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                self._metrics.responses[record.status] += 1
            await send(message)

        watcher = asyncio.create_task(record.log_progress())
        try:
            await self._routes(scope, receive, counting)
        finally:
            watcher.cancel()
        record.log()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._searcher.shutdown(cancel_futures=True)

    def _get(self, path: str, respond: Callable[[Request], Response]) -> Route:
        async def endpoint(request: Request) -> Response:
            return respond(request)

        return self._route("GET", path, endpoint)

    def _post(self, path: str, kind: type[Body], prepare: Callable[[Service, Any], Any]) -> Route:
        def work(data: bytearray, key: str | None, record: Record) -> Response:
            body = parse_body(data, kind)
            if isinstance(body, GenerationBody):
                record.ignored += ignored_fields(body, _BODY_TYPES)
                body.cache_salt = client_salt(key, body.cache_salt)
            if not isinstance(result := prepare(self._service, body), Answer):
                return json_response(result)
            record.answer = result
            record.ignored += result.left_out
            return Delivery(result, self.stopping)

        async def endpoint(request: Request) -> Response:
            async with self._bodies.read(request) as data:
                self._check_running()
                threads = self._searcher if issubclass(kind, SearchBody) else self._threads
                future = threads.submit(work, data, request.state.key, request.scope["pymoe.record"])
                return await asyncio.wrap_future(future)

        return self._route("POST", path, endpoint)

    def _route(self, method: str, path: str, endpoint: Endpoint) -> Route:
        async def guarded(request: Request) -> Response:
            try:
                request.state.key = None if path in _OPEN_PATHS else self._access.check(request)
                return await endpoint(request)
            except Exception as error:
                return error_response(error, PROTOCOLS.get(path.removesuffix("/count_tokens"), Answer))

        return Route(path, guarded, methods=[method])

    def _check_running(self) -> None:
        if self.stopping.is_set():
            raise BusyError("the server is shutting down")

    def _health(self, _: Request) -> Response:
        self._check_running()
        try:
            self._service.model.check_file()
        except PymoeError:  # its message names the file, and this route needs no key
            raise HTTPException(503, "the model's file has changed; restart the server") from None
        return json_response({"status": "ok"})

    def _exposition(self, _: Request) -> Response:
        return Response(generate_latest(self._registry), media_type="text/plain; version=0.0.4")

    def _model(self, request: Request) -> Response:
        if (name := request.path_params["name"]) not in (models := self._models()):
            raise HTTPException(404, f"there is no model {name!r:.80}; this server has {self._service.name!r}")
        return json_response(models[name])


async def _no_route(request: Request, error: Any) -> Response:
    message = f"there is no route {request.method} {request.scope['path']:.200}"
    return error_response(HTTPException(error.status_code, message, error.headers))


def _markdown(_: Service, body: TokenizeBody) -> dict[str, str]:
    """For the page alone. HTML in the text stays text, and nothing is loaded from elsewhere."""
    if len(body.content) > _MARKDOWN_CHARACTERS:
        raise HTTPException(413, f"the text is longer than {_MARKDOWN_CHARACTERS} characters")
    markdown = MarkdownIt("js-default", {"breaks": True, "maxNesting": 20}).disable(["image", "entity"])
    return {"html": re.sub(r' style="text-align:(\w+)"', r' align="\1"', markdown.render(body.content))}


def _page() -> str:
    return files("pymoe.serve").joinpath("page.html").read_text(encoding="utf-8")


def _policy(page: str) -> str:
    """Lets the page run its own script and style, and talk to this server alone."""
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        rules.append(f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'")
    return "; ".join(rules)
