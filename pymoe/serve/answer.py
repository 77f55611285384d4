"""What a protocol states: the body that it takes, and how replies are sent, as a stream of chunks or whole."""

import json
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from pymoe import Event, Stream
from pymoe.results import Logprob
from pymoe.serve.bodies import GenerationBody
from pymoe.serve.failures import Failure
from pymoe.serve.service import Service

Json = dict[str, Any]
# ASCII, because a request may hold half of a surrogate pair, which UTF-8 cannot carry back.
encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
#: OpenAI's stand-in for minus infinity, which JSON lacks.
IMPOSSIBLE = -9999.0


class Answer:
    """Making one begins its replies."""

    body_type: ClassVar[type[GenerationBody]]
    #: Whether each server-sent event is named by its chunk's type. If not, `[DONE]` ends the stream.
    names_events: ClassVar[bool] = True
    streams: list[Stream]
    #: The types of the request's tools that the model is not offered.
    left_out: Sequence[str] = ()

    def __init__(self, service: Service, body: Any) -> None:
        self.service, self.body = service, body

    def opening(self) -> Iterator[Json]:
        """The chunks that can be sent before the prompt is read."""
        return iter(())

    def chunks(self, index: int, event: Event) -> Iterator[Json]:
        """Those for an event of one of the `streams`."""
        raise NotImplementedError

    def keep_alive(self) -> str:
        """What a stream sends after some seconds with nothing to say."""
        return ": keep-alive\n\n"

    def whole(self) -> Json:
        """Once every stream has ended."""
        raise NotImplementedError

    @staticmethod
    def error_body(failure: Failure) -> Json:
        kinds = {401: "authentication_error"} | dict.fromkeys((500, 503), "server_error")
        kind = kinds.get(failure.status, "invalid_request_error")
        return {"error": {"message": failure.message, "type": kind, "param": None, "code": failure.code}}

    def error_chunk(self, failure: Failure) -> Json:
        return self.error_body(failure)

    def framed(self, chunk: Json) -> str:
        return (f"event: {chunk['type']}\n" if self.names_events else "") + f"data: {encode(chunk)}\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def logprob_entry(token: Logprob, is_chosen: bool = True) -> Json:
    entry = {"token": token.token, "logprob": max(token.logprob, IMPOSSIBLE), "bytes": list(token.data)}
    return entry | (
        {"top_logprobs": [logprob_entry(other, False) for other in token.top_logprobs]} if is_chosen else {}
    )
