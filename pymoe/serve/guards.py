"""Who may ask, and how much they may send."""

import asyncio
import hashlib
import hmac
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from ipaddress import ip_address
from itertools import product
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

MAX_BODY_BYTES = 8 << 20
#: For a model that takes images. It is the limit of Anthropic's API.
MAX_IMAGE_BODY_BYTES = 32 << 20
#: Of all the bodies that are arriving or being prepared. Each counts as at least a 2,048th.
MAX_TOTAL_BYTES = 128 << 20
BODY_SECONDS = 60


class Access(NamedTuple):
    #: The API keys. With none, every client is let in.
    keys: tuple[str, ...] = ()
    #: Those whose pages may use the server, or `*`.
    origins: tuple[str, ...] = ()
    #: Whether the server listens on a loopback address.
    is_local: bool = True

    def check(self, request: Request) -> str | None:
        """The key that lets the request in. Without keys, only other sites' pages in a browser are kept out."""
        if self.keys:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            given = token * (scheme.lower() == "bearer"), request.headers.get("x-api-key", "")
            for sent, key in product(given, self.keys):
                if hmac.compare_digest(sent.strip().encode("latin-1"), key.encode()):
                    return key
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        host, origin = request.headers.get("host", "localhost"), request.headers.get("origin")
        if origin is not None and origin.partition("://")[2] != host and not {origin, "*"} & set(self.origins):
            raise HTTPException(403, f"a page at {origin!r:.80} may use the server only if --cors-origins names it")
        if self.is_local and not _names_this_machine(host):  # another site can point its own name at loopback
            raise HTTPException(
                403, f"the host is {host!r:.80}; expected localhost, unless the server has an --api-key"
            )
        return None


def client_salt(key: str | None, salt: str | None) -> str | None:
    """The salt of a client's prefixes. No `salt` that one key sends can reach the prefixes of another."""
    return None if key is None and salt is None else hashlib.sha256(json.dumps([key, salt]).encode()).hexdigest()


class Bodies:
    """Reads requests' bodies, within a limit on their total. Only the event loop uses it."""

    def __init__(self, has_images: bool) -> None:
        self._bytes, self._has_images = 0, has_images

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        """The body counts until the block ends."""
        body, charged = bytearray(), 0

        async def gather() -> None:
            nonlocal charged
            async for part in request.stream():
                body.extend(part)
                self._check_size(len(body))
                more = max(len(body), MAX_TOTAL_BYTES >> 11) - charged
                charged, self._bytes = charged + more, self._bytes + more
                if self._bytes > MAX_TOTAL_BYTES:
                    message = "the server is taking in too many requests at once; try again later"
                    raise HTTPException(503, message, {"Retry-After": "1", "Connection": "close"})

        declared = request.headers.get("content-length", "")
        self._check_size(int(declared) if declared.isdecimal() else 0)
        try:
            try:
                await asyncio.wait_for(gather(), BODY_SECONDS)
            except (asyncio.TimeoutError, ClientDisconnect):
                message = f"the body did not arrive whole within {BODY_SECONDS} seconds"
                raise HTTPException(408, message, {"Connection": "close"}) from None
            yield body
        finally:
            self._bytes -= charged
            body.clear()  # an error's frames may live on

    def _check_size(self, size: int) -> None:
        if size > (most := MAX_IMAGE_BODY_BYTES if self._has_images else MAX_BODY_BYTES):
            raise HTTPException(413, f"the body is larger than {most >> 20} MiB")


def _names_this_machine(host: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or name.endswith(".localhost") or bool(ip_address(name))
    return False
