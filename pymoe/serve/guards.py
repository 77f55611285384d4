"""Who may ask, and how much they may send."""

import asyncio
import hmac
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

MAX_BODY_BYTES = 8 << 20
BODY_SECONDS = 60


def check_access(request: Request, api_key: str | None, is_local: bool) -> None:
    """Without a key, what must be kept out is other sites' pages in the user's own browser."""
    if api_key is not None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode("latin-1"), api_key.encode()):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        return
    host, origin = request.headers.get("host", "localhost"), request.headers.get("origin")
    if origin is not None and origin.partition("://")[2] != host:
        raise HTTPException(403, f"a page at {origin!r:.80} may only use a server that was started with --api-key")
    if is_local and not _names_this_machine(host):  # another site can point its own name at the loopback address
        raise HTTPException(403, f"the host is {host!r:.80}; expected localhost, unless the server has an --api-key")


async def read_body(request: Request) -> bytes:
    declared = request.headers.get("content-length", "")
    _check_size(int(declared) if declared.isdecimal() else 0)
    try:
        return await asyncio.wait_for(_gather(request), BODY_SECONDS)
    except (asyncio.TimeoutError, ClientDisconnect):
        message = f"the body did not arrive whole within {BODY_SECONDS} seconds"
        raise HTTPException(408, message, {"Connection": "close"}) from None


async def _gather(request: Request) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        _check_size(len(body))
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")


def _names_this_machine(host: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or name.endswith(".localhost") or bool(ip_address(name))
    return False
