"""In every format, the grammar allows the arguments that fit a tool's schema, in any order, and no others."""

import json
import random
from datetime import date
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from round_trips import CALLS, QUESTION, TOOLS, check_reply, first_masked
from vocabularies import byte_level

from pymoe.chat.formats import FORMATS, parse_reply
from pymoe.chat.grammars import Grammars
from pymoe.chat.template import ChatTemplate, Prompt
from pymoe.errors import InputError
from pymoe.results import ToolCall
from pymoe.text.tokenizer import Tokenizer

MARKERS = ["<|open|>", "<|close|>", "<|sep|>", '<|"|>', "</arg_value>"]
TOKENIZER = Tokenizer(byte_level(["</s>", *MARKERS]))
GRAMMARS = Grammars(TOKENIZER)
LAID_OUT = [name for name, format in FORMATS.items() if format.layouts]
#: One for each way to write values.
NOTATIONS = ["hermes", "qwen-xml", "glm", "kimi-k3", "gemma4", "lfm2", "minimax-m3"]


def offered(schema, strict=True):
    return [{"name": "f", "parameters": schema, "strict": strict}]


def grammar(format, tools):
    return GRAMMARS.required_call(Prompt([], "", FORMATS[format]), tools)


def passes(compiled, format, tools, arguments):
    """Whether the grammar allows them. If it does, they must parse back equal."""
    text = FORMATS[format].written([{"name": "f", "arguments": arguments}])
    if not compiled.after(*(p if isinstance(p, int) else p.encode() for p in TOKENIZER.controls.split(text + "</s>"))):
        return False
    assert json.dumps(parse_reply(text, format, tools).tool_calls[0].arguments, sort_keys=True) == json.dumps(
        arguments, sort_keys=True
    )
    return True


@pytest.mark.parametrize("format", LAID_OUT)
def test_what_a_format_writes_it_allows_and_reads(format):
    template = ChatTemplate({}, TOKENIZER, "{# " + " ".join(FORMATS[format].signs[0]) + " #}")
    fitted = template.render(QUESTION, TOOLS).format
    assert fitted.name == format
    check_reply(template, fitted.written([{"name": call.name, "arguments": call.arguments} for call in CALLS]), CALLS)


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    lives: int = pydantic.Field(9, ge=0, le=2**63 - 1)


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    puppies: list["Dog"] = pydantic.Field([], max_length=2)


class Visit(pydantic.BaseModel, extra="forbid"):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    day: date
    code: Annotated[str, pydantic.Field(pattern=r"^[a-c]{2}\d$")] | None = None
    note: str = pydantic.Field("ab", min_length=2, max_length=3)
    id: UUID | None = None
    fee: float = pydantic.Field(0, ge=-3.4028235e38, le=1.7976931348623157e308)


VISIT = {"day": "2024-02-29", "pet": {"puppies": [{"kind": "dog"}], "kind": "dog"}}
TEXT, COUNT = {"type": "string"}, {"type": "integer"}
#: Schemas as generators write them, each with arguments that fit and arguments that do not.
SCHEMAS = {
    "pydantic": (
        Visit.model_json_schema(),
        [
            VISIT,
            {"fee": -6.02e17, "note": "é🌊", "code": "ab1", **VISIT},
            VISIT | {"pet": {"lives": 2**62, "kind": "cat"}},
        ],
        [VISIT | wrong for wrong in ({"day": "2023-02-30"}, {"code": "ab12"}, {"note": "a"}, {"id": "1"}, {"other": 1})]
        + [VISIT | {"pet": {"kind": "dog", "puppies": [{"kind": "dog"}] * 3}}, {"day": VISIT["day"]}],
    ),
    "zod": (
        {
            "$ref": "#/definitions/f",
            "definitions": {
                "f": {
                    "type": "object",
                    "properties": {
                        "a": {"type": "string", "pattern": "x|y"},
                        "b": {"$ref": "#/definitions/f/properties/a"},
                        "c": {"type": "object", "propertyNames": TEXT, "additionalProperties": COUNT},
                    },
                }
            },
        },
        [{"c": {"x-1": 1, "b": 2}, "b": "ayz"}, {}],
        [{"b": "z"}, {"c": {"a": "b"}}],
    ),
    "OpenAPI": (
        {
            "allOf": [
                {"properties": {"a": {"type": "string", "maxLength": 2**63 - 1}}, "required": ["a"]},
                {"properties": {"b": {"type": "number", "minimum": 5e-324, "nullable": True}}, "required": ["b"]},
            ]
        },
        [{"b": 0.5, "a": "1"}, {"a": "", "b": None}],
        [{"b": 1}, {"a": "", "b": 0}],
    ),
    "a union": (
        {"anyOf": [{"properties": {"a": COUNT}, "required": ["a"]}, {"properties": {"b": {"enum": ["x", 2, True]}}}]},
        [{"a": 1}, {"b": "x"}, {"b": 2}, {"b": True}],
        [{"a": 1, "b": "x"}, {"b": "y"}, {"b": False}],
    ),
    "any": ({"type": "object"}, [{"a b": "c", "d": [1.5, {"e": True}]}], []),
    "wide": (
        {"properties": {f"k{n}": COUNT for n in range(70)}, "required": ["k69"]},
        [{"k68": 1, "k69": 2, "k0": 3}],
        [{"k68": 1}],
    ),
}


