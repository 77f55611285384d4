"""What generation gives: events as a reply forms, and the reply when it is whole."""

import json
import secrets
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]

    @cached_property
    def id(self) -> str:
        """For the `tool_call_id` of its result."""
        return f"call_{secrets.token_hex(12)}"

    def to_openai(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


class Logprob(NamedTuple):
    """A token's log-probability by the model's own logits, before any hook, sampling setting or grammar."""

    id: int
    data: bytes
    logprob: float
    #: The likeliest tokens at the same position, best first.
    top_logprobs: tuple["Logprob", ...] = ()

    @property
    def token(self) -> str:
        """Its text, or its bytes spelt out if they are only part of a character."""
        try:
            return self.data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.data)


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int = 0
    #: Those of the prompt that did not have to be evaluated.
    cached_tokens: int = 0
    #: With the token that ended the reply, if one did.
    completion_tokens: int = 0


class Reuse(NamedTuple):
    """What a prompt had in common with earlier sequences of the same routing and salt, counted in tokens."""

    #: Those that did not have to be evaluated, and of those, the ones that were read from `cache_dir`.
    cached: int = 0
    restored: int = 0
    #: Where it parted from the closest. A cache that forgets resumes at a checkpoint before that.
    shared: int = 0
    #: The ids with which that sequence went on instead, up to 16. Empty if the prompt extends or repeats it.
    instead: tuple[int, ...] = ()


@dataclass
class Activity:
    """What a model has generated since it was opened, and how busy it is now."""

    slots: int
    steps: int = 0
    seconds: float = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    running: int = 0
    waiting: int = 0
    cache_bytes: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True)
class Timings:
    """The time of the steps that a reply took part in. Its first token comes of the prompt's last step."""

    prompt_seconds: float = 0
    decode_seconds: float = 0
    prompt_per_second: float = 0
    decode_per_second: float = 0
    #: Tokens that were guessed ahead, and those of them that the reply kept.
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True)
class Event:
    """What became certain with a token. Only a reply's last event has a `finish_reason`."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class Completion:
    """Equal completions may differ in the fields that say how they came about."""

    text: str
    #: The tokens generated, without a token that ends generation.
    tokens: list[int]
    prompt_tokens: list[int]
    finish_reason: FinishReason
    usage: Usage = field(default_factory=Usage, compare=False, repr=False)
    timings: Timings = field(default_factory=Timings, compare=False, repr=False)
    #: The stop string that ended it.
    stop: str | None = field(default=None, compare=False, repr=False)
    #: One for each of `tokens`, if they were asked for.
    logprobs: list[Logprob] = field(default_factory=list, compare=False, repr=False)
    #: With `return_routed_experts`: by layer, int32 [prompt's tokens and `tokens`, k], as a trace's.
    experts: dict[int, Any] = field(default_factory=dict, compare=False, repr=False)
    #: With `response_format`: an instance of that class, or the JSON's value. None if the answer is not whole.
    parsed: Any = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Reply:
    """The fields after the first three are as in `Completion`. `parse_reply` leaves them empty."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list, compare=False, repr=False)
    prompt_tokens: list[int] = field(default_factory=list, compare=False, repr=False)
    finish_reason: FinishReason | None = field(default=None, compare=False, repr=False)
    usage: Usage = field(default_factory=Usage, compare=False, repr=False)
    timings: Timings = field(default_factory=Timings, compare=False, repr=False)
    stop: str | None = field(default=None, compare=False, repr=False)
    logprobs: list[Logprob] = field(default_factory=list, compare=False, repr=False)
    experts: dict[int, Any] = field(default_factory=dict, compare=False, repr=False)
    parsed: Any = field(default=None, compare=False, repr=False)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message in OpenAI's shape, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content or (None if self.tool_calls else "")}
        message |= {"reasoning_content": self.reasoning} if self.reasoning else {}
        return message | ({"tool_calls": [call.to_openai() for call in self.tool_calls]} if self.tool_calls else {})
