"""What the routes' bodies share. A null counts as absent. `fields` deals with what a body does not read."""

import json
from dataclasses import fields
from typing import Annotated, Any, NoReturn, TypeVar

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator

from pymoe.errors import InputError
from pymoe.generation.sampler import Sampling

MAX_DEPTH = 64
MAX_CHOICES = 128
MAX_ALTERNATIVES = 20
MAX_STOPS, MAX_STOP_LENGTH = 32, 256

Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS)]

#: The model checks these.
SAMPLING_FIELDS = (*(setting.name for setting in fields(Sampling)), "repetition_penalty")
_LIMIT_NAMES = ("max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict")


def _refuse(value: Any) -> None:
    if value:
        raise ValueError("this server does not support that field")


#: A field that is refused unless it is empty or false.
Unsupported = Annotated[Any, AfterValidator(_refuse)]


def token_limit(own_name: str = _LIMIT_NAMES[0]) -> Any:
    """The field that bounds a reply's tokens, where -1 is no limit. Of its names, the protocol's own comes first."""
    return Field(None, ge=-1, validation_alias=AliasChoices(own_name, *_LIMIT_NAMES))


def agreed(values: dict[str, Any]) -> Any:
    """The value of a setting that has several names, or None. Raises if two of them are given and differ."""
    given = [(name, value) for name, value in values.items() if value is not None]
    for name, value in given[1:]:
        if value != given[0][1]:
            raise InputError(f"{given[0][0]} and {name} disagree; expected only one of them")
    return given[0][1] if given else None


class Body(BaseModel):
    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    def named(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}


class StreamOptions(Body):
    include_usage: bool = False


class CacheOptions(Body):
    #: Read the prompt into the prefix cache, and generate nothing.
    prewarm: bool = False


class RoutingBody(Body):
    """The fields that choose a request's adapter and schedule."""

    #: It may name an adapter, as in vLLM. Any other name is the server's model.
    model: Any = None
    lora: Any = None
    expert_layers: Any = None
    expert_rescale: bool | None = None
    expert_floor: Any = None
    expert_ban: Any = None
    expert_force: Any = None
    expert_gain: Any = None
    expert_bias: Any = None
    expert_gains: Any = None


class StructuredOutputs(Body):
    """vLLM's."""

    model_config = ConfigDict(extra="forbid")
    schema_: dict[str, Any] | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class GenerationBody(RoutingBody):
    """The fields that every protocol takes, whichever it was that named them."""

    #: The whole body, as it came.
    given: Any
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = token_limit()
    stop: Stop | Stops | None = None
    stop_sequences: Stops | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    response_format: dict[str, Any] | None = None
    json_schema: dict[str, Any] | None = Field(None, validation_alias=AliasChoices("json_schema", "guided_json"))
    cache_salt: str | None = Field(None, min_length=1)
    cache_prompt: bool | None = None
    prompt_cache_options: CacheOptions = CacheOptions()
    prompt_expert_layers: Any = None
    grammar: str | None = Field(None, validation_alias=AliasChoices("grammar", "guided_grammar"))
    regex: str | None = Field(None, validation_alias=AliasChoices("regex", "guided_regex"))
    guided_choice: list[str] | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()

    @model_validator(mode="before")
    @classmethod
    def _with_itself(cls, given: dict[str, Any]) -> Any:
        return given | {"given": {name: value for name, value in given.items() if value is not None}}

    def options(self) -> dict[str, Any]:
        """For `Model.submit`. None leaves an option to the server's default."""
        options = {name: self.given.get(name) for name in SAMPLING_FIELDS}
        penalties = {name: options.pop(name) for name in ("repeat_penalty", "repetition_penalty")}
        options |= self.named("include_stop_str_in_output", "ignore_eos", "cache_salt", "cache_prompt")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        shapes = self.structured_outputs
        choices = agreed({"guided_choice": self.guided_choice or None, "structured_outputs.choice": shapes.choice})
        regexes = {"regex": self.regex or None, "structured_outputs.regex": shapes.regex}
        return options | {
            "grammar": agreed({"grammar": self.grammar or None, "structured_outputs.grammar": shapes.grammar}),
            "regex": agreed(regexes | {"choice": "|".join(map(_literally, choices)) if choices else None}),
            "repeat_penalty": agreed(penalties),
            "max_tokens": 0 if self.prompt_cache_options.prewarm else self.max_tokens,
            "stop": stops if self.stop_sequences is None else [*self.stop_sequences, *(stops or ())],
            "response_format": agreed(self.formats()),
        }

    def formats(self) -> dict[str, Any]:
        """The format of the answer, by each field that can give it."""
        given = agreed({"json_schema": self.json_schema, "structured_outputs.json": self.structured_outputs.schema_})
        schema = None if given is None else {"type": "json_schema", "schema": given}
        plain = self.response_format == {"type": "text"} and schema  # some clients always send it
        return {"response_format": None if plain else self.response_format, "json_schema": schema}


class TokenizeBody(Body):
    """llama.cpp's names first, then vLLM's."""

    content: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = Field(False, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    parse_special: bool = True
    with_pieces: Unsupported = None
    return_token_strs: Unsupported = None


class DetokenizeBody(Body):
    tokens: Annotated[list[int], Field(fail_fast=True)]


Kind = TypeVar("Kind", bound=Body)


def parse_body(data: bytes | bytearray, kind: type[Kind]) -> Kind:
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
        reason = first["msg"].removeprefix("Value error, ")
        found = "missing" if first["type"] == "missing" else f"{first['input']!r:.60}: {reason}"
        raise InputError(f"{name or 'a field'} is {found}") from None


def listed_prompts(given: Any, name: str) -> list[str | list[int]]:
    """A field that holds a text, its ids, or a list of either."""

    def is_prompt(value: Any) -> bool:
        return isinstance(value, str) or (isinstance(value, list) and all(type(id) is int for id in value))

    if is_prompt(given):
        return [given]
    if isinstance(given, list) and all(map(is_prompt, given)):
        return given
    raise InputError(f"{name} is {given!r:.60}; expected a text, a list of token ids, or a list of either")


def _literally(text: str) -> str:
    """A regular expression for that text alone."""
    return "".join(character if character.isalnum() else f"\\x{{{ord(character):x}}}" for character in text)


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON number")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        groups = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [member for group in groups for member in group if isinstance(member, dict | list)]
    return bool(level)
