"""The answer in OpenAI's Responses."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from pymoe import Event, ToolCall
from pymoe.serve.answer import Answer, Json, logprob_entry, new_id
from pymoe.serve.failures import Failure
from pymoe.serve.protocols.responses_body import ResponsesBody
from pymoe.serve.service import Service


class Responses(Answer):
    body_type = ResponsesBody

    def __init__(self, service: Service, body: ResponsesBody) -> None:
        super().__init__(service, body)
        self.streams, self.left_out = service.submit(body, **body.options()), body.toolbox.left_out
        self._output: list[Json] = []
        self._response = body.named("instructions", "tools", "tool_choice", "parallel_tool_calls")
        self._response |= {"max_output_tokens": body.max_tokens}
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

    def keep_alive(self) -> str:
        """An event, since Codex's idle timeout does not count comments."""
        return self.framed(self._chunk("in_progress", response=self._response))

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
        tool = self.body.toolbox.declared(call.name)
        if tool["type"] == "tool_search":
            item = {"type": "tool_search_call", "execution": "client", "call_id": call.id, "arguments": call.arguments}
            yield self._add({"id": new_id("tsc_")} | item)
            yield self._done(status="completed")
            return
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
