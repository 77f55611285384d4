"""What each route accepts. A null counts as absent, and unknown fields are ignored."""

import json
from typing import Annotated, Any, Literal, NoReturn, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator

from pymoe.errors import InputError

MAX_DEPTH = 64
MAX_CHOICES = 128
MAX_ALTERNATIVES = 20
MAX_STOPS, MAX_STOP_LENGTH = 32, 256

_Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(Body):
    include_usage: bool = False


class JsonSchema(Body):
    definition: dict[str, Any] | None = Field(default=None, alias="schema")


class ResponseFormat(JsonSchema):
    """Some clients put the schema here, and not in `json_schema`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationBody(Body):
    """Sampling settings are checked by `Sampling`, and schedules by the model's rules."""

    model_config = ConfigDict(strict=True, extra="allow")

    max_tokens: int | None = Field(None, ge=-1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    expert_layers: Any = None
    expert_rescale: bool | None = None
    expert_floor: Any = None


class CompletionBody(GenerationBody):
    prompt: Any
    echo: bool = False
    logprobs: _Alternatives | None = None
    suffix: Literal[""] = ""


class ChatBody(GenerationBody):
    messages: list[Any]
    tools: list[Any] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    reasoning_effort: str | int | None = None
    chat_template_kwargs: dict[str, Any] = {}


class TokenizeBody(Body):
    """llama.cpp's names first, then vLLM's."""

    content: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = Field(False, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    parse_special: bool = True


class DetokenizeBody(Body):
    tokens: Annotated[list[int], Field(fail_fast=True)]


Kind = TypeVar("Kind", bound=Body)


def parse_body(data: bytes, kind: type[Kind]) -> Kind:
    try:
        value = json.loads(data, parse_constant=_not_json)
        too_deep = _is_too_deep(value)
    except RecursionError:
        too_deep = True
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if too_deep:
        raise InputError(f"the body nests more than {MAX_DEPTH} levels deep")
    if not isinstance(value, dict):
        raise InputError(f"the body is {value!r:.40}; expected a JSON object")
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        # Of the complaints about each member of a union, one about more than the type is the nearest miss.
        first = min(error.errors(), key=lambda found: (found["type"].endswith("_type"), -len(found["loc"])))
        name = ".".join(part for part in map(str, first["loc"]) if part.isidentifier() and part not in ("str", "int"))
        found = "missing" if first["type"] == "missing" else f"{first['input']!r:.60}: {first['msg']}"
        raise InputError(f"{name or 'a field'} is {found}") from None


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON number")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        groups = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [member for group in groups for member in group if isinstance(member, dict | list)]
    return bool(level)
