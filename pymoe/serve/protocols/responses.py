"""OpenAI's Responses. The server stores none, so each request holds its whole conversation."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Any, Literal

from pydantic import Field

from pymoe import Event, ToolCall
from pymoe.errors import InputError
from pymoe.serve.answer import Answer, Json, logprob_entry, new_id
from pymoe.serve.bodies import Alternatives, Body, GenerationBody
from pymoe.serve.failures import Failure
from pymoe.serve.service import Service

# A custom tool takes free text, which a model gives as a function's one argument.
_CUSTOM = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Text(Body):
    format: dict[str, Any] | None = None


class Reasoning(Body):
    effort: str | None = None


class ResponsesBody(GenerationBody):
    input: str | list[dict[str, Any]] = Field([])
    instructions: str | None = None
    tools: list[dict[str, Any]] = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(None, ge=0)
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: list[str] = Field([])
    top_logprobs: Alternatives = 0
    truncation: Literal["disabled"] = "disabled"


class Responses(Answer):
    body_type = ResponsesBody

    def __init__(self, service: Service, body: ResponsesBody) -> None:
        super().__init__(service, body)
        self._tools = {_flat_name(tool): tool for tool in _flattened(body.tools)}
        wants_logprobs = bool(body.top_logprobs) or "message.output_text.logprobs" in body.include
        self.streams = service.submit(
            body,
            messages=_messages(body),
            tools=[_function(tool) for tool in self._tools.values()],
            tool_choice=_tool_choice(body.tool_choice),
            parallel_tool_calls=body.parallel_tool_calls,
            max_tokens=body.max_output_tokens,
            response_format=body.text.format,
            reasoning_effort=body.reasoning.effort,
            chat_template_kwargs=body.chat_template_kwargs,
            logprobs=body.top_logprobs if wants_logprobs else None,
        )
        self._output: list[Json] = []
        self._response = body.named("instructions", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens")
        self._response |= {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "store": False}
        self._response |= {"model": service.name, "status": "in_progress", "output": [], "error": None}
        self._numbers = count()
        self._texts: list[str] = []  # of the item that is open, if any
        self._logprobs: list[Json] = []

    def opening(self) -> Iterator[Json]:
        return (self._chunk(name, response=self._response) for name in ("created", "in_progress"))

    def chunks(self, index: int, event: Event) -> Iterator[Json]:
        self._logprobs += map(logprob_entry, event.logprobs)
        if event.reasoning:
            yield from self._write("reasoning", event.reasoning)
        if event.content:
            yield from self._write("message", event.content)
        for call in event.tool_calls:
            yield from self._close()
            yield from self._call(call)
        if event.finish_reason:
            status = "incomplete" if event.finish_reason == "length" else "completed"
            yield from self._close(status)
            self._finish(status)
            yield self._chunk(status, response=self._response)

    def whole(self) -> Json:
        for event in self.streams[0]:
            list(self.chunks(0, event))
        return self._response

    def error_chunk(self, failure: Failure) -> Json:
        error = {"code": "server_error" if failure.status >= 500 else "invalid_prompt", "message": failure.message}
        return self._chunk("failed", response=self._response | {"status": "failed", "error": error})

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if self._texts and self._output[-1]["type"] != kind:
            yield from self._close()
        if not self._texts:
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield self._add({"id": new_id("msg_" if kind == "message" else "rs_"), "type": kind, "content": []} | own)
            yield self._about("content_part.added", content_index=0, part=self._part(""))
        self._texts.append(text)
        part, logprobs, self._logprobs = self._part(text), self._logprobs, []
        self._output[-1]["content"] += logprobs  # kept here until the item is closed
        yield self._about(f"{part['type']}.delta", content_index=0, delta=text, **self._scored(logprobs))

    def _close(self, status: str = "completed") -> Iterator[Json]:
        if self._texts:
            scored = self._scored(self._output[-1]["content"])
            part, self._texts = self._part("".join(self._texts)) | scored, []
            yield self._about(f"{part['type']}.done", content_index=0, text=part["text"], **scored)
            yield self._about("content_part.done", content_index=0, part=part)
            yield self._done(content=[part], status=status)

    def _call(self, call: ToolCall) -> Iterator[Json]:
        tool = self._tools[call.name]
        kind, field, value = "function_call", "arguments", call.to_openai()["function"]["arguments"]
        if tool["type"] == "custom":
            kind, field, value = "custom_tool_call", "input", str(call.arguments.get("input", ""))
        names = {key: tool[key] for key in ("name", "namespace") if key in tool}
        yield self._add({"id": new_id("fc_"), "type": kind, "call_id": call.id, field: ""} | names)
        yield self._about(f"{kind}_{field}.delta", delta=value)
        yield self._about(
            f"{kind}_{field}.done", **{field: value} | ({"name": tool["name"]} if field != "input" else {})
        )
        yield self._done(**{field: value}, status="completed")

    def _finish(self, status: str) -> None:
        reply = self.streams[0].result()
        reasoned = len(self.service.model.tokenize(reply.reasoning, add_special=False))
        usage = {
            "input_tokens": reply.usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": min(reasoned, reply.usage.completion_tokens)},
            "total_tokens": reply.usage.prompt_tokens + reply.usage.completion_tokens,
        }
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self._response = self._response | {"status": status, "incomplete_details": details, "usage": usage}
        self._response["output"] = self._output

    def _part(self, text: str) -> Json:
        if self._output[-1]["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": []}

    def _scored(self, logprobs: list[Json]) -> Json:
        return {"logprobs": logprobs} if self._output[-1]["type"] == "message" else {}

    def _add(self, item: Json) -> Json:
        self._output.append(item | {"content": []} if "content" in item else dict(item))
        return self._chunk(
            "output_item.added", output_index=len(self._output) - 1, item=item | {"status": "in_progress"}
        )

    def _done(self, **changes: Any) -> Json:
        self._output[-1] |= changes
        return self._chunk("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _about(self, kind: str, **fields: Any) -> Json:
        return self._chunk(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _chunk(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _messages(body: ResponsesBody) -> list[Json]:
    """The items of one turn of the assistant's become one message."""
    messages: list[Json] = [{"role": "system", "content": body.instructions}] if body.instructions else []

    def turn(*free: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or any(messages[-1].get(name) for name in free):
            messages.append({"role": "assistant"})
        return messages[-1]

    items: list[Json] = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for index, item in enumerate(items):
        match item.get("type", "message"):
            case "message" if item.get("role") == "assistant":
                turn("content")["content"] = item.get("content")
            case "message":
                messages.append({"role": item.get("role"), "content": item.get("content")})
            case "reasoning":
                thoughts = item.get("content") or item.get("summary") or ""
                turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = thoughts
            case "function_call" | "custom_tool_call" as kind:
                arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input")}
                call = {"id": item.get("call_id"), "function": {"name": _flat_name(item), "arguments": arguments}}
                turn().setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
            case kind:
                raise InputError(
                    f"input[{index}] has the type {kind!r:.40}; expected messages, reasoning, calls or outputs"
                )
    return messages


def _flattened(tools: list[Any]) -> Iterator[Json]:
    for tool in tools:
        match tool:
            case {"type": "namespace", "name": str(namespace), "tools": list(inner)}:
                yield from (each | {"namespace": namespace} for each in _flattened(inner))
            case {"type": "function" | "custom"}:
                yield tool
            case _:
                kind = tool.get("type") if isinstance(tool, dict) else tool
                raise InputError(
                    f"a tool has the type {kind!r:.40}; expected function or custom, which the client runs"
                )


def _flat_name(named: Json) -> str:
    if not isinstance(name := named.get("name"), str):
        raise InputError(f"a tool or call has the name {name!r:.40}; expected a string")
    return f"{named['namespace']}__{name}" if named.get("namespace") else name


def _function(tool: Json) -> Json:
    function = {key: tool.get(key) for key in ("description", "parameters", "strict")} | {"name": _flat_name(tool)}
    if tool["type"] == "custom":
        grammar = tool["format"].get("definition") if isinstance(tool.get("format"), dict) else None
        description = f"{tool.get('description') or ''}" + (
            f"\nThe input follows this grammar:\n{grammar}" if grammar else ""
        )
        function |= {"parameters": _CUSTOM, "description": description}
    return {"type": "function", "function": function}


def _tool_choice(choice: Any) -> Any:
    match choice:
        case {"type": "function" | "custom"}:
            return {"function": {"name": _flat_name(choice)}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            return {
                "type": "allowed_tools",
                "allowed_tools": {"mode": mode, "tools": list(map(_function, _flattened(tools)))},
            }
    return choice
