"""Errors in OpenAI's shape."""

import logging
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from pymoe.batching.scheduler import BusyError
from pymoe.errors import ContextError, InputError, PymoeError


class Failure(NamedTuple):
    status: int
    body: dict[str, Any]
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
    elif not isinstance(error, PymoeError):
        logging.getLogger("pymoe.serve").error("a request failed", exc_info=error)
        message = f"the server failed with {type(error).__name__}; its log has the details"
    kind = "server_error" if status >= 500 else "authentication_error" if status == 401 else "invalid_request_error"
    code = (
        "context_length_exceeded" if isinstance(error, ContextError) else "invalid_api_key" if status == 401 else None
    )
    return Failure(status, {"error": {"message": message, "type": kind, "param": None, "code": code}}, headers)
