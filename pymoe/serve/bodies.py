"""What the routes' bodies share. A null counts as absent, and unknown fields are ignored."""

import json
from dataclasses import fields
from typing import Annotated, Any, NoReturn, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator

from pymoe.errors import InputError
from pymoe.generation.sampler import Sampling

MAX_DEPTH = 64
MAX_CHOICES = 128
MAX_ALTERNATIVES = 20
MAX_STOPS, MAX_STOP_LENGTH = 32, 256

Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS)]

# Fields of OpenAI's, Anthropic's, llama.cpp's and vLLM's that would change the answer, with the values that do not.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        ("grammar", "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()
    ),
    **dict.fromkeys(("lora", "stop_token_ids", "bad_words", "allowed_token_ids", "min_tokens", "use_beam_search"), ()),
    **dict.fromkeys(
        ("dry_multiplier", "xtc_probability", "mirostat", "dynatemp_range", "n_probs", "chat_template"), ()
    ),
    **dict.fromkeys(("audio", "web_search_options", "previous_response_id", "conversation", "background"), ()),
    **dict.fromkeys(("mcp_servers", "container", "expert_size", "spared_tokens", "prompt_logprobs"), ()),
    **dict.fromkeys(("typical_p", "best_of"), (1,)),
    **dict.fromkeys(("top_n_sigma", "truncate_prompt_tokens"), (-1,)),
    "modalities": (["text"],),
}


class Body(BaseModel):
    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    def named(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}


class GenerationBody(Body):
    """The model checks sampling settings and schedules."""

    #: The whole body, as it came.
    given: Any
    stream: bool = False
    expert_layers: Any = None
    expert_rescale: bool | None = None
    expert_floor: Any = None
    expert_ban: Any = None
    expert_force: Any = None
    expert_gain: Any = None
    chat_template_kwargs: dict[str, Any] = Field({})

    @model_validator(mode="before")
    @classmethod
    def _with_itself(cls, given: dict[str, Any]) -> Any:
        return given | {"given": {name: value for name, value in given.items() if value is not None}}

    def sampling(self) -> dict[str, Any]:
        """The sampling settings. Raises if the body has a field that cannot be obeyed."""
        for name, neutral in _UNSUPPORTED.items():
            if (value := self.given.get(name)) and value not in neutral:
                raise InputError(f"{name} is {value!r:.40}; this server does not support that field")
        given = {"repeat_penalty": self.given.get("repetition_penalty")} | self.given
        return {setting.name: given.get(setting.name) for setting in fields(Sampling)}


class TokenizeBody(Body):
    """llama.cpp's names first, then vLLM's."""

    content: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = Field(False, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    parse_special: bool = True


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
