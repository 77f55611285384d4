"""Anthropic's Messages."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from pymoe import Event
from pymoe.errors import InputError
from pymoe.serve.answer import Answer, Json, new_id
from pymoe.serve.bodies import Body, GenerationBody, Stops
from pymoe.serve.failures import Failure
from pymoe.serve.service import Service

_ERRORS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
_ERRORS |= {500: "api_error", 503: "overloaded_error"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class Turn(Body):
    role: str
    content: str | list[dict[str, Any]]


class Tool(Body):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class OutputConfig(Body):
    format: dict[str, Any] | None = None
    effort: str | None = None


class MessagesBody(GenerationBody):
    messages: list[Turn]
    system: str | list[dict[str, Any]] | None = None
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: Stops | None = None
    tools: list[Tool] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: dict[str, Any] | None = None

    def options(self) -> Json:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        messages += (message for turn in self.messages for message in _messages(turn))
        choice, last = self.tool_choice, messages[-1] if messages else {}
        choices = {"any": "required", "tool": {"function": {"name": choice.name}}}
        return {
            "messages": messages,
            "continue_final_message": last.get("role") == "assistant" and not last.get("tool_calls"),
            "tools": [
                tool.named("name", "description", "strict") | {"parameters": tool.input_schema} for tool in self.tools
            ],
            "tool_choice": choices.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "response_format": self.output_config.format or self.output_format,
            "reasoning_effort": self.output_config.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
            "enable_thinking": self.thinking and self.thinking.type != "disabled",
            "reasoning_budget": self.thinking and self.thinking.budget_tokens,
        }


class Messages(Answer):
    body_type = MessagesBody

    def __init__(self, service: Service, body: MessagesBody) -> None:
        super().__init__(service, body)
        self.streams = service.submit(body, **body.options())
        self._message = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": service.name}
        self._blocks: list[Json] = []
        self._texts: list[str] = []  # of the block that is open, if any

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
                yield self._about("delta", delta={"type": f"{kind}_delta", kind: text})
        for call in event.tool_calls:
            yield from self._open({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
            yield self._about("delta", delta={"type": "input_json_delta", "partial_json": json.dumps(call.arguments)})
            self._blocks[-1]["input"] = call.arguments
            yield self._about("stop")
        if event.finish_reason:
            yield from self._close()
            yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
            yield {"type": "message_stop"}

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
            self._blocks[-1][self._blocks[-1]["type"]], self._texts = "".join(self._texts), []
            yield self._about("stop")

    def _about(self, kind: str, **fields: Any) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks) - 1, **fields}

    def _ending(self) -> Json:
        reply = self.streams[0].result()
        reason = "stop_sequence" if reply.stop else _STOP_REASONS[reply.finish_reason]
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


def _messages(turn: Turn) -> Iterator[Json]:
    """A turn's results come first, as messages of their own."""
    texts, thoughts, calls, has_results = [], [], [], False
    for block in [{"text": turn.content}] if isinstance(turn.content, str) else turn.content:
        match block.get("type"):
            case "tool_result":
                content, has_results = block.get("content") or "", True
                if block.get("is_error"):
                    content = [{"text": "Error:"}, *(content if isinstance(content, list) else [{"text": content}])]
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}
            case "tool_use":
                calls.append({"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")})
            case "thinking":
                thoughts.append({"text": block.get("thinking")})
            case "redacted_thinking":
                raise InputError("a block of redacted_thinking can be read only by the service that wrote it")
            case _:
                texts.append(block)
    if texts or thoughts or calls or not has_results:
        yield {"role": turn.role, "content": texts, "reasoning_content": thoughts or None, "tool_calls": calls}
