"""What a caller may ask of a reply, besides its prompt."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from pymoe.adapters.choice import Lora
from pymoe.chat.grammars import Shape
from pymoe.chat.values import Tools, tool_schemas
from pymoe.engine.steering import Patches, Replay
from pymoe.errors import InputError
from pymoe.generation.python_types import as_tool, parsed, schema_of
from pymoe.generation.sampler import Sampling
from pymoe.schedules.rules import ExpertLayers

Stops = str | Iterable[str] | None
Messages = Sequence[Mapping[str, Any]]
#: From the ids so far and float32 [vocabulary], which it may change, to the logits to sample from.
LogitsHook = Callable[[list[int], np.ndarray], np.ndarray | None]

_SWITCHES = (
    *("include_stop_str_in_output", "skip_special_tokens", "ignore_eos", "cache_prompt", "return_routed_experts"),
    *("parallel_tool_calls", "enable_thinking", "continue_final_message"),
)


#: For each option that only some calls can answer: the value that asks for nothing, and the calls that take others.
_NOT_EVERYWHERE = {
    "n": (1, "generate_many, chat_many or submit"),
    "score_from": (None, "submit, whose streams have prompt_logprobs"),
    "logprobs": (False, "generate"),
    "top_logprobs": (0, "generate"),
    "return_routed_experts": (False, "generate"),
    "lora": (None, "Model.session, which fixes a session's adapter"),
}


def without(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """Return the options of a call whose result has no place for those named, or raise if they are given."""
    for name in names:
        neutral, calls = _NOT_EVERYWHERE[name]
        if options.get(name) not in (None, neutral):
            raise InputError(f"this call cannot give what {name} asks for; use {calls}")
    return options


@dataclass(frozen=True)
class Request:
    """Values are shaped as in the OpenAI API. docs/python.md describes each."""

    max_tokens: int | None = None
    n: int = 1
    stop: Stops = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool | None = None
    ignore_eos: bool = False
    response_format: Mapping[str, Any] | type | None = None
    regex: str | None = None
    grammar: str | None = None
    lora: Lora = None
    logprobs: int | bool | None = None
    top_logprobs: int = 0
    score_from: int | None = None
    logits_processor: LogitsHook | Sequence[LogitsHook] | None = None
    draft: str | None = None
    cache_prompt: bool = True
    cache_salt: str | None = None
    prompt_expert_layers: ExpertLayers | None = None
    add: Patches | None = None
    replace: Patches | None = None
    replay: Replay = None
    return_routed_experts: bool = False
    sampling: Mapping[str, Any] = field(default_factory=dict)

    # For conversations alone.
    tools: Tools | None = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    enable_thinking: bool | None = None
    reasoning_effort: str | int | None = None
    reasoning_budget: int | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool = False

    @classmethod
    def of(cls, options: Mapping[str, Any], is_chat: bool) -> "Request":
        """From keywords, the sampling settings among them. None counts as absent."""
        own, settings = ([each.name for each in fields(kind) if each.name != "sampling"] for kind in (cls, Sampling))
        own = own if is_chat else own[: own.index("tools")]
        for name in options.keys() - {*own, *settings}:
            raise InputError(
                f"{name!r} is not a sampling setting or option; expected one of {', '.join(settings + own)}"
            )
        given = {name: value for name, value in options.items() if value is not None}
        sampling = {name: given.pop(name) for name in settings if name in given}
        if isinstance(given.get("stop"), Iterable) and not isinstance(given["stop"], str):
            given["stop"] = list(given["stop"])  # each reply reads it
        if isinstance(given.get("tools"), list | tuple):
            given["tools"] = list(map(as_tool, given["tools"]))
        if isinstance(given.get("regex"), re.Pattern):
            flags = "".join(flag for flag in "imsx" if given["regex"].flags & getattr(re, flag.upper()))
            given["regex"] = f"(?{flags})" * bool(flags) + given["regex"].pattern
        return cls(**given, sampling=sampling)

    def __post_init__(self) -> None:
        for name, least in (
            ("max_tokens", 0),
            ("n", 1),
            ("logprobs", 0),
            ("top_logprobs", 0),
            ("score_from", 1),
            ("reasoning_budget", 0),
        ):
            if (value := getattr(self, name)) is not None and (not hasattr(value, "__index__") or value < least):
                raise InputError(f"{name} is {value!r:.40}; expected a count from {least} up")
        for name in _SWITCHES:
            if (value := getattr(self, name)) is not None and not isinstance(value, int | np.bool_):
                raise InputError(f"{name} is {value!r:.40}; expected True or False")
        if not isinstance(self.cache_salt, str | None):
            raise InputError(f"cache_salt is of type {type(self.cache_salt).__name__}; expected a string")
        if self.top_logprobs and self.alternatives != self.top_logprobs:
            raise InputError(f"top_logprobs is {self.top_logprobs}, but logprobs is {self.logprobs}; expected True")
        if not all(map(callable, self.hooks)):
            raise InputError(
                f"logits_processor is {self.logits_processor!r:.60}; expected a function, or a list of them"
            )

    @property
    def hooks(self) -> Sequence[LogitsHook]:
        given: Any = self.logits_processor
        return () if given is None else given if isinstance(given, list | tuple) else [given]

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens go with each log-probability; None if there are to be none."""
        if self.logprobs is None:
            return self.top_logprobs or None
        return None if self.logprobs is False else self.top_logprobs if self.logprobs is True else self.logprobs

    @property
    def shape(self) -> Shape | None:
        """What the answer is held to."""
        given = {"schema": self._schema(), "regex": self.regex, "grammar": self.grammar}
        shapes = [Shape(kind, value) for kind, value in given.items() if value is not None]
        if len(shapes) > 1:
            raise InputError(f"a {shapes[0].kind} and a {shapes[1].kind} are given; expected only one of them")
        return shapes[0] if shapes else None

    def parsed(self, answer: str) -> Any:
        """A whole answer as the value that `response_format` asks for, or None."""
        if self.response_format is None or isinstance(self.response_format, Mapping):
            try:
                return None if self._schema() is None else json.loads(answer)
            except (ValueError, RecursionError):
                return None
        return parsed(self.response_format, answer)

    def _schema(self) -> Any:
        """What `response_format` holds the answer to, or None. Some clients put it outside `json_schema`."""
        given = {"type": "text"} if self.response_format is None else self.response_format
        if callable(given):
            return schema_of(given, "response_format")
        kind = given.get("type") if isinstance(given, Mapping) else None
        if kind not in ("text", "json_object", "json_schema"):
            raise InputError(f"response_format is {given!r:.60}; expected the type text, json_object or json_schema")
        holder = given.get("json_schema") or given
        schema = holder.get("schema") if isinstance(holder, Mapping) else None
        if schema is None and kind == "json_schema":
            raise InputError("response_format.json_schema.schema is missing")
        return None if kind == "text" else {"type": "object"} if schema is None else schema

    @property
    def variables(self) -> dict[str, Any]:
        """For the chat template."""
        given = {} if self.chat_template_kwargs is None else self.chat_template_kwargs
        if not isinstance(given, Mapping):
            raise InputError(f"chat_template_kwargs is {given!r:.60}; expected a mapping")
        for name in given.keys() & {"self", "messages", "tools"}:
            raise InputError(f"chat_template_kwargs may not set {name}")
        thinks = False if self.enable_thinking is None and self.reasoning_effort == "none" else self.enable_thinking
        return {"enable_thinking": thinks, "reasoning_effort": self.reasoning_effort, **given}

    def callable_tools(self) -> tuple[Tools | None, bool]:
        """The tools that `tool_choice` lets the reply call, and whether it must."""
        choice, offered = self.tool_choice, list(tool_schemas(self.tools))
        match choice:
            case "auto" | "none" | "required":
                return None if choice == "none" else self.tools, choice == "required"
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(some)}}:
                names, is_required = list(tool_schemas(some)), mode == "required"
            case {"function": {"name": str(name)}}:
                names, is_required = [name], True
            case _:
                raise InputError(
                    f'tool_choice is {choice!r:.60}; expected "auto", "none", "required", allowed_tools or '
                    '{"type": "function", "function": {"name": ...}}'
                )
        for name in names:
            if name not in offered:
                raise InputError(
                    f"the required tool is {name!r:.80}; "
                    + (f"expected one of {', '.join(offered)}" if offered else "no tools were offered")
                )
        return [tool for tool in self.tools or () if tool.get("function", tool)["name"] in names], is_required
