"""From an error to the status and the words that a client gets."""

import logging
from typing import NamedTuple

from starlette.exceptions import HTTPException

from pymoe.errors import ContextError, InputError, PymoeError

log = logging.getLogger("pymoe.serve")


class BusyError(PymoeError):
    """The request may succeed later, but cannot be taken now."""


class Failure(NamedTuple):
    status: int
    message: str
    code: str | None
    headers: dict[str, str]


def failure(error: Exception) -> Failure:
    status, message, headers = 500, str(error), {}
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, dict(error.headers or {})
    elif isinstance(error, InputError):
        status = 400
    elif isinstance(error, BusyError | MemoryError):
        status, headers = 503, {"Retry-After": "1"}
        message = "the server is out of memory" if isinstance(error, MemoryError) else message
    elif isinstance(error, PymoeError):
        log.error("a request failed: %r", message)
    else:
        log.error("a request failed", exc_info=error)
        message = f"the server failed with {type(error).__name__}; its log has the details"
    code = (
        "context_length_exceeded" if isinstance(error, ContextError) else "invalid_api_key" if status == 401 else None
    )
    return Failure(status, message, code, headers)
