"""OpenAI's Chat Completions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import AliasChoices, Field

from pymoe import Event
from pymoe.results import Logprob
from pymoe.serve.answer import Json, logprob_entry
from pymoe.serve.bodies import Alternatives
from pymoe.serve.protocols.choices import Choices, ChoicesBody
from pymoe.serve.service import Service


class ChatBody(ChoicesBody):
    messages: list[Any]
    tools: list[Any] = Field([], validation_alias=AliasChoices("tools", "functions"))
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    function_call: Any = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    reasoning_effort: str | int | None = None
    reasoning_budget: int | None = Field(
        None, validation_alias=AliasChoices("reasoning_budget", "thinking_budget_tokens")
    )
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    @property
    def is_legacy(self) -> bool:
        """Whether it offers `functions`, which are answered with one `function_call`."""
        return "functions" in self.given and "tools" not in self.given

    def options(self) -> Json:
        options = super().options() | self.named("messages", "tools", "tool_choice", "parallel_tool_calls", "logprobs")
        options |= self.named("top_logprobs", "reasoning_effort", "reasoning_budget", "continue_final_message")
        if self.is_legacy:
            choice = {"function": self.function_call} if isinstance(self.function_call, dict) else self.function_call
            options |= {"tool_choice": choice, "parallel_tool_calls": False}
        closed = {} if self.add_generation_prompt else {"add_generation_prompt": False}
        return options | {"chat_template_kwargs": closed | self.chat_template_kwargs}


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
            "logprobs": _logprobs(reply.logprobs) if self.body.logprobs else None,
            "finish_reason": self._reason(reply.finish_reason),
        }

    def _shaped(self, message: Json) -> Json:
        if self.body.is_legacy and "tool_calls" in message:
            message["function_call"] = message.pop("tool_calls")[0]["function"]
        return message

    def _reason(self, reason: str) -> str:
        return "function_call" if reason == "tool_calls" and self.body.is_legacy else reason


def apply_template(service: Service, body: ChatBody) -> Json:
    """llama-server's `/apply-template`."""
    return {"prompt": service.model.tokenizer.decode(service.prompt_of(**body.options()), special=True)}


def _logprobs(tokens: Sequence[Logprob]) -> Json:
    return {"content": list(map(logprob_entry, tokens))}