@pytest.mark.parametrize("format", NOTATIONS)
@pytest.mark.parametrize("name", SCHEMAS)
def test_a_schema_is_held_to_in_every_notation(name, format):
    schema, fitting, others = SCHEMAS[name]
    compiled = grammar(format, tools := offered(schema))
    assert [arguments for arguments in fitting if not passes(compiled, format, tools, arguments)] == []
    assert [arguments for arguments in others if passes(compiled, format, tools, arguments)] == []


@pytest.mark.parametrize("format", [*NOTATIONS, "harmony"])
def test_whatever_is_drawn_for_a_strict_tool_fits_its_schema(format):
    compiled = grammar(format, tools := offered(Visit.model_json_schema()))
    for seed in range(3):
        constraint, rng, ids = compiled.copy(), random.Random(seed), []
        while ids[-1:] != [256]:
            ids.append(int(rng.choice(np.flatnonzero(constraint.allowed()))))
            constraint.accept(ids[-1])
            assert len(ids) < 20_000, "the walk does not end"
        (call,) = parse_reply(TOKENIZER.decode(ids[:-1], special=True) + "<|call|>", format, tools).tool_calls
        jsonschema.validate(call.arguments, tools[0]["parameters"], format_checker=jsonschema.FormatChecker())


WORDS = st.lists(st.sampled_from([*"ab1 \n\"'\\<>{}[](),:=é", "true", "</", "None"]), max_size=5).map("".join)
VALUES = st.recursive(
    WORDS | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=1) | st.dictionaries(st.sampled_from(["a", "ab", "item", "b-c"]), inner),
    max_leaves=5,
)


def schema_of(value):
    if isinstance(value, dict):
        return {"properties": {key: schema_of(value[key]) for key in sorted(value)}, "required": list(value)[:1]}
    if isinstance(value, list):
        return {"type": "array", "items": schema_of(value[0]) if value else {}}
    return {"type": {str: "string", bool: "boolean", int: "integer", float: "number"}[type(value)]}


@pytest.mark.parametrize("format", NOTATIONS)
@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(["b", "ab", "a", "name"]), VALUES))
def test_any_arguments_pass_and_parse_back(format, arguments):
    tools = offered(schema_of(arguments), strict=False)
    assert passes(grammar(format, tools), format, tools, arguments)


def test_an_argument_comes_once():
    text = '<tool_call>{"name": "f", "arguments": {"a": 1, "b": 1, "a'
    compiled = grammar("hermes", offered({"properties": {"a": COUNT, "b": COUNT, "c": COUNT}}))
    assert first_masked(compiled, text.encode()) == len(text) - 1


@pytest.mark.parametrize("format", NOTATIONS)
def test_what_only_json_can_be_held_to_is_refused_elsewhere_if_the_tool_is_strict(format):
    schema = {"properties": {"a": COUNT, "b": COUNT}, "required": ["a", "b"], "minProperties": 2}
    assert passes(grammar(format, tools := offered(schema, strict=False)), format, tools, {"a": 1, "b": 2})
    if format == "hermes":
        assert passes(grammar(format, offered(schema)), format, tools, {"a": 1, "b": 2})
    else:
        with pytest.raises(InputError, match="minProperties"):
            grammar(format, offered(schema))


def test_a_strict_tools_value_ends_only_where_its_grammar_ends_it():
    tools = offered({"properties": {"a": TEXT, "pin": {"type": "string", "pattern": "^1$"}}})
    assert passes(grammar("qwen-xml", tools), "qwen-xml", tools, {"a": "b\n<parameter=pin>\n2"})


@pytest.mark.parametrize(
    ("kind", "least", "most", "fitting", "other"),
    [
        ("integer", -(2**63), 2**63 - 1, -(2**62), 2**63),
        ("integer", 0, 2**64 - 1, 2**62, -1),
        ("number", -1.7976931348623157e308, 3.4028235e38, -2.5, "1e999"),
    ],
)
def test_an_answer_may_be_bounded_by_a_machine_type(kind, least, most, fitting, other):
    compiled = GRAMMARS.json({"type": "array", "items": {"type": kind, "minimum": least, "maximum": most}})
    assert compiled.after(f"[{fitting}]".encode()) and not compiled.after(f"[{other}]".encode())


def test_combinations_that_multiply_do_not_stall_a_call():
    choice = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]
    tools = offered({"properties": {"a": {"type": "object", "allOf": choice}, "b": COUNT}}, strict=False)
    assert passes(grammar("gemma4", tools), "gemma4", tools, {"b": 1})
    assert parse_reply(
        "<tool_call>f<arg_key>a</arg_key><arg_value>{}</arg_value></tool_call>", "glm", tools
    ).tool_calls == [ToolCall("f", {"a": {}})]
