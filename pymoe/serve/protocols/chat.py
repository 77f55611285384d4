"""OpenAI's Chat Completions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from pymoe import Event
from pymoe.results import Logprob
from pymoe.serve.answer import Json, logprob_entry
from pymoe.serve.bodies import Alternatives, agreed
from pymoe.serve.protocols.choices import Choices, ChoicesBody
from pymoe.serve.protocols.conversation import ConversationBody
from pymoe.serve.protocols.notes import readable
from pymoe.serve.service import Service


class ChatBody(ChoicesBody, ConversationBody):
    messages: list[Any]
    tools: list[Any] | None = None
    tool_choice: Any = "auto"
    #: The older form of `tools` and `tool_choice`, which is answered with one `function_call`.
    functions: list[Any] | None = None
    function_call: Any = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def options(self) -> Json:
        call = {"function": self.function_call} if isinstance(self.function_call, dict) else self.function_call
        messages = [_with_notes(message) for message in self.messages]
        tools = agreed({"tools": self.tools or None, "functions": self.functions or None})
        choice = agreed({"tool_choice": self.given.get("tool_choice"), "function_call": call})
        options = super().options() | self.asking(messages, tools, choice) | self.named("top_logprobs")
        options["logprobs"] = self.given.get("logprobs")
        return options | ({"parallel_tool_calls": False} if self.functions else {})


class Chat(Choices):
    body_type, names = ChatBody, ("chatcmpl-", "chat.completion", "chat.completion.chunk")

    def __init__(self, service: Service, body: ChatBody) -> None:
        super().__init__(service, body)
        self.streams = service.submit(body, **body.options())
        self._calls: Counter[int] = Counter()

    def pieces(self, index: int, event: Event, is_first: bool) -> Iterator[Json]:
        if is_first:
            yield {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        calls = [{"index": at} | call.to_openai() for at, call in enumerate(event.tool_calls, self._calls[index])]
        self._calls[index] += len(calls)
        parts = {"reasoning_content": event.reasoning, "content": event.content, "tool_calls": calls}
        if (delta := {name: part for name, part in parts.items() if part}) or event.logprobs:
            logprobs = _logprobs(event.logprobs) if event.logprobs else None
            yield {"delta": self._shaped(delta), "logprobs": logprobs, "finish_reason": None}
        if event.finish_reason:
            yield {"delta": {}, "logprobs": None, "finish_reason": self._reason(event.finish_reason)}

    def choice(self, index: int) -> Json:
        reply = self.streams[index].result()
        return {
            "message": self._shaped(reply.message),
            "logprobs": _logprobs(reply.logprobs) if self.body.logprobs or self.body.top_logprobs else None,
            "finish_reason": self._reason(reply.finish_reason),
        }

    def _shaped(self, message: Json) -> Json:
        if self.body.functions and "tool_calls" in message:
            message["function_call"] = message.pop("tool_calls")[0]["function"]
        return message

    def _reason(self, reason: str) -> str:
        return "function_call" if reason == "tool_calls" and self.body.functions else reason


def apply_template(service: Service, body: ChatBody) -> Json:
    """llama-server's `/apply-template`."""
    return {"prompt": service.model.tokenizer.decode(service.prompt_of(**body.options()), special=True)}


def _with_notes(message: Any) -> Any:
    is_result = isinstance(message, dict) and message.get("role") == "tool"
    return message | {"content": readable(message.get("content"))} if is_result else message


def _logprobs(tokens: Sequence[Logprob]) -> Json:
    return {"content": list(map(logprob_entry, tokens))}
