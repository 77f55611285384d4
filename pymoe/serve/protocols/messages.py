"""The answer in Anthropic's Messages."""

import json
from collections.abc import Iterator
from typing import Any

from pymoe import Event
from pymoe.errors import ContextError
from pymoe.serve.answer import Answer, Json, new_id
from pymoe.serve.failures import Failure
from pymoe.serve.protocols.messages_body import MessagesBody, signature
from pymoe.serve.service import Service

_ERRORS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
_ERRORS |= {500: "api_error", 503: "overloaded_error"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
#: Three minutes. No sooner, since a client may take a `message_delta` for the end of the content.
PINGS_FOR_A_DELTA = 36


class Messages(Answer):
    body_type = MessagesBody

    def __init__(self, service: Service, body: MessagesBody) -> None:
        super().__init__(service, body)
        try:
            self.streams, self.left_out = service.submit(body, **body.options()), body.toolbox.left_out
        except ContextError as error:  # the protocol has no code for it, so clients compact when they see these words
            size = service.model.ctx_size
            raise ContextError(f"prompt is too long: {error.tokens or size + 1} tokens > {size} maximum") from None
        self._message = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": service.name}
        self._blocks: list[Json] = []
        self._texts: list[str] = []  # of the block that is open, if any
        self._pings = 0

    def opening(self) -> Iterator[Json]:
        usage = {"input_tokens": len(self.streams[0].prompt_tokens), "output_tokens": 0}
        rest: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._message | rest}

    def chunks(self, index: int, event: Event) -> Iterator[Json]:
        for kind, text in ("thinking", event.reasoning), ("text", event.content):
            if text and not (self._texts and self._blocks[-1]["type"] == kind):
                yield from self._open({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
            if text:
                self._texts.append(text)
                yield self._text_delta(kind, text)
        for call in event.tool_calls:
            yield from self._open({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
            yield self._about("delta", delta={"type": "input_json_delta", "partial_json": json.dumps(call.arguments)})
            self._blocks[-1]["input"] = call.arguments
            yield self._about("stop")
        if event.finish_reason:
            yield from self._close()
            yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
            yield {"type": "message_stop"}

    def keep_alive(self) -> str:
        """Claude Code gives up after minutes of pings alone, so now and then comes a delta that changes nothing."""
        self._pings += 1
        if self._pings % PINGS_FOR_A_DELTA:
            return self.framed({"type": "ping"})
        if self._texts:
            return self.framed(self._text_delta(self._blocks[-1]["type"], ""))
        delta = {"stop_reason": None, "stop_sequence": None}
        return self.framed({"type": "message_delta", "delta": delta, "usage": {"output_tokens": 0}})

    def whole(self) -> Json:
        for event in self.streams[0]:
            list(self.chunks(0, event))
        return self._message | {"content": self._blocks, "usage": self._usage()} | self._ending()

    @staticmethod
    def error_body(failure: Failure) -> Json:
        kind = _ERRORS.get(failure.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": failure.message}}

    def _open(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._blocks.append(dict(block))
        yield self._about("start", content_block=block)

    def _close(self) -> Iterator[Json]:
        if self._texts:
            block, text, self._texts = self._blocks[-1], "".join(self._texts), []
            block[block["type"]] = self._shown(block["type"], text)
            if block["type"] == "thinking":
                block["signature"] = signature("" if block["thinking"] else text)
                yield self._about("delta", delta={"type": "signature_delta", "signature": block["signature"]})
            yield self._about("stop")

    def _text_delta(self, kind: str, text: str) -> Json:
        return self._about("delta", delta={"type": f"{kind}_delta", kind: self._shown(kind, text)})

    def _shown(self, kind: str, text: str) -> str:
        return "" if kind == "thinking" and self.body.thinking and self.body.thinking.display == "omitted" else text

    def _about(self, kind: str, **fields: Any) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks) - 1, **fields}

    def _ending(self) -> Json:
        reply = self.streams[0].result()
        reason = "stop_sequence" if reply.stop else _STOP_REASONS[reply.finish_reason]
        fills_context = reply.usage.prompt_tokens + reply.usage.completion_tokens >= self.service.model.ctx_size
        if reason == "max_tokens" and fills_context and reply.usage.completion_tokens != self.body.max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": reply.stop}

    def _usage(self) -> Json:
        usage = self.streams[0].result().usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
        }


def count_tokens(service: Service, body: MessagesBody) -> Json:
    return {"input_tokens": len(service.prompt_of(**body.options()))}
