import codecs
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reply_cases import CASES, FINAL, OBJECT, TIDE, TOOLS, tool
from test_near_misses import CASES as NEAR_MISSES

from pymoe.chat.formats import FORMATS, detect_format, parse_reply
from pymoe.chat.parameters import Parameters
from pymoe.chat.parser import Delta
from pymoe.errors import InputError
from pymoe.results import Reply, ToolCall

BEAM_CASES = json.loads(Path(__file__).with_name("harmony-xml-cases.json").read_text(encoding="utf-8"))


def reply_parser(format, tools, prompt="", **options):
    return FORMATS[format].parser(tools, in_reasoning=FORMATS[format].opens_reasoning(prompt), **options)


def streamed(format, pieces, tools, prompt=""):
    """The sum of the deltas."""
    parser = reply_parser(format, tools, prompt=prompt)
    deltas = [delta for piece in pieces for delta in parser.push(piece)] + parser.finish()
    assert all(bool(d.content) + bool(d.reasoning) + bool(d.tool_call) == 1 for d in deltas)
    calls = [delta.tool_call for delta in deltas if delta.tool_call]
    reply = Reply("".join(d.content for d in deltas), "".join(d.reasoning for d in deltas), calls)
    assert reply == parser.reply
    return reply


def check_at_every_cut(format, text, tools, expected, prompt=""):
    whole = parse_reply(text, format, tools, prompt=prompt)
    assert whole == expected
    for call, wanted in zip(whole.tool_calls, expected.tool_calls, strict=True):
        assert {k: type(v) for k, v in call.arguments.items()} == {k: type(v) for k, v in wanted.arguments.items()}
    assert streamed(format, text, tools, prompt) == expected
    data = text.encode()
    for cut in range(len(data) + 1):
        assert streamed(format, codecs.iterdecode([data[:cut], data[cut:]], "utf-8"), tools, prompt) == expected


@pytest.mark.parametrize("case", BEAM_CASES, ids=lambda case: case["name"])
def test_harmony_xml_cases(case):
    expect = case["expect"]
    expected = Reply(expect["content"], expect["reasoning"], [ToolCall(**call) for call in expect["tool_calls"]])
    check_at_every_cut("harmony-xml", case["output"], case["tools"], expected)


@pytest.mark.parametrize(("format", "prompt", "text", "expected"), CASES, ids=[case[0] for case in CASES])
def test_cases(format, prompt, text, expected):
    check_at_every_cut(format, text, TOOLS, expected, prompt)


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.randoms(use_true_random=True))
def test_garbled_replies_raise_nothing_and_do_not_depend_on_the_cuts(format, random):
    samples = [re.findall(r"<[^<>]*>|\w+|.", text, re.DOTALL) for name, _, text, _ in CASES if name == format]
    samples = samples or [re.findall(r"<[^<>]*>|\w+|.", text) for name, text, _ in NEAR_MISSES if name == format]
    words = random.choice(samples) + random.choice(samples)
    for _ in range(random.randrange(4)):
        start = random.randrange(len(words) + 1)
        words[start : start + random.randrange(3)] = random.choices(random.choice(samples), k=random.randrange(3))
    text = "".join(words)[: random.choice([None, random.randrange(200)])]
    tools, prompt = random.choice([TOOLS, TOOLS, None]), random.choice(["", "<think>"])
    assert streamed(format, text, tools, prompt) == parse_reply(text, format, tools, prompt=prompt)


@pytest.mark.parametrize("format", FORMATS)
def test_text_streams_as_it_comes(format):
    parser = reply_parser(format, TOOLS)
    parser.push(FINAL if format.startswith("harmony") else "")
    assert [parser.push(text) for text in ("Six", " <b>")] == [[Delta(content="Six")], [Delta(content=" <b>")]]


@pytest.mark.parametrize("format", sorted(FORMATS.keys() - {"harmony", "harmony-xml"}))
def test_without_tools_calls_are_content(format):
    for name, _, text, expected in CASES:
        if name == format and expected.tool_calls:
            reply = parse_reply(text, format)
            assert "tide" in reply.content + reply.reasoning and not reply.tool_calls


@pytest.mark.parametrize(
    ("format", "opening", "filler"),
    [
        ("hermes", "<tool_call>", "["),
        ("gemma4", "<|tool_call>call:tide{a:", "["),
        ("llama", "[tide", "("),
        ("plain", "", " "),
    ],
)
def test_long_runs_come_back_as_content_and_are_not_kept_for_rereading(format, opening, filler):
    parser = reply_parser(format, TOOLS)
    for piece in [opening, *[filler * 10] * 300]:
        parser.push(piece)
        assert len(parser._scanner._text) < 50
    parser.finish()
    assert parser.reply == Reply(opening + filler * 3000)


def test_without_parallel_calls_only_the_first_counts():
    parser = reply_parser("hermes", TOOLS, parallel=False)
    assert parser.push(f"<tool_call>{OBJECT}</tool_call>" * 2) + parser.finish() == [Delta(tool_call=TIDE)]


@pytest.mark.parametrize(
    ("schema", "kinds"),
    [
        ({"$ref": "#/$defs/Count"}, "number"),
        ({"$ref": "#/$defs/Loop"}, "null"),
        ({"oneOf": [{"const": True}, {"enum": ["a", 1.5]}]}, "boolean number string"),
        ({"type": ["integer", "null"]}, "null number"),
        ({"properties": {}}, "object"),
        ({"allOf": [{"type": ["array", "null"]}, {"items": {}}]}, "array"),
        ({"maxLength": 3}, "string"),
        ({"$ref": "elsewhere"}, "array boolean null number object string"),
        (True, "array boolean null number object string"),
    ],
)
def test_kinds_of_a_schema(schema, kinds):
    definitions = {"Count": {"type": "integer"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "null"}]}}
    assert sorted(Parameters({"properties": {"x": schema}, "$defs": definitions}).kinds("x")) == kinds.split()


@pytest.mark.parametrize(
    ("source", "format"),
    [
        ("<|channel|> <|constrain|>xml rfl:parameter", "harmony-xml"),
        ("<|channel|>", "harmony"),
        ("<tool_call> <function= <parameter=", "qwen-xml"),
        ("<tool_call> <arg_key> <arg_value>", "glm"),
        ("<|start_of_role|> <tool_call>", "hermes"),
        ("<|start_of_role|> <|tool_call|>", "granite"),
        ("<|header_start|> ipython", "llama"),
        ("<|start_header_id|>", "plain"),
    ],
)
def test_the_format_follows_from_the_template(source, format):
    assert detect_format(source) == format


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("", "xml"), "format is 'xml'"),
        ((None,), "expected a string"),
        (("", "plain", "tide"), "expected a list"),
        (("", "plain", [tool("a"), {}]), r"tools\[1\] has no name"),
        (("", "plain", [{"name": "a", "parameters": {"properties": 3}}]), "malformed"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        parse_reply(*arguments)
